//! What the tests of pauses, markers and `after` share.

use lakegate_core::Result;
use lakegate_dispatch::Event;
use lakegate_runtime::queue;
use lakegate_state::run::{Run, RunId};
use lakegate_tests::TestDeployment;
use serde_json::Value;

/// One entry of `pipelines`, which sends its date to Slack.
pub fn format_entry(name: &str, keys: &str) -> String {
    format!("  {name}: {{ {keys}, steps: [notify: {{ to: slack, text: '{name} {{{{ date }}}}' }}] }}\n")
}

/// The pipeline `p` with `trigger`, and the pipelines `a` and `b` without one.
pub fn format_pipelines(trigger: &str) -> String {
    let [a, b] = ["a", "b"].map(|name| format_entry(name, "enabled: true"));
    format!("pipelines:\n{}{a}{b}", format_entry("p", &format!("trigger: {{ {trigger} }}")))
}

/// Invokes `dispatch` as the schedule or the rule of `p` does.
pub async fn invoke_dispatch(env: &TestDeployment, event: Option<Value>) -> Result<Vec<String>> {
    env.invoke_handler(async |invocation, deployment| {
        lakegate_dispatch::handle_event(invocation, deployment, Event { pipeline: Some("p".into()), event }).await
    })
    .await
}

pub async fn pause_pipeline(env: &TestDeployment) {
    queue::pause_pipeline(&env.start_invocation(), &env.deployment().pipelines["p"]).await.unwrap();
}

/// Resumes `p`, and returns the number of runs that this starts.
pub async fn resume_pipeline(env: &TestDeployment) -> Result<usize> {
    env.invoke_handler(async |invocation, deployment| {
        Ok(queue::resume_pipeline(invocation, &deployment.pipelines["p"]).await?.1.len())
    })
    .await
}

/// The runs of `p`, in the order in which their executions started.
pub async fn list_started_runs(env: &TestDeployment) -> Vec<Run> {
    let arns: Vec<String> = env.lock_fake_aws().executions.keys().cloned().collect();
    let mut runs = Vec::new();
    for (_, name) in arns.iter().filter_map(|arn| env.aws.executions.parse_arn(arn)).filter(|(name, _)| *name == "p") {
        runs.push(env.load_run(&RunId { pipeline: "p".into(), id: name.into() }).await);
    }
    runs
}

pub async fn list_started_periods(env: &TestDeployment) -> Vec<String> {
    list_started_runs(env).await.iter().map(|run| run.period.format_label()).collect()
}

/// The dates of these `days` of January 2020.
pub fn format_dates(days: impl IntoIterator<Item = u8>) -> Vec<String> {
    days.into_iter().map(|day| format!("2020-01-{day:02}")).collect()
}

/// Repeats `action`, killing it one kill point later each time, until it succeeds. Returns the number of kills.
pub async fn repeat_with_kills<T>(env: &TestDeployment, action: impl AsyncFn() -> Result<T>) -> u32 {
    for kill_count in 0..200 {
        env.lock_fake_aws().faults.kill_countdown = Some(kill_count);
        if action().await.is_ok() {
            env.lock_fake_aws().faults.kill_countdown = None;
            return kill_count;
        }
    }
    panic!("the action failed 200 times");
}
