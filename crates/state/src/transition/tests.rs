use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::*;
use crate::{
    pipeline::PipelineState,
    testing::{NOW, build_range, build_run, compile_pipeline},
};

const BATCH: &str = "trigger: { new_rows: { connection: db, table: t } }, steps: [\
    { id: gate, check: { of: batch, rules: [nulls: { column: id }] } }, { id: copy, archive: { to: 's3://lake/t/' } }]";
const WRITES: &str = "steps: [{ id: first, execute: { connection: db, sql: 'delete from a' } }, \
    { id: gate, check: { connection: db, table: t, rules: [row_count: { min: 1 }] } }, \
    { id: second, execute: { connection: db, sql: 'delete from b' } }]";

/// A run, and the means to send it the events of its current execution.
pub struct Fixture {
    pub pipeline: Pipeline,
    pub run: Run,
}

impl Fixture {
    pub fn new(body: &str) -> Self {
        let pipeline = compile_pipeline(body);
        Self { run: build_run(&pipeline), pipeline }
    }

    fn get_execution(&self) -> Execution {
        Execution { name: self.run.owner.clone(), started: NOW, redrives: self.run.redrives, input: Default::default() }
    }

    fn get_step(&self, id: &str) -> Step {
        self.pipeline.list_leaves().into_iter().find(|step| step.id == id).unwrap().clone()
    }

    fn start_task(&mut self, id: &str, execution: &Execution) -> Result<Vec<Effect>> {
        let (step, outline) = (self.get_step(id), self.pipeline.build_outline());
        self.run.apply_event(RunEvent::TaskStarted { execution, step: &step, outline: Some(&outline) }, NOW)
    }

    pub fn finish_step(&mut self, id: &str, attempt: u32, result: &StepResult) -> Result<Vec<Effect>> {
        self.run.apply_event(RunEvent::StepFinished { attempt, step: &self.get_step(id), result }, NOW)
    }

    pub fn run_steps(&mut self, ids: &[&str]) {
        for id in ids {
            self.start_task(id, &self.get_execution()).unwrap();
            self.finish_step(id, self.run.attempt, &StepResult::default()).unwrap();
        }
    }

    pub fn end_execution(&mut self, kind: Option<ErrorKind>) -> Vec<Effect> {
        let (execution, error) = (self.get_execution(), kind.map(|kind| kind.with_message("cause")));
        let event = RunEvent::ExecutionEnded { pipeline: &self.pipeline, execution: &execution, error: error.as_ref() };
        self.run.apply_event(event, NOW).unwrap()
    }

    pub fn fail_at(&mut self, id: &str, kind: ErrorKind) -> Vec<Effect> {
        self.start_task(id, &self.get_execution()).unwrap();
        self.end_execution(Some(kind))
    }

    pub fn retry_run(&mut self, from: Option<&str>) -> Result<Vec<Effect>> {
        let options = RetryOptions { from: from.map(Into::into), ..RetryOptions::default() };
        let (attempt, pipeline) = (self.run.attempt, &self.pipeline);
        self.run.apply_event(RunEvent::RetryRequested { attempt, pipeline, options: &options, is_claimed: true }, NOW)
    }

    fn list_completed_ids(&self) -> Vec<&str> {
        let steps = self.pipeline.list_leaves().into_iter();
        steps.filter(|step| self.run.is_step_completed(step)).map(|step| step.id.as_str()).collect()
    }
}

#[test]
fn a_delivered_batch_commits_its_checkpoint_before_it_is_announced() {
    let mut fixture = Fixture::new(BATCH);
    fixture.run_steps(&["extract", "gate", "copy"]);
    use Effect::*;
    assert_eq!(
        fixture.end_execution(None),
        [CommitCheckpoint, CancelOperations, AppendJournal, Announce, StartFollowers, MarkSettled, CloseAttempt]
    );
}

#[test]
fn a_breach_holds_an_undelivered_batch() {
    let mut fixture = Fixture::new(BATCH);
    fixture.run_steps(&["extract"]);
    let effects = fixture.fail_at("gate", ErrorKind::QualityBreach);
    assert!(!effects.contains(&Effect::CommitCheckpoint) && !effects.contains(&Effect::StartFollowers));
    let completion = fixture.run.completion.unwrap();
    assert_eq!((completion.next_action, completion.failed_step.as_deref()), (NextAction::Held, Some("gate")));
}

