//! Checks the triggers that read Postgres: `new_rows` and `changes`.

use lakegate_core::{duration::DurationSeconds, value::Values};
use lakegate_sql::{Dialect, SqlWriter, filter::Expression};

use super::Diagnostics;
use crate::{
    file::{Changes, Mask, NewRows, TableSettings, Track, fold_name, is_same_name},
    node::Node,
};

/// Postgres truncates a longer name.
const MAX_NAME_BYTES: usize = 63;

/// The settings that both triggers have.
struct PollSettings<'a> {
    interval: DurationSeconds,
    min_rows: Option<u64>,
    max_wait: Option<DurationSeconds>,
    slice_mb: Option<u64>,
    mask_secret: Option<&'a str>,
}

pub(super) fn validate_new_rows(diagnostics: &mut Diagnostics, source: &NewRows, deletes_rows: bool, node: &Node) {
    diagnostics.record_result(node.get_or_self("table"), Dialect::Postgres.quote_table(&source.table));
    if let Some(filter) = &source.filter {
        let sql = diagnostics.record_result(
            node.get_or_self("where"),
            SqlWriter::new(Dialect::Postgres, &Values::new()).render_expression(filter),
        );
        if let Some(sql) = sql {
            diagnostics.record_result(
                node.get_or_self("where"),
                Expression::parse(&sql).and_then(|expression| expression.require_row_only()),
            );
        }
    }
    let NewRows { min_rows, max_wait, slice_mb, .. } = *source;
    let polling = PollSettings {
        interval: source.interval(),
        min_rows,
        max_wait,
        slice_mb,
        mask_secret: source.mask_secret.as_deref(),
    };
    validate_poll_settings(diagnostics, &polling, node);
    let settings = TableSettings {
        columns: source.columns.clone(),
        exclude: source.exclude.clone(),
        mask: source.mask.clone(),
        key: source.key.clone(),
        ..TableSettings::default()
    };
    validate_columns(diagnostics, &settings, &polling, node);
    // Unlike that of `changes`, this key may be left out.
    let masked = TableSettings { columns: None, exclude: Vec::new(), ..settings };
    validate_key(diagnostics, &masked, node.get_or_self("key"));
    for column in source.key.iter().flatten().filter(|_| deletes_rows) {
        diagnostics.require_that(
            source.mask.keys().all(|masked| !can_be_same_name(masked, column)),
            node.get_or_self("key"),
            format!("`{column}` is masked, and `delete_rows` needs the values of `key`"),
            "set `key` to unmasked columns, or remove `delete_rows`",
        );
    }
    diagnostics.require_that(
        !source.allow_repeats || source.track == Track::Xmin,
        node.get_or_self("allow_repeats"),
        "a tracking column never repeats rows",
        "remove this key",
    );
}

pub(super) fn validate_changes(diagnostics: &mut Diagnostics, source: &Changes, node: &Node) {
    let publication = &source.publication;
    diagnostics.require_that(
        (1..=MAX_NAME_BYTES).contains(&publication.len())
            && !publication.contains(|c: char| c == ',' || c.is_control()),
        node.get_or_self("publication"),
        "`publication` is not the name of one publication",
        format!("use 1 to {MAX_NAME_BYTES} bytes, without commas or control characters"),
    );
    let Changes { min_rows, max_wait, slice_mb, .. } = *source;
    let mask_secret = source.mask_secret.as_deref();
    let polling = PollSettings { interval: source.interval(), min_rows, max_wait, slice_mb, mask_secret };
    validate_poll_settings(diagnostics, &polling, node);
    let tables = node.get_or_self("tables");
    for (index, (table, settings)) in source.tables.iter().enumerate() {
        diagnostics.record_result(tables.get_key(table), Dialect::Postgres.quote_table(table));
        if let Some(earlier) = source.tables.keys().take(index).find(|earlier| can_name_same_table(earlier, table)) {
            diagnostics.require_that(
                false,
                tables.get_key(table),
                format!("`{earlier}` and `{table}` can name the same table"),
                "merge the two entries, or give each its schema",
            );
        }
        validate_columns(diagnostics, settings, &polling, tables.get_or_self(table));
        validate_key(diagnostics, settings, tables.get_or_self(table).get_or_self("key"));
    }
}

