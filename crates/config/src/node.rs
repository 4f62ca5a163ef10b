//! YAML as a tree that keeps each node's position and each scalar's source text.

use std::fmt;

use lakegate_core::Error;
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_json::Value;
use serde_saphyr::{Location, Spanned, budget::BudgetBreach};

use crate::{
    limits::{MAX_DEPTH, MAX_EXPANDED_BYTES, MAX_KEYS, MAX_NODES, build_limit_error, build_text_limit_error},
    problem::{Position, Problem, QUOTING_FIX},
};

/// A YAML value and its position in the file.
#[derive(Clone, Debug)]
pub struct Node {
    pub position: Position,
    pub content: Content,
}

/// The value of a [`Node`].
#[derive(Clone, Debug)]
pub enum Content {
    Null,
    /// `2.10` is a number whose text is still `2.10`.
    Scalar {
        text: String,
        typed: Value,
        /// Whether it is written as `text` without quotes or a tag, so that its type depends on the YAML version.
        is_plain: bool,
    },
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

impl Node {
    /// Parses one YAML document. Mapping keys must be scalars.
    pub fn parse(text: &str) -> Result<Self, Problem> {
        let options = serde_saphyr::options! {
            strict_booleans: true,
            leading_zero_numbers_as_strings: true,
            with_snippet: false,
            budget: serde_saphyr::budget! {
                max_depth: MAX_DEPTH,
                // The scanner looks ahead, and would otherwise report its own limit first.
                flow_nesting_limit: 4096,
                max_nodes: MAX_NODES,
                max_aliases: MAX_NODES,
                max_anchors: MAX_NODES,
                max_merge_keys: MAX_NODES,
                max_total_scalar_bytes: MAX_EXPANDED_BYTES,
                // Many aliases of one anchor are ordinary, and `max_nodes` bounds their expansion.
                enforce_alias_anchor_ratio: false,
            },
        };
        match serde_saphyr::from_str_with_options::<Spanned<Raw>>(text, options) {
            Ok(raw) => Self::from_raw(raw, text),
            Err(error) => {
                let position = error.location().map_or(Position::new(1, 1), convert_location);
                if let Some(error) = convert_budget_error(&error) {
                    return Err(Problem::at(position, error));
                }
                if matches!(error, serde_saphyr::Error::MultipleDocuments { .. }) {
                    let error = Error::invalid("a second YAML document starts here");
                    return Err(Problem::at(position, error.with_fix("remove the `---` before it")));
                }
                let line = text.lines().nth(position.line.saturating_sub(1)).unwrap_or_default();
                let message = error.to_string();
                let cause =
                    message.split(" at line ").next().unwrap_or_default().split(", set ").next().unwrap_or_default();
                let fix = match line {
                    _ if matches!(error, serde_saphyr::Error::DuplicateMappingKey { .. }) => "keep one of the two",
                    _ if line.contains('\t') => "indent with spaces, not tabs",
                    _ if line.contains("{{")
                        || line.matches(": ").count() > 1
                        || line.contains(['"', '\'', '`', '*']) =>
                    {
                        QUOTING_FIX
                    }
                    _ => "check the indentation and brackets here and on the line before",
                };
                Err(Problem::at(position, Error::invalid(format!("this is not valid YAML: {cause}")).with_fix(fix)))
            }
        }
    }

    /// Like [`Self::parse`], for the source at `source_index`.
    pub fn parse_source(text: &str, source_index: usize) -> Result<Self, Problem> {
        let mut root = Self::parse(text).map_err(|problem| Problem {
            position: problem.position.map(|position| Position { source_index, ..position }),
            ..problem
        })?;
        root.set_source_index(source_index);
        Ok(root)
    }

