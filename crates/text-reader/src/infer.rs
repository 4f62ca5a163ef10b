//! Infers a column's type from all of its values.

use arrow_schema::{DataType, Field};
use indexmap::IndexMap;
use lakegate_columnar::{add_source_type, build_text_field, build_timestamp_type};
use lakegate_config::file::ColumnType;
use lakegate_core::{Error, Result, truncate_text};
use lakegate_state::column::TextType;

use crate::{
    Cell,
    cell_format::{
        self, ARRAY, BOOLEAN, COMMA_FLOAT, DATE, FLOAT, INTEGER, JSON, NAIVE_TIMESTAMP, QUANTITY, TIMESTAMP, Value,
    },
    precision::{NumberStorage, Precision},
    usage::ColumnUsage,
};

/// The inference of each column by name, in file order.
pub type ColumnInferences = IndexMap<String, TypeInference>;

/// Names the line at an offset, as in `line 4`.
pub type LineFormatter<'a> = &'a dyn Fn(u64) -> String;

/// A value's offset, and the start of its text.
type Example = Option<(u64, String)>;

/// What is written for a cell of a column that is stored as text.
#[derive(Clone, Copy, PartialEq)]
pub enum TextContent {
    /// The text as it is in the file.
    Original,
    /// A number with a decimal point, or NULL for a placeholder.
    Number,
}

/// What the values read so far imply about the type of a column.
#[derive(Clone)]
pub struct TypeInference {
    pub usage: ColumnUsage,
    /// The type flags that every value so far allows. All bits are set until there is a value.
    possible: u16,
    /// Whether a placeholder such as `NA` was seen. It is NULL unless another value implies text.
    has_placeholder: bool,
    /// Whether a comma was seen that cannot be a thousands separator.
    has_decimal_comma: bool,
    precision: Precision,
    /// The first number or date in an unsupported format.
    first_ambiguous: Example,
    /// The count of numbers minus the count of other values.
    number_majority: i64,
    first_non_number: Example,
}

impl TypeInference {
    /// The state before any value is read.
    pub fn new(usage: ColumnUsage) -> Self {
        Self {
            usage,
            possible: u16::MAX,
            has_placeholder: false,
            has_decimal_comma: false,
            precision: Precision::default(),
            first_ambiguous: None,
            number_majority: 0,
            first_non_number: None,
        }
    }

    /// A copy with its counter reset.
    pub fn clone_for_next_pass(&self) -> Self {
        Self { number_majority: 0, ..self.clone() }
    }

    /// Keeps the values that were read out of all messages.
    pub fn withhold_examples(&mut self) {
        self.first_ambiguous.iter_mut().chain(&mut self.first_non_number).for_each(|(_, text)| *text = "…".into());
    }

    /// Narrows the possible types by `cell`, and returns its parsed value.
    #[inline]
    pub fn observe_cell(&mut self, offset: u64, cell: Cell) -> Value {
        if self.possible == 0 && !self.usage.is_in_sql {
            return Value::Other;
        }
        let Some((text, allowed)) = cell.get_evidence() else {
            self.has_placeholder |= cell.as_text().is_some();
            return Value::Other;
        };
        let (types, value) = match self.possible {
            0 => (0, Value::Other),
            possible => cell_format::parse_cell(text, possible & allowed),
        };
        let (types, example) = (types & allowed, || Some((offset, truncate_text(text, 40))));
        if types & (FLOAT | COMMA_FLOAT) != 0 {
            self.precision.observe_number(text, value);
        }
        if self.usage.is_in_sql {
            let is_number = types & FLOAT != 0 || cell_format::parse_float(text).is_some();
            self.number_majority += if is_number { 1 } else { -1 };
            if !is_number && self.first_non_number.is_none() {
                self.first_non_number = example();
            }
        }
        if types & !COMMA_FLOAT == QUANTITY {
            if self.first_ambiguous.is_none()
                && !text.trim_start_matches(['-', '+']).bytes().all(|byte| byte.is_ascii_digit())
            {
                self.first_ambiguous = example();
            }
            let is_decimal = |(whole, fraction): (&str, &str)| fraction.len() != 3 || whole.len() > 4 || whole == "0";
            self.has_decimal_comma |= types & COMMA_FLOAT != 0 && text.split_once(',').is_some_and(is_decimal);
        }
        self.possible &= types;
        value
    }

    /// Merges the inference from a later range of the file.
    pub fn merge_from(&mut self, later: Self) {
        self.possible &= later.possible;
        self.has_placeholder |= later.has_placeholder;
        self.has_decimal_comma |= later.has_decimal_comma;
        self.precision.merge_from(later.precision);
        self.first_ambiguous = self.first_ambiguous.take().or(later.first_ambiguous);
        self.number_majority += later.number_majority;
        self.first_non_number = self.first_non_number.take().or(later.first_non_number);
    }

