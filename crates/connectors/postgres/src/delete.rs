//! Deletes exported row versions: a row goes only if its key was exported and its id is still in the window.

use lakegate_core::{Error, Result};
use lakegate_state::source::{ColumnIdentity, TransactionRange};

use crate::{SourceTable, quote_identifier, quote_string};

/// Deletes delivered row versions by key.
pub struct RowDeleter<'a> {
    source: &'a SourceTable<'a>,
    pub key: Vec<String>,
}

/// Fails if an inheritance child has columns that its parent lacks, since no batch holds their values.
pub(crate) fn require_no_extra_columns(source: &SourceTable<'_>) -> Result<()> {
    let catalog = &source.catalog;
    match catalog.heaps.iter().find(|heap| catalog.kind == 'r' && heap.column_count > catalog.columns.len()) {
        Some(child) => Err(Error::invalid(format!(
            "cannot delete from {}: its child {} has more columns, whose values would be destroyed without being delivered",
            catalog.table, child.name
        ))
        .with_fix("give each child a pipeline of its own, or remove `delete_rows`")),
        None => Ok(()),
    }
}

impl SourceTable<'_> {
    /// A selected column that was added after `range` was planned, and has values in its rows. No batch holds those.
    pub async fn find_unread_column(&self, range: &TransactionRange) -> Result<Option<&str>> {
        let Some(known) = &range.identity.catalog else { return Ok(None) };
        for ColumnIdentity { name, number, .. } in self.catalog.columns.iter().map(|column| &column.identity) {
            if known.columns.iter().all(|old| old.number != *number) && self.config.selects_column(name) {
                let query = format!(
                    "EXISTS (SELECT FROM {} WHERE {} AND num_nonnulls({}) > 0)",
                    self.table(),
                    self.render_range_condition(range)?,
                    quote_identifier(name)
                );
                if self.session.query_value(&query).await.map_err(|error| self.explain_error(error))? {
                    return Ok(Some(name));
                }
            }
        }
        Ok(None)
    }
}

impl<'a> RowDeleter<'a> {
    /// Rejects a table where a DELETE could touch anything else.
    pub async fn new(source: &'a SourceTable<'a>) -> Result<Self> {
        let (table, session) = (source.table(), source.session);
        let reject = |problem: &str, fix: &str| {
            Err(Error::invalid(format!("cannot delete from {table}: {problem}")).with_fix(fix))
        };
        if source.catalog.is_view() {
            return reject("it is a view", "read the table itself, or remove `delete_rows`");
        }
        if source.catalog.server.is_standby {
            return reject("the server is a standby", "connect to the primary");
        }
        require_no_extra_columns(source)?;
        source.require_unmasked_key()?;
        let (key, columns) = (source.resolve_key()?, source.list_delivered_columns()?);
        if key.is_empty() || !key.iter().all(|name| columns.iter().any(|column| column.name == *name)) {
            return reject(
                "no key is exported",
                "give it a primary key or set `key`, and do not exclude those columns",
            );
        }
        let related = format!("{} || {}::regclass::oid", source.format_heap_oids(), quote_string(table));
        let side_effect: Option<String> = session
            .query_value(&format!(
                "SELECT format('the foreign key %I of %s cascades', conname, conrelid::regclass) FROM pg_constraint \
                   WHERE contype = 'f' AND confrelid = ANY ({related}) AND confdeltype IN ('c', 'n', 'd') \
                 UNION ALL SELECT format('the trigger %I fires on delete', tgname) FROM pg_trigger \
                   WHERE tgrelid = ANY ({related}) AND NOT tgisinternal AND tgenabled <> 'D' AND tgtype & 8 = 8 \
                 UNION ALL SELECT format('the rule %I rewrites deletes', rulename) FROM pg_rewrite \
                   WHERE ev_class = ANY ({related}) AND ev_type = '4' LIMIT 1"
            ))
            .await?;
        if let Some(problem) = side_effect {
            return reject(&problem, "change that, or remove `delete_rows`");
        }
        if !session
            .query_value::<bool>(&format!("SELECT has_table_privilege({}, 'DELETE')", quote_string(table)))
            .await?
        {
            let fix = format!("GRANT DELETE ON {table} TO {}", source.catalog.role);
            return reject("the role lacks the DELETE privilege", &fix);
        }
        Ok(Self { source, key })
    }

    /// `keys` has, for each key column, the exported values as text.
    pub async fn delete_rows(&self, range: &TransactionRange, keys: &[Vec<Option<String>>]) -> Result<u64> {
        if keys.iter().flatten().any(Option::is_none) {
            return Err(Error::invalid("a row's key is NULL, so it cannot be deleted")
                .with_fix("set `key` to columns that are NOT NULL"));
        }
        let array = |values: &Vec<Option<String>>| {
            let quoted: Vec<String> = values
                .iter()
                .flatten()
                .map(|value| format!("\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"")))
                .collect();
            format!("{}::text[]", quote_string(&format!("{{{}}}", quoted.join(","))))
        };
        let list = |each: &dyn Fn(usize, &String) -> String| {
            self.key.iter().enumerate().map(|(index, name)| each(index, name)).collect::<Vec<_>>().join(", ")
        };
        let type_of = |name: &str| self.source.catalog.find_column(name).map_or("text", |column| &column.type_name);
        let sql = format!(
            "DELETE FROM {} WHERE ({}) IN (SELECT {} FROM unnest({}) exported({})) AND {}",
            self.source.table(),
            list(&|_, name| quote_identifier(name)),
            list(&|index, name| format!("exported.k{index}::{}", type_of(name))),
            list(&|index, _| array(&keys[index])),
            list(&|index, _| format!("k{index}")),
            self.source.render_range_condition(range)?,
        );
        self.source.session.execute(&sql).await.map_err(|error| self.source.explain_error(error))
    }
}
