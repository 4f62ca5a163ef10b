use lakegate_config::{Document, file::Connection};
use lakegate_state::{
    capture::CaptureState,
    run::{Batch, NextAction, Run, RunCompletion, RunId},
};

use super::{effects::EffectKind::*, *};

const ARCHIVE: &str = "archive: { to: 's3://lake/{{ table.name }}/' }";
const LOAD: &str = "load: { connection: lake, into: shop.t }";

fn compile_deployment(trigger: &str, steps: &str) -> Deployment {
    let text = format!(
        "version: 1\nname: shop\nconnections: {{ db: {{ type: postgres, secret: db }}, alias: {{ type: postgres, secret: db }}, \
         other: {{ type: postgres, secret: other }}, lake: {{ type: iceberg, catalog: glue, location: s3://tables }} }}\n\
         pipelines:\n  p: {{ trigger: {{ {trigger} }}, steps: [{steps}] }}\n"
    );
    Document::parse("lakegate.yaml".as_ref(), text).unwrap().compile_deployment(None).unwrap()
}

fn compile_new_rows(keys: &str) -> Deployment {
    compile_deployment(&format!("new_rows: {{ {keys} }}"), "archive: { to: s3://lake/t/ }")
}

fn compile_changes(keys: &str) -> Deployment {
    compile_deployment(&format!("changes: {{ connection: db, publication: lake, {keys} }}"), ARCHIVE)
}

fn build_used_state() -> PipelineState {
    PipelineState { claims: 1, ..PipelineState::default() }
}

fn build_capturing_state(deployment: &Deployment) -> PipelineState {
    let Connection::Postgres(connection) = &deployment.connections["db"] else { unreachable!() };
    PipelineState { capture: Some(CaptureState::new(connection.clone())), ..build_used_state() }
}

fn list_effects(old: &Deployment, local: &Deployment, state: &PipelineState) -> Vec<Effect> {
    let (old, new) = (old.pipelines.get("p").map(|pipeline| (old, pipeline)), local.pipelines.get("p"));
    Transition { old, new, local, state, claimed: state.claim.as_ref() }.list_effects()
}

fn list_kinds(old: &Deployment, local: &Deployment, state: &PipelineState) -> Vec<EffectKind> {
    list_effects(old, local, state).iter().map(|effect| effect.kind).collect()
}

fn build_held_state(deployment: &Deployment) -> PipelineState {
    let (id, now) = (RunId::parse("p/20270115T080000Z-0a").unwrap(), jiff::Timestamp::now());
    let period = deployment.pipelines["p"].metadata.calendar.find_period_at(now).unwrap();
    let completion = Some(RunCompletion::new(Some(lakegate_core::Error::invalid("cause")), NextAction::Held, now));
    let run = Run::new(id, "new rows".into(), period, Default::default(), now);
    PipelineState { claim: Some(Run { batch: Some(Batch::default()), completion, ..run }), ..build_used_state() }
}

#[test]
fn an_edit_of_new_rows_affects_data_unless_it_is_known_to_be_harmless() {
    let old = compile_new_rows("connection: db, table: t, where: a > 1");
    let cases: [(&str, &[EffectKind]); 9] = [
        ("connection: db, table: t, where: a > 1, every: 1h, slice_mb: 64, start: now", &[]),
        ("connection: alias, table: t, where: a  >  1", &[]),
        ("connection: db, table: t, where: a > 1, track: { column: x }", &[]),
        ("connection: db, table: t, where: a > 2", &[Hold]),
        ("connection: db, table: t", &[Hold]),
        ("connection: db, table: u, where: a > 1", &[LostCheckpoint]),
        ("connection: other, table: t, where: a > 1", &[SourceEdit]),
        ("connection: db, table: t, where: a > 1, exclude: [b, c]", &[SourceEdit]),
        ("connection: db, table: t, where: a > 1, mask: { b: redact }", &[SourceEdit]),
    ];
    for (keys, expected) in cases {
        let new = compile_new_rows(keys);
        assert_eq!(list_kinds(&old, &new, &build_used_state()), expected, "{keys}");
        assert_eq!(list_kinds(&old, &new, &PipelineState::default()), [], "{keys}");
    }
    let tracked = compile_new_rows("connection: db, table: t, where: a > 1, track: { column: x }");
    assert_eq!(list_kinds(&tracked, &old, &build_used_state()), [Hold]);
}