#[test]
fn transient_errors_double_the_delay_and_stop_after_four_attempts() {
    let mut fixture = Fixture::new(WRITES);
    for (attempt, minutes) in [(1, 1), (2, 2), (3, 4)] {
        assert!(!fixture.fail_at("first", ErrorKind::Unavailable).contains(&Effect::CancelOperations));
        let due = NOW + jiff::SignedDuration::from_mins(minutes);
        assert_eq!(fixture.run.get_next_action(), Some(NextAction::RetryAt(due)));
        assert!(!fixture.run.list_pending_effects(NOW).contains(&Effect::Retry));
        assert_eq!(fixture.run.list_pending_effects(due).last(), Some(&Effect::Retry));
        assert_eq!(fixture.run.apply_event(RunEvent::RetryDue { attempt }, due), Ok(vec![Effect::StartExecution]));
    }
    fixture.fail_at("first", ErrorKind::Unavailable);
    assert_eq!(fixture.run.get_next_action(), Some(NextAction::Finished));
}

#[test]
fn an_undelivered_batch_is_retried_without_limit_every_64_minutes() {
    let mut fixture = Fixture::new(BATCH);
    fixture.run.attempt = 50;
    fixture.fail_at("extract", ErrorKind::Unavailable);
    assert_eq!(fixture.run.get_next_action(), Some(NextAction::RetryAt(NOW + jiff::SignedDuration::from_mins(64))));
}

#[test]
fn a_duplicate_retry_timer_starts_nothing() {
    let mut fixture = Fixture::new(WRITES);
    fixture.fail_at("first", ErrorKind::Unavailable);
    fixture.run.apply_event(RunEvent::RetryDue { attempt: 1 }, NOW).unwrap();
    assert_eq!(fixture.run.apply_event(RunEvent::RetryDue { attempt: 1 }, NOW), Ok(Vec::new()));
    assert_eq!(fixture.run.attempt, 2);
}

#[test]
fn a_settled_attempt_only_closes_its_marker() {
    let mut fixture = Fixture::new(WRITES);
    fixture.fail_at("first", ErrorKind::QueryFailed);
    fixture.run.apply_event(RunEvent::CompletionSettled { attempt: 1 }, NOW).unwrap();
    assert_eq!(fixture.run.list_pending_effects(NOW), [Effect::CloseAttempt]);
}

#[test]
fn the_first_of_two_concurrent_results_wins() {
    let mut fixture = Fixture::new(WRITES);
    fixture.start_task("first", &fixture.get_execution()).unwrap();
    for row_count in [1_u64, 2] {
        fixture.finish_step("first", 1, &StepResult::default().with_value("rows", row_count)).unwrap();
    }
    assert_eq!(fixture.run.get_row_count(), Some(1));
}

#[test]
fn a_replaced_execution_is_superseded() {
    let mut fixture = Fixture::new(WRITES);
    let replaced = fixture.get_execution();
    fixture.fail_at("first", ErrorKind::QueryFailed);
    fixture.retry_run(None).unwrap();
    assert_eq!(fixture.start_task("first", &replaced).unwrap_err().kind, ErrorKind::Superseded);
    assert_eq!(fixture.finish_step("first", 1, &StepResult::default()).unwrap_err().kind, ErrorKind::Superseded);
}

#[test]
fn a_redrive_begins_the_next_attempt_and_outdates_the_earlier_status() {
    let mut fixture = Fixture::new(WRITES);
    let original = fixture.get_execution();
    fixture.fail_at("first", ErrorKind::QueryFailed);
    fixture.start_task("first", &Execution { redrives: 1, ..original.clone() }).unwrap();
    let late = RunEvent::ExecutionEnded { pipeline: &fixture.pipeline, execution: &original, error: None };
    assert_eq!(fixture.run.apply_event(late, NOW), Ok(Vec::new()));
    assert_eq!((fixture.run.attempt, fixture.run.completion), (2, None));
}

#[test]
fn a_retry_keeps_finished_steps() {
    let mut fixture = Fixture::new(WRITES);
    fixture.run_steps(&["first", "gate"]);
    fixture.fail_at("second", ErrorKind::QueryFailed);
    assert_eq!(fixture.retry_run(None), Ok(vec![Effect::StartExecution]));
    assert_eq!(fixture.list_completed_ids(), ["first", "gate"]);
}

