//! Compares a source with its recorded identity. A difference stops the pipeline unless it is known to be safe.

use lakegate_config::file::{Mask, Track};
use lakegate_core::{ErrorKind, Result};
use lakegate_sql::filter::Expression;
use lakegate_state::source::{
    CatalogIdentity, ChangeSubject, ColumnIdentity, SourceChange, SourceColumn, SourceIdentity, TransactionPosition,
};

use crate::{
    SourceTable,
    catalog::Server,
    column_types::{format_numeric_parquet_type, keeps_comparisons, keeps_values},
    quote_identifier,
    storage::StorageComparison,
    tracking,
};

/// One difference, and a description that names the loss or the repeats that it implies.
pub(crate) type Difference = (ChangeSubject, String);

/// What a source is compared with.
pub(crate) struct Baseline<'a> {
    pub identity: &'a SourceIdentity,
    /// Rows below this position were visible when `shape` was recorded.
    pub previous: &'a TransactionPosition,
    /// Rows below this position are delivered. `None` during a first load.
    pub delivered: Option<&'a TransactionPosition>,
    pub accepted: &'a [SourceChange],
}

impl Baseline<'_> {
    /// Whether `accept` has waived `subject`.
    pub fn is_accepted(&self, subject: &ChangeSubject) -> bool {
        let covers = |change: &SourceChange| {
            let is_same_kind =
                (change.error.kind == ErrorKind::SchemaChanged) == matches!(subject, ChangeSubject::Column(_));
            change.subjects.contains(subject) || (change.subjects == [ChangeSubject::Unspecified] && is_same_kind)
        };
        self.accepted.iter().any(covers)
    }

    /// The change made of those `differences` that are not accepted.
    fn build_change(&self, kind: ErrorKind, prefix: &str, mut differences: Vec<Difference>) -> Option<SourceChange> {
        differences.retain(|(subject, _)| *subject == ChangeSubject::TransactionIds || !self.is_accepted(subject));
        let (subjects, descriptions): (Vec<_>, Vec<_>) = differences.into_iter().unzip();
        let error = kind.with_message(format!("{prefix}: {}", descriptions.join("; ")));
        (!subjects.is_empty()).then_some(SourceChange { subjects, error, horizon: None })
    }

    /// Another cluster or timeline, or transaction ids that went back.
    pub fn detect_server_change(&self, server: &Server) -> Option<SourceChange> {
        let mut differences: Vec<Difference> =
            server.describe_difference(self.identity).map(|text| (ChangeSubject::Server, text)).into_iter().collect();
        let has_rewound = server.horizon < self.previous.horizon && !server.is_standby;
        if has_rewound {
            let text = format!(
                "its transaction ids went back from {} to {}, as after a restore, so rows written since then look delivered",
                self.previous.horizon, server.horizon
            );
            differences.push((ChangeSubject::TransactionIds, text));
        }
        let change = self.build_change(ErrorKind::SourceChanged, "the source changed", differences)?;
        Some(SourceChange { horizon: has_rewound.then_some(server.horizon), ..change })
    }

    /// The first of: a change of the relation, of its delivered columns, or of anything else.
    pub async fn detect_table_change(
        &self,
        source: &SourceTable<'_>,
        current: &SourceIdentity,
    ) -> Result<Option<SourceChange>> {
        let relation =
            describe_relation_change(source, self.identity, current).map(|text| (ChangeSubject::Relation, text));
        // OIDs and row versions mean nothing in another cluster or for another relation.
        let is_same_relation = relation.is_none() && self.identity.system == current.system;
        let catalogs = self.identity.catalog.as_ref().zip(current.catalog.as_ref());
        let comparable = catalogs.filter(|_| is_same_relation);
        let columns = self.identity.columns.iter().filter(|column| source.config.selects_column(&column.name));
        let is_rewritten =
            self.identity.storage.iter().any(|known| {
                current.storage.iter().any(|now| now.oid == known.oid && now.file_node != known.file_node)
            });
        let columns = columns
            .filter_map(|column| describe_column_change(source, column, comparable, is_rewritten).transpose())
            .collect::<Result<_>>()?;
        let change = self
            .build_change(ErrorKind::SourceChanged, "the source changed", relation.into_iter().collect())
            .or_else(|| {
                self.build_change(
                    ErrorKind::SchemaChanged,
                    &format!("the columns of {} changed", current.table),
                    columns,
                )
            });
        if change.is_some() {
            return Ok(change);
        }

        let mut differences = Vec::new();
        if catalogs.is_some_and(|(known, now)| known.filter != now.filter) {
            differences.push((
                ChangeSubject::Filter,
                "`where` was edited, so older rows that match only now would never arrive".into(),
            ));
        }
        if let Some((known, now)) = comparable {
            differences.extend(find_catalog_differences(source, known, now)?);
        }
        if is_same_relation {
            differences.extend(self.find_trigger_difference(source, current).await?);
            differences.extend(StorageComparison { source, baseline: self, current }.find_differences().await?);
        }
        // No waiver covers a trigger that is still missing: every write adds to the loss.
        let is_untracked = self.previous.track != Track::Xmin
            && self.previous.track == source.config.track
            && current.storage.iter().any(|heap| heap.triggers.is_empty());
        let change = self.build_change(ErrorKind::SourceChanged, "the source changed", differences).or_else(|| {
            let error = ErrorKind::SourceChanged.with_message(
                "the source changed: the tracking trigger is missing, so rows written meanwhile would never arrive",
            );
            is_untracked.then_some(SourceChange { subjects: vec![ChangeSubject::Trigger], error, horizon: None })
        });
        Ok(change.map(|change| add_trigger_fix(change, source, current)))
    }

    async fn find_trigger_difference(
        &self,
        source: &SourceTable<'_>,
        current: &SourceIdentity,
    ) -> Result<Option<Difference>> {
        let Track::Column(column) = &self.previous.track else { return Ok(None) };
        if self.previous.track != source.config.track {
            return Ok(None);
        }
        let find_changed_heap = |is_same: fn(&str, &str) -> bool| {
            current.storage.iter().position(|now| {
                let known = self.identity.storage.iter().find(|known| known.oid == now.oid);
                // Attaching a partition again clones its trigger anew, and is reported as that.
                let known = known.filter(|known| self.identity.catalog.is_none() || known.attachment == now.attachment);
                let is_gone = |old: &String| !now.triggers.iter().any(|new| is_same(old, new));
                known.is_some_and(|known| now.triggers.is_empty() || known.triggers.iter().any(is_gone))
            })
        };
        let Some(index) = find_changed_heap(|old, new| old == new) else { return Ok(None) };
        // A rename and a DISABLE that was undone both change only the version, so the rows have to decide.
        let has_only_new_versions = find_changed_heap(|old, new| strip_version(old) == strip_version(new)).is_none();
        if has_only_new_versions && !tracking::may_have_untracked_rows(source, column, self.previous.horizon).await? {
            return Ok(None);
        }
        Ok(Some((
            ChangeSubject::Trigger,
            format!(
                "the tracking trigger of {} was disabled, dropped, renamed, altered or overridden by a later trigger, so rows written meanwhile may never arrive",
                source.catalog.heaps[index].name
            ),
        )))
    }
}