#[test]
fn removing_or_replacing_a_changes_trigger_loses_the_checkpoint_and_abandons_the_slot() {
    let old = compile_changes("every: 5m");
    let (state, mut removed) = (build_capturing_state(&old), old.clone());
    assert_eq!(list_kinds(&old, &compile_changes("every: 1h"), &state), []);
    assert_eq!(list_kinds(&old, &compile_changes("tables: { t: { exclude: [a] } }"), &state), [NewSnapshot]);
    let replaced = compile_new_rows("connection: db, table: t");
    assert_eq!(list_kinds(&old, &replaced, &state), [LostCheckpoint, AbandonedSlot, NewSnapshot]);
    let effects = list_effects(&old, &compile_new_rows("connection: db, table: t, start: now"), &state);
    assert!(effects[2].message.contains("`start: now`"));

    removed.pipelines.clear();
    assert!(list_effects(&old, &removed, &state)[1].message.contains("is dropped within"));
    removed.connections.clear();
    assert!(list_effects(&old, &removed, &state)[1].message.contains("until you drop it"));

    let mut dropped = state;
    dropped.capture.as_mut().unwrap().record_dropped_slot();
    assert_eq!(list_kinds(&removed, &old, &dropped), [Hold]);
}

#[test]
fn a_held_batch_is_stranded_only_if_it_loses_its_pipeline_or_a_destination() {
    let compile = |steps: &str| compile_deployment("new_rows: { connection: db, table: t }", steps);
    let old = compile("archive: { to: s3://lake/a/ }, archive: { to: s3://lake/b/ }");
    let (state, mut removed) = (build_held_state(&old), old.clone());
    removed.pipelines.clear();
    assert_eq!(list_kinds(&old, &compile("archive: { to: s3://lake/a/ }, archive: { to: s3://lake/c/ }"), &state), []);
    assert_eq!(list_kinds(&old, &compile("archive: { to: s3://lake/a/ }"), &state), [StrandedBatch]);
    assert_eq!(list_kinds(&old, &removed, &state), [LostCheckpoint, StrandedBatch]);
}

#[test]
fn a_new_load_target_takes_a_snapshot_and_another_mode_holds() {
    let compile = |steps: &str| compile_deployment("new_rows: { connection: db, table: t }", steps);
    let old = compile(LOAD);
    let mut state = build_held_state(&old);
    state.stream.last_batches.insert(0, 1);
    state.stream.target_ids.insert(old.pipelines["p"].list_loads()[0].1.target_id.clone());
    assert_eq!(list_kinds(&old, &old, &state), []);
    assert_eq!(list_kinds(&old, &compile(&LOAD.replace("shop.t", "shop.u")), &state), [NewSnapshot]);
    assert_eq!(list_kinds(&old, &compile(&LOAD.replace("shop.t", "shop.t, mode: append")), &state), [Hold]);
}

#[test]
fn edits_have_the_keys_and_rules_of_the_file() {
    let compile = |every: &str, max: u32| {
        let check = format!(
            "check: {{ of: batch, rules: [duplicates: {{ columns: [id] }}, nulls: {{ column: a, max: {max} }}] }}"
        );
        compile_deployment(
            &format!("new_rows: {{ connection: db, table: t, every: {every} }}"),
            &format!("{check}, {LOAD}"),
        )
    };
    let (old, new) = (compile("5m", 5), compile("1h", 1));
    let edits = edits::list_pipeline_edits(&old.pipelines["p"], &new.pipelines["p"]);
    let mut lines: Vec<String> = edits.iter().map(ToString::to_string).collect();
    lines.sort();
    let expected = [
        "+ steps.check.rules: { nulls: { column: a, severity: fail, max: 1 } }",
        "- steps.check.rules: { nulls: { column: a, severity: fail, max: 5 } }",
        "~ trigger.new_rows.every: 5m -> 1h",
    ];
    assert_eq!(lines, expected);
    assert_eq!(edits::list_setting_edits(&old, &new), []);
}
