//! Postgres: connecting, and deciding which of a table's rows are new.
//!
//! [`SourceTable`] is the `BatchSource`, and [`PostgresEngine`] the SQL engine.

mod batch_source;
mod catalog;
mod changes;
mod column_types;
pub mod copy;
mod delete;
mod dependencies;
mod determinism;
mod engine;
mod error;
mod grants;
mod identity;
mod mask;
mod masking_sink;
mod node_tree;
mod parameters;
mod polling;
pub mod replication;
mod script;
mod session;
mod settings;
mod setup;
mod slices;
mod socket;
mod source;
mod source_masks;
mod storage;
mod teardown;
mod tls;
mod tracking;
mod trigger;
mod view;

pub use delete::RowDeleter;
pub use engine::PostgresEngine;
pub use error::convert_error;
pub use identity::compute_filter_digest;
pub use mask::MaskKey;
pub use masking_sink::MaskingSink;
pub use polling::detect_server_change;
pub use session::Session;
pub use settings::Settings;
pub use setup::{require_no_other_reader, verify_steps};
pub use socket::{HEADER_BYTES, ROW_LIMIT};
pub use source::SourceTable;
pub use source_masks::detect_key_change;
pub use teardown::close_dropped_sessions;
pub use tracking::render_tracking_ddl;

fn quote_identifier(name: &str) -> String {
    lakegate_sql::Dialect::Postgres.quote_identifier(name)
}

fn quote_string(text: &str) -> String {
    lakegate_sql::Dialect::Postgres.quote_string(text)
}

fn format_oid_array(oids: impl IntoIterator<Item = u32>) -> String {
    format!("'{{{}}}'", oids.into_iter().map(|oid| oid.to_string()).collect::<Vec<_>>().join(","))
}
