//! Reads the keys of one check, and rejects those that no translator has read.

use bigdecimal::BigDecimal;
use lakegate_config::node::{Content, Node};
use lakegate_core::{Error, Result};

use crate::{
    keys::suggest_key,
    scalar::{Scalar, Syntax, format_node},
    threshold::Threshold,
};

/// The unread entries of one or more mappings. A key whose value is null counts as absent.
pub struct Fields<'a> {
    entries: Vec<(String, &'a Node)>,
    /// The keys that a translator has asked for, which an unread key may be a misspelling of.
    requested_keys: Vec<String>,
    syntax: Syntax,
}

impl<'a> Fields<'a> {
    /// Creates an empty set.
    pub fn new(syntax: Syntax) -> Self {
        Self { entries: Vec::new(), requested_keys: Vec::new(), syntax }
    }

    /// Fails unless `node` is a mapping or null.
    pub fn from_node(node: &'a Node, syntax: Syntax) -> Result<Self> {
        let mut fields = Self::new(syntax);
        fields.add_mapping(node)?;
        Ok(fields)
    }

    /// Adds the entries of `node`, which override earlier ones.
    pub fn add_mapping(&mut self, node: &'a Node) -> Result<()> {
        if !matches!(node.content, Content::Map(_) | Content::Null) {
            return Err(Error::invalid(format!("expected keys with values, found `{}`", format_node(node))));
        }
        self.entries.extend(list_entries(node).map(|(key, value)| (key.to_owned(), value)));
        Ok(())
    }

    /// Adds an entry that every existing one overrides.
    pub fn add_default(&mut self, key: &str, value: &'a Node) {
        self.entries.insert(0, (key.into(), value));
    }

    /// Replaces the entry `key` with the entries of its value.
    pub fn flatten_key(&mut self, key: &str) -> Result<()> {
        self.take_node(key).map_or(Ok(()), |node| self.add_mapping(node))
    }

    /// Renames each key with `convert`.
    pub fn rename_keys(&mut self, convert: impl Fn(&str) -> String) {
        self.entries.iter_mut().for_each(|(key, _)| *key = convert(key));
    }

    /// Discards `keys`, which cannot change a verdict.
    pub fn ignore_keys(&mut self, keys: &[&str]) {
        self.requested_keys.extend(keys.iter().map(ToString::to_string));
        self.entries.retain(|(key, _)| !keys.contains(&key.as_str()));
    }

    /// Whether `key` is unread and has a value.
    pub fn has_key(&self, key: &str) -> bool {
        self.entries
            .iter()
            .rfind(|(name, _)| name == key)
            .is_some_and(|(_, node)| !matches!(node.content, Content::Null))
    }

