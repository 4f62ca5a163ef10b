//! Reads a Great Expectations suite, in the format of version 0 or 1.

mod expectations;
mod row_condition;

use lakegate_config::node::Node;
use lakegate_core::{Error, Result};
use lakegate_sql::Dialect;

use self::expectations::Expectation;
use crate::{
    fields::{Fields, build_value_error, get_items, get_text},
    keys::report_unknown_keys,
    model::{Check, Source, Translation, format_check_name},
    scalar::Syntax,
};

const SUITE_KEYS: &str = "expectations name expectation_suite_name id ge_cloud_id meta notes data_asset_type \
    data_asset_name evaluation_parameters suite_parameters execution_engine_type";
/// These are valid both in `kwargs` and beside it.
const REPORTING_KEYS: [&str; 11] = [
    "id",
    "ge_cloud_id",
    "meta",
    "notes",
    "description",
    "rendered_content",
    "expectation_context",
    "result_format",
    "include_config",
    "catch_exceptions",
    "batch_id",
];

/// Whether `root` has a list of expectations.
pub fn is_suite(root: &Node) -> bool {
    root.get("expectations").is_some()
}

/// Reads the suite. It names no table, so it stands for `table`.
pub fn read_suite(root: &Node, table: Option<&str>, dialect: Dialect) -> Source {
    let name = table.or(get_text(root, "name")).or(get_text(root, "expectation_suite_name")).unwrap_or("suite");
    let version = root.get("meta").and_then(|meta| get_text(meta, "great_expectations_version"));
    let read_expectation = |node: &Node| {
        let kind = get_text(node, "type").or(get_text(node, "expectation_type")).unwrap_or("expectation");
        let kwargs = node.get_or_self("kwargs");
        let description = get_text(node, "description").or(get_text(kwargs, "description"));
        let own_name = node.get("meta").and_then(|meta| get_text(meta, "name")).or(description);
        let name = own_name.map_or_else(|| format_check_name(kind, get_text(kwargs, "column")), String::from);
        Check::new(node, name, translate_expectation(node, version, dialect)).with_description(description)
    };
    let mut source = Source::new("Great Expectations");
    source.add_checks(name, get_items(root, "expectations").iter().map(read_expectation));
    source.file_checks = report_unknown_keys(root, "a suite", SUITE_KEYS);
    source
}

/// Translates one mapping with `type` and `kwargs`, as GX `version` runs it, or else the latest.
pub fn translate_expectation(node: &Node, version: Option<&str>, dialect: Dialect) -> Result<Translation> {
    let mut fields = Fields::from_node(node, Syntax::Plain)?;
    fields.flatten_key("kwargs")?;
    fields.ignore_keys(&REPORTING_KEYS);
    // The example in the ODCS standard has these.
    fields.rename_keys(|key| key.replace("minValue", "min_value").replace("maxValue", "max_value"));
    let kind = fields.take_text("type")?.or(fields.take_text("expectation_type")?);
    let kind = kind.ok_or_else(|| Error::invalid("`type` is missing"))?;
    let is_warning = match fields.take_text("severity")?.map(|text| text.to_lowercase()).as_deref() {
        None | Some("critical") => false,
        Some("warning" | "info") => true,
        Some(severity) => return Err(build_value_error("severity", severity)),
    };
    let filter = row_condition::take_row_condition(&mut fields, dialect)?;
    let numbers: Vec<u32> = version.unwrap_or_default().split('.').map_while(|part| part.parse().ok()).collect();
    let tests_nulls = numbers.is_empty() || numbers[..] >= [1, 25][..];
    let mut expectation = Expectation { fields, dialect, tests_nulls };
    let translation = expectation.translate_kind(&kind)?;
    expectation.fields.reject_unread()?;
    Ok(translation.with_filter(filter.map(|filter| filter.render_sql(dialect))).with_warning(is_warning))
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    #[test]
    fn compound_key_with_a_null_follows_the_version_of_the_suite() {
        let suite = "meta: { great_expectations_version: CHECK }\nexpectations: \
            [{ type: expect_compound_columns_to_be_unique, kwargs: { column_list: [a, b], ignore_row_if: never } }]";
        let cases = "
1.24.1
  duplicates: { columns: [a, b], count: rows }
1.25.0
  duplicates: { columns: [a, b], count: rows, nulls: equal }";
        assert_cases(suite, Postgres, cases);
    }

    #[test]
    fn both_suite_formats_are_read_with_names_and_severity() {
        let import = import_text(
            "{\"expectations\": [\n\t{\"expectation_type\": \"expect_column_to_exist\", \"kwargs\": {\"column\": \"a\"}},\n\t\
            {\"type\": \"expect_column_to_exist\", \"kwargs\": {\"column\": \"a\"}, \"severity\": \"info\", \
            \"description\": \"why\", \"meta\": {\"name\": \"own\"}}]}",
        );
        assert_eq!(list_names(&import), ["expect_column_to_exist(a)", "own"]);
        assert!(import.text.contains("{ columns: { a: any }, severity: warn, name: own, description: why }"));
    }
}
