//! Rejects pipelines that are each valid alone, and lose or mix rows together.

use lakegate_core::template::{Piece, Template};
use lakegate_sql::Dialect;

use super::{Diagnostics, steps::build_sample_values};

use crate::{
    deployment::{Action, Deployment, LoadAction, Pipeline, Step, TargetName, add_table_values},
    file::{Connection, NewRows},
    node::Node,
};

/// Rejects `delete_rows` if another pipeline names the same table. The first poll finds other names for its rows.
pub(super) fn check_other_readers(
    diagnostics: &mut Diagnostics,
    deployment: &Deployment,
    pipeline: &Pipeline,
    node: &Node,
) {
    let identify = |source: &NewRows| {
        let Connection::Postgres(connection) = deployment.connections.get(&source.connection)? else { return None };
        let table = Dialect::Postgres.quote_table(&source.table).ok()?;
        Some((
            &connection.secret,
            &connection.host,
            &connection.database,
            table.trim_start_matches("\"public\".").to_owned(),
        ))
    };
    let Some(own) = pipeline.new_rows().and_then(identify) else { return };
    let mut others = deployment.pipelines.values().filter(|other| other.name() != pipeline.name());
    if let Some(other) = others.find(|other| other.new_rows().and_then(identify).as_ref() == Some(&own)) {
        let message = format!(
            "`delete_rows` removes rows that the pipeline `{}` also reads, so it would miss them",
            other.name()
        );
        let fix = "move the steps of both into one pipeline, or remove `delete_rows`";
        diagnostics.require_that(false, node, message, fix);
    }
}

/// Rejects an `archive` or a `land` of changes whose `to` an earlier `changes` pipeline has too.
pub(super) fn check_shared_change_target(
    diagnostics: &mut Diagnostics,
    deployment: &Deployment,
    pipeline: &Pipeline,
    action: &Action,
    node: &Node,
) {
    let Some(own) = identify_change_target(pipeline, action) else { return };
    let has_same_target = |other: &&Pipeline| {
        other.list_leaves().iter().any(|step| identify_change_target(other, &step.action).as_ref() == Some(&own))
    };
    let mut earlier = deployment.pipelines.values().take_while(|other| other.name() != pipeline.name());
    if let Some(other) = earlier.find(has_same_target) {
        let message = format!(
            "the `changes` pipeline `{}` writes here too. Each numbers its batches from 1, so a table of both could not be replayed",
            other.name()
        );
        diagnostics.require_that(false, node, message, "give each pipeline its own `to`");
    }
}

/// The connection and the directory to which `action` copies a batch of changes, with the defaults of parameters.
fn identify_change_target<'a>(pipeline: &Pipeline, action: &'a Action) -> Option<(Option<&'a str>, String)> {
    let copies_changes = pipeline.changes().is_some() && action.is_delivery() && !action.has_quarantine();
    let target = action.file_target().filter(|_| copies_changes)?;
    let values = add_table_values(&build_sample_values(pipeline).ok()?, "{schema}", "{table}");
    let directory = target.to.render(&values).unwrap_or_else(|_| normalize_prefix(target.to));
    Some((target.connection, directory.trim_end_matches('/').into()))
}

/// Rejects a quarantine whose files a reader of an `archive` or a `save` would also find.
pub(super) fn check_quarantine_prefix(
    diagnostics: &mut Diagnostics,
    deployment: &Deployment,
    to: &Template,
    node: &Node,
) {
    let own = normalize_prefix(to);
    let contains_quarantine = |step: &&Step| {
        let target =
            step.action.file_target().filter(|target| target.connection.is_none() && !step.action.has_quarantine());
        target.is_some_and(|target| own.starts_with(&find_reader_prefix(target.to)))
    };
    for pipeline in deployment.pipelines.values() {
        if let Some(step) = pipeline.list_leaves().into_iter().find(contains_quarantine) {
            let message = format!(
                "this quarantine is inside the prefix of `{}` in `{}`, whose readers would get the bad rows",
                step.id,
                pipeline.name()
            );
            return diagnostics.require_that(
                false,
                node,
                message,
                "give it a prefix beside that one, such as s3://bucket/rejected/ for s3://bucket/raw/",
            );
        }
    }
}

/// Rejects a catalog's `location` that contains the files of a step, or that their readers would also find.
pub(super) fn check_catalog_location(
    diagnostics: &mut Diagnostics,
    deployment: &Deployment,
    location: &str,
    node: &Node,
) {
    let own = normalize_prefix(&location.into());
    let is_overlapping = |step: &&Step| {
        let target = step.action.file_target().filter(|target| target.connection.is_none());
        let prefix = target.map(|target| find_reader_prefix(target.to));
        prefix.is_some_and(|prefix| own.starts_with(&prefix) || prefix.starts_with(&own))
    };
    for pipeline in deployment.pipelines.values() {
        if let Some(step) = pipeline.list_leaves().into_iter().find(is_overlapping) {
            let message = format!(
                "`location` overlaps the prefix of `{}` in `{}`, so readers and table maintenance would mix their files",
                step.id,
                pipeline.name()
            );
            let fix = "give it a prefix beside that one, such as s3://bucket/warehouse/ for s3://bucket/raw/";
            return diagnostics.require_that(false, node, message, fix);
        }
    }
}