    /// The column's type flag, or 0 for text.
    fn resolve_type(&self) -> u16 {
        if self.possible == u16::MAX {
            return self.usage.type_if_empty;
        }
        let possible = self.possible & !QUANTITY & if self.has_decimal_comma { u16::MAX } else { !COMMA_FLOAT };
        possible.isolate_lowest_one()
    }

    /// Whether a rule reads the column and no value implies a type.
    pub fn is_untyped(&self) -> bool {
        self.usage.is_read && self.possible == u16::MAX && self.resolve_type() == 0
    }

    /// How the numbers are stored, if this is a column of fractions.
    pub fn select_number_storage(&self) -> Option<NumberStorage> {
        let has_values = self.possible != u16::MAX;
        (has_values && matches!(self.resolve_type(), FLOAT | COMMA_FLOAT)).then(|| self.precision.select_storage())
    }

    /// What is written if the column is stored as text.
    pub fn get_text_content(&self) -> TextContent {
        let has_only_placeholders = self.possible == u16::MAX && self.has_placeholder;
        if has_only_placeholders || self.select_number_storage().is_some() {
            TextContent::Number
        } else {
            TextContent::Original
        }
    }

    /// Why the column is text, if most of its values are numbers.
    pub fn explain_text_type(&self, format_line: LineFormatter) -> Option<String> {
        (self.resolve_type() == 0 && self.number_majority > 0).then(|| match &self.first_non_number {
            Some((offset, word)) => format!("{} has `{word}`", format_line(*offset)),
            None => "its numbers are written as text".into(),
        })
    }

    /// Whether [`Self::require_unambiguous`] would fail if a rule computed with the column.
    pub fn is_ambiguous(&self, may_group_with_points: bool) -> bool {
        let operand = Self { usage: ColumnUsage { is_operand: true, ..ColumnUsage::default() }, ..self.clone() };
        operand.require_unambiguous("", &|_| String::new(), may_group_with_points).is_err()
    }

    /// Fails if a rule would compute with numbers or dates whose format is ambiguous.
    pub fn require_unambiguous(
        &self,
        name: &str,
        format_line: LineFormatter,
        may_group_with_points: bool,
    ) -> Result<()> {
        match &self.first_ambiguous {
            _ if may_group_with_points && self.usage.is_operand && self.resolve_type() == FLOAT && self.precision.may_be_grouped() => {
                Err(Error::invalid(format!("column `{name}` has numbers such as 1.500, whose point can separate thousands in a file with semicolons"))
                    .with_fix("save the file without thousands separators, or with commas between its fields"))
            }
            _ if self.resolve_type() != 0 => Ok(()),
            Some((offset, value)) if self.usage.is_operand && self.possible & QUANTITY != 0 => {
                let fix = "write numbers as 1234.5, without units or thousands separators, \
                           and dates as 2027-01-31 or 2027-01-31T15:00:00";
                let line = format_line(*offset);
                Err(Error::invalid(format!("{line}: `{value}` in column `{name}` can be read in more than one way"))
                    .with_fix(fix))
            }
            _ if self.usage.is_compared_with_column
                && let Some(cause) = self.explain_text_type(format_line) =>
            {
                Err(Error::invalid(format!("column `{name}` holds numbers, but SQL would treat them as text: {cause}"))
                    .with_fix("fix the file, or cast the column in the rule, as in try_cast(amount as numeric)"))
            }
            _ => Ok(()),
        }
    }

    /// The name of a second column for the text of these values, if a rule needs it.
    pub fn get_raw_text_name(&self, name: &str) -> Option<String> {
        (self.usage.is_matched && self.resolve_type() != 0).then(|| format!("lakegate_text_of_{name}"))
    }

    /// The Arrow field of the inferred type.
    pub fn build_field(&self, name: &str) -> Field {
        let data_type = match self.resolve_type() {
            INTEGER => DataType::Int64,
            _ if self.select_number_storage() == Some(NumberStorage::Text) => {
                return build_text_field(name, ColumnType::Float);
            }
            FLOAT | COMMA_FLOAT => DataType::Float64,
            BOOLEAN => DataType::Boolean,
            DATE => DataType::Date32,
            NAIVE_TIMESTAMP => build_timestamp_type(false),
            TIMESTAMP => build_timestamp_type(true),
            ARRAY => return build_text_field(name, ColumnType::Array),
            JSON => return add_source_type(build_text_field(name, ColumnType::Text), "jsonl", "json", TextType::Json),
            _ => DataType::Utf8,
        };
        Field::new(name, data_type, true)
    }
}
