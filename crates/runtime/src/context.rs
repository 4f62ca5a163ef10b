//! One step of one run: ownership, recording and time limits, written once for every handler.

use std::time::Duration;

use lakegate_aws::{Aws, Versioned};
use lakegate_config::{
    deployment::{Action, EXTRACT, Step},
    file::Connection,
    task::TaskDefinition,
};
use lakegate_core::{
    Error, ErrorKind, Result, compute_digest,
    duration::DurationSeconds,
    value::{Value, Values},
};
use lakegate_state::{
    keys,
    progress::ProgressPayload,
    run::{OperationKind, OperationState, Run, StepRecord},
    source::Manifest,
    task::{Task, TaskResponse},
    transition::{RunEvent, StepResult},
};
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use crate::{Invocation, records};

/// Past a step's timeout, a handler has this long to cancel what it started.
const CANCELLATION_MARGIN: Duration = Duration::from_secs(15);
const OWNERSHIP_POLL_INTERVAL: Duration = Duration::from_secs(2);
/// Databricks keeps a statement alive only if it is polled every 15 minutes.
const DATABRICKS_STATEMENT_MAX_WAIT: DurationSeconds = DurationSeconds::from_minutes(14);

/// Why a handler returns before its step is done.
#[derive(Debug)]
pub enum StepOutcome {
    /// The state machine waits this long and invokes it again.
    Wait(DurationSeconds),
    /// The state machine has these slices read, and invokes it again.
    Slices(Vec<usize>),
    Failed(Error),
}

impl From<Error> for StepOutcome {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// A handler's access to its step, its run and the clients.
pub struct StepContext<'a> {
    pub invocation: &'a Invocation<'a>,
    pub aws: &'a Aws,
    pub definition: TaskDefinition,
    /// The definition's step, or one item of it.
    pub step: Step,
    pub slice: Option<usize>,
    pub values: Values,
    /// As it was when this invocation entered the step.
    pub entered: Run,
    cached: std::cell::RefCell<Versioned<Run>>,
}

/// Runs `handler` if the task's execution owns the run and the step is not done, and records how that went.
pub async fn run_step(
    invocation: &Invocation<'_>,
    task: Task,
    handler: impl AsyncFn(&StepContext) -> Result<StepResult, StepOutcome>,
) -> Result<TaskResponse> {
    run_step_after_review(invocation, task, async |_| Ok(()), handler).await
}

/// Like [`run_step`], but first lets `review` examine a step that is done. It may make the step run again.
pub async fn run_step_after_review(
    invocation: &Invocation<'_>,
    task: Task,
    review: impl AsyncFn(&StepContext) -> Result<()>,
    handler: impl AsyncFn(&StepContext) -> Result<StepResult, StepOutcome>,
) -> Result<TaskResponse> {
    let context = StepContext::enter_step(invocation, &task).await?;
    let span = tracing::info_span!(
        "task",
        pipeline = context.entered.id.pipeline,
        run = context.entered.id.id,
        step = context.step.id
    );
    async {
        if context.get_step_record().has_succeeded() {
            review(&context).await?;
        }
        if context.get_step_record().has_succeeded() {
            return Ok(context.build_response());
        }
        tracing::info!(attempt = context.entered.attempt, slice = context.slice, "step invoked");
        let limit = invocation
            .get_deadline(Duration::from_secs(3))
            .min(Instant::now() + context.get_remaining_time() + CANCELLATION_MARGIN);
        let attempt = context.aws.secrets.retry_with_fresh_secrets(
            |stop| if let StepOutcome::Failed(error) = stop { Some(error) } else { None },
            async || handler(&context).await,
        );
        let result =
            match timeout_at(limit, attempt).await.unwrap_or_else(|_| Err(context.build_timeout_error().into())) {
                Ok(done) => context.finish_step(done).await,
                Err(StepOutcome::Wait(span)) => {
                    Ok(TaskResponse { wait: context.lengthen_wait(span).0, ..TaskResponse::default() })
                }
                Err(StepOutcome::Slices(slices)) => Ok(TaskResponse { slices, ..TaskResponse::default() }),
                Err(StepOutcome::Failed(error)) => context.fail_step(error).await,
            };
        match &result {
            Ok(response) => tracing::info!(wait = response.wait, "step returned"),
            Err(error) => tracing::warn!(kind = error.kind.name(), cause = error.message, "step failed"),
        }
        result.map_err(|error| error.with_environment(context.definition.pipeline.environment.as_deref()))
    }
    .instrument(span)
    .await
}

