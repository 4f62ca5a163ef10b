//! The keys that dbt defines at each level of a properties file.

use lakegate_config::node::Node;

use super::get_setting;
use crate::{
    fields::get_items,
    keys::{find_similar_key, report_keys, report_unknown_keys},
    model::Check,
};

const FILE_KEYS: &str = "version models seeds snapshots sources tests data_tests unit_tests analyses macros exposures \
    metrics semantic_models saved_queries groups functions anchors";
const COMMON_KEYS: &str = "name description meta tags config docs";
const MODEL_KEYS: &str = "columns tests data_tests constraints contract alias access group versions latest_version \
    deprecation_date time_spine freshness relation semantic_model agg_time_dimension primary_entity derived_semantics metrics";
const SOURCE_KEYS: &str =
    "tables database schema catalog project dataset loader quoting overrides freshness loaded_at_field loaded_at_query";
const TABLE_KEYS: &str =
    "columns tests data_tests constraints identifier quoting external freshness loaded_at_field loaded_at_query";
const COLUMN_KEYS: &str = "tests data_tests constraints data_type quote granularity policy_tags dimension entity \
    column_mask databricks_tags alias expression";
/// The keys of `config` that affect checks. Adapters and packages add others, so only misspellings are reported.
const CONFIG_KEYS: &str = "contract freshness loaded_at_field loaded_at_query alias";
/// These hold checks, and dbt does not read them under `config`.
const MISPLACED_CONFIG_KEYS: [&str; 4] = ["tests", "data_tests", "constraints", "columns"];

/// The unknown keys of the file and of its sources.
pub fn report_file_keys(root: &Node) -> Vec<Check> {
    let mut checks = report_unknown_keys(root, "a dbt properties file", FILE_KEYS);
    checks.extend(get_items(root, "sources").iter().flat_map(|node| report_level(node, "a dbt source", SOURCE_KEYS)));
    checks
}

/// The unknown keys of a model or a source's table, of its contract and of its columns.
pub fn report_table_keys(table: &Node, is_source: bool) -> Vec<Check> {
    let (level, known) = if is_source { ("a dbt source table", TABLE_KEYS) } else { ("a dbt model", MODEL_KEYS) };
    let mut checks = report_level(table, level, known);
    if let Some(contract) = get_setting(table, "contract") {
        checks.extend(report_unknown_keys(contract, "a dbt contract", "enforced alias_types checksum"));
    }
    checks.extend(get_items(table, "columns").iter().flat_map(|node| report_level(node, "a dbt column", COLUMN_KEYS)));
    checks
}

fn report_level(node: &Node, level: &str, known: &str) -> Vec<Check> {
    let mut checks = report_unknown_keys(node, level, &format!("{COMMON_KEYS} {known}"));
    if let Some(config) = node.get("config") {
        checks.extend(report_keys(config, "`config`", CONFIG_KEYS, |key| {
            MISPLACED_CONFIG_KEYS.contains(&key) || find_similar_key(key, CONFIG_KEYS.split(' ')).is_some()
        }));
    }
    checks
}
