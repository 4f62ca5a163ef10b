//! Assigns each action to a function. A function matches its own enum exhaustively, so a missing handler does not compile.

use lakegate_core::template::Template;

use super::{Action, Function, LoadAction, ReconciledPipeline};
use crate::file::*;

/// The function that runs an action, with the action's required fields resolved.
#[derive(Clone, Copy, Debug)]
pub enum Route<'a> {
    Extract(ExtractStep<'a>),
    Archive(ArchiveStep),
    Load(LoadStep<'a>),
    Reconcile(ReconcileStep<'a>),
    Databricks(DatabricksStep<'a>),
    Dataproc(DataprocStep<'a>),
    Query(QueryStep<'a>),
    Check(CheckStep<'a>),
    Settle(SettleStep<'a>),
}

/// A step of the `extract` function.
#[derive(Clone, Copy, Debug)]
pub enum ExtractStep<'a> {
    Extract(&'a NewRows),
    ExtractChanges(&'a Changes),
    DeleteRows(&'a NewRows),
}

/// A step of the `archive` function.
#[derive(Clone, Copy, Debug)]
pub enum ArchiveStep {
    Archive,
}

/// A step of the `load` function.
#[derive(Clone, Copy, Debug)]
pub enum LoadStep<'a> {
    Load(&'a LoadAction),
}

/// A step of the `reconcile` function.
#[derive(Clone, Copy, Debug)]
pub enum ReconcileStep<'a> {
    Reconcile(&'a Reconcile, &'a ReconciledPipeline),
}

/// A step of the `databricks` function.
#[derive(Clone, Copy, Debug)]
pub enum DatabricksStep<'a> {
    Land,
    Job(&'a DatabricksJob),
}

/// A step of the `dataproc` function.
#[derive(Clone, Copy, Debug)]
pub enum DataprocStep<'a> {
    Batch(&'a DataprocBatch),
}

/// A step of the `query` function.
#[derive(Clone, Copy, Debug)]
pub enum QueryStep<'a> {
    Query(&'a Query),
    Execute(&'a Execute),
    Check(&'a Check, CheckedTable<'a>),
    Ready(&'a Ready, ReadySubject<'a>),
    ForEach(&'a ForEach),
}

/// A step of the `check` function.
#[derive(Clone, Copy, Debug)]
pub enum CheckStep<'a> {
    Check { check: &'a Check, of: &'a str },
}

/// A step of the `settle` function.
#[derive(Clone, Copy, Debug)]
pub enum SettleStep<'a> {
    Notify(&'a Notify),
}

/// A table whose own engine evaluates the rules.
#[derive(Clone, Copy, Debug)]
pub struct CheckedTable<'a> {
    pub connection: &'a str,
    pub name: &'a Template,
}

/// What a `ready` step waits for.
#[derive(Clone, Copy, Debug)]
pub enum ReadySubject<'a> {
    Marker(&'a Template),
    Table(CheckedTable<'a>),
}

impl Action {
    /// `None` for `parallel`, which no function runs, and for a step that validation rejects for a missing field.
    pub fn route(&self) -> Option<Route<'_>> {
        Some(match self {
            Self::Extract(source) => Route::Extract(ExtractStep::Extract(source)),
            Self::ExtractChanges(source) => Route::Extract(ExtractStep::ExtractChanges(source)),
            Self::DeleteRows(source) => Route::Extract(ExtractStep::DeleteRows(source)),
            Self::Archive(_) => Route::Archive(ArchiveStep::Archive),
            Self::Load(load) => Route::Load(LoadStep::Load(load)),
            Self::Reconcile(action) => {
                Route::Reconcile(ReconcileStep::Reconcile(&action.settings, action.subject.as_ref()?))
            }
            Self::Land(_) => Route::Databricks(DatabricksStep::Land),
            Self::DatabricksJob(job) => Route::Databricks(DatabricksStep::Job(job)),
            Self::DataprocBatch(batch) => Route::Dataproc(DataprocStep::Batch(batch)),
            Self::Query(query) => Route::Query(QueryStep::Query(query)),
            Self::Execute(execute) => Route::Query(QueryStep::Execute(execute)),
            Self::Check(check @ Check { of: Some(of), .. }) => Route::Check(CheckStep::Check { check, of }),
            Self::Check(check @ Check { of: None, connection, table, .. }) => {
                Route::Query(QueryStep::Check(check, resolve_table(connection, table)?))
            }
            Self::Ready(ready @ Ready { marker: Some(marker), .. }) => {
                Route::Query(QueryStep::Ready(ready, ReadySubject::Marker(marker)))
            }
            Self::Ready(ready @ Ready { marker: None, connection, table, .. }) => {
                Route::Query(QueryStep::Ready(ready, ReadySubject::Table(resolve_table(connection, table)?)))
            }
            Self::ForEach(each) => Route::Query(QueryStep::ForEach(each)),
            Self::Notify(notify) => Route::Settle(SettleStep::Notify(notify)),
            Self::Parallel(_) => return None,
        })
    }

    /// The function of [`Self::route`].
    pub fn function(&self) -> Option<Function> {
        Some(match self.route()? {
            Route::Extract(_) => Function::Extract,
            Route::Archive(_) => Function::Archive,
            Route::Load(_) => Function::Load,
            Route::Reconcile(_) => Function::Reconcile,
            Route::Databricks(_) => Function::Databricks,
            Route::Dataproc(_) => Function::Dataproc,
            Route::Query(_) => Function::Query,
            Route::Check(_) => Function::Check,
            Route::Settle(_) => Function::Settle,
        })
    }
}

fn resolve_table<'a>(connection: &'a Option<String>, table: &'a Option<Template>) -> Option<CheckedTable<'a>> {
    Some(CheckedTable { connection: connection.as_ref()?, name: table.as_ref()? })
}
