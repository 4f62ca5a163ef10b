//! Which Arrow type holds each Postgres type exactly, in a form that Spark reads. All else arrives as its text.

use std::sync::Arc;

use arrow_schema::{DataType, Field};
use lakegate_columnar::{add_source_type, build_text_field, build_timestamp_type, get_column_type};
use lakegate_config::file::ColumnType;
use lakegate_sql::Dialect;
use lakegate_state::column::TextType;
use tokio_postgres::types::{Kind, Type};

/// How a value is laid out in binary COPY.
#[derive(Clone, Debug)]
pub enum WireFormat {
    Bool,
    Int16,
    Int32,
    Int64,
    Float32,
    Float64,
    Numeric {
        precision: u8,
        scale: u8,
    },
    Date,
    Timestamp {
        is_instant: bool,
    },
    Uuid,
    Text,
    Jsonb,
    Bytes,
    Array(Box<WireFormat>),
    /// The text of an array, with this byte between its elements.
    ArrayText(u8),
}

/// How one column is selected and stored.
pub struct ColumnPlan {
    pub expression: String,
    pub wire: WireFormat,
    pub field: Field,
}

impl ColumnPlan {
    /// The plan for the column `name` of type `declared`, whose base type has `modifier`; `as_text` selects its text form.
    pub fn new(name: &str, declared: &Type, modifier: i32, as_text: bool) -> Self {
        let plan = Self::choose_format(name, declared, modifier, as_text);
        let is_text = plan.field.data_type().is_string() && get_column_type(&plan.field) == ColumnType::Text;
        let text_type = match get_base_type(declared).kind() {
            Kind::Array(_) if as_text => TextType::Opaque,
            // Arrays are equal only if their elements' text is.
            Kind::Array(item) if WireFormat::from_type(item, modifier).is_some() && has_canonical_text(item) => {
                TextType::Plain
            }
            Kind::Array(_) => TextType::Opaque,
            _ if is_text => get_text_type(declared),
            _ => TextType::Plain,
        };
        Self { field: add_source_type(plan.field, "postgres", &format_type(declared, modifier), text_type), ..plan }
    }

    fn choose_format(name: &str, declared: &Type, modifier: i32, as_text: bool) -> Self {
        let quoted = Dialect::Postgres.quote_identifier(name);
        let native = WireFormat::from_type(declared, modifier);
        let typed =
            |expression, wire: WireFormat| Self { expression, field: Field::new(name, wire.data_type(), true), wire };
        match (native, get_base_type(declared).kind()) {
            (Some(wire), _) if !as_text => typed(quoted, wire),
            (None, Kind::Array(_)) if !as_text && !is_vector(get_base_type(declared)) => {
                typed(format!("{quoted}::text[]"), WireFormat::Array(Box::new(WireFormat::Text)))
            }
            (native, _) => {
                let is_number = *get_base_type(declared) == Type::NUMERIC
                    || matches!(
                        native,
                        Some(
                            WireFormat::Int16
                                | WireFormat::Int32
                                | WireFormat::Int64
                                | WireFormat::Float32
                                | WireFormat::Float64
                        )
                    );
                // A cast to text can differ from a type's own output, and IS NULL is true of a record of NULLs.
                let expression = if is_number {
                    format!("{quoted}::text")
                } else {
                    format!("CASE WHEN num_nulls({quoted}) = 0 THEN format('%s', {quoted}) END")
                };
                Self {
                    expression,
                    wire: WireFormat::Text,
                    field: build_text_field(name, if is_number { ColumnType::Decimal } else { ColumnType::Text }),
                }
            }
        }
    }
}

/// How the text of `declared` compares.
fn get_text_type(declared: &Type) -> TextType {
    let declared = get_base_type(declared);
    match declared.name() {
        _ if matches!(declared.kind(), Kind::Enum(_)) => TextType::Label,
        "text" | "varchar" | "name" => TextType::Plain,
        "bpchar" => TextType::Padded,
        "citext" => TextType::CaseInsensitive,
        "uuid" => TextType::Uuid,
        "char" => TextType::Label,
        "json" | "jsonb" => TextType::Json,
        "time" => TextType::Time,
        "interval" => TextType::Interval,
        "bit" | "bool" | "bytea" | "cidr" | "date" | "daterange" | "inet" | "int4range" | "int8range" | "macaddr"
        | "macaddr8" | "money" | "oid" | "pg_lsn" | "timestamp" | "timestamptz" | "timetz" | "tsrange"
        | "tstzrange" | "varbit" => TextType::Canonical,
        _ => TextType::Opaque,
    }
}

fn has_canonical_text(declared: &Type) -> bool {
    !matches!(get_text_type(declared), TextType::Padded | TextType::Json)
}

