//! One poll of a source: whether its identity has changed, and whether the next range has rows.

use lakegate_config::file::Track;
use lakegate_connector::source::{ChangeStatus, PollResult};
use lakegate_core::{Error, ErrorKind, Result};
use lakegate_state::{
    pipeline::PipelineState,
    source::{
        BatchRange, ChangeSubject, SourceChange, SourceCursor, SourceIdentity, TransactionPosition, TransactionRange,
    },
};

use crate::{
    Session, SourceTable, catalog::Server, changes::Baseline, determinism::verify_time_literals, quote_identifier,
    tracking,
};

/// The rows past the horizon that a poll scans before it queries the range alone.
const MAX_ROWS_PAST_HORIZON: u64 = 1000;

/// The checkpoint's position, moved back if the operator accepted that transaction ids went back on `server`.
fn find_start(
    state: &PipelineState,
    position: TransactionPosition,
    known: Option<&SourceIdentity>,
    server: &Server,
) -> TransactionPosition {
    let is_other_server = known.is_some_and(|known| server.describe_difference(known).is_some());
    let applicable = state
        .accepted_changes
        .iter()
        .filter(|change| is_other_server || !change.subjects.contains(&ChangeSubject::Server));
    TransactionPosition {
        horizon: applicable.filter_map(|change| change.horizon).fold(position.horizon, u64::min),
        ..position
    }
}

/// Queries only the server's identity. A pipeline that is stopped or has a batch in flight still has to observe a restore,
/// which leaves no trace once transaction ids have caught up.
pub async fn detect_server_change(session: &Session, state: &PipelineState) -> Result<Option<SourceChange>> {
    let claimed = state
        .claim
        .iter()
        .filter(|claim| claim.attempt == 1)
        .flat_map(|claim| &claim.batch)
        .flat_map(|batch| &batch.range)
        .next();
    let Some(SourceCursor::Transactions(checkpoint)) = claimed.map(BatchRange::to_cursor).or(state.checkpoint.clone())
    else {
        return Ok(None);
    };
    let (Some(identity), server) = (&checkpoint.identity, Server::load(session).await?) else { return Ok(None) };
    let previous = find_start(state, checkpoint.to_position(), Some(identity), &server);
    Ok(Baseline { identity, previous: &previous, delivered: None, accepted: &state.accepted_changes }
        .detect_server_change(&server))
}

/// Compares the source with the identity that `range` was planned on.
pub async fn detect_change_since(source: &SourceTable<'_>, range: &TransactionRange) -> Result<Option<SourceChange>> {
    let baseline =
        Baseline { identity: &range.identity, previous: &range.to, delivered: range.from.as_ref(), accepted: &[] };
    if let Some(change) = baseline.detect_server_change(&source.catalog.server) {
        return Ok(Some(change));
    }
    if source.catalog.server.horizon < range.to.horizon {
        return Err(Error::unavailable("this server has not caught up with the one that was polled"));
    }
    let change = baseline.detect_table_change(source, &source.load_shape().await?).await?;
    Ok(change.or_else(|| source.detect_mask_edit_since(range)))
}

