//! Reads a contract of the Open Data Contract Standard, version 3.

mod constraints;
mod quality;

use indexmap::IndexMap;
use lakegate_config::{file::ColumnType, node::Node};
use lakegate_core::{Error, Result};
use lakegate_sql::Dialect;

use crate::{
    fields::{Fields, get_items, get_text, is_true, require_text},
    keys::report_unknown_keys,
    model::{Assertion, Check, Measure, Source, Translation, convert_to_seconds},
    predicate::Column,
    scalar::Syntax,
    schema::{build_unknown_types_error, find_type_family},
    threshold::Threshold,
};

const CONTRACT_KEYS: &str = "apiVersion kind id name version status tenant domain dataProduct description tags schema \
    servers support price team roles slaDefaultElement slaProperties authoritativeDefinitions customProperties \
    contractCreatedTs context $schema";
/// The keys of both an object and a property.
const ELEMENT_KEYS: &str = "id name physicalName physicalType logicalType businessName description tags properties \
    quality relationships authoritativeDefinitions customProperties context synonyms deprecated";
const PROPERTY_KEYS: &str = "primaryKey primaryKeyPosition required unique enum logicalTypeOptions items map partitioned \
    partitionKeyPosition classification encryptedName transformSourceObjects transformLogic transformDescription \
    examples criticalDataElement semanticType";

/// Whether `root` declares itself a data contract.
pub fn is_contract(root: &Node) -> bool {
    get_text(root, "kind") == Some("DataContract")
}

/// Reads every object of the contract, as a table with its physical name.
pub fn read_contract(root: &Node, dialect: Dialect) -> Result<Source> {
    let version = get_text(root, "apiVersion").unwrap_or("missing");
    if !version.trim_start_matches('v').starts_with("3.") {
        return Err(Error::invalid(format!("`apiVersion` is {version}; expected v3")).with_fix("upgrade the contract"));
    }
    let mut source = Source::new("an ODCS contract");
    for node in get_items(root, "schema") {
        let object = Object { root, node, table: get_physical_name(node)?, dialect };
        source.add_checks(object.table, object.list_checks()?);
    }
    for node in get_items(root, "slaProperties") {
        let property = require_text(node, "property")?;
        let elements = get_text(node, "element").or(get_text(root, "slaDefaultElement")).unwrap_or_default();
        for element in elements.split(',').map(str::trim) {
            let target = resolve_reference(root, element);
            let column = target.as_ref().map(|(_, name)| Column::from_name(name, dialect)).map_err(Clone::clone);
            let check = Check::new(node, property, translate_service_level(property, node, column));
            match target {
                Ok((table, _)) => source.add_checks(&table, [check]),
                Err(_) if get_items(root, "schema").iter().any(|node| is_named(node, element)) => {
                    source.add_checks(find_physical_name(get_items(root, "schema"), element).0, [check]);
                }
                Err(_) => source.file_checks.push(check),
            }
        }
    }
    source.file_checks.extend(report_unknown_keys(root, "an ODCS contract", CONTRACT_KEYS));
    Ok(source)
}

fn get_physical_name(node: &Node) -> Result<&str> {
    get_text(node, "physicalName").map_or_else(|| require_text(node, "name"), Ok)
}

fn is_named(node: &Node, name: &str) -> bool {
    ["name", "id"].iter().any(|key| get_text(node, key) == Some(name))
}

/// The physical name and the properties of the element `name`. An undeclared one keeps its name.
fn find_physical_name<'a>(elements: &'a [Node], name: &'a str) -> (&'a str, &'a [Node]) {
    let element = elements.iter().find(|node| is_named(node, name));
    element.map_or((name, &[]), |node| (get_physical_name(node).unwrap_or(name), get_items(node, "properties")))
}

/// The table and the column of `object.property` or `schema/object/properties/property`.
fn resolve_reference(root: &Node, reference: &str) -> Result<(String, String)> {
    let objects = get_items(root, "schema");
    let parts: Vec<&str> = reference.trim_start_matches(['#', '/']).split(['.', '/']).collect();
    let (object, property) = match parts[..] {
        [object, property] | ["schema", object, "properties", property] => (object, property),
        [property]
            if objects.len() == 1
                && get_items(&objects[0], "properties").iter().any(|node| is_named(node, property)) =>
        {
            (require_text(&objects[0], "name")?, property)
        }
        _ => return Err(Error::invalid(format!("`{reference}` does not name a column of this contract"))),
    };
    let (table, properties) = find_physical_name(objects, object);
    Ok((table.into(), find_physical_name(properties, property).0.into()))
}