/// The name of the base type in `pg_type`, with its length or precision.
fn format_type(declared: &Type, modifier: i32) -> String {
    let (declared, size) = (get_base_type(declared), modifier - 4);
    match (declared.kind(), declared.name()) {
        (Kind::Array(item), _) => format!("{}[]", format_type(item, modifier)),
        // The scale has 11 bits, with a sign.
        (_, "numeric") if size >= 0 => format!("numeric({},{})", size >> 16, (size << 21) >> 21),
        (_, name @ ("varchar" | "bpchar")) if size >= 0 => format!("{name}({size})"),
        (_, name) => name.into(),
    }
}

/// These are arrays in all but their text and their first index, which is 0.
pub fn is_vector(declared: &Type) -> bool {
    [Type::INT2_VECTOR, Type::OID_VECTOR].contains(declared)
}

fn get_base_type(declared: &Type) -> &Type {
    if let Kind::Domain(inner) = declared.kind() { get_base_type(inner) } else { declared }
}

/// If `declared` is an array of a domain, the OID of the innermost domain, which holds the base type's modifier.
pub fn find_element_domain(declared: &Type) -> Option<u32> {
    let Kind::Array(item) = get_base_type(declared).kind() else { return None };
    let (mut current, mut innermost) = (item, None);
    while let Kind::Domain(inner) = current.kind() {
        (innermost, current) = (Some(current.oid()), inner);
    }
    innermost
}

impl WireFormat {
    /// The format of `declared` with `modifier`, or `None` if only its text is exact.
    pub fn from_type(declared: &Type, modifier: i32) -> Option<Self> {
        let declared = get_base_type(declared);
        Some(match *declared {
            Type::BOOL => Self::Bool,
            Type::INT2 => Self::Int16,
            Type::INT4 => Self::Int32,
            Type::INT8 => Self::Int64,
            Type::FLOAT4 => Self::Float32,
            Type::FLOAT8 => Self::Float64,
            Type::NUMERIC => {
                // A negative scale shows here as a very large one.
                let (precision, scale) = ((modifier - 4) >> 16, (modifier - 4) & 0xffff);
                let fits = (1..=38).contains(&precision) && scale <= precision;
                fits.then_some(Self::Numeric { precision: precision as u8, scale: scale as u8 })?
            }
            Type::DATE => Self::Date,
            Type::TIMESTAMP => Self::Timestamp { is_instant: false },
            Type::TIMESTAMPTZ => Self::Timestamp { is_instant: true },
            Type::UUID => Self::Uuid,
            Type::TEXT | Type::VARCHAR | Type::BPCHAR | Type::NAME | Type::JSON => Self::Text,
            Type::JSONB => Self::Jsonb,
            Type::BYTEA => Self::Bytes,
            _ if is_vector(declared) => return None,
            _ => match declared.kind() {
                Kind::Enum(_) => Self::Text,
                Kind::Array(item) => Self::Array(Box::new(
                    Self::from_type(item, modifier).filter(|item| !matches!(item, Self::Array(_)))?,
                )),
                _ => return None,
            },
        })
    }

    /// The Arrow type of the decoded values.
    pub fn data_type(&self) -> DataType {
        match self {
            Self::Bool => DataType::Boolean,
            Self::Int16 => DataType::Int16,
            Self::Int32 => DataType::Int32,
            Self::Int64 => DataType::Int64,
            Self::Float32 => DataType::Float32,
            Self::Float64 => DataType::Float64,
            Self::Numeric { precision, scale } => DataType::Decimal128(*precision, *scale as i8),
            Self::Date => DataType::Date32,
            Self::Timestamp { is_instant } => build_timestamp_type(*is_instant),
            Self::Uuid | Self::Text | Self::Jsonb => DataType::Utf8,
            Self::Bytes => DataType::Binary,
            Self::Array(item) => DataType::List(Arc::new(Field::new("element", item.data_type(), true))),
            Self::ArrayText(_) => Self::Array(Box::new(Self::Text)).data_type(),
        }
    }

    /// Whether a lake's column of this format can take the values of `other` by becoming wider, or as it is.
    pub fn widens_to(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Int16, Self::Int32 | Self::Int64) | (Self::Int32, Self::Int64) | (Self::Float32, Self::Float64) => {
                true
            }
            (Self::Numeric { precision, scale }, Self::Numeric { precision: wider, scale: same }) => {
                scale == same && precision <= wider
            }
            (Self::Array(item), Self::Array(other)) => item.widens_to(other),
            _ => self.data_type() == other.data_type(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_numeric_is_a_decimal_only_within_38_digits() {
        let convert = |modifier| WireFormat::from_type(&Type::NUMERIC, modifier).map(|wire| wire.data_type());
        assert_eq!(convert((38 << 16) + 2 + 4), Some(DataType::Decimal128(38, 2)));
        assert_eq!([-1, (39 << 16) + 4, (2 << 16) + 5 + 4].map(convert), [None, None, None]);
    }

    #[test]
    fn types_without_an_exact_arrow_type_have_no_wire_format() {
        for declared in [Type::INTERVAL, Type::MONEY, Type::INT2_VECTOR, Type::INTERVAL_ARRAY] {
            assert!(WireFormat::from_type(&declared, -1).is_none(), "{declared}");
        }
    }
}
