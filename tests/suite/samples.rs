//! Samples hold the key and the rule's columns, unless `samples` says otherwise.

use lakegate_core::location::ObjectUrl;
use lakegate_tests::Cluster;

use crate::*;

#[tokio::test]
async fn a_sample_holds_only_the_chosen_columns_of_the_batch_and_of_the_table() {
    let cluster = Cluster::start();
    for subject in ["of: batch", "connection: db, table: t"] {
        for (keys, expected) in [
            ("rules: [nulls: { column: EMAIL }]", r#"{"id":1,"email":null}"#),
            ("rules: [nulls]", r#"{"id":1}"#),
            ("rules: [failed_rows: { condition: \"total < 0 and 'card' <> ''\" }]", r#"{"id":1,"total":-1}"#),
            ("rules: [nulls], samples: { columns: [total] }", r#"{"total":-1}"#),
            ("rules: [nulls], samples: all", r#"{"id":1,"email":null,"total":-1,"card":"4111"}"#),
            ("rules: [nulls], samples: off", ""),
        ] {
            let env = create_source(
                &cluster,
                "(id int primary key, email text, total int, card text)",
                "",
                &format!(", check: {{ {subject}, {keys} }}"),
            )
            .await;
            cluster.run_sql("insert into t values (1, null, -1, '4111')").await;
            let run = env.poll_and_run().await.unwrap();
            let sample = match &run.list_rule_results().next().unwrap().1.sample {
                Some(url) => std::fs::read_to_string(
                    env.aws.objects().download_object(&ObjectUrl::parse_s3(url).unwrap()).await.unwrap(),
                )
                .unwrap(),
                None => String::new(),
            };
            assert_eq!(sample.trim(), expected, "{subject}, {keys}");
        }
        let env = create_source(
            &cluster,
            "(id int)",
            "",
            &format!(", check: {{ {subject}, rules: [row_count], samples: {{ columns: [di] }} }}"),
        )
        .await;
        cluster.run_sql("insert into t values (1)").await;
        assert_contains(get_failure(&env.poll_and_run().await.unwrap()), &["`samples`", "no column `di`"]);
    }
}
