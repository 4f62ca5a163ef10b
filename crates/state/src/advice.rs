//! What an operator should do about a failed run.

use lakegate_config::{
    deployment::{Deployment, EXTRACT, Step, StepKind},
    period::Period,
};
use lakegate_core::{Error, ErrorKind};

use crate::run::{NextAction, RunCompletion, RunId};

/// What to do about a run that ended with `completion`.
pub fn format_advice(deployment: &Deployment, run: &RunId, completion: &RunCompletion) -> String {
    let [retry, skip] = ["retry", "skip"].map(|verb| deployment.format_command(format!("{verb} {run}")));
    let kind = completion.error.as_ref().map(|error| error.kind);
    let is_failed = |step: &Step| Some(&step.id) == completion.failed_step.as_ref();
    let stages = deployment.pipelines.get(&run.pipeline).map_or(&[][..], |pipeline| &pipeline.steps);
    // The other branches of a `parallel` have begun too.
    let last_stage = stages.iter().position(|stage| stage.list_leaves().into_iter().any(is_failed));
    let begun: Vec<&Step> =
        stages[..last_stage.map_or(stages.len(), |index| index + 1)].iter().flat_map(Step::list_leaves).collect();
    let can_read_again = begun.iter().all(|step| step.id == EXTRACT || is_failed(step) || !step.action.is_delivery());
    let is_load = begun.iter().any(|step| is_failed(step) && step.action.kind() == StepKind::Load);
    let [accept, resync] =
        ["accept", "resync"].map(|verb| deployment.format_command(format!("{verb} {}", run.pipeline)));
    let (held, give_up) = if deployment.captures_changes(&run.pipeline) {
        (
            "The pipeline is held, and new changes wait in the work bucket.",
            format!("give the batch up with `{skip}`, which takes a new snapshot of its tables"),
        )
    } else {
        ("The pipeline is held and new rows wait.", format!("give the batch up with `{skip}`"))
    };
    let next = match completion.next_action {
        NextAction::Finished if kind == Some(ErrorKind::OutcomeUnknown) => String::new(),
        NextAction::Held if is_load && kind == Some(ErrorKind::QualityBreach) => {
            let repair = if can_read_again { format!("{retry} --from extract") } else { resync };
            format!(
                "{held} If the deletions are intended, `{accept}` loads this batch. If not, restore the rows in the source and run `{repair}`."
            )
        }
        NextAction::Held if is_load && kind.is_some_and(ErrorKind::is_source_change) => {
            format!(
                "{held} `{resync}` gives the batch up and delivers every row of the source again; `accept` cannot help."
            )
        }
        NextAction::Held if kind.is_some_and(|kind| kind == ErrorKind::OutcomeUnknown || kind.is_source_change()) => {
            held.into()
        }
        NextAction::Held if kind == Some(ErrorKind::QualityBreach) && can_read_again => {
            format!("{held} Resume with `{retry}`, adding `--from extract` if you fixed the source, or {give_up}.")
        }
        NextAction::RetryAt(_) => "It will be tried again by itself.".into(),
        NextAction::Held => format!("{held} Resume with `{retry}`, or {give_up}."),
        NextAction::Finished => format!("Resume with `{retry}`."),
        NextAction::Abandoned => "It cannot be resumed.".into(),
    };
    // The commands for a changed source do not fit an error of `load`, which is about a target.
    let get_fix = |error: Error| if is_load { error.fix } else { deployment.add_resolution(&run.pipeline, error).fix };
    let fix = completion.error.clone().and_then(get_fix);
    deployment.add_environment(fix.map_or(next.clone(), |fix| format!("Fix: {fix}\n{next}")).trim_end())
}

