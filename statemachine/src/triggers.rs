//! The schedules and rules that invoke `poll`, `dispatch` and `settle`.

use std::collections::{BTreeMap, BTreeSet};

use lakegate_config::{
    deployment::{Deployment, Function},
    file::Trigger,
};
use lakegate_core::Result;
use lakegate_state::abandoned::SLOT_ABANDONED_EVENT;
use serde::Serialize;
use serde_json::json;

use crate::{ACCOUNT, PARTITION, REGION, machine::escape_template_syntax};

/// An EventBridge Scheduler schedule that invokes a function.
#[derive(Serialize)]
pub struct Schedule {
    pub expression: String,
    pub timezone: String,
    pub enabled: bool,
    pub function: String,
    pub input: String,
}

/// An EventBridge rule that invokes a function.
#[derive(Serialize)]
pub struct EventRule {
    pub pattern: String,
    pub enabled: bool,
    pub function: String,
    /// An EventBridge input template. `None` passes the event as it is.
    pub input_template: Option<String>,
}

/// Keys become schedule names. A dot, which no pipeline's name has, avoids collisions with pipelines.
pub fn build_schedules(deployment: &Deployment, functions: &BTreeSet<Function>) -> Result<BTreeMap<String, Schedule>> {
    let mut schedules = BTreeMap::new();
    for function in [Function::Dispatch, Function::Settle].into_iter().filter(|function| functions.contains(function)) {
        // It stays on when every trigger is off: runs started by hand must still be settled.
        let (expression, timezone) = ("rate(5 minutes)".into(), "UTC".into());
        let timer =
            Schedule { expression, timezone, enabled: true, function: function.to_string(), input: "{}".into() };
        schedules.insert(format!("timer.{function}"), timer);
    }
    for (name, pipeline) in &deployment.pipelines {
        let calendar = &pipeline.metadata.calendar;
        let function = if pipeline.metadata.has_batches { Function::Poll } else { Function::Dispatch };
        let expressions = match pipeline.trigger.as_ref().and_then(Trigger::get_poll_interval) {
            Some(interval) => match interval.0 / 60 {
                1 => vec!["rate(1 minute)".into()],
                minutes => vec![format!("rate({minutes} minutes)")],
            },
            None if matches!(pipeline.trigger, Some(Trigger::Schedule(_))) => {
                calendar.build_ticker()?.map(|t| t.format_scheduler_expressions()).unwrap_or_default()
            }
            None => continue,
        };
        for (index, expression) in expressions.into_iter().enumerate() {
            let schedule = Schedule {
                expression,
                timezone: calendar.get_zone()?.iana_name().unwrap_or("UTC").into(),
                enabled: pipeline.has_active_trigger(),
                function: function.to_string(),
                input: json!({"pipeline": name}).to_string(),
            };
            schedules.insert(if index == 0 { name.clone() } else { format!("{name}.{}", index + 1) }, schedule);
        }
    }
    Ok(schedules)
}

/// Returns the rules for ended executions and abandoned slots, and one for each `event` trigger.
pub fn build_event_rules(deployment: &Deployment) -> BTreeMap<String, EventRule> {
    let ended_pattern = json!({
        "source": ["aws.states"],
        "detail-type": ["Step Functions Execution Status Change"],
        "detail": {
            "status": ["SUCCEEDED", "FAILED", "TIMED_OUT", "ABORTED"],
            "stateMachineArn": [{"prefix": deployment.format_machine_arn_prefix(PARTITION, REGION, ACCOUNT)}],
        },
    });
    let settle = EventRule {
        pattern: ended_pattern.to_string(),
        enabled: true,
        function: Function::Settle.to_string(),
        input_template: None,
    };
    let mut rules = BTreeMap::from([("execution.ended".to_owned(), settle)]);
    if deployment.list_postgres_connections().next().is_some() {
        let pattern = json!({
            "source": ["lakegate"],
            "detail-type": [SLOT_ABANDONED_EVENT],
            "detail": {"deployment": [deployment.name]},
        });
        let (pattern, function) = (pattern.to_string(), Function::Poll.to_string());
        rules.insert("slot.abandoned".into(), EventRule { pattern, enabled: true, function, input_template: None });
    }
    for (name, pipeline) in &deployment.pipelines {
        if let Some(Trigger::Event(event)) = &pipeline.trigger {
            let rule = EventRule {
                pattern: escape_template_syntax(&lakegate_core::to_json(&event.pattern)),
                enabled: pipeline.enabled,
                function: Function::Dispatch.to_string(),
                input_template: Some(format!(r#"{{"pipeline": "{name}", "event": <aws.events.event.json>}}"#)),
            };
            rules.insert(name.clone(), rule);
        }
    }
    rules
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::compile_pipeline;

    fn compile_schedules(keys: &str) -> BTreeMap<String, Schedule> {
        crate::build_plan(&compile_pipeline(&format!("{keys}, steps: [notify: {{ to: slack, text: hi }}]")))
            .unwrap()
            .schedules
    }

    #[test]
    fn poll_interval_becomes_a_rate_in_minutes() {
        for (every, expected) in [("1m", "rate(1 minute)"), ("2h", "rate(120 minutes)")] {
            let schedules =
                compile_schedules(&format!("trigger: {{ new_rows: {{ connection: db, table: t, every: {every} }} }}"));
            assert_eq!(schedules["p"].expression, expected);
        }
    }

    #[test]
    fn new_object_has_a_schedule_for_dispatch_and_a_silence_alarm() {
        let plan = crate::build_plan(&compile_pipeline(
            "trigger: { new_object: { pattern: 's3://drop/{{ date }}/ok', every: 10m } }, steps: [notify: { to: slack, text: hi }]",
        ))
        .unwrap();
        let schedule = &plan.schedules["p"];
        assert_eq!((schedule.expression.as_str(), schedule.function.as_str()), ("rate(10 minutes)", "dispatch"));
        assert_eq!(plan.alarms["p"].period_seconds, 600);
    }

    #[test]
    fn disabled_changes_pipeline_keeps_its_schedule() {
        let schedules =
            compile_schedules("enabled: false, trigger: { changes: { connection: db, publication: all, every: 1m } }");
        assert_eq!((schedules["p"].expression.as_str(), schedules["p"].enabled), ("rate(1 minute)", true));
    }

    #[test]
    fn disabled_pipeline_disables_its_schedules_but_not_the_timers() {
        let schedules = compile_schedules("enabled: false, trigger: { schedule: { cron: 0 6 13 * FRI } }");
        let states: Vec<_> = schedules.iter().map(|(name, schedule)| (name.as_str(), schedule.enabled)).collect();
        assert_eq!(states, [("p", false), ("p.2", false), ("timer.dispatch", true), ("timer.settle", true)]);
    }
}
