//! From a pipeline file to a [`Deployment`], or to a list of its problems.

pub mod bound;
mod compile;
mod de;
pub mod deployment;
pub mod difference;
mod expand;
pub mod file;
mod limits;
pub mod marker;
pub mod node;
pub mod period;
pub mod polling;
mod problem;
mod reference;
mod rule_list;
pub mod rules_text;
pub mod schedule;
pub mod task;
#[cfg(test)]
mod test_support;
mod validate;

use std::{io::Read, path::Path};

use lakegate_core::{Error, ErrorKind, Result};
use lakegate_sql::Dialect;
use serde::Deserialize;

pub use crate::limits::MAX_RULES;
pub use crate::reference::{build_json_schema, build_rules_schema, render_reference_page};
pub use crate::validate::validate_params;

use crate::{
    deployment::Deployment,
    file::{File, Rule},
    limits::{ExpandedSize, MAX_FILE_BYTES},
    node::{Content, Node},
    problem::{Problem, Problems, Source},
    rule_list::RulesFiles,
};

/// A pipeline file that is well-formed YAML.
pub struct Document {
    name: String,
    text: String,
    directory: std::path::PathBuf,
    root: Node,
}

impl Document {
    /// Reads and parses the file at `path`.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, read_text(path)?)
    }

    /// `path` names the text in messages, and is where `rules_file`, `sql_file` and `ca_file` are looked for.
    pub fn parse(path: &Path, text: String) -> Result<Self> {
        let name = path.display().to_string();
        let root = Node::parse(&text)
            .map_err(|problem| Problems::from(problem).into_error(&[Source { name: &name, text: &text }]))?;
        Ok(Self { name, text, directory: path.parent().map(Path::to_owned).unwrap_or_default(), root })
    }

    /// The parsed YAML.
    pub fn root(&self) -> &Node {
        &self.root
    }

    /// The names under `environments`.
    pub fn list_environments(&self) -> Vec<String> {
        self.root.get("environments").map(Node::list_keys).unwrap_or_default()
    }

    /// Compiles and validates one environment. `None` is accepted if the file has at most one.
    pub fn compile_deployment(&self, environment: Option<&str>) -> Result<Deployment> {
        let environment = self.select_environment(environment)?;
        let mut rules_files = RulesFiles::new(&self.directory);
        let mut build = || {
            let root = expand::expand_document(&self.root, environment.as_deref(), &mut rules_files)?;
            let file = File::deserialize(&root)?;
            if file.pipelines.is_empty() {
                let error = Error::invalid("there are no pipelines").with_fix("add one, or start from `lakegate init`");
                return Err(Problem::at(root.get_or_self("pipelines").position, error).into());
            }
            compile::compile_deployment(file, environment.clone(), &root, &self.directory)
        };
        build().map_err(|problems: Problems| {
            problems.into_error(&[self.as_source()].into_iter().chain(rules_files.list_sources()).collect::<Vec<_>>())
        })
    }

    /// Like [`Self::compile_deployment`] without the pipelines, which may be missing or invalid. Also gives `timezone`.
    pub fn compile_connections(&self, environment: Option<&str>) -> Result<(Deployment, Option<String>)> {
        let environment = self.select_environment(environment)?;
        let build = || {
            let mut root = self.root.clone();
            if let Content::Map(entries) = &mut root.content {
                entries.retain(|(key, _)| key.text() != Some("pipelines"));
                let build_node = |content| Node { position: self.root.position, content };
                entries.push((build_node(Content::text("pipelines".into())), build_node(Content::Map(Vec::new()))));
            }
            let root = expand::expand_document(&root, environment.as_deref(), &mut RulesFiles::new(&self.directory))?;
            let file = File::deserialize(&root)?;
            let timezone = file.timezone.clone();
            Ok((compile::compile_deployment(file, environment, &root, &self.directory)?, timezone))
        };
        build().map_err(|problems: Problems| problems.into_error(&[self.as_source()]))
    }

    /// The file as a list of rules, for `lakegate check` on files.
    pub fn parse_rules(&self) -> Result<Vec<Rule>> {
        self.parse_rule_list(validate::validate_file_rules)
    }

    /// The file as a list of rules, for `lakegate check` on a table of `dialect`. Templates have `date` and `period.*`.
    pub fn parse_table_rules(&self, dialect: Dialect) -> Result<Vec<Rule>> {
        self.parse_rule_list(|rules, list| validate::validate_table_rules(rules, list, dialect))
    }

    fn parse_rule_list(&self, validate: impl Fn(&[Rule], &Node) -> Result<(), Problems>) -> Result<Vec<Rule>> {
        let build = || {
            let list = rule_list::select_rule_list(&self.root);
            let items = rule_list::expand_columns(list, &mut ExpandedSize::default(), 1)?;
            let list = Node { position: list.position, content: Content::List(items) };
            let rules = Vec::<Rule>::deserialize(&list)?;
            validate(&rules, &list)?;
            Ok(rules)
        };
        build().map_err(|problems: Problems| problems.into_error(&[self.as_source()]))
    }

    fn as_source(&self) -> Source<'_> {
        Source { name: &self.name, text: &self.text }
    }

    fn select_environment(&self, expected: Option<&str>) -> Result<Option<String>> {
        let known = self.list_environments();
        let fix = if known.is_empty() {
            "leave out --env".into()
        } else {
            format!("pass --env with one of {}", known.join(", "))
        };
        match expected {
            None if known.len() <= 1 => Ok(known.into_iter().next()),
            Some(name) if known.iter().any(|known| known == name) => Ok(Some(name.into())),
            None => Err(Error::invalid(format!("{} has several environments", self.name)).with_fix(fix)),
            Some(name) => Err(Error::invalid(format!("{} has no environment `{name}`", self.name)).with_fix(fix)),
        }
    }
}

