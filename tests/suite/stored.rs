//! Records of every released format open whole. The fixtures are never edited: a new format gets a new directory.

use lakegate_core::to_json;
use lakegate_state::{
    pipeline::PipelineState,
    run::{Run, RunSummary},
    source::Manifest,
};
use lakegate_tests::{TestDeployment, get_repository_root};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::*;

async fn store_record(env: &TestDeployment, record: &Value) {
    env.aws.objects().put_object(&env.aws.store.format_url("record"), record.to_string().into()).await.unwrap();
}

/// Whether all that `old` holds is in `new`, which may have more keys.
fn contains_all(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Object(old), _) => old.iter().all(|(key, value)| contains_all(value, &new[key])),
        (Value::Array(old), Value::Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| contains_all(old, new))
        }
        _ => old == new,
    }
}

fn read_record(format: u32, name: &str) -> Value {
    serde_json::from_slice(
        &std::fs::read(get_repository_root().join(format!("tests/fixtures/format-{format}/{name}.json"))).unwrap(),
    )
    .unwrap()
}

async fn assert_opens<T: DeserializeOwned + Serialize>(env: &TestDeployment, name: &str) {
    for format in [1, 2] {
        let record = read_record(format, name);
        store_record(env, &record).await;
        let opened = json!(env.aws.store.get_record::<T>("record").await.unwrap());
        assert!(contains_all(&record["data"], &opened), "{name} lost something: {opened}");
        // The current format is written back byte for byte, so a new, renamed or reordered field fails here.
        assert!(format == 1 || to_json(&opened) == to_json(&record["data"]), "{name} is now written as {opened}");
    }
}

#[test]
fn step_fingerprints_are_those_of_format_1() {
    let directory = get_repository_root().join("tests/fixtures/format-1");
    let deployment =
        lakegate_config::Document::read(&directory.join("steps.yaml")).unwrap().compile_deployment(None).unwrap();
    let steps = deployment
        .pipelines
        .values()
        .flat_map(|pipeline| pipeline.list_leaves().into_iter().map(move |step| (pipeline.name(), step)));
    let lines: String =
        steps.map(|(pipeline, step)| format!("{pipeline} {} {}\n", step.id, step.fingerprint)).collect();
    assert_eq!(lines, std::fs::read_to_string(directory.join("fingerprints.txt")).unwrap());
}

#[tokio::test]
async fn every_format_opens_whole_and_a_later_format_is_rejected() {
    let env = TestDeployment::new(&format_archive_pipeline("", "")).await;
    assert_opens::<PipelineState>(&env, "state").await;
    assert_opens::<Run>(&env, "run").await;
    assert_opens::<Manifest>(&env, "manifest").await;
    assert_opens::<Vec<RunSummary>>(&env, "journal").await;

    store_record(&env, &json!({"format": 3, "rearranged": true})).await;
    assert_contains(env.aws.store.get_record::<PipelineState>("record").await.unwrap_err(), &["format 3", "later one"]);
}