impl<'a> StepContext<'a> {
    async fn enter_step(invocation: &'a Invocation<'a>, task: &Task) -> Result<Self> {
        let (aws, execution) = (invocation.aws, &task.execution);
        let definition: TaskDefinition = serde_json::from_str(&task.definition).map_err(Error::internal)?;
        let (step, item, slice) = match (&definition.step.action, task.index) {
            (Action::ForEach(each), Some(index)) => {
                let item = each.items.get(index).ok_or_else(|| Error::internal("there is no such item"))?;
                (definition.step.for_item(each, item), Some(item.clone()), None)
            }
            (_, slice) => (definition.step.clone(), None, slice),
        };
        let id = records::resolve_execution_run_id(aws, &definition.pipeline.name, execution).await?;
        let mut cached: Versioned<Run> = aws.store.read_versioned(&keys::format_run_key(&id)).await?;
        let from_console = match &cached.value {
            None => Some(execution.build_console_run(id.clone(), &definition.pipeline)?),
            Some(_) => None,
        };
        match &cached.value {
            None => records::mark_open(aws, &id, 1).await?,
            Some(run) if run.owner == execution.name && execution.redrives > run.redrives => {
                records::mark_open(aws, &id, run.attempt + 1).await?
            }
            Some(_) => {}
        }
        let now = invocation.now();
        let entered = aws
            .store
            .update_from(&keys::format_run_key(&id), &mut cached, |slot| {
                *slot = slot.take().or(from_console.clone());
                let run = slot.as_mut().ok_or_else(|| records::build_missing_run_error(&id))?;
                run.apply_event(
                    RunEvent::TaskStarted { execution, step: &step, outline: definition.outline.as_deref() },
                    now,
                )?;
                Ok(run.clone())
            })
            .await?;
        let mut values = entered.build_template_values(&definition.pipeline, &step)?;
        values.extend(item.map(|item| ("item".into(), Value::Scalar(item))));
        Ok(Self { invocation, aws, definition, step, slice, values, entered, cached: cached.into() })
    }

    /// The run as this invocation last read or wrote it.
    pub fn get_run(&self) -> Run {
        self.cached.borrow().value.clone().unwrap_or_else(|| self.entered.clone())
    }

    /// The step's record in [`Self::get_run`].
    pub fn get_step_record(&self) -> StepRecord {
        let cached = self.cached.borrow();
        let run = cached.value.as_ref().unwrap_or(&self.entered);
        run.find_step_record(&self.step)
            .cloned()
            .unwrap_or_else(|| StepRecord::new(&self.step, self.entered.attempt, self.invocation.now()))
    }

    /// What an earlier invocation of this attempt saved.
    pub fn get_progress<T: ProgressPayload>(&self) -> Result<T> {
        self.get_step_record().progress.get_payload()
    }

    /// Changes and stores the step's progress.
    pub async fn update_progress<T: ProgressPayload>(&self, mut change: impl FnMut(&mut T)) -> Result<()> {
        self.update_run(|run| {
            let record = self.find_own_record(run)?;
            let mut payload = record.progress.get_payload()?;
            change(&mut payload);
            record.progress = payload.into_progress();
            Ok(())
        })
        .await
    }

