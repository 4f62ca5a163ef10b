//! Builders for this crate's tests.

use jiff::Timestamp;
use lakegate_config::{
    Document,
    deployment::{Deployment, Pipeline},
    file::Track,
};

use crate::{
    run::{Batch, Run, RunId},
    source::{BatchRange, SourceIdentity, TransactionPosition, TransactionRange},
};

/// 2027-01-15T08:00:00Z.
pub const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

/// A deployment whose pipeline `p` has the flow-style keys of `body`.
pub fn compile_deployment(body: &str) -> Deployment {
    let text = format!(
        "version: 1\nname: shop\nconnections: {{ db: {{ type: postgres, secret: db }}, chat: {{ type: slack, secret: chat }}, \
         lake: {{ type: iceberg, catalog: glue, location: s3://tables }} }}\npipelines:\n  p: {{ {body} }}\n"
    );
    Document::parse("lakegate.yaml".as_ref(), text).unwrap().compile_deployment(None).unwrap()
}

pub fn compile_pipeline(body: &str) -> Pipeline {
    compile_deployment(body).get_pipeline("p").unwrap().clone()
}

pub fn build_range(horizon: u64) -> BatchRange {
    let identity = SourceIdentity {
        system: "1".into(),
        timeline: 1,
        database: "shop".into(),
        table: "public.t".into(),
        storage: Vec::new(),
        columns: Vec::new(),
        catalog: None,
    };
    BatchRange::Transactions(TransactionRange {
        from: None,
        to: TransactionPosition { horizon, track: Track::Xmin },
        identity,
    })
}

/// A first attempt, with a batch if `pipeline` reads a table.
pub fn build_run(pipeline: &Pipeline) -> Run {
    let period = pipeline.metadata.calendar.find_period_at(NOW).unwrap();
    let run = Run::new(RunId::new("scope", "p", NOW, "test"), "test".into(), period, Default::default(), NOW);
    Run { batch: pipeline.new_rows().map(|_| Batch { range: Some(build_range(100)), changes: None }), ..run }
}