/// An entry of `Storage::triggers` without its version.
fn strip_version(trigger: &str) -> &str {
    trigger.rsplit_once(':').map_or(trigger, |(identity, _)| identity)
}

/// While a tracking trigger is still missing, restoring it comes before `accept` or `resync`.
fn add_trigger_fix(mut change: SourceChange, source: &SourceTable<'_>, current: &SourceIdentity) -> SourceChange {
    if let (true, Some(index)) = (
        change.subjects.contains(&ChangeSubject::Trigger),
        current.storage.iter().position(|heap| heap.triggers.is_empty()),
    ) {
        let column = if let Track::Column(name) = &source.config.track { name } else { tracking::DEFAULT_COLUMN };
        let text = format!(
            "{}. First restore an ENABLE ALWAYS trigger that sets {} and that no later trigger overrides, as in:\n{}",
            change.error.message,
            quote_identifier(column),
            tracking::render_trigger_ddl(
                if source.catalog.kind == 'p' { source.table() } else { &source.catalog.heaps[index].name },
                column
            )
        );
        change.error = change.error.kind.with_message(text);
    }
    change
}

fn describe_relation_change(
    source: &SourceTable<'_>,
    known: &SourceIdentity,
    current: &SourceIdentity,
) -> Option<String> {
    let is_same_oid = match &known.catalog {
        _ if known.system != current.system => known.table == current.table,
        Some(catalog) => catalog.relation_oid == source.catalog.oid,
        None => {
            known.table == current.table
                && (source.catalog.kind != 'r' || known.storage.iter().any(|heap| heap.oid == source.catalog.oid))
        }
    };
    match (known.database == current.database, is_same_oid, known.table == current.table) {
        (true, true, _) => None,
        (true, false, true) => Some(format!(
            "{} was dropped and created again, or replaced by a copy, so its rows could arrive again or never",
            known.table
        )),
        _ => Some(format!(
            "the pipeline read {} in {} and now names {} in {}",
            known.table, known.database, current.table, current.database
        )),
    }
}

