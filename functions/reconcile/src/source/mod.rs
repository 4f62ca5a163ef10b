//! The Postgres side. It is read by the code that makes batches, so the trigger's filter, columns and masks apply.

mod changes;
mod new_rows;

use std::collections::{BTreeMap, HashMap};

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::DataType;
use async_trait::async_trait;
use lakegate_columnar::RecordBatchSink;
use lakegate_config::deployment::ReconciledSource;
use lakegate_core::{Error, ErrorKind, Result, error::Cause};
use lakegate_postgres::{
    MaskKey, Session,
    replication::{BlockRange, load_server_start},
};
use lakegate_state::{pipeline::PipelineState, reconcile::ReconcileLease};
use serde::{Deserialize, Serialize};

use self::{changes::ChangesPlan, new_rows::NewRowsPlan};
use crate::{
    Reconciliation,
    entries::select_columns,
    plan::{Plan, PlannedTable},
};

const SNAPSHOT_OBSTACLE: &str = "it got a new snapshot while it was read";

/// What was delivered when the targets were pinned, and how the source is read.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SourcePlan {
    mask_key_id: Option<String>,
    trigger: TriggerPlan,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
enum TriggerPlan {
    Changes(ChangesPlan),
    NewRows(Box<NewRowsPlan>),
}

/// A table of the source with what only planning needs.
pub struct DescribedTable {
    pub table: PlannedTable,
    /// By column.
    pub types: HashMap<String, DataType>,
}

/// By the index of a table, why it cannot be compared.
pub type Obstacles = BTreeMap<usize, String>;

/// A connection to the source of one plan.
pub struct SourceReader<'a> {
    reconciliation: &'a Reconciliation<'a>,
    pub plan: &'a Plan,
    pub session: Session,
    mask_key: Option<MaskKey>,
    /// Why nothing that this connection reads can be compared.
    obstacle: Option<&'static str>,
}

/// Passes the columns `names` of each batch to `visit`.
struct ColumnSink<'a, F> {
    names: &'a [String],
    visit: F,
}

#[async_trait(?Send)]
impl<F: FnMut(&[ArrayRef]) -> Result<()>> RecordBatchSink for ColumnSink<'_, F> {
    async fn write(&mut self, batch: RecordBatch) -> Result<()> {
        (self.visit)(&select_columns(&batch, self.names)?)
    }
}

fn build_table_changed_error(obstacle: &str) -> Error {
    Error::unavailable(obstacle).with_cause(Cause::TableChanged)
}

impl Reconciliation<'_> {
    async fn load_mask_key(&self) -> Result<Option<MaskKey>> {
        MaskKey::load(&self.context.aws.secrets, self.subject.source.get_mask_secret()).await
    }

    /// Takes the lease, and returns the state as of then with the tables to compare.
    pub(crate) async fn plan_source(
        &self,
        session: &Session,
    ) -> Result<(PipelineState, SourcePlan, Vec<DescribedTable>)> {
        let mask_key = self.load_mask_key().await?;
        let mask_key_id = mask_key.as_ref().map(MaskKey::compute_id);
        let (state, trigger, tables) = match &self.subject.source {
            ReconciledSource::Changes(settings) => self.plan_changes(session, settings, mask_key.as_ref()).await?,
            ReconciledSource::NewRows(config) => self.plan_new_rows(session, config, mask_key).await?,
        };
        Ok((state, SourcePlan { mask_key_id, trigger }, tables))
    }

    /// The error for a pipeline of which no table can be compared.
    fn build_unready_error(&self, cause: impl std::fmt::Display) -> Error {
        ErrorKind::NoData
            .with_message(format!("no table of `{}` can be compared: {cause}", self.settings.pipeline))
            .with_fix("`lakegate status` says what that pipeline waits for")
    }

    /// This attempt's lease in `state`. Without it, segments and snapshots may have passed unseen.
    fn require_lease<'s>(&self, state: &'s PipelineState) -> Result<&'s ReconcileLease> {
        let lease = state.reconcile.find_lease(&self.format_lease_owner(), self.context.entered.attempt);
        lease
            .filter(|lease| lease.expires > self.context.invocation.now())
            .ok_or_else(|| Error::unavailable(format!("this attempt has no lease on `{}`", self.settings.pipeline)))
    }
}

impl<'a> SourceReader<'a> {
    /// Connects to the source.
    pub(crate) async fn open(reconciliation: &'a Reconciliation<'a>, plan: &'a Plan) -> Result<Self> {
        let (session, mask_key) = futures::try_join!(reconciliation.open_session(), reconciliation.load_mask_key())?;
        let obstacle = if load_server_start(&session).await? != plan.server_start {
            Some("the source server restarted or was replaced while it was read")
        } else {
            let is_other_key = mask_key.as_ref().map(MaskKey::compute_id) != plan.source.mask_key_id;
            is_other_key.then_some("the key in `mask_secret` changed while it was read")
        };
        Ok(Self { reconciliation, plan, session, mask_key, obstacle })
    }

    /// Calls `visit` with the rows in `blocks` of a table, as one array for each of its planned columns.
    /// Fails with [`Cause::TableChanged`] if they cannot be compared. After an error the reader must be dropped.
    pub async fn visit_rows(
        &self,
        table_index: usize,
        blocks: BlockRange,
        visit: impl FnMut(&[ArrayRef]) -> Result<()>,
    ) -> Result<()> {
        self.obstacle.map_or(Ok(()), |obstacle| Err(build_table_changed_error(obstacle)))?;
        let mut sink = ColumnSink { names: &self.plan.tables[table_index].columns, visit };
        match &self.plan.source.trigger {
            TriggerPlan::Changes(plan) => self.copy_published_rows(plan, table_index, blocks, &mut sink).await,
            TriggerPlan::NewRows(plan) => self.copy_delivered_rows(plan, blocks, &mut sink).await,
        }
    }

    /// Calls `visit` with the index of a table and keys of it that may have changed since the plan, up to now.
    pub async fn visit_changed_keys(
        &self,
        mut visit: impl FnMut(usize, &[ArrayRef]) -> Result<()>,
    ) -> Result<Obstacles> {
        let result = match (self.obstacle, &self.plan.source.trigger) {
            (Some(obstacle), _) => Err(build_table_changed_error(obstacle)),
            (None, TriggerPlan::Changes(plan)) => self.visit_segment_keys(plan, visit).await,
            (None, TriggerPlan::NewRows(plan)) => {
                let visit = |columns: &[ArrayRef]| visit(0, columns);
                let mut sink = ColumnSink { names: self.plan.tables[0].get_key(), visit };
                self.copy_recent_keys(plan, &mut sink).await.map(|()| Obstacles::new())
            }
        };
        match result {
            Err(error) if error.cause == Some(Cause::TableChanged) => {
                Ok((0..self.plan.tables.len()).map(|index| (index, error.message.clone())).collect())
            }
            result => result,
        }
    }
}
