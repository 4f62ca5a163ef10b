//! Verifies that each row of a view depends on one tracked row alone, and finds the columns that track it.

use lakegate_core::{Error, Result};
use lakegate_sql::filter::{Expression, build_clock_error};

use crate::{dependencies::View, node_tree::Node};

/// Fields of a query that make a result row depend on other rows.
const CROSS_ROW_FIELDS: [(&str, &str); 10] = [
    ("hasAggs", "an aggregate"),
    ("groupClause", "GROUP BY"),
    ("groupingSets", "GROUP BY"),
    ("hasWindowFuncs", "a window function"),
    ("hasSubLinks", "a subquery"),
    ("hasRecursive", "a recursive query"),
    ("distinctClause", "DISTINCT"),
    ("limitCount", "LIMIT"),
    ("limitOffset", "OFFSET"),
    ("tablesample", "TABLESAMPLE"),
];
const RANGE_RELATION: u32 = 0;
const RANGE_SUBQUERY: u32 = 1;
const RANGE_CTE: u32 = 6;
const SET_OPERATION_UNION: u32 = 1;

/// A column of a table, by the table's OID and the column's number.
pub type BaseColumn = (u32, u32);

/// The parsed queries of a view and of the views that it reads.
pub struct ViewTrees<'a>(Vec<(&'a View, Node<'a>)>);

impl<'a> ViewTrees<'a> {
    /// Parses the rewrite rules of `views`.
    pub fn parse(views: &'a [View]) -> Result<Self> {
        let parse = |view: &'a View| {
            let tree = Node::parse(&view.tree)
                .ok_or_else(|| Error::internal(format!("cannot parse the stored query of {}", view.name)))?;
            require_row_only(view, &tree)?;
            Ok((view, tree))
        };
        views.iter().map(parse).collect::<Result<_>>().map(Self)
    }

    /// The OIDs of the functions that the views call, directly or through an operator.
    pub fn find_function_oids(&self) -> Vec<u32> {
        let nodes = self.0.iter().flat_map(|(_, tree)| tree.list_descendants());
        nodes.filter_map(|node| node.get_number("funcid").or(node.get_number("opfuncid"))).collect()
    }

    /// The table columns that `column` of a relation shows: one for each branch of a `UNION ALL`.
    pub fn trace_column(&self, column: BaseColumn) -> Result<Vec<BaseColumn>> {
        match self.0.iter().find(|(view, _)| view.oid == column.0) {
            Some((view, tree)) => self.trace_query(view, tree, &tree.items()[0], column.1),
            None => Ok(vec![column]),
        }
    }

    fn trace_query(&self, view: &View, root: &Node, query: &Node, number: u32) -> Result<Vec<BaseColumn>> {
        let find_ranges = |field: &str| -> Vec<(u32, &Node)> {
            let indices = query.get(field).list_descendants().into_iter().filter(|node| node.kind() == "RANGETBLREF");
            indices
                .filter_map(|node| node.get_number("rtindex"))
                .filter_map(|index| Some((index, query.get("rtable").items().get(index as usize - 1)?)))
                .collect()
        };
        if query.is_set("setOperations") {
            let branches = find_ranges("setOperations")
                .into_iter()
                .map(|(_, range)| self.trace_query(view, root, range.get("subquery"), number));
            return Ok(branches.collect::<Result<Vec<_>>>()?.concat());
        }
        // A lateral function or subquery that reads no table depends on the row alone.
        let reads_table = |node: &&Node| matches!(node.get_number("rtekind"), Some(RANGE_RELATION | RANGE_CTE));
        let mut sources = find_ranges("jointree");
        sources.retain(|(_, range)| range.list_descendants().iter().any(reads_table));
        let (index, range) = match sources[..] {
            [only] => only,
            [] => return Err(reject_view(view, "a branch that reads no table")),
            _ => return Err(reject_view(view, "a join")),
        };
        let target = query.get("targetList").items().iter().find(|entry| entry.get_number("resno") == Some(number));
        let variable = target
            .map(|entry| entry.get("expr"))
            .filter(|expression| expression.kind() == "VAR" && expression.get_number("varno") == Some(index));
        let untraceable = || reject_view(view, "a computed tracking column");
        let number = variable.and_then(|variable| variable.get_number("varattno")).ok_or_else(untraceable)?;
        match range.get_number("rtekind") {
            Some(RANGE_RELATION) => self.trace_column((range.get_number("relid").ok_or_else(untraceable)?, number)),
            Some(RANGE_SUBQUERY) => self.trace_query(view, root, range.get("subquery"), number),
            _ => {
                let mut definitions = root.list_descendants();
                definitions
                    .retain(|node| node.kind() == "COMMONTABLEEXPR" && node.get("ctename") == range.get("ctename"));
                let [definition] = definitions[..] else {
                    return Err(reject_view(view, "two WITH queries of one name"));
                };
                self.trace_query(view, root, definition.get("ctequery"), number)
            }
        }
    }
}

fn require_row_only(view: &View, tree: &Node) -> Result<()> {
    if view.kind != 'v' {
        return Err(reject_view(view, "materialized rows"));
    }
    for node in tree.list_descendants() {
        if let Some((_, construct)) = CROSS_ROW_FIELDS.iter().find(|(field, _)| node.is_set(field)) {
            return Err(reject_view(view, construct));
        }
        match node.kind() {
            "SETOPERATIONSTMT" if node.get_number("op") != Some(SET_OPERATION_UNION) || !node.is_set("all") => {
                return Err(reject_view(view, "a set operation other than UNION ALL"));
            }
            "SQLVALUEFUNCTION" => {
                return Err(build_clock_error(
                    &format!("the view {}", view.name),
                    "a keyword such as current_date or current_user",
                ));
            }
            _ => {}
        }
    }
    match Expression::parse(&view.sql)?.find_relative_time_cast() {
        Some(literal) => Err(build_clock_error(&format!("the view {}", view.name), literal)),
        None => Ok(()),
    }
}

fn reject_view(view: &View, construct: &str) -> Error {
    Error::invalid(format!(
        "the view {} has {construct}, so its rows can change without a write to the tracked row, and such changes would be lost",
        view.name
    ))
    .with_fix("read each table with a pipeline of its own and combine them in the lakehouse; a view may select from one table, or UNION ALL several")
}
