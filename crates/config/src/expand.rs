//! Fills in `{{ env }}`, `{{ vars.x }}` and `{{ matrix.x }}`, and makes a pipeline of each matrix combination.

use std::collections::{BTreeMap, HashSet};

use lakegate_core::Error;

use crate::{
    limits::{ExpandedSize, MAX_PIPELINES, MAX_STEPS, MAX_TOTAL_STEPS, build_limit_error},
    node::{Content, Node},
    problem::{Problem, suggest_name},
    rule_list::RulesFiles,
};

const SQL_KEYS: [&str; 3] = ["where", "sql", "condition"];

/// Substitutes the values that are known at compile time, and enforces the limits on the result.
pub struct Expander {
    /// By dotted name.
    constants: BTreeMap<String, Content>,
    size: ExpandedSize,
    /// How often validation renders the current node: once for each item of a `for_each`.
    repeat_count: usize,
    /// The length of the current pipeline's longest parameter, which validation substitutes.
    max_param_bytes: usize,
}

/// Returns `root` with the constants of `environment` substituted and each matrix and list of rules expanded.
pub fn expand_document(root: &Node, environment: Option<&str>, rules_files: &mut RulesFiles) -> Result<Node, Problem> {
    let mut expander = Expander::new(root, environment)?;
    let mut entries = Vec::new();
    for (key, value) in root.entries() {
        let value = match key.text() {
            Some("pipelines") if !value.entries().is_empty() => expander.expand_pipelines(value, rules_files)?,
            Some("vars") => value.clone(),
            Some("environments") => {
                let chosen = |(name, body): &(Node, Node)| {
                    let body =
                        if name.text() == environment { expander.expand_node(body, false)? } else { body.clone() };
                    Ok((name.clone(), body))
                };
                Node {
                    position: value.position,
                    content: Content::Map(value.entries().iter().map(chosen).collect::<Result<_, _>>()?),
                }
            }
            _ => expander.expand_node(value, false)?,
        };
        entries.push((key.clone(), value));
    }
    Ok(if entries.is_empty() { root.clone() } else { Node { position: root.position, content: Content::Map(entries) } })
}

impl Expander {
    /// Collects `env` and `vars.*`; the environment's vars override the file's.
    pub fn new(root: &Node, environment: Option<&str>) -> Result<Self, Problem> {
        let constants = environment.iter().map(|name| ("env".into(), Content::text((*name).into()))).collect();
        let mut expander = Self { constants, size: ExpandedSize::default(), repeat_count: 1, max_param_bytes: 0 };
        let own = environment.and_then(|name| root.get("environments")?.get(name)?.get("vars"));
        let vars = root.get("vars").into_iter().chain(own).flat_map(Node::entries);
        expander.define_constants("vars", vars.map(|(name, value)| (name, value)))?;
        Ok(expander)
    }

