//! Rewrites `rules_file` and `columns` to plain lists of rules. Later stages see only those, with their original positions.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use lakegate_core::Error;

use crate::{
    expand::Expander,
    limits::{ExpandedSize, MAX_RULES},
    node::{Content, Node},
    problem::{Position, Problem, Source},
};

/// The measures that accept `columns` instead of `column`, for one rule per column.
pub const PER_COLUMN_MEASURES: [&str; 5] = ["nulls", "range", "allowed", "pattern", "freshness"];

/// The list in a rules file: the whole document, or the value of its only key `rules`.
pub fn select_rule_list(root: &Node) -> &Node {
    root.get("rules").filter(|_| root.entries().len() == 1).unwrap_or(root)
}

/// The rules files that a pipeline file names. Each is read once.
pub struct RulesFiles<'a> {
    directory: &'a Path,
    /// In the order of [`Position::source_index`], from 1.
    texts: Vec<(String, String)>,
    lists: IndexMap<PathBuf, Node>,
}

impl<'a> RulesFiles<'a> {
    /// Paths are relative to `directory`.
    pub fn new(directory: &'a Path) -> Self {
        Self { directory, texts: Vec::new(), lists: IndexMap::new() }
    }

    /// The files that were read, for error messages.
    pub fn list_sources(&self) -> impl Iterator<Item = Source<'_>> {
        self.texts.iter().map(|(name, text)| Source { name, text })
    }

    /// Rewrites the rules of each of `steps`, in which `expander` has already substituted its constants.
    pub fn expand_steps(&mut self, steps: &mut Node, expander: &mut Expander) -> Result<(), Problem> {
        let Content::List(steps) = &mut steps.content else { return Ok(()) };
        for step in steps {
            if let Some(branches) = step.get_mut("parallel") {
                self.expand_steps(branches, expander)?;
            }
            for key in ["check", "ready"] {
                if let Some(action) = step.get_mut(key) {
                    self.expand_action(action, 1, expander)?;
                }
            }
            if let Some(each) = step.get_mut("for_each") {
                let item_count = each.get("items").map_or(1, |items| items.items().len().max(1));
                if let Some(check) = each.get_mut("check") {
                    self.expand_action(check, item_count, expander)?;
                }
            }
        }
        Ok(())
    }

    /// Sets the `rules` of `action` to those of its `rules_file`, followed by its own.
    fn expand_action(&mut self, action: &mut Node, item_count: usize, expander: &mut Expander) -> Result<(), Problem> {
        let mut lists = Vec::new();
        if let Some(path) = action.remove("rules_file") {
            let list = self.load_list(&path, expander)?;
            lists.push(expander.expand_repeated(list, item_count)?);
        }
        lists.extend(action.remove("rules"));
        let Some(position) = lists.last().map(|list| list.position) else { return Ok(()) };
        let mut rules = Vec::new();
        for list in &lists {
            // An empty file must not go unnoticed beside inline rules.
            if list.position.source_index > 0 && list.read_items()?.is_empty() {
                let error = Error::invalid("this rules file has no rules");
                return Err(Problem::at(list.position, error.with_fix("add one, such as `- row_count: { min: 1 }`")));
            }
            rules.extend(expand_columns(list, expander.size_mut(), item_count)?);
        }
        action.insert("rules", Node { position, content: Content::List(rules) });
        Ok(())
    }

    fn load_list(&mut self, path_node: &Node, expander: &mut Expander) -> Result<&Node, Problem> {
        let locate = |error| Problem::at(path_node.position, error);
        let relative_path = path_node.text().ok_or_else(|| path_node.build_mismatch("the path of one rules file"))?;
        if relative_path.contains("{{") {
            let error = Error::invalid("`rules_file` is read when deploying, so its path cannot depend on a run");
            return Err(locate(error.with_fix("use only `env`, `vars` and `matrix` in the path")));
        }
        let path = self.directory.join(relative_path);
        if !self.lists.contains_key(&path) {
            let text = crate::read_text(&path).map_err(locate)?;
            expander.count_bytes(text.len()).map_err(locate)?;
            let root = Node::parse_source(&text, self.texts.len() + 1);
            self.texts.push((path.display().to_string(), text));
            self.lists.insert(path.clone(), select_rule_list(&root?).clone());
        }
        Ok(&self.lists[&path])
    }
}

/// The rules of `list`, with one rule for each of a rule's `columns`. Each copy adds to `size`, `repeat_count` times.
pub fn expand_columns(list: &Node, size: &mut ExpandedSize, repeat_count: usize) -> Result<Vec<Node>, Problem> {
    let mut rules = Vec::new();
    for rule in list.read_items()? {
        let (measure, body) = match rule.entries() {
            [(measure, body)]
                if measure.text().is_some_and(|measure| PER_COLUMN_MEASURES.contains(&measure))
                    && body.get("columns").is_some() =>
            {
                (measure, body)
            }
            _ => {
                rules.push(rule.clone());
                continue;
            }
        };
        let mut shared = body.clone();
        shared.remove("columns");
        let (node_count, byte_count) = shared.measure_size();
        for (column, position) in read_columns(body)? {
            size.add_values(node_count.saturating_mul(repeat_count), byte_count.saturating_mul(repeat_count))
                .map_err(|error| Problem::at(position, error))?;
            let mut body = shared.clone();
            body.insert("column", Node { position, content: Content::text(column.into()) });
            if let Some(name) = body.get_mut("name")
                && let Some(text) = name.text()
            {
                name.content = Content::text(format!("{text}({column})"));
            }
            rules.push(Node { position: rule.position, content: Content::Map(vec![(measure.clone(), body)]) });
        }
    }
    Ok(rules)
}

/// The names in the `columns` of the rule `body`.
fn read_columns(body: &Node) -> Result<IndexMap<&str, Position>, Problem> {
    let reject =
        |node: &Node, message: &str, fix: &str| Problem::at(node.position, Error::invalid(message).with_fix(fix));
    let list = body.get_or_self("columns");
    if body.get("column").is_some() {
        return Err(reject(body.get_key("columns"), "`columns` cannot be combined with `column`", "keep one of them"));
    }
    let items = list.read_items()?;
    if !(1..=MAX_RULES).contains(&items.len()) {
        let message = format!("`columns` has {} names; expected 1 to {MAX_RULES}", items.len());
        return Err(reject(list, &message, "list the columns to check"));
    }
    let mut columns = IndexMap::new();
    for item in items {
        let name = item.text().ok_or_else(|| item.build_mismatch("a column name"))?;
        if columns.insert(name, item.position).is_some() {
            return Err(reject(item, &format!("`columns` has `{name}` twice"), "remove one"));
        }
    }
    Ok(columns)
}

#[cfg(test)]
mod tests;