    fn set_source_index(&mut self, source_index: usize) {
        self.position.source_index = source_index;
        match &mut self.content {
            Content::Null | Content::Scalar { .. } => {}
            Content::List(items) => items.iter_mut().for_each(|item| item.set_source_index(source_index)),
            Content::Map(entries) => {
                let nodes = entries.iter_mut().flat_map(|(key, value)| [key, value]);
                nodes.for_each(|node| node.set_source_index(source_index));
            }
        }
    }

    /// The number of nodes in this tree, and the total length of its scalars in bytes.
    pub fn measure_size(&self) -> (usize, usize) {
        let children = self.items().iter().chain(self.entries().iter().flat_map(|(key, value)| [key, value]));
        children.map(Self::measure_size).fold((1, self.text().map_or(0, str::len)), |a, b| (a.0 + b.0, a.1 + b.1))
    }

    fn from_raw(raw: Spanned<Raw>, source: &str) -> Result<Self, Problem> {
        let content = match raw.value {
            Raw::Scalar(Value::Null) => Content::Null,
            Raw::Scalar(typed) => {
                let span = raw.defined.span();
                let range =
                    span.byte_offset().zip(span.byte_len()).map(|(at, length)| at as usize..(at + length) as usize);
                let prefix = range.as_ref().and_then(|range| source.get(..range.start)).unwrap_or_default();
                let written = range.and_then(|range| source.get(range));
                let text = typed.as_str().or(written).map_or_else(|| typed.to_string(), str::to_owned);
                let is_plain = written == Some(&text) && !prefix.trim_end_matches(' ').ends_with("!!str");
                Content::Scalar { text, typed, is_plain }
            }
            Raw::List(items) => {
                Content::List(items.into_iter().map(|item| Self::from_raw(item, source)).collect::<Result<_, _>>()?)
            }
            Raw::Map(entries) if entries.len() > MAX_KEYS => {
                let error = build_limit_error(format!("{MAX_KEYS} keys in a mapping"));
                return Err(Problem::at(convert_location(raw.referenced), error));
            }
            Raw::Map(entries) => {
                let entry = |(key, value)| {
                    let key = Self::from_raw(key, source)?;
                    if key.text().is_none() {
                        return Err(Problem::at(
                            key.position,
                            Error::invalid("YAML reads this as a mapping, not as text").with_fix(QUOTING_FIX),
                        ));
                    }
                    Ok((key, Self::from_raw(value, source)?))
                };
                Content::Map(entries.into_iter().map(entry).collect::<Result<_, _>>()?)
            }
        };
        Ok(Self { position: convert_location(raw.referenced), content })
    }

    /// A scalar's source text.
    pub fn text(&self) -> Option<&str> {
        if let Content::Scalar { text, .. } = &self.content { Some(text) } else { None }
    }

    /// A mapping's entries; empty for any other node.
    pub fn entries(&self) -> &[(Self, Self)] {
        if let Content::Map(entries) = &self.content { entries } else { &[] }
    }

    /// A list's items; empty for any other node.
    pub fn items(&self) -> &[Self] {
        if let Content::List(items) = &self.content { items } else { &[] }
    }

    /// A mapping's keys, in order.
    pub fn list_keys(&self) -> Vec<String> {
        self.entries().iter().filter_map(|(key, _)| key.text().map(Into::into)).collect()
    }

    /// The value of `key` in a mapping.
    pub fn get(&self, key: &str) -> Option<&Self> {
        self.entries().iter().find(|(name, _)| name.text() == Some(key)).map(|(_, value)| value)
    }

    /// Like [`Self::get`], but mutable.
    pub fn get_mut(&mut self, key: &str) -> Option<&mut Self> {
        let Content::Map(entries) = &mut self.content else { return None };
        entries.iter_mut().find(|(name, _)| name.text() == Some(key)).map(|(_, value)| value)
    }

    /// Removes `key` from a mapping, and returns its value.
    pub fn remove(&mut self, key: &str) -> Option<Self> {
        let Content::Map(entries) = &mut self.content else { return None };
        let index = entries.iter().position(|(name, _)| name.text() == Some(key))?;
        Some(entries.remove(index).1)
    }

