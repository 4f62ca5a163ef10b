use lakegate_core::{Result, to_json};
use lakegate_sql::Dialect;

use crate::{
    Document,
    deployment::{Deployment, Step},
    file::Rule,
    test_support::*,
};

const TABLE: &str = "connection: db, table: t";

/// Compiles the pipeline file `text` in a directory that has `files`.
fn compile_with_files(text: &str, files: &[(&str, &str)]) -> Result<Deployment> {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in files {
        std::fs::write(directory.path().join(name), text).unwrap();
    }
    Document::parse(&directory.path().join("f.yaml"), text.into())?.compile_deployment(None)
}

/// Compiles `step`, which is on line 8, beside the rules file `r.yaml`.
fn compile_step(step: &str, rules_text: &str) -> Result<Step> {
    let deployment = compile_with_files(&format!("{HEAD}    steps: [{step}]"), &[("r.yaml", rules_text)])?;
    Ok(deployment.pipelines["p"].list_leaves()[0].clone())
}

fn parse_document(text: &str) -> Document {
    Document::parse("r.yaml".as_ref(), text.into()).unwrap()
}

#[test]
fn rules_file_compiles_like_inline_rules_in_every_step() {
    let rules = "[nulls: { columns: [a, b] }, row_count: { min: 1, where: 'day = {{ date }}' }]";
    for step in [
        format!("check: {{ {TABLE}, RULES }}"),
        format!("ready: {{ {TABLE}, RULES }}"),
        format!("for_each: {{ items: [a, b], check: {{ {TABLE}, RULES }} }}"),
        format!("parallel: [check: {{ {TABLE}, RULES }}]"),
    ] {
        let inline = compile_step(&step.replace("RULES", &format!("rules: {rules}")), "").unwrap();
        assert_eq!(inline.action.rules().len(), 3);
        for text in [rules.to_owned(), format!("rules: {rules}")] {
            let from_file = compile_step(&step.replace("RULES", "rules_file: r.yaml"), &text).unwrap();
            assert_eq!(to_json(&from_file), to_json(&inline));
        }
    }
}

#[test]
fn inline_rules_follow_those_of_the_file() {
    let step = compile_step(&format!("check: {{ {TABLE}, rules: [row_count], rules_file: r.yaml }}"), "- nulls");
    assert_eq!(Rule::generate_names(step.unwrap().action.rules()), ["nulls", "row_count"]);
}

#[test]
fn constants_apply_to_the_path_and_the_content() {
    let text = HEAD.replace("  p:", "  'p_{{ matrix.t }}':")
        + "    matrix: { t: [a, b] }\n    steps: [check: { connection: db, table: t, rules_file: '{{ matrix.t }}.yaml' }]\n"
        + "vars: { key: id }";
    let files =
        [("a.yaml", "- nulls: { column: '{{ vars.key }}' }"), ("b.yaml", "- nulls: { column: '{{ matrix.t }}' }")];
    let deployment = compile_with_files(&text, &files).unwrap();
    let names = ["p_a", "p_b"].map(|name| Rule::generate_names(deployment.pipelines[name].steps[0].action.rules()));
    assert_eq!(names, [["nulls(id)"], ["nulls(b)"]]);
}

#[test]
fn errors_of_every_stage_have_the_position_in_the_rules_file() {
    let step = format!("check: {{ {TABLE}, rules_file: r.yaml, rules: [nulls] }}");
    for (line, expected) in [
        ("- nulls: { column: a, column: b }", "r.yaml:2:23: this is not valid YAML"),
        ("- nulls: { column: '{{ vars.x }}' }", "r.yaml:2:20: `vars.x` has no value"),
        ("- nulls: { colum: a }", "r.yaml:2:12: unknown key `colum`"),
        ("- range", "r.yaml:2:3: the key `column` is missing"),
        ("- nulls: { max: 0.5 }", "r.yaml:2:17: `0.5` cannot be a bound"),
        ("- nulls: { columns: [a, a] }", "r.yaml:2:25: `columns` has `a` twice"),
    ] {
        let error = compile_step(&step, &format!("- nulls: {{ columns: [x, y] }}\n{line}")).unwrap_err();
        assert_contains(error, &[expected, &format!("| {line}")]);
    }
    assert_contains(compile_step(&step, "[]").unwrap_err(), &["r.yaml:1:1: this rules file has no rules"]);
    assert_contains(compile_step(&step, "# Nothing yet.\n").unwrap_err(), &["r.yaml:", "has no rules"]);
}

