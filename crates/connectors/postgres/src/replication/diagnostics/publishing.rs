//! The SQL that creates or completes a publication. No prefix of it makes an UPDATE or a DELETE fail.

use std::collections::HashMap;

use lakegate_core::error::Cause;
use lakegate_core::{Error, ErrorKind, truncate_text};

use super::{
    Finding,
    relations::{GENERATED_COLUMNS_VERSION, Relation, Relations},
};
use crate::{quote_identifier, replication::catalog::PublicationCatalog};

const PUBLISH_GENERATED: &str = "publish_generated_columns = stored";

/// What must be done before some tables' updates and deletes are published.
#[derive(Default)]
struct Prerequisites {
    statements: Vec<String>,
    needs_generated_columns: bool,
    /// Partitioned tables whose future partitions would have no replica identity.
    keyless_roots: Vec<String>,
}

impl Prerequisites {
    /// Adds those of `root`, whose rows are in `heaps`. If it cannot be published, adds nothing and returns why.
    fn add_table(&mut self, version: u32, root: &Relation, heaps: &[&Relation]) -> Result<(), String> {
        let has_key = root.find_index_columns('d').is_some();
        let (mut statements, mut needs_generated_columns) = (Vec::new(), false);
        for heap in heaps {
            if !heap.is_logged {
                return Err(format!("{} is unlogged or foreign", heap.name));
            }
            // A partition's own key does not identify a row of its root.
            let has_only_own_key =
                heap.oid != root.oid && !has_key && heap.find_full_identity_conflict(version).is_none();
            let is_usable =
                heap.identity == 'f' || (heap.has_identity() && !(has_only_own_key && heap.identity == 'd'));
            let identity = match (is_usable, has_key && heap.find_index_columns('d').is_some()) {
                (true, _) => heap.identity,
                (false, true) => 'd',
                (false, false) => 'f',
            };
            for (column, is_virtual) in heap.list_generated_columns(identity) {
                if *is_virtual {
                    return Err(format!(
                        "{} needs a key as its replica identity, since `{column}` is a virtual column",
                        heap.name
                    ));
                }
                if version < GENERATED_COLUMNS_VERSION && identity != 'f' {
                    return Err(format!("{} has the generated column `{column}` in its key", heap.name));
                }
                needs_generated_columns |= version >= GENERATED_COLUMNS_VERSION;
            }
            let keyword = if identity == 'f' { "FULL" } else { "DEFAULT" };
            statements
                .extend((!is_usable).then(|| format!("ALTER TABLE ONLY {} REPLICA IDENTITY {keyword};", heap.name)));
        }
        self.statements.extend(statements);
        self.needs_generated_columns |= needs_generated_columns;
        self.keyless_roots.extend((root.kind == 'p' && !has_key).then(|| root.name.clone()));
        Ok(())
    }

    /// In one transaction, a failed `ALTER TABLE` keeps `last_statement` from running. The lock timeout is below
    /// the default `deadlock_timeout`, so that the application does not queue behind it.
    fn format_script(&self, last_statement: Option<String>) -> String {
        let statements: Vec<&str> = self.statements.iter().chain(&last_statement).map(String::as_str).collect();
        format!("BEGIN;\nSET LOCAL lock_timeout = '500ms';\n{}\nCOMMIT;", statements.join("\n"))
    }

    fn list_advice(&self) -> impl Iterator<Item = Finding> {
        let generated = self.needs_generated_columns.then(|| {
            Error::invalid("a replica identity has a generated column, so that SQL publishes the stored generated columns of every table")
                .with_fix("list under `exclude` or `mask` each one that is computed from a private column")
        });
        self.build_partition_advice().into_iter().chain(generated.map(Finding::Advice))
    }

    fn build_partition_advice(&self) -> Option<Finding> {
        let message = format!(
            "a new partition of {} has no replica identity, so once that is published its UPDATE and DELETE fail",
            truncate_text(&self.keyless_roots.join(" or "), 2000)
        );
        let fix = "give the partitioned table a primary key, or create each partition with a full replica identity";
        (!self.keyless_roots.is_empty()).then(|| Finding::Advice(Error::invalid(message).with_fix(fix)))
    }
}

/// The findings for the publication `name`, which does not exist.
pub fn plan_creation(name: &str, relations: &Relations) -> Vec<Finding> {
    let mut heaps_by_root: HashMap<u32, Vec<&Relation>> = HashMap::new();
    for heap in relations.all.iter().filter(|relation| relation.kind != 'p') {
        heaps_by_root.entry(heap.root_oid).or_default().push(heap);
    }
    let (mut prerequisites, mut tables, mut omissions) = (Prerequisites::default(), Vec::new(), Vec::new());
    for root in relations.all.iter().filter(|relation| relation.root_oid == relation.oid && !relation.is_in_extension) {
        let heaps = heaps_by_root.remove(&root.oid).unwrap_or_default();
        let result = if root.is_logged {
            prerequisites.add_table(relations.version, root, &heaps)
        } else {
            Err(format!("{} is unlogged or foreign", root.name))
        };
        match result {
            // Without ONLY, a table brings its inheritance children, which may have no replica identity.
            Ok(()) => tables.push(format!("\n  ONLY {}", root.name)),
            Err(reason) if root.kind == 'p' => omissions.push(format!("{}, where {reason}", root.name)),
            Err(reason) => omissions.push(reason),
        }
    }
    let options =
        if prerequisites.needs_generated_columns { format!("\n  WITH ({PUBLISH_GENERATED})") } else { String::new() };
    let create = format!("CREATE PUBLICATION {} FOR TABLE{}{options};", quote_identifier(name), tables.join(","));
    let fix = if tables.is_empty() {
        "create a table that can be published, or connect to the database that has them".into()
    } else {
        format!(
            "remove the tables that you do not need from this, run it as their owner, and run `lakegate doctor` again:\n{}",
            prerequisites.format_script(Some(create))
        )
    };
    let missing = ErrorKind::NotFound.with_message(format!("the publication `{name}` does not exist")).with_fix(fix);
    let omitted = (!omissions.is_empty())
        .then(|| Finding::Advice(Error::invalid(format!("that SQL leaves out some tables: {}", omissions.join("; ")))));
    [Finding::Problem(missing)].into_iter().chain(omitted).chain(prerequisites.list_advice()).collect()
}

