//! Checks a pipeline's trigger.

use std::collections::HashSet;

use super::{Diagnostics, source};

use crate::{
    deployment::{Deployment, Pipeline},
    file::{NewObject, Trigger},
    marker::MarkerPattern,
    node::Node,
    problem::suggest_name,
};

pub(super) fn validate_trigger(
    diagnostics: &mut Diagnostics,
    deployment: &Deployment,
    pipeline: &Pipeline,
    node: &Node,
) {
    match &pipeline.trigger {
        None => {}
        Some(Trigger::NewRows(settings)) => {
            let node = node.get_or_self("new_rows");
            diagnostics.resolve_connection(
                deployment,
                node.get_or_self("connection"),
                &settings.connection,
                &["postgres"],
            );
            source::validate_new_rows(diagnostics, settings, pipeline.deletes_rows(), node);
        }
        Some(Trigger::Changes(settings)) => {
            let node = node.get_or_self("changes");
            diagnostics.resolve_connection(
                deployment,
                node.get_or_self("connection"),
                &settings.connection,
                &["postgres"],
            );
            source::validate_changes(diagnostics, settings, node);
        }
        Some(Trigger::Schedule(schedule)) => {
            let node = node.get_or_self("schedule");
            diagnostics.record_result(node.get_or_self("cron"), pipeline.metadata.calendar.build_ticker());
            let fix = "use at most 100, and `lakegate backfill` for more";
            diagnostics.require_that(
                schedule.catch_up.is_none_or(|count| count <= 100),
                node.get_or_self("catch_up"),
                "`catch_up` is too large",
                fix,
            );
        }
        Some(Trigger::After(after)) => {
            validate_after(diagnostics, deployment, pipeline, after.list_members(), node.get_or_self("after"))
        }
        Some(Trigger::NewObject(settings)) => {
            validate_new_object(diagnostics, deployment, settings, node.get_or_self("new_object"))
        }
        Some(Trigger::Event(event)) => {
            let node = node.get_or_self("event");
            diagnostics.require_that(
                !event.pattern.is_empty() && is_event_pattern(&event.pattern),
                node.get_or_self("pattern"),
                "an event pattern needs keys, and a list at the end of each",
                "write it as { source: [aws.s3] }",
            );
            for (name, template) in &event.params {
                let node = node.get_or_self("params").get_or_self(name);
                let names = diagnostics.record_result(node, template.list_names()).unwrap_or_default();
                let fix = "write it as {{ event.detail.x }}";
                diagnostics.require_that(
                    names.iter().all(|name| name.starts_with("event.")),
                    node,
                    "only the event's values are known here",
                    fix,
                );
            }
        }
    }
}

fn is_event_pattern(pattern: &serde_json::Map<String, serde_json::Value>) -> bool {
    pattern.values().all(|value| value.is_array() || value.as_object().is_some_and(is_event_pattern))
}

fn validate_new_object(diagnostics: &mut Diagnostics, deployment: &Deployment, settings: &NewObject, node: &Node) {
    source::validate_interval(diagnostics, settings.interval(), node);
    let parsed = MarkerPattern::parse(&settings.pattern);
    let Some(pattern) = diagnostics.record_result(node.get_or_self("pattern"), parsed) else { return };
    diagnostics.require_that(
        (pattern.bucket.scheme == "gs") == settings.connection.is_some(),
        node,
        "a gs:// pattern needs a gcp connection, and an s3:// one none",
        "add or remove `connection`",
    );
    if let Some(connection) = settings.connection.as_ref().filter(|_| pattern.bucket.scheme == "gs") {
        diagnostics.resolve_connection(deployment, node.get_or_self("connection"), connection, &["gcp"]);
    }
}

fn validate_after(
    diagnostics: &mut Diagnostics,
    deployment: &Deployment,
    pipeline: &Pipeline,
    members: &[String],
    node: &Node,
) {
    diagnostics.require_that(!members.is_empty(), node, "`after` names no pipeline", "name one, or remove the trigger");
    let (mut first, mut names) = (None, HashSet::new());
    for name in members {
        let Some(member) = deployment.pipelines.get(name) else {
            let known: Vec<&String> = deployment.pipelines.keys().collect();
            diagnostics.require_that(false, node, format!("there is no pipeline `{name}`"), suggest_name(name, &known));
            continue;
        };
        diagnostics.require_that(names.insert(name), node, format!("`after` names `{name}` twice"), "remove one");
        let periods = describe_periods(member);
        let (first_name, first_periods) = first.get_or_insert_with(|| (name, periods.clone()));
        diagnostics.require_that(
            periods.eq_ignore_ascii_case(first_periods),
            node,
            format!("`after` cannot match the periods of `{first_name}` ({first_periods}) and `{name}` ({periods})"),
            "give them one `timezone`, and all days or all hours",
        );
    }
    if let Some(cycle) = find_cycle(deployment, pipeline.name()) {
        let message = format!("`after` makes a cycle: {}", cycle.join(" after "));
        diagnostics.require_that(false, node, message, "give one of them another trigger");
    }
}

