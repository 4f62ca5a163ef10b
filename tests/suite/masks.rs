//! `mask` and `metadata_columns` of a `new_rows` trigger.

use lakegate_columnar::describe_column;
use lakegate_poll::PollOutcome;
use lakegate_postgres::MaskKey;
use serde_json::{Value, json};

use crate::*;

const KEY: &str = "first key";
const HASHED_EMAIL: &str = ", mask_secret: SECRET, mask: { email: hash }";
const GATE: &str = "check: { connection: db, table: gate, rules: [row_count] }, archive: { to: LAKE/late/ }";
const ARCHIVE: &str = "archive: { to: LAKE/ }";

fn compute_hash(key: &str, text: &str) -> Value {
    String::from_utf8(MaskKey::new(key).hash_value(text.as_bytes()).into()).unwrap().into()
}

fn deploy_trigger(env: &TestDeployment, keys: &str, steps: &str) {
    let keys = keys.replace("SECRET", &format!("{}/mask", env.name));
    env.deploy_pipelines(&format!(
        "pipelines: {{ p: {{ trigger: {{ new_rows: {{ connection: db, table: t{keys} }} }}, steps: [{steps}] }} }}"
    ));
}

async fn create_masked_source(cluster: &Cluster, definition: &str, keys: &str, steps: &str) -> TestDeployment {
    let env = create_source(cluster, definition, "", "").await;
    env.put_secret("mask", KEY).await;
    deploy_trigger(&env, keys, steps);
    env
}

async fn deliver_rows(env: &TestDeployment) -> Value {
    json!(env.read_archived_rows(&env.poll_and_run().await.unwrap()).await)
}

/// Searches the rows of every Parquet object, and the bytes of every other object, of the work bucket and the lake.
async fn assert_not_stored(env: &TestDeployment, value: &str) {
    let keys = env.list_keys("").await;
    assert!(!json!(env.read_rows(keys.clone()).await).to_string().contains(value), "a Parquet file has {value}");
    for key in keys {
        let file = env.aws.objects().download_object(&env.aws.store.format_url(&key)).await.unwrap();
        assert!(!String::from_utf8_lossy(&std::fs::read(file.path()).unwrap()).contains(value), "{key} has {value}");
    }
}

