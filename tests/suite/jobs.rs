//! One contract for both job runners, against strict fakes.

use lakegate_core::{Error, ErrorKind};
use lakegate_tests::TestDeployment;
use serde_json::{Value, json};

use crate::*;

const DAY: &str = "2027-01-01";

struct Runner {
    step: &'static str,
    list: &'static str,
    submit_path: &'static str,
    failures: &'static [&'static str],
    settings: fn(Value) -> Value,
}

const RUNNERS: [Runner; 2] = [
    Runner {
        step: "databricks_job: { connection: lakehouse, job: Nightly }",
        list: "runs",
        submit_path: "run-now",
        failures: &[
            "RUN_EXECUTION_ERROR",
            "SUCCESS_WITH_FAILURES",
            "CANCELED",
            "SKIPPED",
            "CLUSTER_ERROR",
            "A_CODE_FROM_THE_FUTURE",
        ],
        settings: |plans| json!({"jobs": [{"id": 1, "name": "nightly"}, {"id": 2, "name": "NIGHTLY"}, {"id": 3, "name": "Nightly", "plans": plans}]}),
    },
    Runner {
        step: "dataproc_batch: { connection: google, pyspark: gs://jobs/a.py, args: ['{{ date }}'], runtime_version: 2.10, ttl: 1h, labels: { team: data } }",
        list: "batches",
        submit_path: "/batches",
        failures: &["FAILED", "CANCELLED"],
        settings: |plans| json!({"batch_plans": plans}),
    },
];

impl Runner {
    async fn deploy_job(&self, keys: &str, plans: Value) -> TestDeployment {
        let env =
            TestDeployment::new(&format!("pipelines:\n  p:\n    steps:\n      - {{ id: job, {}{keys} }}\n", self.step))
                .await;
        env.tenant.update_settings((self.settings)(plans)).await;
        env
    }

    async fn list_started_jobs(&self, env: &TestDeployment) -> Vec<Value> {
        env.tenant.list_records(self.list).await
    }
}

#[tokio::test]
async fn a_lost_response_or_a_doubled_task_starts_one_job() {
    for runner in RUNNERS {
        let env = runner.deploy_job("", json!([{"looks": 5}])).await;
        env.tenant
            .post_control(
                "faults",
                json!({"method": "POST", "path": runner.submit_path, "action": "lose_reply", "times": 6}),
            )
            .await;
        let id = env.start_run("p", DAY).await;
        let arn = env.list_running_executions().remove(0);
        let _ = tokio::join!(env.invoke_step(&arn, "job", None), env.invoke_step(&arn, "job", None));
        env.run_all().await;
        assert_succeeded(&env.load_run(&id).await);
        assert_eq!(runner.list_started_jobs(&env).await.len(), 1);
    }
}

#[tokio::test]
async fn only_the_services_own_success_is_success() {
    for runner in RUNNERS {
        for code in runner.failures {
            let env = runner.deploy_job("", json!([{"looks": 1, "code": code, "message": "out of memory"}])).await;
            let run = env.run_pipeline("p", DAY).await;
            assert_error(get_failure(&run), ErrorKind::JobFailed, &[code, "http"]);
            assert_eq!(
                get_failure(&run).message.contains("out of memory"),
                *code == "CLUSTER_ERROR",
                "a job's own text is withheld"
            );
        }
    }
}

#[tokio::test]
async fn reattaching_to_a_failed_job_fails_and_only_a_retry_starts_another() {
    for runner in RUNNERS {
        let env = runner.deploy_job("", json!([{"code": runner.failures[0]}, {}])).await;
        let id = env.start_run("p", DAY).await;
        assert_eq!(
            env.invoke_step(&env.list_running_executions()[0], "job", None).await.unwrap_err().kind,
            ErrorKind::JobFailed
        );
        env.run_all().await;
        let failed = env.load_run(&id).await;
        assert_eq!((get_failure(&failed).kind, runner.list_started_jobs(&env).await.len()), (ErrorKind::JobFailed, 1));
        assert_succeeded(&env.retry_run(&failed, None).await);
        assert_eq!(runner.list_started_jobs(&env).await.len(), 2);
    }
}

#[tokio::test]
async fn retries_submit_a_failed_job_that_many_times_more() {
    for runner in RUNNERS {
        let env = runner.deploy_job(", retries: 2", json!([{"code": runner.failures[0]}])).await;
        assert_eq!(
            (get_failure(&env.run_pipeline("p", DAY).await).kind, runner.list_started_jobs(&env).await.len()),
            (ErrorKind::JobFailed, 3)
        );
    }
}

#[tokio::test]
async fn a_timeout_or_a_stop_cancels_the_job_and_a_retry_starts_a_new_one() {
    for runner in RUNNERS {
        for kind in [ErrorKind::TimedOut, ErrorKind::Aborted] {
            let env = runner.deploy_job(", timeout: 5m", json!([{"until_told": true}, {}])).await;
            let id = env.start_run("p", DAY).await;
            let arn = env.list_running_executions().remove(0);
            assert!(env.invoke_step(&arn, "job", None).await.unwrap().wait > 0);
            if kind == ErrorKind::Aborted {
                env.abort_execution(&arn).await;
            }
            env.run_all().await;
            let stopped = env.load_run(&id).await;
            assert_eq!(
                (get_failure(&stopped).kind, &runner.list_started_jobs(&env).await[0]["cancel_requested"]),
                (kind, &json!(true))
            );
            assert_contains(&env.tenant.list_messages().await[0], &[&kind.name()]);
            assert_succeeded(&env.retry_run(&stopped, None).await);
            assert_eq!(runner.list_started_jobs(&env).await.len(), 2);
        }
    }
}

#[tokio::test]
async fn a_batch_carries_its_settings_as_they_were_typed() {
    let env = RUNNERS[1].deploy_job("", json!([{}])).await;
    assert_succeeded(&env.run_pipeline("p", DAY).await);
    let batch = &RUNNERS[1].list_started_jobs(&env).await[0]["batch"];
    assert_eq!(
        [
            &batch["pysparkBatch"]["args"][0],
            &batch["runtimeConfig"]["version"],
            &batch["environmentConfig"]["executionConfig"]["ttl"],
            &batch["labels"]["team"]
        ],
        [DAY, "2.10", "3600s", "data"]
    );
}

#[test]
fn a_huge_message_is_cut_to_a_few_kilobytes() {
    assert!(Error::internal("é".repeat(1 << 20)).with_context("more").to_string().len() < 16_000);
}