fn describe_periods(pipeline: &Pipeline) -> String {
    let calendar = &pipeline.metadata.calendar;
    format!("{} in {}", if calendar.covers.is_hourly() { "hours" } else { "days" }, calendar.timezone)
}

/// A path of `after` triggers from `start` to itself.
fn find_cycle<'a>(deployment: &'a Deployment, start: &'a str) -> Option<Vec<&'a str>> {
    let list_members = |name: &str| match deployment.pipelines.get(name).and_then(|pipeline| pipeline.trigger.as_ref())
    {
        Some(Trigger::After(after)) => after.list_members().iter(),
        _ => [].iter(),
    };
    let (mut path, mut visited) = (vec![(start, list_members(start))], HashSet::new());
    while let Some((_, members)) = path.last_mut() {
        match members.next() {
            Some(name) if name == start => return Some(path.iter().map(|(name, _)| *name).chain([start]).collect()),
            Some(name) if visited.insert(name) => path.push((name, list_members(name))),
            Some(_) => {}
            None => drop(path.pop()),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use lakegate_core::{Result, to_json};

    use crate::{deployment::Pipeline, test_support::*};

    const DAILY: &str = "schedule: { cron: 0 6 * * * }";
    const HOURLY_MARKERS: &str = r#"new_object: { pattern: "s3://drop/{{ period.start | format('%F/%H') }}/ok" }"#;

    /// Compiles the pipelines `p`, `a` and `b` with these triggers.
    fn compile_triggers(triggers: [&str; 3]) -> Result<Pipeline> {
        let [p, a, b] = triggers
            .map(|trigger| format!("    trigger: {{ {trigger} }}\n    steps: [notify: {{ to: slack, text: hi }}]\n"));
        compile_pipeline(&format!("{p}  a:\n{a}  b:\n{b}"))
    }

    #[test]
    fn after_is_serialized_as_it_is_written() {
        for (trigger, expected) in [("after: a", r#"{"after":"a"}"#), ("after: [a, b]", r#"{"after":["a","b"]}"#)] {
            assert_eq!(to_json(&compile_triggers([trigger, DAILY, "after: a"]).unwrap().trigger), expected);
            assert_eq!(to_json(&serde_json::from_str::<crate::file::Trigger>(expected).unwrap()), expected);
        }
    }

    #[test]
    fn follower_of_hourly_markers_runs_by_the_hour() {
        let hourly = "schedule: { cron: 5 * * * *, covers: previous_hour }";
        assert!(
            compile_triggers(["after: [a, b]", HOURLY_MARKERS, hourly]).unwrap().metadata.calendar.covers.is_hourly()
        );
    }

    #[test]
    fn invalid_triggers_are_rejected_with_their_cause() {
        for (trigger, second_trigger, expected) in [
            ("after: []", DAILY, "names no pipeline"),
            ("after: { a: b }", DAILY, "a list of names"),
            ("after: [a, a]", DAILY, "`a` twice"),
            ("after: [a, c]", DAILY, "no pipeline `c`"),
            ("after: [a, b]", HOURLY_MARKERS, "`a` (days in UTC) and `b` (hours in UTC)"),
            ("after: [a, b]", "schedule: { cron: 0 6 * * *, timezone: Asia/Tokyo }", "(days in Asia/Tokyo)"),
            ("after: [a, b]", "after: [a, p]", "cycle: p after b after p"),
            ("new_object: { pattern: s3://drop/ok }", DAILY, "has no date"),
            ("new_object: { pattern: 'gs://drop/{{ date }}' }", DAILY, "needs a gcp connection"),
            ("new_object: { pattern: 's3://drop/{{ date }}', connection: db }", DAILY, "an s3:// one none"),
            ("new_object: { pattern: 'gs://drop/{{ date }}', connection: db }", DAILY, "gcp"),
            ("new_object: { pattern: 's3://drop/{{ date }}', every: 90s }", DAILY, "whole minutes"),
        ] {
            assert_contains(compile_triggers([trigger, DAILY, second_trigger]).unwrap_err(), &[expected]);
        }
    }
}
