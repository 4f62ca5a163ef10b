use jiff::ToSpan;
use lakegate_core::ErrorKind;
use lakegate_state::{
    reconcile::{RowCounts, TablePair, TableProof},
    run::{NextAction, RunCompletion},
};

use super::*;
use crate::status::PipelineStatus;

const START: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn compile_deployment() -> Deployment {
    let rules = "[nulls: { columns: [a], description: '<b>Billing' }]";
    let text = format!(
        "{{ version: 1, name: shop, environments: {{ prod: {{}} }}, connections: {{ db: {{ type: postgres, secret: db }} }}, \
         pipelines: {{ p: {{ steps: [for_each: {{ items: [t], check: {{ connection: db, table: t, rules: {rules} }} }}] }} }} }}"
    );
    lakegate_config::Document::parse("f.yaml".as_ref(), text).unwrap().compile_deployment(Some("prod")).unwrap()
}

/// The batch of `minute`, as release 0.1.0 stored it. It took 90 seconds.
fn build_summary(minute: i64, error: Option<Error>) -> RunSummary {
    let time = START + minute.minutes();
    let summary = json!({
        "id": {"pipeline": "p", "id": format!("r{minute}")}, "attempt": 1, "is_batch": true, "created": time, "rows": 10,
        "period": {"date": time.strftime("%F").to_string(), "start": time, "end": time},
        "ending": RunCompletion::new(error, NextAction::Finished, time + 90.seconds()),
        "measures": [{"step": "for_each[t]", "name": "nulls(a)", "value": minute % 7, "verdict": "pass"}],
    });
    serde_json::from_value(summary).unwrap()
}

/// The page of the pipeline `p`, with the template's escapes of `/` undone.
fn render_pipeline(reconciled: Vec<TableProof>, summaries: Vec<RunSummary>) -> String {
    let deployment = compile_deployment();
    let machines = deployment.format_machine_arn_prefix("aws", "eu-west-1", "000000000000");
    let aws = lakegate_aws::Aws::new(&lakegate_aws::build_offline_config(), "bucket".into(), machines);
    let mut status = PipelineStatus::default();
    (status.pipeline, status.state, status.reconciled) = ("p".into(), "ok", reconciled);
    let sections = [Section::new(&deployment, &aws, &status, summaries, &[], 182)];
    render_page(&Page { sections: &sections, ..Page::default() }).unwrap().replace("&#x2f;", "/")
}

#[track_caller]
fn assert_contains(page: &str, parts: &[&str]) {
    for part in parts {
        assert!(page.contains(part), "{part} is not in {page}");
    }
}

#[test]
fn a_summary_of_an_older_release_has_charts_and_no_link() {
    let page = render_pipeline(Vec::new(), vec![build_summary(0, None)]);
    assert_contains(&page, &["<small>&lt;b&gt;Billing</small>", "2027-01-15 08:00: 10<", "2027-01-15 08:00: 1m<"]);
    assert!(!page.contains("href=\"http"));
}

#[test]
fn a_failed_run_has_its_links_and_command_and_its_error_as_text() {
    let mut summary = build_summary(0, Some(ErrorKind::JobFailed.with_message("<img src=x> `<i>` `")));
    summary.execution = Some("r0-2".into());
    let urls = ["https://jobs.example/1?\"><u>", "javascript:alert(1)", "data:text/html,a"];
    summary.job_urls = urls.map(|url| ("job".into(), url.into())).into();
    let page = render_pipeline(Vec::new(), vec![summary]);
    assert_contains(
        &page,
        &[
            "JobFailed: &lt;img src=x&gt; <code>&lt;i&gt;</code> `<",
            "<code>lakegate retry p/r0 --env prod</code>",
            "lakegate-shop-prod--p:r0-2\"",
            "href=\"https://jobs.example/1?&quot;&gt;&lt;u&gt;\"",
        ],
    );
    assert!(!page.contains("javascript:") && !page.contains("data:text"));
}

#[test]
fn a_run_every_minute_gives_a_page_of_bounded_size() {
    let build_run = |minute| build_summary(minute, (minute % 100 == 0).then(|| Error::invalid("cause")));
    let summaries: Vec<RunSummary> = (0..14_400).rev().map(build_run).collect();
    assert!(covers_days(&summaries, 8) && !covers_days(&summaries, 10));
    let page = render_pipeline(Vec::new(), summaries);
    assert_contains(
        &page,
        &["14,400 runs", "per 6 hours", "2027-01-15 12:00: 3,570<", "The 129 oldest are not listed"],
    );
    assert!(page.len() < 100_000, "{}", page.len());
}

#[test]
fn each_reconciled_table_shows_its_last_proof_and_its_state_as_text() {
    let tables = TablePair { oid: 1, target_id: String::new(), source: "public.<b>".into(), target: "a.b".into() };
    let (proven, rows) = ("2027-01-31T03:04:05Z".parse().ok(), RowCounts { quarantined: 77, ..Default::default() });
    let equal = TableProof { tables, proven, rows, difference: None, obstacle: None };
    let reconciled = vec![
        TableProof { difference: Some("1 extra row".into()), ..equal.clone() },
        TableProof { proven: None, obstacle: Some("it was truncated".into()), ..equal.clone() },
        equal,
    ];
    assert_contains(
        &render_pipeline(reconciled, Vec::new()),
        &["2027-01-31 03:04", ">77<", "differs: 1 extra row", ">never<", "not proven: it", "&lt;b&gt;"],
    );
}
