//! Which changes of a column's type keep its values. This assumes no `USING`, which `storage` detects by its rewrite.

use lakegate_state::source::{BaseType, ColumnIdentity};
use tokio_postgres::types::{Kind, Type};

use crate::copy::types::{WireFormat, is_vector};

/// The fractional digits of a time or an interval that declares none.
const MAX_TIME_PRECISION: i32 = 6;

/// The base type of `column`, with the modifier that applies to it.
pub fn resolve_type(column: &ColumnIdentity) -> BaseType {
    let base = column.base_type.clone().unwrap_or_else(|| {
        let declared = Type::from_oid(column.type_oid);
        let (item, array_depth) = match declared.as_ref().filter(|declared| !is_vector(declared)).map(Type::kind) {
            Some(Kind::Array(item)) => (Some(item), 1),
            _ => (declared.as_ref(), 0),
        };
        let name = item.map(Type::name).unwrap_or_default().into();
        BaseType { oid: item.map_or(column.type_oid, Type::oid), name, modifier: -1, array_depth }
    });
    BaseType { modifier: base.modifier.max(column.type_modifier), ..base }
}

/// Whether every value of the type of `known` has the same text in the type of `now`.
pub fn keeps_values(known: &ColumnIdentity, now: &ColumnIdentity) -> bool {
    if (known.type_oid, known.type_modifier) == (now.type_oid, now.type_modifier) {
        return true;
    }
    let (known, now) = (resolve_type(known), resolve_type(now));
    let is_same_family = known.oid == now.oid
        || matches!(
            (known.name.as_str(), now.name.as_str()),
            ("text" | "varchar" | "citext", "text" | "varchar" | "citext") | ("bit", "varbit")
        );
    let (old, new) = (known.modifier, now.modifier);
    let is_wider = match now.name.as_str() {
        _ if new < 0 || old == new => true,
        "varchar" | "varbit" => (0..new).contains(&old),
        "time" | "timetz" | "timestamp" | "timestamptz" => new == MAX_TIME_PRECISION || (0..new).contains(&old),
        // The high half is the precision, and the low half the scale.
        "numeric" => (0..new).contains(&old) && old & 0xffff == new & 0xffff,
        // The high half is the set of fields, and the low half the precision.
        "interval" => old >> 16 == new >> 16 && (old & 0xffff).min(MAX_TIME_PRECISION) <= new & 0xffff,
        _ => false,
    };
    known.array_depth == now.array_depth && is_same_family && is_wider
}

/// Whether a filter also selects the same rows in the type of `now`.
pub fn keeps_comparisons(known: &ColumnIdentity, now: &ColumnIdentity) -> bool {
    let ignores_case = |column| resolve_type(column).name == "citext";
    let is_same_type = known.type_oid == now.type_oid;
    keeps_values(known, now)
        && known.collation_oid == now.collation_oid
        && (is_same_type || ignores_case(known) == ignores_case(now))
}

/// The Parquet type that a `numeric` gets by its modifier. No other type depends on its modifier, so all are `string`.
pub fn format_numeric_parquet_type(column: &ColumnIdentity) -> String {
    let base = resolve_type(column);
    match WireFormat::from_type(&Type::NUMERIC, base.modifier) {
        Some(WireFormat::Numeric { precision, scale }) if base.oid == Type::NUMERIC.oid() => {
            format!("decimal({precision},{scale})")
        }
        _ => "string".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_column((declared, type_modifier): &(Type, i32)) -> ColumnIdentity {
        ColumnIdentity {
            name: "a".into(),
            number: 1,
            type_oid: declared.oid(),
            type_modifier: *type_modifier,
            base_type: None,
            collation_oid: None,
            default_oid: None,
            version: 1,
        }
    }

    #[test]
    fn a_wider_type_keeps_values_and_a_narrower_one_does_not() {
        for (narrow, wide) in [
            ((Type::VARCHAR, 54), (Type::VARCHAR, 104)),
            ((Type::VARCHAR_ARRAY, 54), (Type::TEXT_ARRAY, -1)),
            ((Type::TIMESTAMP, 3), (Type::TIMESTAMP, 6)),
            ((Type::BIT, 3), (Type::VARBIT, 5)),
            ((Type::NUMERIC, (10 << 16) + 6), (Type::NUMERIC, (12 << 16) + 6)),
            ((Type::INTERVAL, 0x7fff_0002), (Type::INTERVAL, 0x7fff_0004)),
        ] {
            assert!(keeps_values(&build_column(&narrow), &build_column(&wide)), "{narrow:?}");
            assert!(!keeps_values(&build_column(&wide), &build_column(&narrow)), "{wide:?}");
        }
    }

    #[test]
    fn padding_scale_and_output_format_are_part_of_a_value() {
        for (known, now) in [
            ((Type::BPCHAR, 7), (Type::BPCHAR, 9)),
            ((Type::BPCHAR, 7), (Type::TEXT, -1)),
            ((Type::NUMERIC, (10 << 16) + 6), (Type::NUMERIC, (12 << 16) + 8)),
            ((Type::CIDR, -1), (Type::INET, -1)),
            ((Type::TIMESTAMP, -1), (Type::TIMESTAMPTZ, -1)),
            ((Type::TEXT, -1), (Type::TEXT_ARRAY, -1)),
        ] {
            assert!(!keeps_values(&build_column(&known), &build_column(&now)), "{known:?}");
        }
    }
}