    /// Changes the run, provided that this attempt still owns it.
    pub async fn update_run<R>(&self, mut change: impl FnMut(&mut Run) -> Result<R>) -> Result<R> {
        let mut cached = self.cached.borrow().clone();
        let guarded = |slot: &mut Option<Run>| {
            let run = slot.as_mut().ok_or_else(|| records::build_missing_run_error(&self.entered.id))?;
            run.require_active_attempt(self.entered.attempt)?;
            change(run)
        };
        let result = self.aws.store.update_from(&keys::format_run_key(&self.entered.id), &mut cached, guarded).await;
        self.cached.replace(cached);
        result
    }

    /// Changes this step's record.
    pub async fn update_step_record<R>(&self, mut change: impl FnMut(&mut StepRecord) -> R) -> Result<R> {
        self.update_run(|run| Ok(change(self.find_own_record(run)?))).await
    }

    /// Adds a warning to the run, which its alert then carries.
    pub async fn add_warning(&self, warning: &str) -> Result<()> {
        self.update_run(|run| {
            run.add_warning(warning.into());
            Ok(())
        })
        .await
    }

    /// The step's record in `run`.
    pub fn find_own_record<'r>(&self, run: &'r mut Run) -> Result<&'r mut StepRecord> {
        run.get_step_record_mut(&self.step)
    }

    /// The connection `name` of the task's definition.
    pub fn get_connection(&self, name: &str) -> Result<&Connection> {
        self.definition
            .connections
            .get(name)
            .ok_or_else(|| Error::internal(format!("the task lacks the connection `{name}`")))
    }

    /// The error for a task that this function should never have been given.
    pub fn build_misrouted_error(&self) -> Error {
        Error::internal(format!("this function cannot do a `{}` step", self.step.action.kind()))
    }

    /// The rows of an earlier step, or for `batch` those of the batch as it stands here.
    pub async fn load_input_manifest(&self, source: &str) -> Result<Manifest> {
        let step = if source == "batch" { self.step.batch_from.as_deref().unwrap_or(EXTRACT) } else { source };
        records::load_step_manifest(self.aws, &self.entered, step).await
    }

    /// A directory in the work bucket that no other invocation writes to.
    pub fn generate_unique_prefix(&self) -> String {
        let unique = compute_digest(&[
            &self.step.fingerprint,
            &self.invocation.now().to_string(),
            &fastrand::u64(..).to_string(),
        ]);
        format!("{}{}/{}/", keys::format_files_prefix(&self.entered.id), self.definition.step.id, &unique[..16])
    }

    /// Completes once this attempt has ended or been replaced, as after its execution is stopped.
    pub async fn wait_until_superseded(&self) {
        loop {
            tokio::time::sleep(OWNERSHIP_POLL_INTERVAL).await;
            if records::load_run(self.aws, &self.entered.id)
                .await
                .is_ok_and(|run| run.require_active_attempt(self.entered.attempt).is_err())
            {
                return;
            }
        }
    }

    /// The time since this attempt entered the step.
    pub fn get_elapsed(&self) -> DurationSeconds {
        DurationSeconds::between(self.get_step_record().started, self.invocation.now())
    }

    fn get_remaining_time(&self) -> Duration {
        let end = self.get_step_record().started + self.step.get_time_limit().to_signed_duration();
        end.duration_since(self.invocation.now()).try_into().unwrap_or_default()
    }

    /// Whether the step's timeout has expired.
    pub fn is_overdue(&self) -> bool {
        self.get_remaining_time().is_zero()
    }

    /// When a query must have ended, so that there is time left to cancel it and say so.
    pub fn get_deadline(&self) -> Instant {
        self.invocation.get_deadline(CANCELLATION_MARGIN).min(Instant::now() + self.get_remaining_time())
    }

    /// Raises `requested` to the minimum that the execution's history budget assumes, but not past a deadline.
    fn lengthen_wait(&self, requested: DurationSeconds) -> DurationSeconds {
        let elapsed = self.get_elapsed();
        let ready_deadline = self.step.get_ready_wait().filter(|wait| elapsed <= *wait);
        let deadline = ready_deadline.map_or(self.step.get_time_limit().0 + 1, |wait| wait.0);
        let mut min_wait = self.definition.poll_schedule.compute_min_wait(elapsed).0.min(deadline - elapsed.0);
        if self.get_step_record().operations.iter().any(|operation| {
            operation.kind == OperationKind::Statement
                && operation.state == OperationState::Running
                && matches!(operation.connection, Connection::Databricks(_))
        }) {
            min_wait = min_wait.min(DATABRICKS_STATEMENT_MAX_WAIT.0);
        }
        DurationSeconds(requested.0.max(min_wait).max(1))
    }

    /// The wait before the next poll: half the elapsed time, from 2 seconds up to `max_interval`.
    pub fn compute_backoff(&self, max_interval: DurationSeconds) -> StepOutcome {
        StepOutcome::Wait(DurationSeconds(
            (self.get_elapsed().0 / 2).clamp(2, max_interval.0).min(self.get_remaining_time().as_secs() as i64 + 1),
        ))
    }

    /// Between two pieces of work whose progress is saved: hands the rest to a fresh invocation if need be.
    pub fn check_time_budget(&self) -> Result<()> {
        if self.is_overdue() {
            return Err(self.build_timeout_error());
        }
        if self.invocation.is_half_spent() {
            return Err(ErrorKind::Unfinished.with_message("the step goes on in a new invocation"));
        }
        Ok(())
    }

    /// `TimedOut` past the step's timeout, and otherwise a transient error.
    pub fn build_timeout_error(&self) -> Error {
        if self.is_overdue() {
            let message = format!("`{}` did not end within its timeout of {}", self.step.id, self.step.timeout);
            return ErrorKind::TimedOut
                .with_message(message)
                .with_fix("find what made it slow, or raise the step's `timeout`");
        }
        Error::unavailable(format!("`{}` did not end within one invocation", self.step.id))
    }

    /// Replaces the `TimedOut` of a statement that the server ended at our deadline with [`Self::build_timeout_error`].
    pub fn convert_statement_timeout(&self, outcome: StepOutcome) -> StepOutcome {
        match outcome {
            StepOutcome::Failed(error) if error.kind == ErrorKind::TimedOut => self.build_timeout_error().into(),
            other => other,
        }
    }

    /// Records `result`, and applies `change` in the same write. Does neither if another invocation has finished the step.
    pub async fn finish_step_with(&self, result: &StepResult, change: impl Fn(&mut Run)) -> Result<()> {
        let event = RunEvent::StepFinished { attempt: self.entered.attempt, step: &self.step, result };
        self.update_run(|run| {
            if !run.is_step_completed(&self.step) {
                change(run);
            }
            run.apply_event(event, self.invocation.now()).map(drop)
        })
        .await
    }

    async fn finish_step(&self, result: StepResult) -> Result<TaskResponse> {
        if self.slice.is_some() {
            return Ok(TaskResponse::default());
        }
        self.finish_step_with(&result, |_| {}).await?;
        result.breach.map_or_else(|| Ok(self.build_response()), Err)
    }

    async fn fail_step(&self, error: Error) -> Result<TaskResponse> {
        if !matches!(error.kind, ErrorKind::Unfinished | ErrorKind::StaleResult | ErrorKind::Superseded) {
            // If this write fails too, `settle` still has the error from the execution.
            let event = RunEvent::StepFailed { attempt: self.entered.attempt, step: &self.step, error: &error };
            let _ = self.update_run(|run| run.apply_event(event, self.invocation.now())).await;
        }
        Err(error)
    }

    fn build_response(&self) -> TaskResponse {
        TaskResponse {
            values: self.get_step_record().values,
            skipped: self.get_run().skipped.is_some(),
            ..TaskResponse::default()
        }
    }
}
