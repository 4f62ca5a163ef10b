//! Rules: a measure with bounds.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use lakegate_core::{format_variant, template::Template};

use crate::bound::BoundKind;

/// Results and alerts repeat a description, so they truncate it to this length.
const MAX_DESCRIPTION_LENGTH: usize = 300;

/// The keys that every rule has.
#[derive(Clone, Copy, Debug)]
pub struct RuleSettings<'a> {
    pub name: Option<&'a str>,
    pub description: Option<&'a str>,
    pub filter: Option<&'a Template>,
    pub severity: Severity,
    pub min: Option<&'a Template>,
    pub max: Option<&'a Template>,
    pub above: Option<&'a Template>,
    pub below: Option<&'a Template>,
    pub usual: Option<&'a Usual>,
}

impl<'a> RuleSettings<'a> {
    /// The fixed bounds that are set, lower ones first.
    pub fn list_bounds(&self) -> impl Iterator<Item = (BoundKind, &'a Template)> + use<'a> {
        use BoundKind::*;
        let bounds = [(Min, self.min), (Above, self.above), (Max, self.max), (Below, self.below)];
        bounds.into_iter().filter_map(|(kind, template)| Some((kind, template?)))
    }

    /// Whether it has a fixed bound or `usual`.
    pub fn has_bound(&self) -> bool {
        self.list_bounds().next().is_some() || self.usual.is_some()
    }
}

// `serde(flatten)` would lose both the rejection of unknown keys and their positions.
macro_rules! rules {
    ($($(#[$doc:meta])* $rule:ident $key:literal { $($fields:tt)* })*) => {
        /// A measure with bounds: one of these.
        #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
        pub enum Rule {
            $($(#[$doc])* #[serde(rename = $key)] $rule($rule),)*
        }

        $(
            $(#[$doc])*
            #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
            #[serde(deny_unknown_fields)]
            pub struct $rule {
                $($fields)*
                /// Names the rule in messages, metrics and history.
                #[serde(skip_serializing_if = "Option::is_none")]
                pub name: Option<String>,
                /// Why the rule exists, as plain text for alerts and reports.
                #[serde(skip_serializing_if = "Option::is_none")]
                pub description: Option<String>,
                /// A SQL condition that narrows this rule's scope.
                #[serde(rename = "where", skip_serializing_if = "Option::is_none")]
                pub filter: Option<Template>,
                /// What a breach does. Default: fail.
                #[serde(default)]
                pub severity: Severity,
                /// The lowest value that passes: a number, or a percentage such as `5%`.
                #[serde(skip_serializing_if = "Option::is_none")]
                pub min: Option<Template>,
                /// The highest value that passes. A count of bad rows with no other bound has `max: 0`.
                #[serde(skip_serializing_if = "Option::is_none")]
                pub max: Option<Template>,
                /// Like `min`, but a value that equals it does not pass.
                #[serde(skip_serializing_if = "Option::is_none")]
                pub above: Option<Template>,
                /// Like `max`, but a value that equals it does not pass.
                #[serde(skip_serializing_if = "Option::is_none")]
                pub below: Option<Template>,
                /// A bound from earlier passing runs.
                #[serde(skip_serializing_if = "Option::is_none")]
                pub usual: Option<Usual>,
            }
        )*

        impl Rule {
            /// The rule's key in the pipeline file, such as `nulls`.
            pub fn measure(&self) -> &'static str {
                match self { $(Self::$rule(_) => $key,)* }
            }

            /// The keys that every rule has.
            pub fn settings(&self) -> RuleSettings<'_> {
                match self {
                    $(Self::$rule(rule) => RuleSettings {
                        name: rule.name.as_deref(),
                        description: rule.description.as_deref(),
                        filter: rule.filter.as_ref(),
                        severity: rule.severity,
                        min: rule.min.as_ref(),
                        max: rule.max.as_ref(),
                        above: rule.above.as_ref(),
                        below: rule.below.as_ref(),
                        usual: rule.usual.as_ref(),
                    },)*
                }
            }

            /// Removes `description`, which does not affect the rule's result.
            pub fn clear_description(&mut self) {
                match self { $(Self::$rule(rule) => rule.description = None,)* }
            }
        }
    };
}

rules! {
    /// Rows in scope.
    RowCount "row_count" {}
    /// Rows where a column is NULL.
    Nulls "nulls" {
        /// Default: any column.
        pub column: Option<String>,
    }
    /// Repetitions of a key.
    Duplicates "duplicates" {
        /// The key.
        pub columns: Vec<String>,
        /// What is counted: `surplus` rows beyond each key's first, repeated `keys`, or all their `rows`. Default: surplus.
        #[serde(default, skip_serializing_if = "is_default")]
        pub count: DuplicateCount,
        /// `ignore` leaves out a key with any NULL. With `equal`, NULLs compare equal, as in GROUP BY. Default: ignore.
        #[serde(default, skip_serializing_if = "is_default")]
        pub nulls: NullKeys,
    }
    /// Non-NULL values outside a range. NaN is outside every range.
    Range "range" {
        /// The column to check.
        pub column: String,
        /// The lowest good value.
        pub from: Option<Template>,
        /// The highest good value.
        pub to: Option<Template>,
    }
    /// Non-NULL values that are not in a list.
    Allowed "allowed" {
        /// The column to check.
        pub column: String,
        /// The good values.
        pub values: Vec<Template>,
    }
    /// Non-NULL values in which a regular expression finds no match.
    Pattern "pattern" {
        /// The column to check.
        pub column: String,
        /// Use `^` and `$` to match the whole value.
        pub regex: String,
    }
    /// Rows where a SQL condition is true.
    FailedRows "failed_rows" {
        /// True for a bad row.
        pub condition: Template,
    }
    /// The age of the newest value at the run's tick. Its bounds are durations.
    Freshness "freshness" {
        /// A date or timestamp column.
        pub column: String,
        /// The zone of a column without one, such as `UTC` or `Asia/Tokyo`. A pipeline outside UTC must give it for timestamps.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub timezone: Option<String>,
        /// Measures a date's age from the end of its day, not from its start. It has no effect on a timestamp.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub end_of_day: bool,
    }
    /// Rows whose key another table lacks. A key with a NULL is not counted.
    Orphans "orphans" {
        /// The column to check.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub column: Option<String>,
        /// In place of `column`: the columns of one composite key.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub columns: Vec<String>,
        /// Where its values must be.
        pub references: Reference,
    }
    /// Required columns that are missing or of another type.
    Schema "schema" {
        /// Types by column name.
        pub columns: IndexMap<String, ColumnType>,
    }
    /// Any SQL aggregate that gives a number.
    Metric "metric" {
        /// Such as `avg(price)`.
        pub sql: Template,
    }
}

impl Rule {
    /// Whether the measure counts violations, and so defaults to `max: 0`.
    pub fn counts_violations(&self) -> bool {
        !matches!(self, Self::RowCount(_) | Self::Freshness(_) | Self::Metric(_))
    }

    /// Whether a single row can violate it, independently of other rows.
    pub fn is_row_rule(&self) -> bool {
        matches!(self, Self::Nulls(_) | Self::Range(_) | Self::Allowed(_) | Self::Pattern(_) | Self::FailedRows(_))
    }

    /// Whether its measure follows from those of disjoint sets of the rows.
    pub fn is_additive(&self) -> bool {
        self.is_row_rule()
            || matches!(self, Self::RowCount(_) | Self::Freshness(_) | Self::Orphans(_) | Self::Schema(_))
    }

    /// The description as one line without control characters, or `None` if that is empty.
    pub fn format_description(&self) -> Option<String> {
        let words = self.settings().description?.split(|c: char| c.is_whitespace() || c.is_control());
        let line = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
        (!line.is_empty()).then(|| lakegate_core::truncate_text(&line, MAX_DESCRIPTION_LENGTH))
    }

    fn default_name(&self) -> String {
        let subject = match self {
            Self::Nulls(Nulls { column: Some(column), .. })
            | Self::Range(Range { column, .. })
            | Self::Allowed(Allowed { column, .. })
            | Self::Pattern(Pattern { column, .. })
            | Self::Freshness(Freshness { column, .. }) => column.clone(),
            Self::Orphans(rule) => rule.key_columns().join(", "),
            // Another mode is another measure, with its own history.
            Self::Duplicates(rule) => {
                let count = (!is_default(&rule.count)).then(|| format!("count: {}", format_variant(&rule.count)));
                let nulls = (!is_default(&rule.nulls)).then(|| format!("nulls: {}", format_variant(&rule.nulls)));
                rule.columns.iter().cloned().chain(count).chain(nulls).collect::<Vec<_>>().join(", ")
            }
            Self::FailedRows(FailedRows { condition: sql, .. }) | Self::Metric(Metric { sql, .. }) => {
                format_single_line(sql)
            }
            Self::RowCount(_) | Self::Nulls(_) | Self::Schema(_) => return self.measure().into(),
        };
        format!("{}({subject})", self.measure())
    }

    /// Each rule's name, made unique: it is the key of history and metrics.
    pub fn generate_names(rules: &[Self]) -> Vec<String> {
        let (mut names, mut last_suffixes) = (indexmap::IndexSet::new(), std::collections::HashMap::new());
        for rule in rules {
            let base = match (rule.settings().name, rule.settings().filter) {
                (Some(name), _) => name.to_owned(),
                (None, Some(filter)) => format!("{} where {}", rule.default_name(), format_single_line(filter)),
                (None, None) => rule.default_name(),
            };
            let (suffix, mut name) = (last_suffixes.entry(base.clone()).or_insert(1), base.clone());
            while !names.insert(name) {
                *suffix += 1;
                name = format!("{base} #{suffix}");
            }
        }
        names.into_iter().collect()
    }
}

fn format_single_line(sql: &Template) -> String {
    lakegate_core::truncate_text(&sql.0.split_whitespace().collect::<Vec<_>>().join(" "), 60)
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Orphans {
    /// The key, from `column` or `columns`.
    pub fn key_columns(&self) -> &[String] {
        if self.columns.is_empty() { self.column.as_slice() } else { &self.columns }
    }
}

/// What `duplicates` counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DuplicateCount {
    #[default]
    Surplus,
    Keys,
    Rows,
}

/// How `duplicates` treats a key with a NULL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum NullKeys {
    #[default]
    Ignore,
    Equal,
}

/// What a breach of a rule does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    #[default]
    Fail,
    Warn,
    Quarantine,
}

/// The value must lie near the median of earlier passing runs. Not evaluated until there are enough of them.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Usual {
    /// How far from the median, as a percentage of it (`30%`) or a number.
    pub within: Template,
    /// How many earlier periods. Default: 7.
    pub of_last: Option<usize>,
    /// Compares only with runs of the same weekday (and hour, if hourly) or the same hour.
    pub same: Option<Same>,
}

impl Usual {
    /// The number of earlier periods in the baseline.
    pub fn run_count(&self) -> usize {
        self.of_last.unwrap_or(7)
    }
}

/// Which earlier runs form the baseline.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Same {
    Weekday,
    Hour,
}

/// A key of another table.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Reference {
    /// A table on the same connection. With `of`, `batch` or a `query` step's id; for `lakegate check`, a file.
    pub table: Template,
    /// Its column.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<String>,
    /// In place of `column`: its columns, in the order of the rule's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub columns: Vec<String>,
}

impl Reference {
    /// The key, from `column` or `columns`.
    pub fn key_columns(&self) -> &[String] {
        if self.columns.is_empty() { self.column.as_slice() } else { &self.columns }
    }
}

/// A family of types that every engine has.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ColumnType {
    #[serde(alias = "int", alias = "bigint")]
    Integer,
    #[serde(alias = "numeric")]
    Decimal,
    #[serde(alias = "double")]
    Float,
    #[serde(alias = "string", alias = "varchar")]
    Text,
    #[serde(alias = "bool")]
    Boolean,
    Date,
    #[serde(alias = "timestamptz")]
    Timestamp,
    Binary,
    Array,
    Any,
}