fn validate_poll_settings(diagnostics: &mut Diagnostics, settings: &PollSettings, node: &Node) {
    if let Some(secret) = settings.mask_secret {
        diagnostics.validate_secret_name(node, "mask_secret", secret);
    }
    validate_interval(diagnostics, settings.interval, node);
    let mut require =
        |holds, key, message: &str, fix: &str| diagnostics.require_that(holds, node.get_or_self(key), message, fix);
    require(
        settings.min_rows.is_none() || settings.max_wait.is_some(),
        "min_rows",
        "without `max_wait`, the last rows could wait for ever",
        "add `max_wait: 15m`",
    );
    require(
        settings.max_wait.is_none() || settings.min_rows.is_some(),
        "max_wait",
        "`max_wait` does nothing without `min_rows`",
        "add it, or remove this key",
    );
    require(
        settings.slice_mb.is_none_or(|size| (1..=65_536).contains(&size)),
        "slice_mb",
        "`slice_mb` is out of range",
        "use 1 to 65536",
    );
}

fn validate_columns(diagnostics: &mut Diagnostics, settings: &TableSettings, polling: &PollSettings, node: &Node) {
    let mut require =
        |holds, key, message: &str, fix: &str| diagnostics.require_that(holds, node.get_or_self(key), message, fix);
    require(
        settings.columns.is_none() || settings.exclude.is_empty(),
        "exclude",
        "`columns` and `exclude` cannot be combined",
        "keep one",
    );
    let fix = "name some, or remove the key";
    require(settings.columns.as_ref().is_none_or(|columns| !columns.is_empty()), "columns", "`columns` is empty", fix);
    let fix = "name its columns, or remove it";
    require(settings.key.as_ref().is_none_or(|key| !key.is_empty()), "key", "`key` is empty", fix);
    for (index, (column, mask)) in settings.mask.iter().enumerate() {
        let node = node.get_or_self("mask").get_key(column);
        diagnostics.require_that(
            *mask != Mask::Hash || polling.mask_secret.is_some(),
            node,
            format!("the `hash` mask of `{column}` has no key"),
            "store a random text in Secrets Manager, and set the trigger's `mask_secret` to its name",
        );
        if let Some(key) = find_omitting_key(settings, column) {
            let message = format!("`{column}` has a mask, but `{key}` leaves it out");
            diagnostics.require_that(false, node, message, "remove the mask, or deliver the column");
        }
        if let Some(earlier) = settings.mask.keys().take(index).find(|earlier| can_be_same_name(earlier, column)) {
            let message = format!("`{earlier}` and `{column}` can name the same column");
            diagnostics.require_that(false, node, message, "keep one");
        }
    }
}

/// A change is applied by its key, so a batch must have the key's values.
fn validate_key(diagnostics: &mut Diagnostics, settings: &TableSettings, node: &Node) {
    for (index, column) in settings.key.iter().flatten().enumerate() {
        let is_redacted =
            settings.mask.iter().any(|(masked, mask)| *mask == Mask::Redact && can_be_same_name(masked, column));
        if let Some(key) = find_omitting_key(settings, column).or(is_redacted.then_some("redact")) {
            diagnostics.require_that(
                false,
                node.get_item(index),
                format!("`{column}` is in `key`, but `{key}` removes its values"),
                "deliver the column, with `hash` as its mask if it is private",
            );
        }
    }
}

/// The setting that keeps `column` out of batches.
fn find_omitting_key(settings: &TableSettings, column: &str) -> Option<&'static str> {
    let is_listed = |names: &[String]| names.iter().any(|name| can_be_same_name(name, column));
    let is_unlisted = settings.columns.as_deref().is_some_and(|columns| !is_listed(columns));
    is_listed(&settings.exclude).then_some("exclude").or(is_unlisted.then_some("columns"))
}

/// Whether some name in Postgres matches both.
fn can_be_same_name(left: &str, right: &str) -> bool {
    is_same_name(left, right) || is_same_name(left, &fold_name(right))
}

/// Validates the key `every` of `node`.
pub(super) fn validate_interval(diagnostics: &mut Diagnostics, interval: DurationSeconds, node: &Node) {
    let is_valid = (60..=86_400).contains(&interval.0) && interval.0 % 60 == 0;
    let fix = "use whole minutes from 1m to 24h";
    diagnostics.require_that(is_valid, node.get_or_self("every"), "schedules fire on whole minutes", fix);
}

