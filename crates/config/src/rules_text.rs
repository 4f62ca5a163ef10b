//! Writes a rules file: one line of YAML for each rule, and comments.

use std::fmt;

use serde_json::{Map, Value};

/// The keys whose values are templates, in which a literal `{{` must be escaped.
const TEMPLATE_KEYS: [&str; 11] =
    ["where", "min", "max", "above", "below", "from", "to", "values", "condition", "sql", "table"];
/// The words that some YAML version reads as a boolean or as null.
const RESERVED_WORDS: [&str; 9] = ["null", "true", "false", "yes", "no", "on", "off", "y", "n"];
/// Longer numbers are quoted, so that no parser reports an overflow.
const MAX_PLAIN_NUMBER_BYTES: usize = 18;

/// A rule to be written. It displays as one list item without a line break, such as `- nulls: { column: a }`.
///
/// Every string is literal text: the line reads back as the same text, even if that has `{{`.
#[derive(Clone, Debug, PartialEq)]
pub struct RuleLine {
    /// The rule's key, such as `nulls`.
    pub measure: &'static str,
    /// Its settings, in the order of output.
    pub settings: Map<String, Value>,
}

impl RuleLine {
    /// Creates a rule without settings.
    pub fn new(measure: &'static str) -> Self {
        Self { measure, settings: Map::new() }
    }

    /// Sets `key`, unless `value` is `None` or null. Pass a decimal as a string to keep its digits.
    #[must_use]
    pub fn with_setting(mut self, key: &str, value: impl Into<Value>) -> Self {
        let value = value.into();
        if !value.is_null() {
            self.settings.insert(key.into(), value);
        }
        self
    }
}

impl fmt::Display for RuleLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "- {}: {}", self.measure, render_mapping(&self.settings))
    }
}

/// Renders each line of `text` as a YAML comment that ends in a line break. Control characters are escaped.
pub fn render_comment(text: &str) -> String {
    let render_line = |line: &str| format!("# {}", escape_characters(line, &[])).trim_end().to_owned() + "\n";
    text.lines().map(render_line).collect()
}

fn render_mapping(entries: &Map<String, Value>) -> String {
    let render_entry = |(key, value): (&String, &Value)| {
        format!("{}: {}", render_text(key, false), render_value(value, TEMPLATE_KEYS.contains(&key.as_str())))
    };
    let entries: Vec<String> = entries.iter().map(render_entry).collect();
    if entries.is_empty() { "{}".into() } else { format!("{{ {} }}", entries.join(", ")) }
}

fn render_value(value: &Value, is_template: bool) -> String {
    match value {
        Value::Null | Value::Bool(_) | Value::Number(_) => value.to_string(),
        Value::String(text) if is_template => render_text(&text.replace("{{", "{{ '{{' }}"), true),
        Value::String(text) => render_text(text, false),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(|item| render_value(item, is_template)).collect::<Vec<_>>().join(", "))
        }
        Value::Object(entries) => render_mapping(entries),
    }
}

fn render_text(text: &str, accepts_number: bool) -> String {
    let is_words = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_ .()".contains(c))
        && !text.ends_with(' ')
        && !RESERVED_WORDS.iter().any(|word| text.eq_ignore_ascii_case(word));
    if is_words || (accepts_number && is_plain_amount(text)) {
        text.into()
    } else if text.contains(['"', '\\']) && !text.contains(|c| c == '\'' || is_unprintable(c)) {
        format!("'{text}'")
    } else {
        format!("\"{}\"", escape_characters(text, &['"', '\\']))
    }
}

/// Whether `text` is a decimal without leading zeros, with an optional `%` or unit of time.
fn is_plain_amount(text: &str) -> bool {
    let number = text.strip_suffix(['%', 'd', 'h', 'm', 's']).unwrap_or(text);
    let number = number.strip_prefix('-').unwrap_or(number);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, "0"));
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    text.len() <= MAX_PLAIN_NUMBER_BYTES
        && is_digits(whole)
        && is_digits(fraction)
        && (whole == "0" || !whole.starts_with('0'))
}

/// Whether YAML forbids `character` in a file, or an editor may take it as a line break.
fn is_unprintable(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

/// Escapes unprintable characters and those in `special`, as in a double-quoted YAML string.
fn escape_characters(text: &str, special: &[char]) -> String {
    let escape = |c: char| match c {
        '\n' => "\\n".into(),
        '\t' => "\\t".into(),
        _ if is_unprintable(c) => format!("\\u{:04x}", u32::from(c)),
        _ if special.contains(&c) => format!("\\{c}"),
        _ => c.to_string(),
    };
    text.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use lakegate_core::{template::Template, value::Values};
    use serde_json::json;

    use super::*;
    use crate::node::Node;

    #[test]
    fn rule_is_one_line_with_settings_in_order() {
        let rule = RuleLine::new("orphans")
            .with_setting("columns", vec!["a", "b c"])
            .with_setting("references", json!({"table": "public.t", "columns": ["x", "2"]}))
            .with_setting("where", None::<String>)
            .with_setting("min", 1)
            .with_setting("max", "0.5%");
        assert_eq!(
            rule.to_string(),
            r#"- orphans: { columns: [a, b c], references: { table: public.t, columns: [x, "2"] }, min: 1, max: 0.5% }"#
        );
        assert_eq!(RuleLine::new("row_count").to_string(), "- row_count: {}");
    }

    #[test]
    fn any_text_reads_back_unchanged() {
        let words = "NO null Null ~ true 007 1.10 -0 -0.0 1e3 0x1F .inf nan inf Infinity 5% 2h << - é *a &a !a";
        let phrases = ["", " a", "a ", "a: b", "a #b", "a, b", "it's", "\"a\"", "'\"\\", "^\\d+$", "a\nb\r\n\tc"];
        let special = ["{{ date }}", "{{{", "{{{{a}}}}", "{ {{", "\0\u{7f}\u{85}\u{2028}\u{feff}\u{ffff}", "\u{a0}😀"];
        let long_number = "9".repeat(400);
        for text in words.split(' ').chain(phrases).chain(special).chain([long_number.as_str()]) {
            let rule = RuleLine::new("allowed")
                .with_setting("name", text)
                .with_setting("values", vec![text])
                .with_setting("columns", json!({ text: "any" }));
            let root = Node::parse(&format!("{}{rule}\n", render_comment(text))).unwrap();
            let settings = root.get_item(0).get_or_self("allowed");
            assert_eq!(settings.get_or_self("name").text(), Some(text));
            assert_eq!(settings.get_or_self("columns").list_keys(), [text]);
            let template = Template::from(settings.get_or_self("values").get_item(0).text().unwrap());
            assert_eq!(template.render(&Values::new()).unwrap(), text);
        }
    }

    #[test]
    fn comment_cannot_start_a_rule() {
        assert_eq!(render_comment("a\n\n- nulls\r- nulls"), "# a\n#\n# - nulls\\u000d- nulls\n");
    }
}