fn translate_service_level(property: &str, node: &Node, column: Result<Column>) -> Result<Translation> {
    match property.to_lowercase().as_str() {
        "latency" | "ly" | "freshness" => {
            let mut fields = Fields::from_node(node, Syntax::Plain)?;
            fields.ignore_keys(&["id", "property", "element", "driver", "description", "scheduler", "schedule"]);
            let seconds = convert_to_seconds(&fields.require_decimal("value")?, &fields.require_text("unit")?)?;
            fields.reject_unread()?;
            let measure = Measure::Freshness { column: column?, is_end_of_day: false };
            Ok(Assertion::new(measure, Threshold::at_most(seconds)).into())
        }
        "generalavailability" | "ga" | "endofsupport" | "es" | "endoflife" | "el" => {
            Ok(Translation::from_note("left out, since it is a date in the product's life cycle"))
        }
        _ => Err(Error::invalid("no rule measures this service level")
            .with_fix("for the time by which data must arrive, use a `schedule` trigger with a `ready` step")),
    }
}

/// One entry of `schema`.
struct Object<'a> {
    root: &'a Node,
    node: &'a Node,
    table: &'a str,
    dialect: Dialect,
}

impl Object<'_> {
    fn list_checks(&self) -> Result<Vec<Check>> {
        let mut properties = Vec::new();
        for node in get_items(self.node, "properties") {
            properties.push((node, get_physical_name(node)?));
        }
        let mut checks = Vec::from_iter(self.read_columns(&properties));
        let key: Vec<_> = properties.iter().filter(|(node, _)| is_true(node, "primaryKey", Syntax::Plain)).collect();
        if let Some((first, _)) = key.first() {
            let columns = key.iter().map(|(_, name)| Column::from_name(name, self.dialect)).collect();
            checks.push(Check::new(
                first.get_or_self("primaryKey"),
                "primaryKey",
                Ok(Translation::from_primary_key(columns)),
            ));
        }
        checks.extend(report_unknown_keys(
            self.node,
            "an ODCS object",
            &format!("{ELEMENT_KEYS} dataGranularityDescription"),
        ));
        for (node, name) in properties {
            checks.extend(report_unknown_keys(node, "an ODCS property", &format!("{ELEMENT_KEYS} {PROPERTY_KEYS}")));
            checks.extend(self.read_constraints(node, name));
            checks.extend(get_items(node, "quality").iter().map(|rule| self.read_quality_rule(rule, Some(name))));
        }
        checks.extend(get_items(self.node, "relationships").iter().map(|node| self.read_relationship(node, None)));
        checks.extend(get_items(self.node, "quality").iter().map(|rule| self.read_quality_rule(rule, None)));
        Ok(checks)
    }

    /// The standard defines a column by its logical type, so a family of types is its exact meaning.
    fn read_columns(&self, properties: &[(&Node, &str)]) -> Option<Check> {
        let (mut families, mut unknown) = (IndexMap::new(), Vec::new());
        for (node, name) in properties {
            let (physical, logical) = (get_text(node, "physicalType"), get_text(node, "logicalType"));
            // Before version 3.1, `date` includes timestamps.
            let fallback = logical.filter(|name| *name != "date" && physical.is_none());
            let family = physical.or(fallback).and_then(find_type_family);
            if let (None, Some(type_name)) = (family, physical.or(logical)) {
                unknown.push(format!("{name} {type_name}"));
            }
            families.insert((*name).to_owned(), family.unwrap_or(ColumnType::Any));
        }
        let translation = Translation::from(Measure::Schema(families))
            .with_note("each type stands for its family, of any width or length");
        let omissions = build_unknown_types_error(&unknown).into_iter().collect();
        let mut check = Check::new(properties.first()?.0, "properties", Ok(Translation { omissions, ..translation }));
        check.source_text = unknown.join(", ");
        Some(check)
    }
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    #[test]
    fn columns_keys_and_service_levels_use_physical_names() {
        let contract = "
kind: DataContract
apiVersion: v3.1.0
schema:
  - name: orders
    physicalName: fct_orders
    properties:
      - { name: id, physicalName: order_id, logicalType: number, physicalType: int4, primaryKey: true }
      - { name: at, logicalType: timestamp }
      - { name: doc, logicalType: object, physicalType: xml }
slaProperties:
  - { property: latency, value: 4, unit: d, element: orders.at }
  - { property: endOfLife, value: 2040-01-01 }
  - { property: retention, value: 3, unit: y, element: orders }";
        let import = try_import(contract, Some("fct_orders"), Postgres).unwrap();
        let expected = [
            "schema: { columns: { order_id: integer, at: timestamp, doc: any } }",
            "nulls: { column: order_id }",
            "duplicates: { columns: [order_id] }",
            "freshness: { column: at, max: 4d }",
        ];
        assert_eq!(list_rules(&import), expected);
        assert_eq!(import.omissions.iter().map(|item| &item.name).collect::<Vec<_>>(), ["properties", "retention"]);
        assert!(import.text.contains("# endOfLife: left out"));
    }

    #[test]
    fn version_2_is_rejected() {
        let error = try_import("kind: DataContract\napiVersion: v2.2.0", None, Postgres).unwrap_err();
        assert_eq!(error.message, "`apiVersion` is v2.2.0; expected v3");
    }
}