    /// Appends `key`, at the position of `value`, to a mapping that lacks it.
    pub fn insert(&mut self, key: &str, value: Self) {
        if let Content::Map(entries) = &mut self.content {
            entries.push((Self { position: value.position, content: Content::text(key.into()) }, value));
        }
    }

    /// The value of `key`, or else this node: the nearest position for an error.
    pub fn get_or_self(&self, key: &str) -> &Self {
        self.get(key).unwrap_or(self)
    }

    /// The item at `index`, or else this node.
    pub fn get_item(&self, index: usize) -> &Self {
        self.items().get(index).unwrap_or(self)
    }

    /// The node of `key` itself, or else this node.
    pub fn get_key(&self, key: &str) -> &Self {
        self.entries().iter().map(|(name, _)| name).find(|name| name.text() == Some(key)).unwrap_or(self)
    }
}

impl Content {
    /// Creates a string scalar.
    pub fn text(text: String) -> Self {
        Self::Scalar { typed: text.clone().into(), text, is_plain: false }
    }
}

/// The error that names the limit, if `error` is a breach of the parser's budget.
fn convert_budget_error(error: &serde_saphyr::Error) -> Option<Error> {
    match error {
        serde_saphyr::Error::AliasError { error, .. } => convert_budget_error(error),
        serde_saphyr::Error::Budget { breach, .. } => match breach {
            BudgetBreach::Depth { .. } => Some(build_limit_error(format!("{MAX_DEPTH} levels of nesting"))),
            BudgetBreach::ScalarBytes { .. } | BudgetBreach::RecordedAnchorBytes { .. } => {
                Some(build_text_limit_error())
            }
            BudgetBreach::Nodes { .. } | BudgetBreach::RecordedAnchorEvents { .. } => {
                Some(build_limit_error(format!("{MAX_NODES} values, with aliases expanded")))
            }
            _ => None,
        },
        _ => None,
    }
}

fn convert_location(location: Location) -> Position {
    Position::new(location.line() as usize, location.column() as usize)
}

enum Raw {
    Scalar(Value),
    List(Vec<Spanned<Raw>>),
    Map(Vec<(Spanned<Raw>, Spanned<Raw>)>),
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RawVisitor)
    }
}

struct RawVisitor;

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),*) => {
        $(fn $method<E>(self, value: $type) -> Result<Raw, E> {
            Ok(Raw::Scalar(value.into()))
        })*
    };
}

impl<'de> Visitor<'de> for RawVisitor {
    type Value = Raw;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Raw, E> {
        Ok(Raw::Scalar(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Raw::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Raw::Map)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_record_line_and_column() {
        let root = Node::parse("a:\n  - x\n  - y\n").unwrap();
        assert_eq!(root.get_or_self("a").get_item(1).position, Position::new(3, 5));
    }

    #[test]
    fn number_keeps_its_source_text() {
        let root = Node::parse("version: 2.10").unwrap();
        let Content::Scalar { text, typed, .. } = &root.get_or_self("version").content else {
            panic!("expected a scalar")
        };
        assert_eq!((text.as_str(), typed.as_f64()), ("2.10", Some(2.1)));
    }

    #[test]
    fn alias_resolves_to_its_anchor() {
        assert_eq!(Node::parse("a: &x 1.50\nb: *x").unwrap().get_or_self("b").text(), Some("1.50"));
    }

    #[test]
    fn duplicate_key_is_reported_at_its_second_occurrence() {
        let problem = Node::parse("a: 1\na: 2").unwrap_err();
        assert_eq!(problem.position, Some(Position::new(2, 1)));
        assert_eq!(problem.error.fix.as_deref(), Some("keep one of the two"));
    }

    #[test]
    fn unquoted_template_gets_advice_to_quote_it() {
        assert_eq!(Node::parse("a: {{ date }}").unwrap_err().error.fix.as_deref(), Some(QUOTING_FIX));
    }
}
