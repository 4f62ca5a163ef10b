//! `rules`: commands that print a rules file.

pub mod import;
pub mod suggest;

use std::path::PathBuf;

use clap::{Args, Subcommand};

use crate::arguments::TableArguments;

/// A subcommand of `rules`.
#[derive(Subcommand)]
pub enum RulesCommand {
    /// Profile a table or files, and print rules that pass on them
    #[command(
        after_help = "Examples:\n  lakegate rules suggest --connection db --table orders > rules.yaml\n  lakegate rules suggest orders.csv"
    )]
    Suggest(SuggestArguments),
    /// Translate an ODCS contract, dbt tests, Soda checks or a Great Expectations suite
    #[command(after_help = "Example:\n  lakegate rules import models/schema.yml --table orders > rules.yaml")]
    Import(ImportArguments),
}

/// The arguments of `lakegate rules suggest`.
#[derive(Args)]
pub struct SuggestArguments {
    /// Files, directories, globs or s3:// prefixes, read as one table
    #[arg(required_unless_present = "connection", conflicts_with_all = ["connection", "table", "filter", "date"])]
    pub data: Vec<String>,
    #[command(flatten)]
    pub table: TableArguments,
}

/// The arguments of `lakegate rules import`.
#[derive(Args)]
pub struct ImportArguments {
    /// The other tool's file
    #[arg(value_name = "FILE")]
    pub source: PathBuf,
    /// The table, model or dataset, if the file has several
    #[arg(long)]
    pub table: Option<String>,
    /// The engine that generated SQL is written for
    #[arg(long, default_value = "postgres", value_parser = ["postgres", "trino", "bigquery", "databricks"])]
    pub dialect: String,
}