#[tokio::test]
async fn a_hash_is_of_the_output_text_and_a_redacted_column_keeps_its_type_as_under_changes() {
    let cluster = Cluster::with_logical_wal(17);
    let values = [
        ("email", "text", "'é@private'", "é@private"),
        ("code", "char(4)", "'ab'", "ab  "),
        ("flag", "bool", "true", "t"),
        ("address", "inet", "'10.0.0.1'", "10.0.0.1"),
        ("born", "timestamptz", "'2000-01-01 01:00+01'", "2000-01-01 00:00:00+00"),
        ("ratio", "float8", "1e20", "1e+20"),
        ("salary", "numeric(8,2)", "5", "5.00"),
        ("tags", "int[]", "'{1,NULL}'", "{1,NULL}"),
        ("pair", "pair", "row(null, null)", "(,)"),
    ];
    let columns: String = values.iter().map(|(name, declared, ..)| format!(", {name} {declared}")).collect();
    let literals: String = values.iter().map(|(_, _, literal, _)| format!(", {literal}")).collect();
    let masks: String = values.iter().map(|(name, ..)| format!(", {name}: hash")).collect();
    cluster.run_sql("create type pair as (a int, b int); create domain amount as numeric(9,3) not null").await;
    let definition = format!(
        "(id int primary key, debt amount, price numeric(5,1){columns}); insert into t values (1, 7, 8{literals}), (2, 7, 8{});
         create role reader login; alter role reader set timezone = 'Asia/Tokyo';
         grant select (xmin, id, {}) on t to reader",
        ", null".repeat(values.len()),
        values.map(|(name, ..)| name).join(", ")
    );
    let masks = format!("Debt: redact, price: redact{masks}");
    let keys = format!(", mask_secret: SECRET, mask: {{ {masks} }}");
    let check = "check: { of: batch, samples: all, rules: [pattern: { column: born, regex: '^[0-9a-f]{64}$' }, \
                 pattern: { column: email, regex: '@', severity: warn }] }";
    let env = create_masked_source(&cluster, &definition, &keys, &format!("{check}, {ARCHIVE}")).await;
    env.put_secret("db", &cluster.url_as("reader")).await;
    cluster.run_sql("alter role reader set log_statement = 'all'").await;

    let rows = deliver_rows(&env).await;
    for (name, _, _, text) in values {
        assert_eq!([&rows[0][name], &rows[1][name]], [&compute_hash(KEY, text), &Value::Null], "{name}");
    }
    assert!(rows[0]["debt"].is_null() && rows[0]["price"].is_null());
    let key = env.list_keys("lake/").await.into_iter().find(|key| key.ends_with(".parquet")).unwrap();
    let file = env.aws.objects().download_object(&env.aws.store.format_url(&key)).await.unwrap();
    let schema = lakegate_columnar::read_schema(file.path()).unwrap();
    let types: Vec<String> = schema.fields().iter().map(|field| describe_column(field).format_type()).collect();
    assert_eq!(types[..3], ["int4", "numeric(9,3)", "numeric(5,1)"]);
    assert_eq!(types[3..], ["text"; 9]);
    assert_not_stored(&env, "@private").await;
    let log = std::fs::read_to_string(cluster.get_data_directory().with_file_name("log")).unwrap();
    assert!(log.contains("COPY (SELECT") && !log.contains(KEY));

    cluster.run_sql("create publication lakegate for table t").await;
    let capture = TestDeployment::new(&format!(
        "pipelines: {{ p: {{ steps: [archive: {{ to: 'LAKE/{{{{ table.name }}}}/' }}], trigger: {{ changes: {{ connection: db, \
         publication: lakegate, start: now, mask_secret: {}/mask, tables: {{ t: {{ mask: {{ {masks} }} }} }} }} }} }} }}",
        env.name
    ))
    .await;
    capture.put_secret("db", &cluster.url()).await;
    capture.poll_and_run().await;
    cluster.run_sql("update t set id = id where id = 1").await;
    assert_succeeded(&capture.poll_and_run().await.unwrap());
    let mut change = capture.read_rows(capture.list_keys("lake/").await).await.remove(0);
    change.retain(|name, _| !name.starts_with("_lakegate"));
    assert_eq!(json!(change), rows[0]);
}

#[tokio::test]
async fn a_masked_key_is_in_no_error_and_no_slice_boundary() {
    let cluster = Cluster::start();
    let definition = "(email text primary key, born date); insert into t values ('a@private', 'infinity')";
    let env = create_masked_source(&cluster, definition, HASHED_EMAIL, ARCHIVE).await;
    assert_error(get_failure(&env.poll_and_run().await.unwrap()), ErrorKind::ValueOutOfRange, &["`born`", "row 1"]);
    assert_not_stored(&env, "@private").await;

    let tracking = lakegate_postgres::render_tracking_ddl("base", "lakegate_xid");
    cluster
        .run_sql(&format!(
            "drop table t; create table base (id int, email text, padding text); {tracking};
             insert into base select i, nullif(i, 1) || '@private', repeat('x', 1000) from generate_series(1, 2500) i;
             create view t as select * from base"
        ))
        .await;
    let env = TestDeployment::new(&format_archive_pipeline("", "")).await;
    env.put_secret("db", &cluster.url()).await;
    env.put_secret("mask", KEY).await;
    deploy_trigger(&env, &format!("{HASHED_EMAIL}{COLUMN}, key: [email], slice_mb: 1"), ARCHIVE);
    assert_eq!(env.deliver_next_ids().await, Vec::from_iter(1..=2500));
    assert!(env.list_keys("lake/").await.len() > 2, "the view was not sliced");
    assert_not_stored(&env, "@private").await;
}