    /// Defines `prefix.name` for each of `values`, which cannot refer to each other.
    fn define_constants<'a>(
        &mut self,
        prefix: &str,
        values: impl Iterator<Item = (&'a Node, &'a Node)>,
    ) -> Result<(), Problem> {
        let expand = |(name, value): (&Node, &Node)| {
            Ok((format!("{prefix}.{}", name.text().unwrap_or_default()), self.expand_node(value, false)?.content))
        };
        let constants = values.map(expand).collect::<Result<Vec<_>, Problem>>()?;
        self.constants.extend(constants);
        Ok(())
    }

    fn expand_pipelines(&mut self, node: &Node, rules_files: &mut RulesFiles) -> Result<Node, Problem> {
        let (mut entries, mut names, mut total_steps) = (Vec::new(), HashSet::new(), 0);
        for (name, body) in node.entries() {
            let reject = |limit: String| Problem::at(name.position, build_limit_error(limit));
            let matrix = body.get("matrix").map_or(&[][..], Node::entries);
            if let Some((_, values)) = matrix.iter().find(|(_, values)| values.items().is_empty()) {
                let error = Error::invalid("a matrix needs a list of values");
                return Err(Problem::at(values.position, error.with_fix("write it as `table: [orders, refunds]`")));
            }
            let count = matrix.iter().fold(1_usize, |count, (_, values)| count.saturating_mul(values.items().len()));
            if count > MAX_PIPELINES - entries.len() {
                return Err(reject(format!("{MAX_PIPELINES} pipelines")));
            }
            let steps = body.get("steps").map_or(&[][..], Node::items);
            let step_count: usize =
                steps.iter().map(|step| 1 + step.get("parallel").map_or(0, |branches| branches.items().len())).sum();
            total_steps += count * step_count;
            if step_count > MAX_STEPS {
                return Err(reject(format!("{MAX_STEPS} steps in a pipeline")));
            }
            if total_steps > MAX_TOTAL_STEPS {
                return Err(reject(format!("{MAX_TOTAL_STEPS} steps in a file")));
            }
            let mut body = body.clone();
            for index in 0..count {
                // The last key varies fastest.
                let mut stride = count;
                let combination = matrix.iter().map(|(key, values)| {
                    stride /= values.items().len();
                    (key, values.get_item(index / stride % values.items().len()))
                });
                self.define_constants("matrix", combination)?;
                let (name, mut expanded) = self.expand_pipeline(name, &body)?;
                if let Some(steps) = expanded.get_mut("steps") {
                    rules_files.expand_steps(steps, self)?;
                }
                if !names.insert(name.text().map(String::from)) {
                    let error =
                        Error::invalid(format!("two pipelines are named `{}`", name.text().unwrap_or_default()));
                    return Err(Problem::at(
                        name.position,
                        error.with_fix("use each matrix key in the name, as in \"raw_{{ matrix.table }}\""),
                    ));
                }
                entries.push((name, expanded));
                for (key, _) in matrix {
                    self.constants.remove(&format!("matrix.{}", key.text().unwrap_or_default()));
                }
                // One copy of the matrix is enough to check its types.
                if let Content::Map(entries) = &mut body.content {
                    entries.retain(|(key, _)| key.text() != Some("matrix"));
                }
            }
        }
        Ok(Node { position: node.position, content: Content::Map(entries) })
    }

    fn expand_pipeline(&mut self, name: &Node, body: &Node) -> Result<(Node, Node), Problem> {
        let params = body.get("params").map(|params| self.expand_node(params, false)).transpose()?;
        let defaults = params.iter().flat_map(Node::entries).filter_map(|(_, value)| value.text());
        self.max_param_bytes = defaults.map(str::len).max().unwrap_or(0);
        Ok((self.expand_node(name, false)?, self.expand_node(body, false)?))
    }

    fn expand_node(&mut self, node: &Node, is_sql: bool) -> Result<Node, Problem> {
        let locate = |error| Problem::at(node.position, error);
        self.size.add_values(self.repeat_count, 0).map_err(locate)?;
        let content = match &node.content {
            Content::Null => Content::Null,
            Content::Scalar { text, .. } if text.contains("{{") => self.expand_text(text, is_sql).map_err(locate)?,
            Content::Scalar { text, .. } => {
                self.count_bytes(text.len()).map_err(locate)?;
                node.content.clone()
            }
            Content::List(items) => {
                Content::List(items.iter().map(|item| self.expand_node(item, false)).collect::<Result<_, _>>()?)
            }
            Content::Map(entries) => {
                let item_count = node.get("items").map_or(1, |items| items.items().len().max(1));
                let entry = |(key, value): &(Node, Node)| {
                    let is_sql = key.text().is_some_and(|key| SQL_KEYS.contains(&key));
                    let (key, outer_count) = (self.expand_node(key, false)?, self.repeat_count);
                    if key.text() == Some("check") {
                        self.repeat_count = outer_count.saturating_mul(item_count);
                    }
                    let value = self.expand_node(value, is_sql)?;
                    self.repeat_count = outer_count;
                    Ok((key, value))
                };
                Content::Map(entries.iter().map(entry).collect::<Result<_, _>>()?)
            }
        };
        Ok(Node { position: node.position, content })
    }

    /// Substitutes the constants in `node`, which validation renders `repeat_count` times.
    pub fn expand_repeated(&mut self, node: &Node, repeat_count: usize) -> Result<Node, Problem> {
        let outer_count = std::mem::replace(&mut self.repeat_count, repeat_count);
        let expanded = self.expand_node(node, false);
        self.repeat_count = outer_count;
        expanded
    }

    /// The size of the result so far.
    pub fn size_mut(&mut self) -> &mut ExpandedSize {
        &mut self.size
    }

    /// Counts `byte_count` bytes of text toward the limit.
    pub fn count_bytes(&mut self, byte_count: usize) -> Result<(), Error> {
        self.size.add_values(0, byte_count.saturating_mul(self.repeat_count))
    }

    /// Substitutes the constants in `text`. Placeholders for run-time values are left unchanged.
    pub fn expand_text(&mut self, text: &str, is_sql: bool) -> Result<Content, Error> {
        self.count_bytes(text.len())?;
        let mut filled = String::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once("}}") {
            match before.rsplit_once("{{").map(|(before, name)| (before, name.trim())) {
                Some((before, name)) if name == "env" || name.starts_with("vars.") || name.starts_with("matrix.") => {
                    let (constant, value) = self.find_constant(name, is_sql)?;
                    let byte_count = value.len();
                    let whole = (filled.is_empty() && before.is_empty() && after.is_empty()).then(|| constant.clone());
                    filled.extend([before, value]);
                    self.count_bytes(byte_count)?;
                    if let Some(constant) = whole {
                        return Ok(constant);
                    }
                }
                slot => {
                    if slot.is_some_and(|(_, name)| name.starts_with("params.")) {
                        self.count_bytes(self.max_param_bytes)?;
                    }
                    filled.extend([before, "}}"]);
                }
            }
            rest = after;
        }
        Ok(Content::text(filled + rest))
    }

    /// The scalar constant `name`, and its text.
    fn find_constant(&self, name: &str, is_sql: bool) -> Result<(&Content, &str), Error> {
        let Some(constant @ Content::Scalar { text: value, .. }) = self.constants.get(name) else {
            let known: Vec<&String> = self.constants.keys().collect();
            let fix = if known.is_empty() {
                "declare it under `vars`, `matrix` or `environments`".into()
            } else {
                suggest_name(name, &known)
            };
            return Err(Error::invalid(format!("`{name}` has no value")).with_fix(fix));
        };
        if is_sql && (value.contains(['\'', '"', '`', '\\', ';']) || value.contains("--") || value.contains("/*")) {
            return Err(Error::invalid(format!(
                "`{name}` holds a quote, `\\`, `;` or comment mark, which would change this SQL"
            ))
            .with_fix("pass it through `params`, whose values become literals"));
        }
        Ok((constant, value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand_yaml(text: &str, environment: Option<&str>) -> Result<Node, String> {
        expand_document(&Node::parse(text).unwrap(), environment, &mut RulesFiles::new("".as_ref()))
            .map_err(|problem| problem.error.message)
    }

    #[test]
    fn environment_vars_override_file_vars_and_run_values_remain() {
        let text =
            "vars: { a: x }\nenvironments: { prod: { vars: { a: y } } }\nto: '{{ env }}/{{ vars.a }}/{{ date }}'";
        assert_eq!(expand_yaml(text, Some("prod")).unwrap().get_or_self("to").text(), Some("prod/y/{{ date }}"));
    }

    #[test]
    fn matrix_expands_to_the_cartesian_product() {
        let root =
            expand_yaml("pipelines: { '{{ matrix.a }}{{ matrix.b }}': { matrix: { a: [x, y], b: [1, 2] } } }", None);
        assert_eq!(root.unwrap().get_or_self("pipelines").list_keys(), ["x1", "x2", "y1", "y2"]);
    }

    #[test]
    fn matrix_must_produce_distinct_names() {
        assert_eq!(
            expand_yaml("pipelines: { p: { matrix: { a: [x, y] } } }", None).unwrap_err(),
            "two pipelines are named `p`"
        );
    }

    #[test]
    fn var_with_a_quote_is_rejected_only_in_sql() {
        let expand =
            |key: &str| expand_yaml(&format!("vars: {{ a: o'clock }}\nstep: {{ {key}: '{{{{ vars.a }}}}' }}"), None);
        assert!(expand("text").is_ok());
        assert!(expand("where").unwrap_err().contains("would change this SQL"));
    }
}