/// Rejects `load`, a step of `pipeline`, if an earlier `load` of the file can name one of its tables.
pub(super) fn check_other_loads(
    diagnostics: &mut Diagnostics,
    deployment: &Deployment,
    pipeline: &Pipeline,
    load: &LoadAction,
    node: &Node,
) {
    let (catalog_id, pattern) = (deployment.get_catalog_id(load), load.build_target_pattern(pipeline));
    for other_pipeline in deployment.pipelines.values() {
        for (step, other) in other_pipeline.list_loads() {
            if std::ptr::eq(other, load) {
                return;
            }
            let other_pattern = other.build_target_pattern(other_pipeline);
            // A polled table may share a mirror's namespace. If it is also published, the stream ids stop one of them.
            let is_polled_beside_mirror = pipeline.changes().is_some() != other_pipeline.changes().is_some();
            if deployment.get_catalog_id(other) == catalog_id
                && !is_polled_beside_mirror
                && can_name_same_table(&pattern, &other_pattern)
            {
                let message = format!(
                    "this `into` and that of `{}` in `{}` ({other_pattern}) can name one table, and each would overwrite the other's rows",
                    step.id,
                    other_pipeline.name()
                );
                return diagnostics.require_that(false, node, message, "give each `load` its own namespace");
            }
        }
    }
}

fn can_name_same_table(first: &TargetName, second: &TargetName) -> bool {
    first.namespace.len() == second.namespace.len()
        && can_match_same_name(&first.table, &second.table)
        && first.namespace.iter().zip(&second.namespace).all(|(first, second)| can_match_same_name(first, second))
}

/// Whether some name matches both patterns, in which `*` stands for one or more characters.
fn can_match_same_name(first: &str, second: &str) -> bool {
    let get_ends = |pattern| Some((str::split_once(pattern, '*')?.0, str::rsplit_once(pattern, '*')?.1));
    let is_match = |pattern: &str, name| {
        let pattern = regex::escape(pattern).replace(r"\*", ".+");
        regex::Regex::new(&format!("^{pattern}$")).is_ok_and(|pattern| pattern.is_match(name))
    };
    match (get_ends(first), get_ends(second)) {
        (None, None) => first == second,
        (Some(_), None) => is_match(first, second),
        (None, Some(_)) => is_match(second, first),
        (Some(first), Some(second)) => {
            (first.0.starts_with(second.0) || second.0.starts_with(first.0))
                && (first.1.ends_with(second.1) || second.1.ends_with(first.1))
        }
    }
}

/// `to` with one format for each placeholder and a trailing slash.
pub(crate) fn normalize_prefix(to: &Template) -> String {
    let format_piece = |piece: Piece| match piece {
        Piece::Text(text) => text.to_owned(),
        Piece::Slot(slot) => format!("{{{}|{}}}", slot.name, slot.format.unwrap_or_default().replace('/', "|")),
    };
    let path: String = to.parse_pieces().unwrap_or_default().into_iter().map(format_piece).collect();
    format!("{}/", path.trim_end_matches('/'))
}

/// The prefix that holds the files of all runs: `to` without trailing directories named by the time or the table.
fn find_reader_prefix(to: &Template) -> String {
    let mut prefix = normalize_prefix(to);
    while let Some((parent, last)) = prefix.trim_end_matches('/').rsplit_once('/')
        && (last.starts_with("{table.") || ["{date|", "{period.", "{run."].iter().any(|value| last.contains(value)))
    {
        prefix = format!("{parent}/");
    }
    prefix
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::*;

    #[test]
    fn two_changes_pipelines_cannot_share_a_directory() {
        let load = |first: &str, second: &str| {
            let [first, second] =
                [first, second].map(|to| format_changes_pipeline(&format!("[archive: {{ to: '{to}' }}]")));
            load_deployment(&format!(
                "{HEAD}{first}    params: {{ site: eu }}\n  q:\n{second}    params: {{ site: us }}\n"
            ))
        };
        let error = load("s3://lake/{{ table.name }}/", "s3://lake/{{table.name}}").unwrap_err().to_string();
        assert_contains(&error, &["`p` writes here too", "its own `to`"]);
        assert_eq!(error.matches("f.yaml:").count(), 1, "{error}");
        load("s3://lake/p/{{ table.name }}", "s3://lake/q/{{ table.name }}").unwrap();
        load("s3://lake/{{ params.site }}/{{ table.name }}", "s3://lake/{{ params.site }}/{{ table.name }}").unwrap();
    }

    #[test]
    fn patterns_intersect_only_if_one_name_can_match_both() {
        for (first, second, expected) in [
            ("a", "b", false),
            ("*_orders", "eu_orders", true),
            ("*_orders", "_orders", false),
            ("*", "*_history", true),
            ("eu_*", "*_history", true),
            ("eu_*", "us_*", false),
            ("*_now", "*_*_history", false),
        ] {
            assert_eq!([can_match_same_name(first, second), can_match_same_name(second, first)], [expected; 2]);
        }
    }

    #[test]
    fn reader_prefix_drops_only_trailing_time_directories() {
        assert_eq!(find_reader_prefix(&"s3://lake/raw/{{ date | format('%Y/%m') }}".into()), "s3://lake/raw/");
        assert_eq!(find_reader_prefix(&"s3://lake/{{date}}/raw".into()), "s3://lake/{date|}/raw/");
    }
}