/// A name without a schema matches that table of every schema.
fn can_name_same_table(left: &str, right: &str) -> bool {
    let has_table =
        |qualified: &str, table| qualified.split_once('.').is_some_and(|(_, name)| can_be_same_name(name, table));
    can_be_same_name(left, right) || has_table(left, right) || has_table(right, left)
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    fn format_changes_pipeline(keys: &str, steps: &str) -> String {
        let publication = if keys.contains("publication") { "" } else { "publication: all_tables," };
        format!(
            "    trigger: {{ changes: {{ connection: db, {publication} {keys} }} }}
    steps: [{steps}]\n"
        )
    }

    const ARCHIVE: &str = "archive: { to: 's3://lake/{{ table.name }}' }";
    const NOTIFY: &str = "notify: { to: slack, text: hi }";

    #[test]
    fn each_invalid_setting_of_changes_is_reported_once() {
        for (keys, expected) in [
            ("every: 90s", "whole minutes"),
            ("min_rows: 10", "without `max_wait`"),
            ("max_wait: 5m", "without `min_rows`"),
            ("slice_mb: 0", "`slice_mb` is out of range"),
            ("publication: ''", "one publication"),
            ("publication: 'a, b'", "one publication"),
            (&format!("publication: {}", "é".repeat(32)), "63 bytes"),
            ("mask_secret: 'marked value'", "`mask_secret` must be the name or ARN"),
            ("tables: { t: { mask: { email: hash } } }", "`hash` mask of `email` has no key"),
            ("tables: { t: { columns: [a], exclude: [b] } }", "cannot be combined"),
            ("tables: { t: { columns: [] } }", "`columns` is empty"),
            ("tables: { t: { key: [] } }", "`key` is empty"),
            ("tables: { t: { exclude: [Email], mask: { email: redact } } }", "`exclude` leaves it out"),
            ("tables: { t: { columns: [id], mask: { email: redact } } }", "`columns` leaves it out"),
            ("mask_secret: s, tables: { t: { mask: { email: redact, EMAIL: hash } } }", "same column"),
            ("tables: { t: { key: [id], exclude: [id] } }", "`exclude` removes its values"),
            ("tables: { t: { key: [id], columns: [a] } }", "`columns` removes its values"),
            ("tables: { t: { key: [a, id], mask: { id: redact } } }", "`redact` removes its values"),
            ("tables: { t: {}, public.T: {} }", "`t` and `public.T` can name the same table"),
            (r#"tables: { '"s"."t"': {}, s.t: {} }"#, "same table"),
        ] {
            let result = compile_pipeline(&format_changes_pipeline(keys, NOTIFY));
            let error = result.err().unwrap_or_else(|| panic!("`{keys}` was accepted")).to_string();
            assert_contains(&error, &["f.yaml:8", expected]);
            assert_eq!(error.matches("f.yaml:").count(), 1, "{error}");
            assert!(!error.contains("marked"), "{error}");
        }
    }

    #[test]
    fn distinct_tables_and_a_hashed_key_are_valid() {
        for keys in [
            r#"tables: { a.t: {}, b.t: {}, 'a."T"': {}, u: {} }"#,
            "mask_secret: shop/key, tables: { t: { key: [email], exclude: [password], mask: { email: hash } } }",
            "every: 1m, start: now, min_rows: 10, max_wait: 5m, slice_mb: 16",
        ] {
            compile_pipeline(&format_changes_pipeline(keys, NOTIFY)).unwrap();
        }
    }

    fn compile_new_rows(keys: &str) -> lakegate_core::Result<crate::deployment::Pipeline> {
        let pipeline = format_batch_pipeline("[archive: { to: s3://lake }, delete_rows: {}]");
        compile_pipeline(&pipeline.replace("table: t", &format!("table: t, {keys}")))
    }

    #[test]
    fn contradictory_or_incomplete_masks_of_new_rows_are_rejected() {
        for (keys, expected) in [
            ("mask: { a: hash }", "`hash` mask of `a` has no key"),
            ("mask_secret: 'my key', mask: { a: hash }", "`mask_secret` must be the name or ARN"),
            ("exclude: [a], mask: { a: redact }", "`exclude` leaves it out"),
            ("key: [a], mask: { a: redact }", "`redact` removes its values"),
            ("key: [a], mask_secret: s, mask: { a: hash }", "`delete_rows` needs the values of `key`"),
        ] {
            assert_contains(compile_new_rows(keys).unwrap_err(), &[expected]);
        }
    }

    #[test]
    fn a_mask_of_new_rows_holds_new_columns_and_matches_a_folded_name_unless_that_is_another_column() {
        let pipeline = compile_new_rows("mask: { Phone: redact }").unwrap();
        let source = pipeline.new_rows().unwrap();
        assert!(source.holds_new_columns());
        assert_eq!([false, true].map(|is_column| source.find_mask("phone", |_| is_column).is_some()), [true, false]);
    }

    #[test]
    fn delete_rows_is_rejected_with_changes() {
        let error =
            compile_pipeline(&format_changes_pipeline("", &format!("{ARCHIVE}, delete_rows: {{}}"))).unwrap_err();
        assert_contains(error, &["f.yaml:9", "`delete_rows` cannot follow a `changes` trigger"]);
    }
}