#[test]
fn errors_in_both_files_are_reported_together() {
    let step = format!("check: {{ {TABLE}, rules_file: r.yaml, rules: [nulls: {{ max: x }}] }}");
    let message = compile_step(&step, "- nulls: { max: y }").unwrap_err().message;
    assert!(message.find("f.yaml:8:").unwrap() < message.find("r.yaml:1:17").unwrap(), "{message}");
}

#[test]
fn invalid_path_is_reported_in_the_pipeline_file() {
    for (path, expected) in [
        ("missing.yaml", "cannot read"),
        ("'{{ date }}.yaml'", "cannot depend on a run"),
        ("[r.yaml]", "the path of one rules file"),
    ] {
        let error = compile_step(&format!("check: {{ {TABLE}, rules_file: {path} }}"), "- nulls").unwrap_err();
        assert_contains(error, &["f.yaml:8:60", expected]);
    }
}

#[test]
fn columns_equal_one_rule_per_column() {
    for (measure, keys) in [
        ("nulls", "max: 1"),
        ("range", "from: 0"),
        ("allowed", "values: [x]"),
        ("pattern", "regex: x"),
        ("freshness", "max: 1h"),
    ] {
        let parse = |text: String| to_json(&parse_document(&text).parse_rules().unwrap());
        assert_eq!(
            parse(format!("- {measure}: {{ columns: [a, b], name: n, {keys} }}")),
            parse(
                ["a", "b"].map(|name| format!("- {measure}: {{ column: {name}, name: n({name}), {keys} }}")).join("\n")
            )
        );
    }
}

#[test]
fn invalid_rule_is_reported_once_at_its_line() {
    for (rule, expected) in [
        ("nulls: { columns: [] }", "`columns` has 0 names"),
        ("nulls: { column: a, columns: [b] }", "cannot be combined"),
        ("nulls: { columns: [[a]] }", "expected a column name"),
        ("nulls: { columns: [a, b], max: x }", "cannot be a bound"),
        ("nulls: { above: 5, below: 5 }", "no value is within `above` and `below`"),
        ("nulls: { min: 5%, below: 5% }", "no value is within `min` and `below`"),
        ("nulls: { min: 6, max: 5 }", "`min` is above `max`"),
        ("nulls: { below: 0% }", "no count is below 0"),
        ("duplicates: { columns: [a], count: key }", "did you mean `keys`"),
        ("orphans: { references: { table: u, column: a } }", "either `column` or `columns`"),
        ("orphans: { column: a, references: { table: u, column: a, columns: [a] } }", "either `column` or `columns`"),
        ("orphans: { columns: [a, b], references: { table: u, column: a } }", "has 2 columns, and `references` has 1"),
    ] {
        let error = parse_document(&format!("- nulls: {{ columns: [x, y] }}\n- {rule}")).parse_rules().unwrap_err();
        assert_contains(&error, &["r.yaml:2:", expected]);
        assert_eq!(error.message.matches("r.yaml:").count(), 1, "{error}");
    }
}

#[test]
fn copies_count_toward_the_limits() {
    let columns = Vec::from_iter(0..200);
    let error = parse_document(&format!("[nulls, nulls: {{ columns: {columns:?} }}]")).parse_rules().unwrap_err();
    assert_contains(error, &["at most 200 rules"]);
    let text = format!("- pattern: {{ columns: {columns:?}, regex: {} }}", "x".repeat(200_000));
    assert_contains(parse_document(&text).parse_rules().unwrap_err(), &["limit of 32 MB"]);
}

#[test]
fn description_is_no_part_of_the_fingerprint() {
    let [plain, described, bounded] = ["", "description: Billing", "below: 1"].map(|keys| {
        compile_step(&format!("check: {{ {TABLE}, rules: [nulls: {{ {keys} }}] }}"), "").unwrap().fingerprint
    });
    assert_eq!(plain, described);
    assert_ne!(plain, bounded);
}

#[test]
fn table_rules_have_the_period_and_usual_but_no_quarantine() {
    let parse = |text| parse_document(text).parse_table_rules(Dialect::Postgres);
    let accepted = "- row_count: { where: 'a = {{ date }} and b < {{ period.end }}', usual: { within: 5% } }";
    assert_eq!(parse(accepted).unwrap().len(), 1);
    assert_contains(parse("- nulls: { severity: quarantine }").unwrap_err(), &["r.yaml:1:22", "nowhere to go"]);
    assert_contains(parse("- nulls: { where: 'a = {{ run.id }}' }").unwrap_err(), &["no value `run.id`"]);
    assert_contains(parse("- metric: { sql: count(a) / count(*), max: 1 }").unwrap_err(), &["divides integers"]);
}
