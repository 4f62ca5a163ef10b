//! Windows of transaction ids as SQL, and what each way of tracking needs in order to be right.

use lakegate_config::file::{NewRows, Track};
use lakegate_core::{Error, ErrorKind, Result};
use lakegate_state::source::{SourceIdentity, TransactionPosition, TransactionRange};

use crate::{SourceTable, catalog::Catalog, quote_identifier, source::LARGE_TABLE_BYTES};

/// The tracking column that error messages suggest.
pub const DEFAULT_COLUMN: &str = "lakegate_xid";
/// `age` is a signed 32-bit distance, so it orders only ids nearer than this.
const MAX_XID_DISTANCE: u64 = (1 << 31) - 100_000_000;

/// Rows written by a transaction from `low` up to, but not including, `high`.
pub fn render_between(track: &Track, low: u64, high: u64) -> String {
    match track {
        Track::Xmin => {
            let age = |id: u64| format!("(SELECT age('{}'::xid))", id as u32);
            format!("(age(xmin) <= {} AND age(xmin) > {})", age(low), age(high))
        }
        Track::Column(name) => format!("({0} >= '{low}'::xid8 AND {0} < '{high}'::xid8)", quote_identifier(name)),
    }
}

/// Rows below `high`, frozen ones included: all but those from `high` up to the snapshot's `unborn`.
pub fn render_before(track: &Track, high: u64, snapshot_xmax: u64) -> String {
    match track {
        Track::Xmin => format!("NOT {}", render_between(track, high, snapshot_xmax)),
        Track::Column(name) => format!("{} < '{high}'::xid8", quote_identifier(name)),
    }
}

/// Rows that no earlier window has had.
pub fn render_since(from: Option<&TransactionPosition>, snapshot_xmax: u64) -> String {
    from.map_or("true".into(), |from| render_between(&from.track, from.horizon, snapshot_xmax))
}

/// The SQL condition for the rows of `range`.
pub fn render_range(range: &TransactionRange, snapshot_xmax: u64) -> String {
    let TransactionPosition { horizon, track } = &range.to;
    match &range.from {
        Some(from) if from.track == *track => render_between(track, from.horizon, *horizon),
        // Moving to a column: a savepoint's xmin is later than its column's id, so one window uses both.
        from => format!(
            "({} AND {})",
            render_since(from.as_ref(), snapshot_xmax),
            render_before(track, *horizon, snapshot_xmax)
        ),
    }
}

/// Whether a row written from `horizon` on has an older id in the tracking `column`, so that no poll would read it.
/// That takes a scan by `xmin`. Where one is impossible or too slow for a poll, any row counts.
pub async fn may_have_untracked_rows(source: &SourceTable<'_>, column: &str, horizon: u64) -> Result<bool> {
    let (catalog, snapshot_xmax) = (&source.catalog, source.catalog.server.snapshot_xmax);
    if catalog.is_view()
        || !catalog.can_select("xmin")
        || snapshot_xmax.saturating_sub(horizon) > MAX_XID_DISTANCE
        || source.measure_heap_bytes().await? > LARGE_TABLE_BYTES
    {
        return Ok(true);
    }
    let query = format!(
        "EXISTS (SELECT FROM {} WHERE {} AND ({}) IS NOT TRUE)",
        catalog.table,
        render_between(&Track::Xmin, horizon, snapshot_xmax),
        render_between(&Track::Column(column.into()), horizon, snapshot_xmax)
    );
    source.session.query_value(&query).await
}

/// The DDL that creates the tracking trigger.
pub fn render_trigger_ddl(table: &str, column: &str) -> String {
    let (function, column) = (quote_identifier(&format!("stamp_{column}")), quote_identifier(column));
    format!(
        "CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql AS \
         $$ BEGIN NEW.{column} := pg_current_xact_id(); RETURN NEW; END $$;\n\
         DROP TRIGGER IF EXISTS {function} ON {table};\n\
         CREATE TRIGGER {function} BEFORE INSERT OR UPDATE ON {table} FOR EACH ROW EXECUTE FUNCTION {function}();\n\
         ALTER TABLE {table} ENABLE ALWAYS TRIGGER {function};"
    )
}

/// The DDL that sets up tracking by `column`.
pub fn render_tracking_ddl(table: &str, column: &str) -> String {
    let (trigger, column) = (render_trigger_ddl(table, column), quote_identifier(column));
    format!(
        "ALTER TABLE {table} ADD COLUMN IF NOT EXISTS {column} xid8 NOT NULL DEFAULT '0';\n{trigger}\nCREATE INDEX ON {table} ({column});"
    )
}

fn format_tracking_fix(catalog: &Catalog, column: &str) -> String {
    let (table, setting) = (&catalog.table, format!("set `track: {{ column: {column} }}`"));
    match catalog.heaps.first().filter(|_| catalog.is_view()) {
        Some(heap) => format!(
            "add `{column}` to the select list of the view {table} with CREATE OR REPLACE VIEW, and {setting}. \
             Each table of the view needs that column first; if {} lacks it, add it by running:\n{}",
            heap.name,
            render_tracking_ddl(&heap.name, column)
        ),
        None => format!("{setting} after running:\n{}", render_tracking_ddl(table, column)),
    }
}