    /// Removes `key`, and returns its value.
    pub fn take_node(&mut self, key: &str) -> Option<&'a Node> {
        self.requested_keys.push(key.into());
        let (_, node) = self.entries.extract_if(.., |(name, _)| name == key).last()?;
        Some(node).filter(|node| !matches!(node.content, Content::Null))
    }

    /// Removes `key`, and returns the entries of its value, which are none if it is absent.
    pub fn take_fields(&mut self, key: &str) -> Result<Self> {
        let syntax = self.syntax;
        self.take_node(key).map_or(Ok(Self::new(syntax)), |node| Self::from_node(node, syntax))
    }

    /// Removes `key`, and returns its typed value.
    pub fn take_scalar(&mut self, key: &str) -> Result<Option<Scalar>> {
        let scalar = self.take_node(key).map(|node| Scalar::from_node(node, self.syntax));
        scalar.transpose().map_err(|error| error.with_context(format!("`{key}`")))
    }

    /// Removes `key`, and returns its value as trimmed text. Blank text counts as absent.
    pub fn take_text(&mut self, key: &str) -> Result<Option<String>> {
        Ok(self.take_scalar(key)?.map(|value| value.to_string().trim().to_owned()).filter(|text| !text.is_empty()))
    }

    /// Removes `key`, and returns its number.
    pub fn take_decimal(&mut self, key: &str) -> Result<Option<BigDecimal>> {
        let number = self.take_scalar(key)?.map(|value| value.to_decimal());
        number.transpose().map_err(|error| error.with_context(format!("`{key}`")))
    }

    /// Removes `key`, and returns its boolean or `default`.
    pub fn take_flag(&mut self, key: &str, default: bool) -> Result<bool> {
        match self.take_scalar(key)? {
            None => Ok(default),
            Some(Scalar::Boolean(flag)) => Ok(flag),
            Some(Scalar::Text(text)) => {
                Err(Error::invalid(format!("`{key}` is the string {text:?}; expected a boolean"))
                    .with_fix("write true or false, without quotes"))
            }
            Some(other) => Err(Error::invalid(format!("`{key}` is `{other}`; expected true or false"))),
        }
    }

    /// Removes `key`, and returns its list, which must not be empty.
    pub fn take_list(&mut self, key: &str) -> Result<Option<Vec<Scalar>>> {
        let Some(node) = self.take_node(key) else { return Ok(None) };
        if node.items().is_empty() {
            return Err(Error::invalid(format!("`{key}` is `{}`; expected a list of values", format_node(node))));
        }
        let items = node.items().iter().map(|item| Scalar::from_node(item, self.syntax));
        items.collect::<Result<_>>().map(Some).map_err(|error| error.with_context(format!("`{key}`")))
    }

    /// Removes each key of `comparisons`, after `prefix`, and returns the numbers that meet its operator and value.
    pub fn take_comparisons(&mut self, comparisons: &[(&str, &str)], prefix: &str) -> Result<Vec<Threshold>> {
        let mut thresholds = Vec::new();
        for (key, operator) in comparisons {
            if let Some(value) = self.take_decimal(&format!("{prefix}{key}"))? {
                thresholds.push(Threshold::from_comparison(operator, value)?);
            }
        }
        Ok(thresholds)
    }

    /// Like [`Self::take_scalar`], but fails if `key` is absent.
    pub fn require_scalar(&mut self, key: &str) -> Result<Scalar> {
        self.take_scalar(key)?.ok_or_else(|| build_missing_error(key))
    }

    /// Like [`Self::take_text`], but fails if `key` is absent.
    pub fn require_text(&mut self, key: &str) -> Result<String> {
        self.take_text(key)?.ok_or_else(|| build_missing_error(key))
    }

    /// Like [`Self::take_decimal`], but fails if `key` is absent.
    pub fn require_decimal(&mut self, key: &str) -> Result<BigDecimal> {
        self.take_decimal(key)?.ok_or_else(|| build_missing_error(key))
    }

    /// Like [`Self::take_list`], but fails if `key` is absent.
    pub fn require_list(&mut self, key: &str) -> Result<Vec<Scalar>> {
        self.take_list(key)?.ok_or_else(|| build_missing_error(key))
    }

    /// Like [`Self::require_list`], with each item as text.
    pub fn require_texts(&mut self, key: &str) -> Result<Vec<String>> {
        Ok(self.require_list(key)?.iter().map(ToString::to_string).collect())
    }

    /// An error for each unread key that has a value.
    pub fn list_unread(&self) -> Vec<Error> {
        let build_error = |key: &str| {
            let error = Error::invalid(format!("`{key}` has no equivalent"));
            match key {
                "group_by" | "group_by_columns" => error.with_fix("use `for_each`, or check a view that groups"),
                _ if let Some(fix) = suggest_key(key, self.requested_keys.iter().map(String::as_str)) => {
                    error.with_fix(fix)
                }
                _ => error,
            }
        };
        self.entries.iter().filter(|(_, node)| !is_empty(node)).map(|(key, _)| build_error(key)).collect()
    }

    /// Fails if a key is unread, since it could change the verdict.
    pub fn reject_unread(&self) -> Result<()> {
        self.list_unread().into_iter().next().map_or(Ok(()), Err)
    }
}

fn build_missing_error(key: &str) -> Error {
    Error::invalid(format!("`{key}` is missing"))
}

/// The error for a `value` of `key` that has no translation.
pub fn build_value_error(key: &str, value: &str) -> Error {
    Error::invalid(format!("`{key}: {value}` has no equivalent"))
}

/// Whether `node` is null, an empty list or an empty mapping.
pub fn is_empty(node: &Node) -> bool {
    node.text().is_none() && node.items().is_empty() && node.entries().is_empty()
}

/// The entries of a mapping, with their keys as text.
pub fn list_entries(node: &Node) -> impl Iterator<Item = (&str, &Node)> {
    node.entries().iter().map(|(key, value)| (key.text().unwrap_or_default(), value))
}

/// The items of the list `node`. Any other value is one item, so that a malformed list is not skipped.
pub fn list_items(node: &Node) -> &[Node] {
    match &node.content {
        Content::List(items) => items,
        Content::Null => &[],
        Content::Scalar { .. } | Content::Map(_) => std::slice::from_ref(node),
    }
}

/// Like [`list_items`], for the value of `key` in `node`.
pub fn get_items<'a>(node: &'a Node, key: &str) -> &'a [Node] {
    node.get(key).map_or(&[], list_items)
}

/// The source text of the scalar under `key` in `node`.
pub fn get_text<'a>(node: &'a Node, key: &str) -> Option<&'a str> {
    node.get(key)?.text()
}

/// Like [`get_text`], but fails with the line of `node`.
pub fn require_text<'a>(node: &'a Node, key: &str) -> Result<&'a str> {
    get_text(node, key).ok_or_else(|| build_missing_error(key).with_context(format!("line {}", node.position.line)))
}

/// Whether the value of `key` in `node` is the boolean true.
pub fn is_true(node: &Node, key: &str, syntax: Syntax) -> bool {
    node.get(key).is_some_and(|value| Scalar::from_node(value, syntax) == Ok(Scalar::Boolean(true)))
}

/// Splits a check that is written `kind` or `kind: settings`.
pub fn split_check(node: &Node) -> Result<(&str, Option<&Node>)> {
    match (node.text(), node.entries()) {
        (Some(kind), _) => Ok((kind, None)),
        (None, [(kind, settings)]) => Ok((kind.text().unwrap_or_default(), Some(settings))),
        (None, _) => Err(Error::invalid("expected one check").with_fix("indent its settings under its name")),
    }
}
