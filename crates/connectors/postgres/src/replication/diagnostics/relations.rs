//! Every table of the database, with its replica identity and the role's privileges on it.

use std::collections::HashMap;

use lakegate_core::Result;
use serde::Deserialize;

use crate::{
    Session,
    replication::catalog::{INDEXES, UniqueIndex},
};

/// From this major version on, a replica identity must have no generated column that is not published.
pub const GENERATED_COLUMNS_VERSION: u32 = 18;

const QUERY: &str = "ARRAY(
  SELECT json_build_object(
    'oid', c.oid::bigint, 'root_oid', coalesce(pg_partition_root(c.oid), c.oid)::oid::bigint,
    'name', format('%I.%I', nspname, relname), 'kind', relkind, 'is_logged', relpersistence = 'p' AND relkind <> 'f',
    'is_in_extension', EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e'),
    'can_use_schema', has_schema_privilege(n.oid, 'USAGE'), 'has_row_security', row_security_active(c.oid),
    'denied_columns', ARRAY(
      SELECT attname FROM pg_attribute
      WHERE attrelid = c.oid AND NOT attisdropped AND NOT has_column_privilege(attrelid, attnum, 'SELECT')),
    'identity', relreplident, 'indexes', $indexes,
    'generated_columns', ARRAY(
      SELECT json_build_array(attname, attgenerated = 'v') FROM pg_attribute
      WHERE attrelid = c.oid AND attgenerated <> '' AND NOT attisdropped),
    'publications', ARRAY(
      SELECT json_build_object('name', pubname, 'has_column_list', $has_column_list, 'has_generated_columns', $has_generated_columns)
      FROM pg_publication p LEFT JOIN pg_publication_rel r ON prpubid = p.oid AND prrelid = ANY (lineage.oids)
      WHERE (pubupdate OR pubdelete) AND (puballtables OR r.oid IS NOT NULL OR $is_in_schema)))
  FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace,
    LATERAL (SELECT c.oid || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid))) lineage(oids)
  WHERE relkind IN ('r', 'p', 'f') AND relpersistence <> 't' AND c.oid >= 16384 ORDER BY nspname, relname)";

const IS_IN_SCHEMA: &str = "EXISTS (SELECT FROM pg_publication_namespace, pg_class a
  WHERE pnpubid = p.oid AND a.oid = ANY (lineage.oids) AND a.relnamespace = pnnspid)";

/// A table, a partitioned table or a foreign table.
#[derive(Deserialize)]
pub struct Relation {
    pub oid: u32,
    /// Its own OID, unless it is a partition.
    pub root_oid: u32,
    /// With its schema, quoted.
    pub name: String,
    /// As in `pg_class.relkind`.
    pub kind: char,
    /// False if it is unlogged or foreign.
    pub is_logged: bool,
    pub is_in_extension: bool,
    pub can_use_schema: bool,
    /// Whether its policies apply to the role.
    pub has_row_security: bool,
    /// The columns, system columns included, on which the role lacks `SELECT`.
    pub denied_columns: Vec<String>,
    /// As in `pg_class.relreplident`.
    pub identity: char,
    indexes: Vec<UniqueIndex>,
    /// Each name, and whether the column is virtual.
    generated_columns: Vec<(String, bool)>,
    /// Those that publish its updates or deletes.
    publications: Vec<Membership>,
}

#[derive(Deserialize)]
struct Membership {
    name: String,
    has_column_list: bool,
    has_generated_columns: bool,
}

/// The relations of a database, in the order of their names.
pub struct Relations {
    pub version: u32,
    pub all: Vec<Relation>,
    indices_by_oid: HashMap<u32, usize>,
}

impl Relations {
    /// Reads them from a server of the major `version`.
    pub async fn load(session: &Session, version: u32) -> Result<Self> {
        let since = |first_version, fragment| if version >= first_version { fragment } else { "false" };
        let query = QUERY
            .replace("$indexes", INDEXES)
            .replace("$has_column_list", since(15, "prattrs IS NOT NULL"))
            .replace("$is_in_schema", since(15, IS_IN_SCHEMA))
            .replace("$has_generated_columns", since(GENERATED_COLUMNS_VERSION, "pubgencols = 's'"));
        let all: Vec<Relation> = session.query_value(&query).await?;
        let indices_by_oid = all.iter().enumerate().map(|(index, relation)| (relation.oid, index)).collect();
        Ok(Self { version, all, indices_by_oid })
    }

    /// The relation with this OID.
    pub fn find_relation(&self, oid: u32) -> Option<&Relation> {
        self.indices_by_oid.get(&oid).map(|index| &self.all[*index])
    }
}

impl Relation {
    /// The columns of the index that the replica identity `identity` would use. A deferrable key is none.
    pub fn find_index_columns(&self, identity: char) -> Option<&[String]> {
        let mut indexes = self.indexes.iter();
        let index =
            indexes.find(|index| (identity == 'd' && index.is_primary) || (identity == 'i' && index.is_identity));
        index.map(|index| &index.columns[..])
    }

    /// Whether Postgres has a replica identity for it.
    pub fn has_identity(&self) -> bool {
        self.identity == 'f' || self.find_index_columns(self.identity).is_some()
    }

    /// The generated columns in the replica identity `identity`, and whether each is virtual.
    pub fn list_generated_columns(&self, identity: char) -> impl Iterator<Item = &(String, bool)> {
        let is_covered =
            move |name| identity == 'f' || self.find_index_columns(identity).is_some_and(|key| key.contains(name));
        self.generated_columns.iter().filter(move |(name, _)| is_covered(name))
    }

    /// Why `REPLICA IDENTITY FULL` would make its UPDATE and DELETE fail, and what to do first.
    pub fn find_full_identity_conflict(&self, version: u32) -> Option<String> {
        let generated: Vec<_> =
            self.list_generated_columns('f').filter(|_| version >= GENERATED_COLUMNS_VERSION).collect();
        self.publications.iter().find_map(|Membership { name, has_column_list, has_generated_columns }| match generated
            .iter()
            .find(|(_, is_virtual)| *is_virtual || !has_generated_columns)
        {
            _ if *has_column_list => Some(format!("remove its column list from the publication `{name}`")),
            Some((column, true)) => Some(format!("drop its virtual generated column `{column}`")),
            Some(_) => Some(format!("set `publish_generated_columns = stored` on the publication `{name}`")),
            None => None,
        })
    }
}