/// Fails unless ids from `from` on can be told apart on this table.
pub fn verify_relation(catalog: &Catalog, config: &NewRows, from: Option<&TransactionPosition>) -> Result<()> {
    let table = &catalog.table;
    if !matches!(catalog.kind, 'r' | 'p' | 'v') || catalog.heaps.iter().any(|heap| heap.is_foreign) {
        return Err(Error::invalid(format!(
            "{table} is not an ordinary table or view, so its rows have no ids to follow"
        ))
        .with_fix("name the table behind it"));
    }
    if let Some(from) = from {
        if from.track != config.track && from.track != Track::Xmin {
            let message = format!(
                "`track` of {table} has changed, and only a move from xmin to a column keeps the checkpoint; undo that or run `resync`"
            );
            return Err(ErrorKind::SourceChanged.with_message(message));
        }
        if from.track == Track::Xmin && catalog.server.snapshot_xmax.saturating_sub(from.horizon) > MAX_XID_DISTANCE {
            return Err(ErrorKind::SourceChanged.with_message(format!("{table} was last read over two billion transactions ago, which xmin cannot span; only `resync` resolves this")));
        }
    }
    match &config.track {
        Track::Xmin if catalog.is_view() => Err(Error::invalid(format!("{table} is a view, which has no xmin"))
            .with_fix(format_tracking_fix(catalog, DEFAULT_COLUMN))),
        Track::Xmin if catalog.server.snapshot_xmax >> 32 > 0 && !config.allow_repeats => Err(Error::invalid(format!(
            "the server is past 2^32 transactions, so old rows of {table} can look new by their xmin"
        ))
        .with_fix(format!(
            "accept that with `allow_repeats: true`, or {}",
            format_tracking_fix(catalog, DEFAULT_COLUMN)
        ))),
        Track::Xmin | Track::Column(_) => Ok(()),
    }
}

/// Fails unless the tracking column can hold transaction ids.
pub fn verify_column_type(catalog: &Catalog, config: &NewRows) -> Result<()> {
    let Track::Column(name) = &config.track else { return Ok(()) };
    match catalog.find_column(name) {
        None => {
            let kind = if catalog.is_view() { "the view " } else { "" };
            Err(Error::invalid(format!("{kind}{} has no column `{name}`", catalog.table))
                .with_fix(format_tracking_fix(catalog, name)))
        }
        Some(column) if column.type_name != "xid8" => Err(Error::invalid(format!(
            "`{name}` is {}, not xid8; an id or a time loses rows that commit late",
            column.type_name
        ))
        .with_fix(format_tracking_fix(catalog, DEFAULT_COLUMN))),
        Some(_) => Ok(()),
    }
}

/// Fails unless a trigger sets the tracking column in each table of `shape`, and its values are from the past.
pub async fn verify_column_values(source: &SourceTable<'_>, identity: &SourceIdentity) -> Result<()> {
    let (Track::Column(name), catalog, session) = (&source.config.track, &source.catalog, source.session) else {
        return Ok(());
    };
    let (table, quoted) = (&catalog.table, quote_identifier(name));
    let nullable = || {
        Err(Error::invalid(format!("`{name}` of {table} allows NULL, and such rows would never be read"))
            .with_fix("set any NULL to '0', and make it NOT NULL DEFAULT '0'"))
    };
    if catalog.find_column(name).is_some_and(|column| !column.not_null) && !catalog.is_view() {
        return nullable();
    }
    if let Some(heap) =
        identity.storage.iter().position(|heap| heap.triggers.is_empty()).map(|index| &catalog.heaps[index].name)
    {
        return Err(Error::invalid(format!(
            "no ENABLE ALWAYS trigger sets `{name}` on each insert and update of {heap}"
        ))
        .with_fix(format!(
            "run this, and name the trigger so that it fires after any that replaces the row:\n{}",
            render_tracking_ddl(heap, name)
        )));
    }
    // Descending order puts NULL first, so one index probe finds both faults.
    let newest: Vec<Option<u64>> = session
        .query_value(&format!(
            "ARRAY(SELECT {quoted}::text::numeric FROM {table} ORDER BY {table}.{quoted} DESC LIMIT 1)"
        ))
        .await?;
    match newest.first() {
        Some(None) => nullable(),
        Some(Some(id)) if *id >= catalog.server.snapshot_xmax => Err(ErrorKind::SourceChanged
            .with_message(format!("the source changed: `{name}` of {table} holds ids from this server's future, as after a dump and restore"))
            .with_fix(format!("run UPDATE {table} SET {quoted} = '0' WHERE {quoted} >= '{}'; then `lakegate resync`", catalog.server.snapshot_xmax))),
        _ => Ok(()),
    }
}