#[test]
fn a_retry_from_a_step_resets_it_and_all_later_steps() {
    let mut fixture = Fixture::new(WRITES);
    fixture.run_steps(&["first", "gate", "second"]);
    fixture.end_execution(None);
    assert!(fixture.retry_run(None).unwrap_err().fix.unwrap().contains("--from"));
    assert_eq!(fixture.retry_run(Some("typo")).unwrap_err().fix.unwrap(), "use one of first, gate, second");
    fixture.retry_run(Some("gate")).unwrap();
    assert_eq!(fixture.list_completed_ids(), ["first"]);
}

#[test]
fn an_edited_write_stays_finished_and_an_edited_gate_runs_again() {
    let mut fixture = Fixture::new(WRITES);
    fixture.run_steps(&["first", "gate"]);
    fixture.fail_at("second", ErrorKind::QueryFailed);
    fixture.pipeline = compile_pipeline(&WRITES.replace("from a", "from c").replace("min: 1", "min: 2"));
    let preview = fixture.run.clone().preview_retry(&fixture.pipeline, &RetryOptions::default(), true, NOW);
    assert_eq!(fixture.retry_run(None), Ok(vec![Effect::StartExecution]));
    assert_eq!(preview, Ok((fixture.run.clone(), vec!["first".into()])));
    assert_eq!(fixture.list_completed_ids(), ["first"]);
}

#[test]
fn a_batch_is_replaceable_only_until_a_step_may_have_delivered_it() {
    let mut fixture = Fixture::new(BATCH);
    fixture.run_steps(&["extract"]);
    fixture.fail_at("gate", ErrorKind::QualityBreach);
    fixture.retry_run(Some("extract")).unwrap();
    assert_eq!(fixture.run.batch.as_ref().unwrap().range, None);
    fixture.run_steps(&["extract", "gate"]);
    fixture.fail_at("copy", ErrorKind::AccessDenied);
    assert!(fixture.retry_run(Some("extract")).unwrap_err().message.contains("may have been delivered (copy)"));
}

#[test]
fn skip_needs_a_copy_of_the_rows_and_resync_does_not() {
    let mut fixture = Fixture::new(BATCH);
    fixture.fail_at("extract", ErrorKind::ValueOutOfRange);
    assert!(fixture.run.apply_event(RunEvent::SkipRequested, NOW).unwrap_err().message.contains("without a copy"));
    assert_eq!(
        fixture.run.apply_event(RunEvent::ResyncRequested, NOW),
        Ok(vec![Effect::AppendJournal, Effect::RemoveIncompleteFiles])
    );
    assert_eq!(fixture.run.get_next_action(), Some(NextAction::Abandoned));
}

#[test]
fn skip_commits_the_checkpoint_after_removing_incomplete_files() {
    let mut fixture = Fixture::new(BATCH);
    fixture.run_steps(&["extract"]);
    fixture.fail_at("gate", ErrorKind::QualityBreach);
    let expected =
        vec![Effect::AppendJournal, Effect::RemoveIncompleteFiles, Effect::CommitCheckpoint, Effect::AnnounceSkip];
    assert_eq!(fixture.run.apply_event(RunEvent::SkipRequested, NOW), Ok(expected));
}

#[test]
fn the_alert_of_skip_is_pending_until_it_is_queued() {
    let mut fixture = Fixture::new(BATCH);
    fixture.run_steps(&["extract"]);
    fixture.fail_at("gate", ErrorKind::QualityBreach);
    let mut resynced = fixture.run.clone();
    assert!(!resynced.apply_event(RunEvent::ResyncRequested, NOW).unwrap().contains(&Effect::AnnounceSkip));
    fixture.run.apply_event(RunEvent::SkipRequested, NOW).unwrap();
    assert!(fixture.run.list_pending_effects(NOW).ends_with(&[Effect::AnnounceSkip, Effect::CloseAttempt]));
    fixture.run.owes_skip_alert = false;
    assert!(!fixture.run.apply_event(RunEvent::SkipRequested, NOW).unwrap().contains(&Effect::AnnounceSkip));
}

#[test]
fn removing_the_pipeline_holds_its_batch() {
    let mut fixture = Fixture::new(BATCH);
    fixture.run_steps(&["extract"]);
    assert!(!fixture.run.apply_event(RunEvent::PipelineRemoved, NOW).unwrap().contains(&Effect::CommitCheckpoint));
    assert_eq!(fixture.run.get_next_action(), Some(NextAction::Held));
}

