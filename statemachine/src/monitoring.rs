//! The dashboard and the alarms, over the metrics that the functions write to their logs.

use std::collections::BTreeMap;

use lakegate_config::{
    deployment::{Deployment, Pipeline},
    file::{Connection, Trigger},
};
use lakegate_core::{arn::Arn, duration::DurationSeconds};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{REGION, access};

const MAX_ALARM_ACTIONS: usize = 5;
const MAX_RETAINED_WAL_GB: u64 = 10;

/// A CloudWatch alarm.
#[derive(Clone, Serialize)]
pub struct Alarm {
    pub name: String,
    pub description: String,
    pub namespace: &'static str,
    pub metric: &'static str,
    pub dimensions: BTreeMap<&'static str, String>,
    pub statistic: &'static str,
    pub period_seconds: i64,
    pub periods: u32,
    pub comparison: &'static str,
    pub threshold: u64,
    pub missing_data: &'static str,
    /// CloudWatch rejects a topic of another region, so CDK and Terraform keep those of the stack's region.
    pub topics: Vec<String>,
}

/// Returns the alarms for the dead-letter queue, the timer, each active poll or schedule, and each slot.
pub fn build_alarms(deployment: &Deployment) -> BTreeMap<String, Alarm> {
    let all_topics = || list_all_alarm_topics(deployment);
    let dead_letters = Alarm {
        name: access::format_dead_letter_queue_name(deployment),
        description:
            "A schedule or an event could not be handled. The queue holds it, and the function's log says why.".into(),
        namespace: "AWS/SQS",
        metric: "ApproximateNumberOfMessagesVisible",
        dimensions: BTreeMap::from([("QueueName", access::format_dead_letter_queue_name(deployment))]),
        statistic: "Maximum",
        period_seconds: 300,
        periods: 1,
        comparison: "GreaterThanOrEqualToThreshold",
        threshold: 1,
        missing_data: "notBreaching",
        topics: all_topics(),
    };
    let timer = Alarm {
        metric: "Sweeps",
        topics: all_topics(),
        ..build_heartbeat_alarm(
            deployment,
            "timer.settle",
            "Nothing is settling runs or sending alerts.",
            DurationSeconds::from_minutes(5),
        )
    };
    let mut alarms = BTreeMap::from([("dead.letters".to_owned(), dead_letters), ("timer.settle".to_owned(), timer)]);
    for pipeline in deployment.pipelines.values().filter(|pipeline| pipeline.has_active_trigger()) {
        let interval = match pipeline.trigger.as_ref().and_then(Trigger::get_poll_interval) {
            Some(interval) => interval.max(DurationSeconds::from_minutes(5)),
            None if matches!(pipeline.trigger, Some(Trigger::Schedule(_))) => DurationSeconds::from_minutes(5),
            None => continue,
        };
        let mut alarm =
            build_heartbeat_alarm(deployment, pipeline.name(), "Its trigger has stopped looking for work.", interval);
        alarm.dimensions.insert("Pipeline", pipeline.name().into());
        alarm.topics = list_alarm_topics(deployment, [pipeline].into_iter());
        if pipeline.changes().is_some() {
            alarms.insert(format!("{}.wal", pipeline.name()), build_wal_alarm(deployment, pipeline, &alarm));
        }
        alarms.insert(pipeline.name().into(), alarm);
    }
    alarms
}

/// Has the period, the dimensions and the topics of the pipeline's `heartbeat` alarm.
fn build_wal_alarm(deployment: &Deployment, pipeline: &Pipeline, heartbeat: &Alarm) -> Alarm {
    Alarm {
        name: format!("{}{} retains WAL", deployment.format_machine_prefix(), pipeline.name()),
        description: format!(
            "Its replication slot retains {MAX_RETAINED_WAL_GB} GB of WAL or more, which can fill the disk of Postgres. Run `{}`.",
            deployment.format_command("status")
        ),
        metric: "RetainedWalBytes",
        statistic: "Maximum",
        periods: 1,
        comparison: "GreaterThanOrEqualToThreshold",
        threshold: MAX_RETAINED_WAL_GB << 30,
        // A poll that cannot connect has no data point, and must not clear the alarm.
        missing_data: "ignore",
        ..heartbeat.clone()
    }
}

/// Fires after three intervals without a data point.
fn build_heartbeat_alarm(deployment: &Deployment, subject: &str, meaning: &str, interval: DurationSeconds) -> Alarm {
    Alarm {
        name: format!("{}{subject} is silent", deployment.format_machine_prefix()),
        description: format!("{meaning} Run `{}`.", deployment.format_command("status")),
        namespace: "Lakegate",
        metric: "LagSeconds",
        dimensions: BTreeMap::from([("Deployment", deployment.name.clone())]),
        statistic: "SampleCount",
        // An alarm that looks back more than a day needs periods of whole hours.
        period_seconds: if interval > DurationSeconds::from_hours(1) {
            (interval.0 + 3599) / 3600 * 3600
        } else {
            interval.0
        },
        periods: 3,
        comparison: "LessThanThreshold",
        threshold: 1,
        missing_data: "breaching",
        topics: Vec::new(),
    }
}