/// The findings about the operations of the existing publication `name`, and its tables' replica identities.
pub fn plan_completion(name: &str, catalog: &PublicationCatalog, relations: &Relations) -> Vec<Finding> {
    let (mut prerequisites, mut obstacles, mut failing_names) = (Prerequisites::default(), Vec::new(), Vec::new());
    let has_all_operations = catalog.has_all_operations == Some(true);
    for table in &catalog.tables {
        let Some(root) = relations.find_relation(table.definition.oid) else { continue };
        let heaps: Vec<&Relation> =
            table.heaps.iter().filter_map(|heap| relations.find_relation(heap.definition.oid)).collect();
        let is_unpublished = |(column, is_virtual): &(String, bool)| {
            relations.version >= GENERATED_COLUMNS_VERSION && (*is_virtual || table.generated_columns.contains(column))
        };
        let is_failing = heaps
            .iter()
            .any(|heap| !heap.has_identity() || heap.list_generated_columns(heap.identity).any(is_unpublished));
        failing_names.extend(is_failing.then_some(root.name.as_str()));
        let result = if table.is_filtered {
            // A filter on a column outside the replica identity makes writes fail, and so does a list that lacks one of it.
            Err(format!("{} has a row filter or a column list", root.name))
        } else {
            prerequisites.add_table(relations.version, root, &heaps)
        };
        obstacles.extend(result.err().filter(|_| is_failing || !has_all_operations));
    }
    let message = match (has_all_operations, failing_names.is_empty()) {
        (true, true) => return prerequisites.build_partition_advice().into_iter().collect(),
        (true, false) => format!(
            "UPDATE and DELETE fail on published tables that have no usable replica identity: {}",
            truncate_text(&failing_names.join(", "), 2000)
        ),
        (false, _) => format!("the publication `{name}` does not have all of insert, update, delete and truncate"),
    };
    let generated = prerequisites.needs_generated_columns.then_some(PUBLISH_GENERATED);
    let options: Vec<&str> = generated
        .into_iter()
        .chain((!has_all_operations).then_some("publish = 'insert, update, delete, truncate'"))
        .collect();
    let alter = (!options.is_empty())
        .then(|| format!("ALTER PUBLICATION {} SET ({});", quote_identifier(name), options.join(", ")));
    let fix = if !has_all_operations && catalog.tables.iter().any(|table| !table.definition.is_listed) {
        // It would also publish the updates of a future table that has no key.
        "it has whole schemas or all tables, so leave it as it is: give `publication` a new name, and run `lakegate doctor` again".into()
    } else if obstacles.is_empty() {
        format!("run this as the owner of the publication and its tables:\n{}", prerequisites.format_script(alter))
    } else {
        format!(
            "change these tables or drop them from the publication, and run `lakegate doctor` again: {}",
            truncate_text(&obstacles.join("; "), 2000)
        )
    };
    [Finding::Problem(Error::invalid(message).with_fix(fix))].into_iter().chain(prerequisites.list_advice()).collect()
}

/// If `problem` needs a full replica identity, gives it the SQL as its fix, or the reason why that would make writes fail.
pub fn add_identity_fix(problem: Error, catalog: &PublicationCatalog, relations: &Relations) -> Error {
    let Some(Cause::NeedsFullIdentity(oid)) = problem.cause else { return problem };
    let tables = catalog.tables.iter().filter(|table| table.definition.oid == oid);
    let heaps: Vec<_> = tables.flat_map(|table| &table.heaps).filter(|heap| heap.identity != 'f').collect();
    let conflict = heaps.iter().find_map(|heap| {
        let relation = relations.find_relation(heap.definition.oid)?;
        Some((&relation.name, relation.find_full_identity_conflict(relations.version)?))
    });
    match conflict {
        Some((name, action)) => problem.with_fix(format!(
            "{name} needs a full replica identity, which would now make its UPDATE and DELETE fail. First {action}, and run `lakegate doctor` again"
        )),
        None => {
            let statements = heaps.iter().map(|heap| format!("ALTER TABLE {} REPLICA IDENTITY FULL;", heap.name));
            problem.with_fix(statements.collect::<Vec<_>>().join("\n"))
        }
    }
}