/// What to do about a run for `period` that was skipped.
pub fn format_rerun_advice(deployment: &Deployment, run: &RunId, period: &Period) -> String {
    let command = deployment.format_command(format!("run {} --date {}", run.pipeline, period.format_label()));
    format!("Run it again with `{command}`.")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{NOW, compile_deployment};

    fn format_gate_advice(kind: ErrorKind, next_action: NextAction) -> String {
        let deployment = compile_deployment(
            "trigger: { new_rows: { connection: db, table: t } }, steps: [\
             { id: gate, check: { of: batch, rules: [nulls: { column: id }] } }, archive: { to: 's3://lake/t/' }]",
        );
        let completion = RunCompletion::new(Some(kind.with_message("cause")), next_action, NOW);
        format_advice(
            &deployment,
            &RunId::parse("p/1").unwrap(),
            &RunCompletion { failed_step: Some("gate".into()), ..completion },
        )
    }

    #[test]
    fn an_automatic_retry_needs_no_command() {
        assert_eq!(
            format_gate_advice(ErrorKind::Unavailable, NextAction::RetryAt(NOW)),
            "It will be tried again by itself."
        );
    }

    #[test]
    fn advice_for_changes_names_snapshots_and_never_accepts_a_changed_source() {
        let deployment = compile_deployment(
            "trigger: { changes: { connection: db, publication: all } }, steps: [notify: { to: chat, text: hi }]",
        );
        let format_held_advice = |kind: ErrorKind| {
            let completion = RunCompletion::new(Some(kind.with_message("cause")), NextAction::Held, NOW);
            format_advice(&deployment, &RunId::parse("p/1").unwrap(), &completion)
        };
        assert!(format_held_advice(ErrorKind::AccessDenied).ends_with("takes a new snapshot of its tables."));
        let advice = format_held_advice(ErrorKind::SourceChanged);
        assert!(advice.contains("`lakegate resync p` replaces the slot") && !advice.contains("accept"), "{advice}");
    }

    #[test]
    fn a_hold_of_load_names_the_commands_that_release_it() {
        const LOAD: &str = "load: { connection: lake, into: a.b }";
        let format_load_advice = |steps: &str, kind: ErrorKind| {
            let deployment = compile_deployment(&format!(
                "trigger: {{ new_rows: {{ connection: db, table: t }} }}, steps: [{steps}]"
            ));
            let completion = RunCompletion::new(Some(kind.with_message("cause")), NextAction::Held, NOW);
            let completion = RunCompletion { failed_step: Some("load".into()), ..completion };
            let advice = format_advice(&deployment, &RunId::parse("p/1").unwrap(), &completion);
            advice.split('`').filter(|part| part.starts_with("lakegate")).collect::<Vec<_>>().join("; ")
        };
        let parallel = format!("parallel: [{LOAD}, archive: {{ to: s3://lake }}]");
        for (steps, kind, expected) in [
            (LOAD, ErrorKind::QualityBreach, "lakegate accept p; lakegate retry p/1 --from extract"),
            (&parallel, ErrorKind::QualityBreach, "lakegate accept p; lakegate resync p"),
            (LOAD, ErrorKind::SourceChanged, "lakegate resync p"),
            (LOAD, ErrorKind::AccessDenied, "lakegate retry p/1; lakegate skip p/1"),
        ] {
            assert_eq!(format_load_advice(steps, kind), expected);
        }
    }

    #[test]
    fn only_a_breach_suggests_reading_the_source_again() {
        assert!(format_gate_advice(ErrorKind::QualityBreach, NextAction::Held).contains("`--from extract`"));
        let advice = format_gate_advice(ErrorKind::AccessDenied, NextAction::Held);
        assert!(advice.contains("lakegate retry p/1") && !advice.contains("--from"), "{advice}");
    }

    #[test]
    fn every_command_of_the_advice_has_the_environment() {
        let mut deployment = compile_deployment(
            "trigger: { new_rows: { connection: db, table: t } }, steps: [load: { connection: lake, into: a.b }]",
        );
        deployment.environment = Some("prod".into());
        let run = RunId::parse("p/1").unwrap();
        for kind in [ErrorKind::OutcomeUnknown, ErrorKind::QualityBreach, ErrorKind::SchemaChanged] {
            let error = kind.with_message("cause").with_fix(crate::resume::describe_resolution(&run, "load"));
            let advice = format_advice(&deployment, &run, &RunCompletion::new(Some(error), NextAction::Held, NOW));
            assert!(advice.contains("`lakegate retry p/1 --from load --env prod`"), "{advice}");
            assert_eq!(advice.matches("`lakegate ").count(), advice.matches(" --env prod").count(), "{advice}");
        }
    }
}
