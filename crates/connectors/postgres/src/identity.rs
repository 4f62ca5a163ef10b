//! Describes a source as it is now: everything that gives a checkpoint on it meaning.

use lakegate_config::file::{Mask, NewRows, Track};
use lakegate_core::{Result, compute_digest};
use lakegate_sql::filter::Expression;
use lakegate_state::source::{CatalogIdentity, ColumnIdentity, SourceIdentity, Storage};

use crate::{
    SourceTable,
    catalog::{Column, Heap},
    dependencies::Dependencies,
    determinism::verify_functions,
    trigger::find_tracking_triggers,
    view::ViewTrees,
};

/// The digest of the trigger's `where` that a checkpoint records.
pub fn compute_filter_digest(config: &NewRows) -> Result<String> {
    Ok(Expression::parse(&crate::source::render_filter(config)?)?.compute_digest())
}

impl SourceTable<'_> {
    /// The names of the columns whose values decide what is delivered: those that are read or filtered on.
    pub(crate) fn find_relevant_columns(&self) -> Result<Vec<&str>> {
        let (delivered, filter) = (self.list_delivered_columns()?, self.render_filter()?);
        let filter = Expression::parse(&filter)?;
        let names = self.catalog.columns.iter().map(|column| column.identity.name.as_str());
        Ok(names
            .filter(|name| {
                delivered.iter().any(|column| column.name == *name && column.mask != Some(Mask::Redact))
                    || filter.mentions_identifier(name)
            })
            .collect())
    }

    /// The current identity. Fails if the filter or a view does not depend on the tracked row alone.
    pub(crate) async fn load_shape(&self) -> Result<SourceIdentity> {
        let (catalog, filter) = (&self.catalog, self.render_filter()?);
        let relevant = self.find_relevant_columns()?;
        let type_oids = relevant.iter().filter_map(|name| Some(catalog.find_column(name)?.identity.type_oid)).collect();
        let dependencies = Dependencies::load(self.session, catalog, type_oids).await?;
        let views = ViewTrees::parse(&dependencies.views)?;
        let functions = verify_functions(self.session, &filter, views.find_function_oids()).await?;
        let tracking_columns = self.find_tracking_columns(&views).await?;
        let describe_heap = |heap: &Heap| {
            let ancestry = dependencies.find_ancestry(heap.storage.oid);
            let is_own = |oid: u32| oid == heap.storage.oid || ancestry.iter().any(|link| link.parent == oid);
            let columns: Vec<&String> =
                tracking_columns.iter().filter(|(oid, _)| is_own(*oid)).map(|(_, name)| name).collect();
            let triggers = find_tracking_triggers(&heap.triggers, &columns).into_iter();
            Storage {
                attachment: ancestry.iter().map(|link| link.version).collect(),
                triggers: triggers
                    .map(|trigger| format!("{}:{}", &compute_digest(&[&trigger.body])[..12], trigger.version))
                    .collect(),
                ..heap.storage.clone()
            }
        };
        let describe_column = |column: &Column| ColumnIdentity {
            base_type: dependencies.base_types.get(&column.identity.type_oid).cloned(),
            ..column.identity.clone()
        };
        Ok(SourceIdentity {
            system: catalog.server.system.clone(),
            timeline: catalog.server.timeline,
            database: catalog.database.clone(),
            table: catalog.table.clone(),
            storage: catalog.heaps.iter().map(describe_heap).collect(),
            columns: self.list_delivered_columns()?,
            catalog: Some(CatalogIdentity {
                neon_timeline: catalog.server.neon_timeline.clone(),
                relation_oid: catalog.oid,
                filter: compute_filter_digest(self.config)?,
                functions,
                key: self.resolve_key()?,
                columns: catalog.columns.iter().map(describe_column).collect(),
                enum_labels: dependencies.enum_labels.clone(),
                composite_types: dependencies.composite_types.clone(),
                views: dependencies.views.iter().map(|view| (view.oid, view.version)).collect(),
            }),
        })
    }

    /// The OID of each table that the source reads, with the name that the tracking column has there.
    async fn find_tracking_columns(&self, views: &ViewTrees<'_>) -> Result<Vec<(u32, String)>> {
        let Track::Column(name) = &self.config.track else { return Ok(Vec::new()) };
        let Some(column) = self.catalog.find_column(name) else { return Ok(Vec::new()) };
        if !self.catalog.is_view() {
            return Ok(vec![(self.catalog.oid, name.clone())]);
        }
        let columns = views.trace_column((self.catalog.oid, column.identity.number.unsigned_abs().into()))?;
        let pairs: Vec<String> = columns.iter().map(|(oid, number)| format!("({oid}::oid, {number})")).collect();
        let query = format!(
            "ARRAY(SELECT json_build_array(attrelid::bigint, attname) FROM pg_attribute WHERE (attrelid, attnum) IN ({}))",
            pairs.join(", ")
        );
        self.session.query_value(&query).await
    }
}
