//! Pipeline files and assertions that the unit tests share.

use std::path::Path;

use lakegate_core::Result;

use crate::{
    Document,
    deployment::{Deployment, Pipeline},
};

pub const HEAD: &str = "version: 1\nname: shop\nconnections:\n  db: { type: postgres, secret: db }\n  slack: { type: slack, secret: s }\npipelines:\n  p:\n";

pub fn load_deployment(text: &str) -> Result<Deployment> {
    Document::parse(Path::new("f.yaml"), text.into())?.compile_deployment(None)
}

pub fn format_check(keys: &str) -> String {
    format!("    steps:\n      - check:\n          connection: db\n          table: t\n          {keys}\n")
}

pub fn format_batch_pipeline(steps: &str) -> String {
    format!("    trigger: {{ new_rows: {{ connection: db, table: t }} }}\n    steps: {steps}\n")
}

pub fn format_changes_pipeline(steps: &str) -> String {
    format!("    trigger: {{ changes: {{ connection: db, publication: lakegate }} }}\n    steps: {steps}\n")
}

/// Compiles `body` as the pipeline `p`, which starts on line 8.
pub fn compile_pipeline(body: &str) -> Result<Pipeline> {
    Ok(load_deployment(&format!("{HEAD}{body}"))?.pipelines["p"].clone())
}

#[track_caller]
pub fn assert_contains(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "`{part}` is not in: {text}");
    }
}
