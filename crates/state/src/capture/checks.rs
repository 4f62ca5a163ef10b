//! Holds delivery where a check would not run, or would miss rows of its table.

use lakegate_config::file::is_same_table;
use lakegate_core::Error;

use super::{CaptureState, CapturedTable};

impl CaptureState {
    /// Why delivery must wait in a pipeline whose checks name `checked_tables`. Empty until the publication is read.
    pub fn list_check_problems<'a>(&'a self, checked_tables: &'a [String]) -> impl Iterator<Item = Error> + 'a {
        let is_published = |written: &String| {
            let mut tables = self.list_published_tables().map(|table| &table.definition);
            tables.any(|table| is_same_table(written, &table.schema, &table.name))
        };
        let unknown = checked_tables.iter().filter(move |written| self.origin.is_some() && !is_published(written));
        unknown
            .map(|written| self.build_unknown_table_error("a check", written))
            .chain(self.list_published_tables().filter_map(|table| table.find_missing_check(checked_tables)))
    }
}

impl CapturedTable {
    /// The error if its rows were or are also rows of one of `checked_tables`, and its own name is not among them.
    pub fn find_missing_check(&self, checked_tables: &[String]) -> Option<Error> {
        let is_checked =
            |schema: &str, name: &str| checked_tables.iter().any(|written| is_same_table(written, schema, name));
        let relations = [
            ("has rows of", &self.former_names),
            ("has rows of", &self.partition_names),
            ("inherits from", &self.ancestor_names),
        ];
        let mut names = relations.iter().flat_map(|(relation, names)| names.iter().map(move |name| (relation, name)));
        let (relation, (schema, name)) = names.find(|(_, (schema, name))| is_checked(schema, name))?;
        let table = &self.definition;
        (!is_checked(&table.schema, &table.name)).then(|| {
            Error::invalid(format!("{table} {relation} {schema}.{name}, and only that name has a check"))
                .with_fix(format!("add a check of {table}, or drop it from the publication"))
        })
    }
}