fn read_text(path: &Path) -> Result<String> {
    let name = path.display();
    let mut bytes = Vec::new();
    // A pipe or a device has no length to check beforehand.
    std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)).map_err(
        |error| ErrorKind::NotFound.with_message(format!("cannot read {name}: {error}")).with_fix("check the path"),
    )?;
    if bytes.len() > MAX_FILE_BYTES {
        return Err(Error::invalid(format!("{name} is larger than the limit of {} MB", MAX_FILE_BYTES >> 20))
            .with_fix("split it; a pipeline file can also use `matrix`"));
    }
    let text = String::from_utf8(bytes)
        .map_err(|_| Error::invalid(format!("{name} is not UTF-8 text")).with_fix("save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{deployment::Action, test_support::*};

    #[test]
    fn scalars_keep_their_source_text() {
        let deployment = load_deployment(&format!(
            "{HEAD}{}",
            format_check("rules: [allowed: { column: a, values: [NO, 007, 1.10, 1e3, True, é, 0x1F] }]")
        ))
        .unwrap();
        let [Rule::Allowed(rule)] = deployment.pipelines["p"].steps[0].action.rules() else { panic!() };
        assert_eq!(
            rule.values.iter().map(|value| value.0.as_str()).collect::<Vec<_>>(),
            ["NO", "007", "1.10", "1e3", "True", "é", "0x1F"]
        );
    }

    #[test]
    fn environments_vars_and_matrices_expand() {
        let source =
            Document::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/reference.yaml")).unwrap();
        assert_contains(source.compile_deployment(None).unwrap_err(), &["--env", "dev, prod"]);
        let [dev, prod] = ["dev", "prod"].map(|name| source.compile_deployment(Some(name)).unwrap());
        assert!(
            dev.pipelines.values().all(|pipeline| !pipeline.enabled)
                && prod.pipelines.values().all(|pipeline| pipeline.enabled)
        );
        for (deployment, expected) in [(dev, "s3://lake-dev/raw/refunds/"), (prod, "s3://lake/raw/refunds/")] {
            let steps = &deployment.pipelines["raw_refunds"].steps;
            assert!(
                steps.iter().any(|step| matches!(&step.action, Action::Archive(archive) if archive.to.0 == expected))
            );
        }
    }

    #[test]
    fn rule_file_is_a_list_with_or_without_the_rules_key() {
        for text in ["- row_count\n- nulls: { column: a }", "rules: [row_count, nulls: { column: a }]"] {
            let rules = Document::parse(Path::new("r.yaml"), text.into()).unwrap().parse_rules().unwrap();
            assert_eq!(Rule::generate_names(&rules), ["row_count", "nulls(a)"]);
        }
    }

    #[test]
    fn rule_names_include_the_filter_and_are_unique() {
        let text = "- nulls\n- nulls\n- nulls: { where: a  >  1 }\n- duplicates: { columns: [a, b] }";
        let rules = Document::parse(Path::new("r.yaml"), text.into()).unwrap().parse_rules().unwrap();
        assert_eq!(Rule::generate_names(&rules), ["nulls", "nulls #2", "nulls where a > 1", "duplicates(a, b)"]);
    }

    #[test]
    fn generated_rule_names_skip_explicit_ones() {
        let text = "[nulls, nulls: { name: 'nulls #3' }, nulls, nulls, nulls: { name: 'nulls #2' }]";
        let rules = Document::parse(Path::new("r.yaml"), text.into()).unwrap().parse_rules().unwrap();
        assert_eq!(Rule::generate_names(&rules), ["nulls", "nulls #3", "nulls #2", "nulls #4", "nulls #2 #2"]);
    }
}
