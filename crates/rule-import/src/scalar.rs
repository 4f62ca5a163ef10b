//! A YAML scalar with the type that the source tool's parser gives it.

use std::fmt;

use bigdecimal::BigDecimal;
use lakegate_config::node::{Content, Node};
use lakegate_core::{Error, Result, truncate_text};
use regex::regex;

/// How a tool reads its files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Syntax {
    /// YAML 1.1, as in PyYAML, with Jinja in strings.
    Dbt,
    /// YAML 1.2, as in ruamel.yaml, with `${…}` variables in strings.
    Soda,
    /// JSON or YAML 1.2, without substitution.
    Plain,
}

/// A typed value. It displays as Python prints it.
#[derive(Clone, Debug, PartialEq)]
pub enum Scalar {
    Null,
    Boolean(bool),
    /// A finite number in decimal notation.
    Number(String),
    Text(String),
}

impl Scalar {
    /// Fails if `node` is not a scalar, or has a variable that the tool would substitute.
    pub fn from_node(node: &Node, syntax: Syntax) -> Result<Self> {
        let (text, is_plain) = match &node.content {
            Content::Null => return Ok(Self::Null),
            Content::Scalar { text, is_plain, .. } => (text, *is_plain),
            Content::List(_) | Content::Map(_) => {
                let found = truncate_text(&format_node(node), 60);
                return Err(Error::invalid(format!("expected a single value, found `{found}`")));
            }
        };
        let markers: &[&str] = match syntax {
            Syntax::Dbt => &["{{", "{%", "{#"],
            Syntax::Soda => &["${"],
            Syntax::Plain => &[],
        };
        if markers.iter().any(|marker| text.contains(marker)) {
            return Err(Error::invalid(format!("`{}` has a template or a variable", truncate_text(text, 60)))
                .with_fix("replace it with its value, and import again"));
        }
        Ok(is_plain.then(|| resolve_plain(text, syntax)).flatten().unwrap_or_else(|| Self::Text(text.clone())))
    }

    /// The value of a number, or of text that is one.
    pub fn to_decimal(&self) -> Result<BigDecimal> {
        parse_decimal(&self.to_string())
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Null => "None",
            Self::Boolean(true) => "True",
            Self::Boolean(false) => "False",
            Self::Number(text) | Self::Text(text) => text,
        })
    }
}

/// Parses a decimal number. Its digits and exponent are limited, since arithmetic expands them.
pub fn parse_decimal(text: &str) -> Result<BigDecimal> {
    let text = text.trim();
    let is_number = regex!(r"^[-+]?([0-9]{1,80}\.?[0-9]{0,80}|\.[0-9]{1,80})([eE][-+]?[0-9]{1,3})?$").is_match(text);
    let number = is_number.then(|| text.parse().ok()).flatten();
    number.ok_or_else(|| Error::invalid(format!("expected a number, found `{}`", truncate_text(text, 60))))
}

/// The value of an unquoted scalar, or `None` if it is text.
fn resolve_plain(text: &str, syntax: Syntax) -> Option<Scalar> {
    let is_yaml_1_1 = syntax == Syntax::Dbt;
    match text {
        "true" | "True" | "TRUE" => return Some(Scalar::Boolean(true)),
        "false" | "False" | "FALSE" => return Some(Scalar::Boolean(false)),
        "yes" | "Yes" | "YES" | "on" | "On" | "ON" if is_yaml_1_1 => return Some(Scalar::Boolean(true)),
        "no" | "No" | "NO" | "off" | "Off" | "OFF" if is_yaml_1_1 => return Some(Scalar::Boolean(false)),
        _ => {}
    }
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let sign = if text.starts_with('-') { "-" } else { "" };
    if !unsigned.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
        return None;
    }
    let digits = unsigned.replace('_', "");
    let float_pattern = if is_yaml_1_1 {
        regex!(r"^([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+][0-9]+)?$")
    } else {
        regex!(r"^([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+[eE][-+]?[0-9]+)([eE][-+]?[0-9]+)?$")
    };
    let parse_radix = |digits: &str, radix| u128::from_str_radix(digits, radix).ok().map(|number| number.to_string());
    let magnitude = match digits.split_at_checked(2) {
        _ if float_pattern.is_match(&digits) => format!("{:?}", digits.parse::<f64>().ok().filter(|n| n.is_finite())?),
        Some(("0x", rest)) => parse_radix(rest, 16)?,
        Some(("0b", rest)) => parse_radix(rest, 2)?,
        Some(("0o", rest)) if !is_yaml_1_1 => parse_radix(rest, 8)?,
        _ if is_yaml_1_1 && digits.starts_with('0') => parse_radix(&digits, 8)?,
        // Base 60, as in `12:30`.
        _ if is_yaml_1_1 && regex!("^[0-9]{1,9}(:[0-5]?[0-9]){1,9}$").is_match(&digits) => {
            digits.split(':').filter_map(|part| part.parse::<u128>().ok()).fold(0, |sum, n| sum * 60 + n).to_string()
        }
        _ if digits.bytes().all(|byte| byte.is_ascii_digit()) => parse_radix(&digits, 10).unwrap_or(digits),
        _ => return None,
    };
    Some(Scalar::Number(format!("{sign}{magnitude}")))
}

/// Formats `node` as one line of YAML in flow style.
pub fn format_node(node: &Node) -> String {
    match &node.content {
        Content::Null => "null".into(),
        Content::Scalar { text, is_plain: true, .. } if !text.contains([',', '[', ']', '{', '}']) => text.clone(),
        Content::Scalar { text, .. } => lakegate_core::to_json(text),
        Content::List(items) => format!("[{}]", items.iter().map(format_node).collect::<Vec<_>>().join(", ")),
        Content::Map(entries) => {
            let format_entry = |(key, value): &(Node, Node)| format!("{}: {}", format_node(key), format_node(value));
            format!("{{ {} }}", entries.iter().map(format_entry).collect::<Vec<_>>().join(", "))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_values(text: &str, syntax: Syntax) -> String {
        let root = Node::parse(text).unwrap();
        let format_item = |node| match Scalar::from_node(node, syntax).unwrap() {
            Scalar::Text(text) => format!("'{text}'"),
            other => other.to_string(),
        };
        root.items().iter().map(format_item).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn plain_scalars_follow_the_tool_yaml_version() {
        let text = "[NO, 007, 010, 09, 1.10, 1e3, 0x1F, 1_000, 12:30, -2, 2027-01-01, ~, tRue, 1.2.3]";
        assert_eq!(
            read_values(text, Syntax::Dbt),
            "False 7 8 '09' 1.1 '1e3' 31 1000 750 -2 '2027-01-01' None 'tRue' '1.2.3'"
        );
        assert_eq!(
            read_values(text, Syntax::Soda),
            "'NO' 7 10 9 1.1 1000.0 31 1000 '12:30' -2 '2027-01-01' None 'tRue' '1.2.3'"
        );
    }

    #[test]
    fn quoted_and_tagged_scalars_are_text_also_through_an_alias() {
        let text = r#"['NO', &a "007", *a, &b NO, *b, !!str 010, "\ud83d\ude00"]"#;
        assert_eq!(read_values(text, Syntax::Dbt), "'NO' '007' '007' False False '010' '😀'");
    }

    #[test]
    fn huge_exponent_is_not_a_number() {
        assert!(parse_decimal("1e999999999").is_err());
    }
}
