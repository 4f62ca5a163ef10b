//! Orders suggested rules, and writes them as a rules file.

use indexmap::IndexMap;
use lakegate_config::rules_text::{RuleLine, render_comment};

/// The limit on the rules of one check.
const MAX_RULES: usize = 200;
/// The order of the output. Past [`MAX_RULES`], the last are dropped.
const MEASURE_ORDER: [&str; 7] = ["schema", "duplicates", "orphans", "failed_rows", "allowed", "nulls", "range"];

/// Rules with their evidence, and comments on what has no rule.
#[derive(Default)]
pub struct Suggestions {
    pub heading: String,
    rules: Vec<(String, RuleLine)>,
    notes: Vec<String>,
    /// The quoted names of the columns without a rule, by measure and reason.
    skipped_columns: IndexMap<(&'static str, &'static str), Vec<String>>,
}

impl Suggestions {
    /// Adds `rule`, with `evidence` as its comment.
    pub fn add_rule(&mut self, evidence: String, rule: RuleLine) {
        self.rules.push((evidence, rule));
    }

    /// Adds a comment that follows all rules.
    pub fn add_note(&mut self, note: String) {
        self.notes.push(note);
    }

    /// Records that `column` has no rule of `measure`. Columns with the same `reason` share one comment.
    pub fn skip_column(&mut self, measure: &'static str, column: &str, reason: &'static str) {
        self.skipped_columns.entry((measure, reason)).or_default().push(format!("`{column}`"));
    }

    /// The text of the rules file.
    pub fn render_text(mut self) -> String {
        self.rules.sort_by_key(|(_, rule)| MEASURE_ORDER.iter().position(|measure| *measure == rule.measure));
        if self.rules.len() > MAX_RULES {
            let dropped_count = self.rules.drain(MAX_RULES..).count();
            self.notes
                .push(format!("{dropped_count} more rules are left out, because a check has at most {MAX_RULES}."));
        }
        for ((measure, reason), columns) in &self.skipped_columns {
            self.notes.push(format!("No `{measure}` for {}: {reason}.", columns.join(", ")));
        }
        if self.rules.iter().any(|(_, rule)| rule.measure == "allowed") {
            self.heading +=
                "\nThis file contains column values, in its `allowed` rules. Read them before you share it.";
        }
        let rules = merge_columns(self.rules)
            .into_iter()
            .map(|(evidence, rule)| format!("{}{rule}\n", render_comment(&evidence)));
        let notes = render_comment(&self.notes.join("\n"));
        let sections: Vec<String> = [render_comment(&self.heading)].into_iter().chain(rules).chain([notes]).collect();
        sections.join("\n").trim_end().to_owned() + "\n"
    }
}

/// Merges the `nulls` or `range` rules that differ only in their column into one rule with `columns`.
fn merge_columns(rules: Vec<(String, RuleLine)>) -> Vec<(String, RuleLine)> {
    let mut groups: IndexMap<(String, String), (RuleLine, Vec<serde_json::Value>)> = IndexMap::new();
    for (evidence, mut rule) in rules {
        let column = ["nulls", "range"].contains(&rule.measure).then(|| rule.settings.shift_remove("column")).flatten();
        groups.entry((evidence, rule.to_string())).or_insert((rule, Vec::new())).1.extend(column);
    }
    let restore_columns = |((evidence, _), (mut rule, columns)): (_, (RuleLine, Vec<serde_json::Value>))| {
        match columns.as_slice() {
            [] => None,
            [column] => rule.settings.shift_insert(0, "column".into(), column.clone()),
            _ => rule.settings.shift_insert(0, "columns".into(), columns.into()),
        };
        (evidence, rule)
    };
    groups.into_iter().map(restore_columns).collect()
}
