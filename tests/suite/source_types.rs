//! Every Parquet file of a run keeps its columns' source types, as pyarrow reads them.

use std::process::Command;

use lakegate_state::keys::format_files_prefix;
use lakegate_tests::{Cluster, TestDeployment, get_stack_setting};
use serde_json::{Value, json};

use crate::*;

const PRINT_METADATA: &str = "
import json, sys, pyarrow.parquet
decode = lambda field: {key.decode(): value.decode() for key, value in (field.metadata or {}).items()}
print(json.dumps([{field.name: decode(field) for field in pyarrow.parquet.read_schema(path)} for path in sys.argv[1:]]))
";

/// For each Parquet object under `prefix`, the metadata of each field.
async fn read_field_metadata(env: &TestDeployment, prefix: &str) -> Vec<Value> {
    let mut files = Vec::new();
    for key in env.list_keys(prefix).await.iter().filter(|key| key.ends_with(".parquet")) {
        files.push(env.aws.objects().download_object(&env.aws.store.format_url(key)).await.unwrap());
    }
    let mut python = Command::new(get_stack_setting("/python"));
    let output = python.args(["-c", PRINT_METADATA]).args(files.iter().map(|file| file.path())).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[tokio::test]
async fn source_types_survive_a_quarantine_and_an_exclusion() {
    let format_pipeline = |keys| {
        let steps = "check: { of: batch, quarantine: { to: LAKE/bad/, max: 9 }, rules: [range: { column: amount, from: 0, severity: quarantine }] },
            archive: { to: LAKE/early/ }, check: { connection: db, table: gate, rules: [row_count] }, archive: { to: LAKE/late/ }";
        format_archive_pipeline(keys, "").replace("archive: { to: LAKE/ }", steps)
    };
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(amount numeric, code char(4), card int8)", "", "").await;
    env.deploy_pipelines(&format_pipeline(""));
    cluster.run_sql("insert into t values (1, 'DE', 4111), (-1, 'FR', 4112)").await;
    let held = env.poll_and_run().await.unwrap();

    let narrowed = json!({
        "amount": {"lakegate:source": "postgres", "lakegate:source_type": "numeric", "lakegate:type": "\"decimal\""},
        "code": {"lakegate:source": "postgres", "lakegate:source_type": "bpchar(4)", "lakegate:text_type": "padded",
            "lakegate:locale": "ascii", "lakegate:database_locale": "ascii"},
    });
    let mut whole = narrowed.clone();
    whole["card"] = json!({"lakegate:source": "postgres", "lakegate:source_type": "int8"});
    let mut quarantined = whole.clone();
    quarantined["lakegate_broken_rules"] = json!({});
    // The extracted batch, its kept rows and its quarantined rows.
    let mut batch = read_field_metadata(&env, &format_files_prefix(&held.id)).await;
    batch.sort_by_key(|fields| *fields == quarantined);
    assert_eq!(json!(batch), json!([whole, whole, quarantined]));
    assert_eq!(read_field_metadata(&env, "lake/bad/").await, [quarantined]);
    assert_eq!(read_field_metadata(&env, "lake/early/").await, [whole]);

    cluster.run_sql("create table gate as select 1").await;
    env.deploy_pipelines(&format_pipeline(", exclude: [card]"));
    assert_succeeded(&env.retry_run(&held, None).await);
    assert_eq!(read_field_metadata(&env, "lake/late/").await, [narrowed]);
}
