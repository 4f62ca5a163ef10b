//! The results of `check` for a terminal, a program, a CI system or a pull request.

mod json;
mod junit;
mod markdown;
mod text;

use lakegate_core::truncate_text;

pub use self::{
    json::build_json,
    junit::format_junit,
    markdown::format_markdown,
    text::{format_measures, format_text},
};
use super::result::SampleRow;

const MAX_CELL_CHARS: usize = 80;

/// The value of `--format`.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum CheckFormat {
    Text,
    Junit,
    Markdown,
}

/// The column names of `rows`, and their values as short JSON text.
fn tabulate_samples(rows: &[SampleRow]) -> (Vec<String>, Vec<Vec<String>>) {
    let names: indexmap::IndexSet<&String> = rows.iter().flat_map(SampleRow::keys).collect();
    let format_cell = |text: &str, limit| truncate_text(&replace_control_characters(text), limit);
    let format_row = |row: &SampleRow| {
        let format_value = |name: &&String| {
            let limit = if *name == "(file)" { usize::MAX } else { MAX_CELL_CHARS };
            format_cell(row.get(*name).map_or("null", |value| value.get()), limit)
        };
        names.iter().map(format_value).collect()
    };
    (names.iter().map(|name| format_cell(name, MAX_CELL_CHARS)).collect(), rows.iter().map(format_row).collect())
}

/// A terminal would obey them, and XML cannot hold most of them.
fn replace_control_characters(text: &str) -> String {
    text.replace(
        |c: char| (c.is_control() && !c.is_ascii_whitespace()) || matches!(c, '\u{c}' | '\u{fffe}' | '\u{ffff}'),
        "\u{fffd}",
    )
}

#[cfg(test)]
mod tests {
    use lakegate_core::Error;
    use serde_json::json;

    use super::*;
    use crate::check::result::{CheckResult, Evidence, Findings, parse_sample};

    fn build_results() -> Vec<CheckResult> {
        let build_rule = |name, verdict| json!({"name": name, "measure": "nulls", "value": 2, "of": 4, "verdict": verdict, "bounds": "max 0"});
        let rules = [build_rule("ok", "pass"), build_rule("a|<b>@c\u{1}", "fail"), build_rule("soft", "warn")];
        let mut findings =
            Findings::new(serde_json::from_value(json!({"verdict": "fail", "rows": 4, "rules": rules})).unwrap());
        findings.evidence[1] = Evidence {
            samples: parse_sample(Ok(br#"{"id": 12345678901234567890.10, "note": "`x`|y"}"#.to_vec())),
            sql: Some("SELECT * FROM ```t``` WHERE a < 1".into()),
        };
        let empty =
            Findings::new(serde_json::from_value(json!({"verdict": "no_data", "rows": 0, "rules": []})).unwrap());
        [Ok(findings), Ok(empty), Err(Error::invalid("no <table>"))]
            .into_iter()
            .enumerate()
            .map(|(index, findings)| CheckResult { subject: "t".into(), step: Some(format!("s{index}")), findings })
            .collect()
    }

    fn assert_contains(text: &str, expected: &[&str]) {
        expected.iter().for_each(|part| assert!(text.contains(part), "no {part} in\n{text}"));
    }

    #[test]
    fn junit_counts_breaches_empty_scopes_and_errors() {
        let xml = format_junit(&build_results()).unwrap();
        assert_contains(
            &xml,
            &[r#"tests="5" failures="2" errors="1""#, "a|&lt;b&gt;@c\u{fffd}", "a &lt; 1", "no &lt;table&gt;"],
        );
    }

    #[test]
    fn markdown_keeps_names_and_values_as_text() {
        let markdown = format_markdown(&build_results());
        assert_contains(
            &markdown,
            &["` a\\|<b>@c\u{fffd} `", "`` \"`x`\\|y\" ``", "\n````sql\nSELECT", "no rows in scope"],
        );
    }

    #[test]
    fn samples_keep_every_digit_and_can_be_left_out() {
        let results = build_results();
        assert_contains(
            &serde_json::to_string(&build_json(&results)).unwrap(),
            &["12345678901234567890.10", r#"{"verdict":"error""#],
        );
        assert_contains(&format_text(&results, true), &["12345678901234567890.10", "WHERE a < 1"]);
        assert!(!format_text(&results, false).contains("1234567890"));
    }
}