#[tokio::test]
async fn settings_that_would_leak_or_lose_rows_are_rejected() {
    let cluster = Cluster::start();
    let definition = "(id int primary key, email text, _lakegate_batch int); insert into t values (1, 'a@private')";
    let env = create_masked_source(&cluster, definition, "", ARCHIVE).await;
    let deleting = format!("{ARCHIVE}, delete_rows: {{}}");
    for (keys, steps, expected) in [
        (", mask: { emial: redact }", ARCHIVE, "`mask` names `emial`, which is no column"),
        (", mask: { id: redact }", ARCHIVE, "`id` is in the key"),
        (", mask_secret: SECRET, mask: { id: hash }", &deleting, "its key column `id` is masked"),
        (", metadata_columns: true", ARCHIVE, "has a column `_lakegate_batch`"),
    ] {
        deploy_trigger(&env, keys, steps);
        assert_error(&env.expect_poll_fault().await, ErrorKind::InvalidInput, &[expected]);
    }
    deploy_trigger(&env, &format!("{HASHED_EMAIL}, metadata_columns: true, exclude: [_lakegate_batch]"), &deleting);
    let expected = json!([{"id": 1, "email": compute_hash(KEY, "a@private"), "_lakegate_batch": 1}]);
    assert_eq!(deliver_rows(&env).await, expected);
    assert_eq!(cluster.run_sql("select count(*) from t").await, ["0"]);
}

#[tokio::test]
async fn a_renamed_or_new_column_does_not_bypass_a_mask() {
    let cluster = Cluster::start();
    let definition = "(id int, email text); insert into t values (1, 'a@private')";
    let env = create_masked_source(&cluster, definition, HASHED_EMAIL, ARCHIVE).await;
    deliver_rows(&env).await;
    cluster.run_sql("alter table t add copy text; update t set copy = email").await;
    assert_error(&env.expect_poll_fault().await, ErrorKind::SchemaChanged, &["`copy`", "`mask`"]);
    let format_keys = |masks: &str| format!(", mask_secret: SECRET, mask: {{ email: hash, {masks} }}");
    deploy_trigger(&env, &format_keys("copy: redact"), ARCHIVE);
    assert_eq!(deliver_rows(&env).await, json!([{"id": 1, "email": compute_hash(KEY, "a@private"), "copy": null}]));

    cluster.run_sql("alter table t rename email to old; alter table t add email text").await;
    deploy_trigger(&env, &(format_keys("copy: redact") + ", new_columns: deliver"), ARCHIVE);
    for _ in 0..2 {
        let expected = ["`email` of public.t was renamed to `old`", "`old: hash`"];
        assert_error(&env.expect_poll_fault().await, ErrorKind::InvalidInput, &expected);
        env.resync_pipeline().await;
    }
    deploy_trigger(&env, &format_keys("copy: redact, old: hash"), ARCHIVE);
    assert_eq!(deliver_rows(&env).await[0]["old"], compute_hash(KEY, "a@private"));

    cluster
        .run_sql("alter table t rename old to x; alter table t rename copy to old; alter table t rename x to copy")
        .await;
    assert_contains(env.expect_poll_fault().await, &["`old: redact`"]);
    assert_not_stored(&env, "@private").await;
}

#[tokio::test]
async fn an_edited_mask_or_another_key_stops_the_pipeline() {
    let cluster = Cluster::start();
    let env = create_masked_source(&cluster, "(id int, email text); insert into t values (1, 'a')", "", ARCHIVE).await;
    let update_row = async || cluster.run_sql("update t set id = id").await;
    deliver_rows(&env).await;

    update_row().await;
    deploy_trigger(&env, HASHED_EMAIL, ARCHIVE);
    let expected = ["`email` was unmasked and would now be hashed", "lakegate accept p", "lakegate resync p"];
    assert_error(&env.expect_poll_fault().await, ErrorKind::SchemaChanged, &expected);
    env.accept_change().await;
    assert_eq!(deliver_rows(&env).await[0]["email"], compute_hash(KEY, "a"));

    let hold_with_key = async |key: &str| {
        update_row().await;
        env.put_secret("mask", key).await;
        let held = env.poll_and_run().await.unwrap();
        assert_error(get_failure(&held), ErrorKind::SourceChanged, &["the mask key in the secret"]);
        held
    };
    let held = hold_with_key("second key").await;
    env.put_secret("mask", KEY).await;
    assert_eq!(env.read_archived_rows(&env.retry_run(&held, None).await).await[0]["email"], compute_hash(KEY, "a"));
    let held = hold_with_key("second key").await;
    env.accept_change().await;
    assert_eq!(
        env.read_archived_rows(&env.load_run(&held.id).await).await[0]["email"],
        compute_hash("second key", "a")
    );
    env.put_secret("mask", "third key").await;
    env.resync_pipeline().await;
    assert_eq!(deliver_rows(&env).await[0]["email"], compute_hash("third key", "a"));

    deploy_trigger(&env, "", ARCHIVE);
    assert_contains(env.expect_poll_fault().await, &["`email` was hashed and would now be unmasked"]);
    deploy_trigger(&env, HASHED_EMAIL, ARCHIVE);
    assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Idle);
    deploy_trigger(&env, "", ARCHIVE);
    env.resync_pipeline().await;
    env.expect_poll_fault().await;
    env.accept_change().await;
    assert_eq!(deliver_rows(&env).await[0]["email"], "a");
}