/// The topics of the deployment-wide alarms, in any region.
pub fn list_all_alarm_topics(deployment: &Deployment) -> Vec<String> {
    list_alarm_topics(deployment, deployment.pipelines.values())
}

fn list_alarm_topics<'a>(deployment: &Deployment, pipelines: impl Iterator<Item = &'a Pipeline>) -> Vec<String> {
    let names: Vec<&String> =
        pipelines.flat_map(|pipeline| &pipeline.metadata.alert).flat_map(|alert| &alert.to).collect();
    let topic = |(name, connection): (&String, &Connection)| match connection {
        Connection::Sns(sns) if names.contains(&name) => Some(sns.topic.clone()),
        _ => None,
    };
    let get_region = |topic: &str| Arn::parse(topic).map(|arn| arn.region.to_owned());
    let mut topics: Vec<String> = Vec::new();
    for topic in deployment.connections.iter().filter_map(topic) {
        let regional_count = topics.iter().filter(|other| get_region(other) == get_region(&topic)).count();
        if regional_count < MAX_ALARM_ACTIONS && !topics.contains(&topic) {
            topics.push(topic);
        }
    }
    topics
}

/// Returns the body of the CloudWatch dashboard.
pub fn build_dashboard(deployment: &Deployment) -> String {
    let graphs = [
        ("Rows", "Rows", "", "Sum"),
        ("Lag (seconds)", "LagSeconds", "", "Maximum"),
        ("Outcomes", "Runs", ",Outcome", "Sum"),
        ("Measures", "Measure", ",Rule", "Average"),
    ];
    let retained_wal = ("Retained WAL (bytes)", "RetainedWalBytes", "", "Maximum");
    let graphs = graphs.into_iter().chain(deployment.has_changes_trigger().then_some(retained_wal));
    let widget = |(index, (title, metric, dimension, statistic)): (usize, (&str, &str, &str, &str))| {
        let search = format!(
            "SEARCH('{{Lakegate,Deployment,Pipeline{dimension}}} Deployment=\"{}\" MetricName=\"{metric}\"', '{statistic}', 300)",
            deployment.name
        );
        json!({
            "type": "metric", "x": index % 2 * 12, "y": index / 2 * 8, "width": 12, "height": 8,
            "properties": {"title": title, "region": REGION, "view": "timeSeries", "metrics": [[{"id": "found", "expression": search}]]},
        })
    };
    json!({"widgets": graphs.enumerate().map(widget).collect::<Vec<Value>>()}).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::{compile_file, compile_pipeline};

    #[test]
    fn alarm_period_is_at_least_five_minutes_and_whole_hours_above_one_hour() {
        for (every, expected) in [("1m", 300), ("45m", 2700), ("90m", 7200)] {
            let trigger = format!("trigger: {{ new_rows: {{ connection: db, table: t, every: {every} }} }}");
            let alarms = build_alarms(&compile_pipeline(&format!("{trigger}, steps: [archive: {{ to: s3://lake }}]")));
            assert_eq!(alarms["p"].period_seconds, expected, "{every}");
        }
    }

    #[test]
    fn disabled_changes_pipeline_has_alarms_on_silence_and_retained_wal() {
        let alarms = build_alarms(&compile_pipeline(
            "enabled: false, trigger: { changes: { connection: db, publication: all } }, alert: { to: email }, \
             steps: [notify: { to: slack, text: hi }]",
        ));
        assert_eq!(alarms.keys().collect::<Vec<_>>(), ["dead.letters", "p", "p.wal", "timer.settle"]);
        let alarm = &alarms["p.wal"];
        assert_eq!((alarm.metric, alarm.threshold), ("RetainedWalBytes", 10_737_418_240));
        assert_eq!(alarm.dimensions, BTreeMap::from([("Deployment", "shop".into()), ("Pipeline", "p".into())]));
        assert_eq!(alarm.topics, ["arn:aws:sns:r:1:ops"]);
    }

    #[test]
    fn alarms_notify_only_sns_channels() {
        let alarms =
            build_alarms(&compile_pipeline("alert: { to: [slack, email] }, steps: [notify: { to: slack, text: hi }]"));
        assert_eq!(alarms.keys().collect::<Vec<_>>(), ["dead.letters", "timer.settle"]);
        assert_eq!(alarms["dead.letters"].topics, ["arn:aws:sns:r:1:ops"]);
    }

    #[test]
    fn topics_of_one_region_do_not_displace_those_of_another() {
        let connections: String =
            (0..6).map(|index| format!("  t{index}: {{ type: sns, topic: 'arn:aws:sns:r:1:t{index}' }}\n")).collect();
        let deployment = compile_file(&format!(
            "{connections}  other: {{ type: sns, topic: 'arn:aws:sns:other:1:t' }}
alert: {{ to: [t0, t1, t2, t3, t4, t5, other] }}
pipelines: {{ p: {{ steps: [notify: {{ to: slack, text: hi }}] }} }}"
        ));
        assert_eq!(list_all_alarm_topics(&deployment)[4..], ["arn:aws:sns:r:1:t4", "arn:aws:sns:other:1:t"]);
    }
}