/// The window from the checkpoint to now, or the change that stops the pipeline. `max_rows` rows end the count.
pub async fn poll_changes(
    source: &SourceTable<'_>,
    state: &PipelineState,
    max_rows: u64,
) -> Result<Result<PollResult, SourceChange>> {
    let (catalog, config, server) = (&source.catalog, source.config, &source.catalog.server);
    let checkpoint = state.checkpoint.as_ref().map(|SourceCursor::Transactions(cursor)| cursor);
    let known = checkpoint.and_then(|checkpoint| checkpoint.identity.as_ref());
    let from = checkpoint.map(|checkpoint| find_start(state, checkpoint.to_position(), known, server));
    let baseline = known.zip(from.as_ref()).map(|(identity, previous)| Baseline {
        identity,
        previous,
        delivered: Some(previous),
        accepted: &state.accepted_changes,
    });
    if let Some(change) = baseline.as_ref().and_then(|baseline| baseline.detect_server_change(server)) {
        return Ok(Err(change));
    }
    tracking::verify_relation(catalog, config, from.as_ref())?;
    source.resolve_text_columns()?;
    let masks = state.get_masks();
    source.require_no_bypassed_mask(&masks)?;
    let identity = source.load_shape().await?;
    if let Some(from) = from.clone().filter(|from| server.horizon < from.horizon) {
        let range =
            TransactionRange { from: Some(from.clone()), to: from, identity: known.cloned().unwrap_or(identity) };
        return Ok(Ok(PollResult {
            range: BatchRange::Transactions(range),
            status: ChangeStatus::Lagging,
            notices: Vec::new(),
            has_backfilled_column: false,
        }));
    }
    tracking::verify_column_type(catalog, config)?;
    if let Some(baseline) = &baseline
        && let Some(change) = baseline.detect_table_change(source, &identity).await?
    {
        return Ok(Err(change));
    }
    match tracking::verify_column_values(source, &identity).await {
        Err(error) if error.kind == ErrorKind::SourceChanged && from.is_some() => {
            return Ok(Err(SourceChange { subjects: vec![ChangeSubject::TransactionIds], error, horizon: None }));
        }
        result => result?,
    }
    let mask_change = source.detect_mask_edit(state, &masks, &identity.columns);
    if let Some(change) = mask_change.or_else(|| detect_new_columns(source, state, known, &identity)) {
        return Ok(Err(change));
    }
    // A probe can write an error to the server's log, so it runs only for a new identity.
    if known != Some(&identity) {
        verify_time_literals(source.session, source.table(), &source.render_filter()?).await?;
    }
    let is_added = |name: &str| {
        known.is_some_and(|known| !known.columns.is_empty() && known.columns.iter().all(|old| old.name != name))
    };
    let notices = identity.columns.iter().filter(|column| is_added(&column.name)).map(|column| {
        format!(
            "{} has a new column `{}` ({}). Earlier batches lack it; `lakegate resync` brings it for old rows.",
            identity.table, column.name, column.type_name
        )
    });
    let notices = notices.collect();
    let added_names: Vec<&str> =
        identity.columns.iter().map(|column| column.name.as_str()).filter(|name| is_added(name)).collect();
    let has_backfilled_column =
        !added_names.is_empty() && has_earlier_values(source, known, &identity, &added_names).await?;
    let range = TransactionRange {
        from,
        to: TransactionPosition { horizon: server.horizon, track: config.track.clone() },
        identity,
    };
    Ok(Ok(PollResult {
        status: count_new_rows(source, &range, max_rows).await?,
        range: BatchRange::Transactions(range),
        notices,
        has_backfilled_column,
    }))
}

/// Whether rows from before the identity `known` can have a value in one of the columns `names`.
async fn has_earlier_values(
    source: &SourceTable<'_>,
    known: Option<&SourceIdentity>,
    identity: &SourceIdentity,
    names: &[&str],
) -> Result<bool> {
    let (Some(old), Some(new)) = (known.and_then(|known| known.catalog.as_ref()), &identity.catalog) else {
        return Ok(true);
    };
    let added = || new.columns.iter().filter(|column| names.contains(&column.name.as_str()));
    if added()
        .any(|column| column.default_oid.is_some() || old.columns.iter().any(|other| other.number == column.number))
    {
        return Ok(true);
    }
    // A default that was dropped again still fills the rows that it was added to.
    let numbers: Vec<i16> = added().map(|column| column.number).collect();
    let oids: Vec<u32> = identity.storage.iter().map(|storage| storage.oid).collect();
    let expression = format!(
        "exists (select from pg_catalog.pg_attribute root join pg_catalog.pg_attribute leaf using (attname)
         where root.attrelid = {}::oid and root.attnum = any (array{numbers:?}::int2[])
           and leaf.attrelid = any (array{oids:?}::oid[]) and leaf.atthasmissing)",
        new.relation_oid
    );
    source.session.query_value(&expression).await
}