#[tokio::test]
async fn a_batch_that_was_held_before_a_mask_was_added_is_delivered_masked() {
    let cluster = Cluster::start();
    let definition = "(id int, email text, phone int, born date); insert into t values (1, 'a', 42, '2000-01-01'); drop table if exists gate";
    for earlier_steps in ["", "archive: { to: LAKE/early/ }, "] {
        let steps = format!("{earlier_steps}{GATE}");
        let format_keys = |masks: &str| {
            format!(
                ", columns: [id, email, phone, born], metadata_columns: true, mask_secret: SECRET, mask: {{ {masks} }}"
            )
        };
        let env = create_masked_source(&cluster, definition, ", metadata_columns: true", &steps).await;
        let held = env.poll_and_run().await.unwrap();
        cluster.run_sql("create table gate as select 1").await;

        deploy_trigger(&env, ", mask: { emial: redact }", &steps);
        assert_contains(get_failure(&env.retry_run(&held, None).await), &["`mask` names `emial`"]);
        if !earlier_steps.is_empty() {
            deploy_trigger(&env, &format_keys("born: hash"), &steps);
            assert_contains(get_failure(&env.retry_run(&held, None).await), &["`born` cannot be hashed", "resync"]);
        }
        deploy_trigger(&env, &format_keys("email: hash, phone: hash, born: redact"), &steps);
        let (email, phone) = (compute_hash(KEY, "a"), compute_hash(KEY, "42"));
        let expected = json!([{"id": 1, "email": email, "phone": phone, "born": null, "_lakegate_batch": 1}]);
        // The second retry must not hash the hashes.
        for from in [None, Some("check")] {
            assert_succeeded(&env.retry_run(&held, from).await);
            assert_eq!(json!(env.read_rows(env.list_keys("lake/late/").await).await), expected);
        }
        let has_warning = env.load_run(&held.id).await.warnings.iter().any(|warning| warning.contains("now masked"));
        let is_stopped = matches!(env.poll_once().await.unwrap(), PollOutcome::Fault(_));
        assert_eq!([has_warning, is_stopped], [!earlier_steps.is_empty(); 2]);
    }
}

#[tokio::test]
async fn the_batch_number_increases_across_batches_retries_and_resync() {
    let cluster = Cluster::start();
    let steps = format!("check: {{ of: batch, rules: [nulls: {{ column: id }}] }}, {ARCHIVE}");
    let env =
        create_masked_source(&cluster, "(id int); insert into t values (1)", ", metadata_columns: true", &steps).await;
    assert_eq!(deliver_rows(&env).await, json!([{"id": 1, "_lakegate_batch": 1}]));
    cluster.run_sql("update t set id = null").await;
    let held = env.poll_and_run().await.unwrap();
    cluster.run_sql("update t set id = 2").await;
    let retried = env.retry_run(&held, Some("extract")).await;
    assert_eq!(json!(env.read_archived_rows(&retried).await), json!([{"id": 2, "_lakegate_batch": 2}]));
    env.resync_pipeline().await;
    assert_eq!(deliver_rows(&env).await, json!([{"id": 2, "_lakegate_batch": 3}]));
}
