//! Rounds of the pipeline `p` in which polls, executions, status events and operator commands overlap or get lost.

use std::time::Duration;

use futures::future::join_all;
use lakegate_core::{Error, duration::DurationSeconds};
use lakegate_runtime::records;
use lakegate_state::run::{Outcome, Run};

use crate::TestDeployment;

impl TestDeployment {
    /// Whether a fault of `kind` happens now. Always false while the injector's own `one_in` is 0.
    pub fn should_inject_fault(&self, kind: &str, one_in: u32) -> bool {
        self.lock_fake_aws().faults.should_inject_fault(kind, one_in)
    }

    pub async fn sleep_randomly(&self, max_millis: u64) {
        let millis = self.lock_fake_aws().faults.random.u64(..max_millis);
        tokio::time::sleep(Duration::from_millis(millis)).await;
    }

    /// Polls, runs every execution, and recovers a failed run, whose error it returns. Other errors are ignored.
    pub async fn run_faulty_round(&self) -> Option<Error> {
        join_all((0..=usize::from(self.should_inject_fault("polls overlapped", 3))).map(|_| self.poll_once())).await;
        let poll_during_execution = async {
            self.sleep_randomly(300).await;
            let _ = tokio::join!(self.poll_once(), self.run_timer());
        };
        tokio::join!(self.run_faulty_executions(), poll_during_execution);
        self.advance_clock(DurationSeconds::from_minutes(5));
        let run = records::load_run(&self.aws, &self.load_state().await.claim?.id).await.ok()?;
        let completion = run.completion.as_ref().filter(|completion| completion.outcome == Outcome::Failed)?;
        self.race_operator_commands(&run).await;
        completion.error.clone()
    }

    /// Takes every running execution to its end, and drops or doubles some of the status events.
    pub async fn run_faulty_executions(&self) {
        join_all(self.list_running_executions().into_iter().map(async |arn| self.run_faulty_execution(&arn).await))
            .await;
    }

    async fn run_faulty_execution(&self, arn: &str) {
        self.run_execution(arn).await;
        let event_count = if self.should_inject_fault("status event dropped", 4) {
            0
        } else {
            1 + usize::from(self.should_inject_fault("status event doubled", 3))
        };
        join_all((0..event_count).map(|_| self.send_status_event(arn))).await;
    }

    async fn race_operator_commands(&self, run: &Run) {
        let arn = self.format_execution_arn(run);
        let (redrives, skips) =
            (self.should_inject_fault("Redrive raced", 1), self.should_inject_fault("skip raced", 2));
        let redrive = async {
            self.sleep_randomly(40).await;
            if redrives {
                self.redrive_execution(&arn);
                self.run_faulty_execution(&arn).await;
            }
        };
        let retry = async {
            self.sleep_randomly(40).await;
            if self.try_retry(&run.id, None).await.is_ok() {
                self.run_faulty_execution(&self.format_execution_arn(&self.load_run(&run.id).await)).await;
            }
        };
        let skip = async {
            self.sleep_randomly(40).await;
            if skips {
                let _ = self.skip_run(&run.id).await;
            }
        };
        tokio::join!(redrive, retry, skip);
    }
}