/// Columns that `exclude` or `mask` cannot have meant to let through, because they did not exist at the last poll.
fn detect_new_columns(
    source: &SourceTable<'_>,
    state: &PipelineState,
    known: Option<&SourceIdentity>,
    current: &SourceIdentity,
) -> Option<SourceChange> {
    let known_columns = known.map(|known| &known.columns).filter(|columns| !columns.is_empty());
    let has_baseline = known_columns.is_some() || state.approved_columns.is_some();
    let is_approved = |name: &String| {
        state
            .approved_columns
            .iter()
            .flatten()
            .chain(known_columns.into_iter().flatten().map(|column| &column.name))
            .any(|other| other == name)
    };
    let unmasked = current.columns.iter().filter(|column| column.mask.is_none());
    let names: Vec<&String> = unmasked.map(|column| &column.name).filter(|name| !is_approved(name)).collect();
    if !source.config.holds_new_columns() || !has_baseline || names.is_empty() {
        return None;
    }
    let list: Vec<String> = names.iter().map(|name| format!("`{name}`")).collect();
    Some(SourceChange {
        subjects: names.into_iter().cloned().map(ChangeSubject::NewColumn).collect(),
        error: ErrorKind::SchemaChanged.with_message(format!(
            "{} has new columns that could hold data which must not be delivered: {}. To keep one out, add it to `exclude` or `mask` and deploy",
            current.table,
            list.join(", ")
        )),
        horizon: None,
    })
}

async fn count_new_rows(source: &SourceTable<'_>, range: &TransactionRange, max_rows: u64) -> Result<ChangeStatus> {
    let (table, snapshot_xmax, filter) = (source.table(), source.catalog.server.snapshot_xmax, source.render_filter()?);
    let inside = tracking::render_range(range, snapshot_xmax);
    // Without the order, a planner that hopes for an early match scans the table.
    let order = if let Track::Column(name) = &range.to.track {
        format!("ORDER BY {}", quote_identifier(name))
    } else {
        String::new()
    };
    let (since, limit) = (
        tracking::render_since(range.from.as_ref(), snapshot_xmax),
        max_rows.saturating_add(MAX_ROWS_PAST_HORIZON).min(i64::MAX as u64),
    );
    let (mut rows, scanned_rows): (u64, u64) = source
        .session
        .query_value(&format!(
            "SELECT ARRAY[count(*) FILTER (WHERE inside), count(*)] \
             FROM (SELECT {inside} AS inside FROM {table} WHERE {since} AND {filter} {order} LIMIT {limit}) newer"
        ))
        .await?;
    if scanned_rows == limit && rows < max_rows {
        rows = source
            .session
            .query_value(&format!(
                "SELECT count(*) FROM (SELECT FROM {table} WHERE {inside} AND {filter} {order} LIMIT {max_rows}) inside"
            ))
            .await?;
    }
    Ok(match (rows, scanned_rows) {
        (0, 0) => ChangeStatus::Nothing,
        (0, _) => ChangeStatus::Blocked(describe_blocking_transaction(source).await?),
        _ => ChangeStatus::Rows(rows),
    })
}

/// Names the transaction that holds the horizon, as far as this role may see it.
async fn describe_blocking_transaction(source: &SourceTable<'_>) -> Result<String> {
    let id = source.catalog.server.horizon as u32;
    let found: Option<String> = source
        .session
        .query_value(&format!(
            "SELECT concat('pid ', pid, ' (user ', usename, ', database ', datname, ', application ''', application_name, '''', \
             ', open since ' || date_trunc('second', xact_start), ')') FROM pg_stat_activity WHERE backend_xid = '{id}' \
             UNION ALL SELECT 'prepared transaction ' || quote_literal(gid) FROM pg_prepared_xacts WHERE transaction = '{id}' LIMIT 1"
        ))
        .await?;
    let position =
        if source.catalog.server.is_standby { "a session on the primary" } else { "a session that has just ended" };
    Ok(format!(
        "transaction {} is still open, in {}",
        source.catalog.server.horizon,
        found.as_deref().unwrap_or(position)
    ))
}