fn describe_column_change(
    source: &SourceTable<'_>,
    delivered: &SourceColumn,
    catalogs: Option<(&CatalogIdentity, &CatalogIdentity)>,
    is_rewritten: bool,
) -> Result<Option<Difference>> {
    let name = &delivered.name;
    let build_difference = |text: String| Ok(Some((ChangeSubject::Column(name.clone()), text)));
    let Some(column) = source.catalog.find_column(name) else {
        return build_difference(format!("`{name}` was dropped or renamed"));
    };
    let retyped = format!("`{name}` was {} and is now {}", delivered.type_name, column.type_name);
    let find_column = |catalog: &'_ CatalogIdentity| catalog.columns.iter().position(|column| column.name == *name);
    let versions = catalogs
        .and_then(|(known, now)| Some((known, &known.columns[find_column(known)?], &now.columns[find_column(now)?])));
    match versions {
        None if column.type_name == delivered.type_name => return Ok(None),
        None => {}
        Some((catalog, known, now)) if known.number != now.number => {
            return build_difference(match catalog.columns.iter().find(|old| old.number == now.number) {
                Some(old) => format!(
                    "`{name}` is now the column that was named `{}`, whose values would be delivered under this name",
                    old.name
                ),
                None => format!("`{name}` was dropped and added again, and delivered rows keep its old values"),
            });
        }
        Some((_, known, now)) if keeps_values(known, now) => {
            let (known_type, new_type) = (format_numeric_parquet_type(known), format_numeric_parquet_type(now));
            let is_text = source.resolve_text_columns()?.contains(name) || source.find_mask(name) == Some(Mask::Hash);
            if known_type == new_type || is_text {
                return Ok(None);
            }
            // A rewrite can have changed the values too.
            if !is_rewritten {
                return build_difference(format!(
                    "{retyped}; its values are unchanged, but its Parquet type would be {new_type}, and is {known_type} in earlier files"
                ));
            }
        }
        Some(_) => {}
    }
    build_difference(format!("{retyped}, and delivered rows keep its old type and values"))
}

fn find_catalog_differences(
    source: &SourceTable<'_>,
    known: &CatalogIdentity,
    now: &CatalogIdentity,
) -> Result<Vec<Difference>> {
    let mut differences = Vec::new();
    if known.views != now.views {
        let text = format!(
            "the view {} or one that it reads was redefined, so older rows that it now shows would never arrive",
            source.table()
        );
        differences.push((ChangeSubject::View, text));
    } else if known.filter == now.filter && known.functions != now.functions {
        differences.push((ChangeSubject::Functions, "a function or a locale setting that `where` or the view uses was changed, so older rows that match only now would never arrive".into()));
    }
    let filter = source.render_filter()?;
    let filter = Expression::parse(&filter)?;
    for old in &known.columns {
        let is_selecting = filter.mentions_identifier(&old.name)
            || matches!(&source.config.track, Track::Column(name) if *name == old.name);
        let has_changed =
            |new: &ColumnIdentity| new.name == old.name && (new.number != old.number || !keeps_comparisons(old, new));
        if is_selecting && now.columns.iter().any(has_changed) {
            let text =
                format!("`{}`, which selects the rows, was replaced or retyped, so rows could be missed", old.name);
            differences.push((ChangeSubject::Column(old.name.clone()), text));
        }
    }
    for old in &known.composite_types {
        if now.composite_types.iter().any(|new| new.oid == old.oid && new.attribute_numbers != old.attribute_numbers) {
            let text = format!(
                "an attribute of the type {} was added or dropped, and delivered rows keep the old layout",
                old.type_name
            );
            differences.push((ChangeSubject::Type(old.type_name.clone()), text));
        }
    }
    for old in &known.enum_labels {
        // Adding a label can renumber the others, which changes their versions too.
        let is_renamed = now.enum_labels.iter().any(|new| {
            new.oid == old.oid
                && (new.label != old.label || (new.version != old.version && new.sort_order == old.sort_order))
        });
        let subject = ChangeSubject::Type(old.type_name.clone());
        if is_renamed && differences.iter().all(|(other, _)| *other != subject) {
            differences.push((
                subject,
                format!("a label of the enum {} was renamed, and delivered rows keep the old one", old.type_name),
            ));
        }
    }
    Ok(differences)
}