#[test]
fn the_checkpoint_moves_only_past_an_extracted_batch() {
    let mut fixture = Fixture::new(BATCH);
    let claimed = PipelineState { claim: Some(fixture.run.clone()), ..PipelineState::default() };
    let release_claim = |run: &Run| {
        let mut state = claimed.clone();
        state.release_claim(run);
        (state.claim, state.checkpoint)
    };
    assert_eq!(release_claim(&fixture.run), (None, None));
    fixture.run_steps(&["extract"]);
    assert_eq!(release_claim(&fixture.run), (None, Some(build_range(100).to_cursor())));
}

/// Sends the event that `choice` selects. `lag` makes its sender that many attempts out of date.
fn send_event(fixture: &mut Fixture, choice: u8, step_index: usize, lag: u32) -> Result<Vec<Effect>> {
    let ids: Vec<String> = fixture.pipeline.list_leaves().iter().map(|step| step.id.clone()).collect();
    let next_id = ids.iter().find(|id| !fixture.list_completed_ids().contains(&id.as_str()));
    let (id, attempt) = (next_id.unwrap_or(&ids[step_index]), fixture.run.attempt.saturating_sub(lag));
    let mut execution = fixture.get_execution();
    execution.name += &"-old".repeat(lag as usize);
    match choice {
        0..4 => fixture.start_task(id, &execution),
        4..8 => fixture.finish_step(id, attempt, &StepResult::default()),
        8 => fixture.start_task(id, &Execution { redrives: execution.redrives + 1, ..execution }),
        // The compiled state machine succeeds only after its last step.
        9 => Ok(fixture.end_execution(next_id.map(|_| ErrorKind::QueryFailed))),
        10 => Ok(fixture.end_execution(Some(ErrorKind::Unavailable))),
        11 => fixture.run.apply_event(RunEvent::CompletionSettled { attempt }, NOW),
        12 => fixture.run.apply_event(RunEvent::RetryDue { attempt }, NOW),
        13 => fixture.retry_run(None),
        14 => fixture.retry_run(Some(&ids[step_index])),
        15 => fixture.run.apply_event(RunEvent::SkipRequested, NOW),
        16 => fixture.run.apply_event(RunEvent::PipelineRemoved, NOW),
        _ => {
            let (step, error) = (fixture.get_step(id), Error::unavailable("cause"));
            fixture.run.apply_event(RunEvent::StepFailed { attempt, step: &step, error: &error }, NOW)
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn random_events_keep_the_invariants(
        body in prop::sample::select(vec![BATCH, WRITES]),
        events in prop::collection::vec((0..18_u8, 0..3_usize, prop::bool::weighted(0.15)), 1..60),
    ) {
        let mut fixture = Fixture::new(body);
        for (choice, step_index, is_stale) in events {
            let before = fixture.run.clone();
            let result = send_event(&mut fixture, choice, step_index, is_stale.into());
            if is_stale && matches!(choice, 0..=8 | 11 | 12 | 17) {
                prop_assert_eq!(&fixture.run, &before, "a stale event changed the record");
            }
            // The record store discards its copy after an error.
            if result.is_err() {
                fixture.run = before.clone();
            }
            let (run, pipeline) = (&fixture.run, &fixture.pipeline);
            let effects = result.unwrap_or_default();
            let is_abandoned = run.get_next_action() == Some(NextAction::Abandoned);
            prop_assert!(is_abandoned || before.get_next_action() != Some(NextAction::Abandoned));
            prop_assert!((before.attempt..=before.attempt + 1).contains(&run.attempt));
            prop_assert_eq!(effects.contains(&Effect::StartExecution), run.owner != before.owner);
            if effects.contains(&Effect::CommitCheckpoint) && run.batch.is_some() {
                prop_assert!(is_abandoned || run.list_undelivered_steps(pipeline).is_empty(), "rows were lost");
            }
            if effects.contains(&Effect::StartFollowers) {
                prop_assert_eq!(fixture.list_completed_ids().len(), 3);
            }
            // Only `retry --from` repeats a write.
            let mut writes = pipeline.list_leaves().into_iter().filter(|step| step.action.kind().is_write());
            prop_assert!(choice == 14 || writes.all(|step| run.is_step_completed(step) || !before.is_step_completed(step)));
            prop_assert_eq!(&serde_json::from_value::<Run>(serde_json::json!(run)).unwrap(), run);
        }
    }
}
