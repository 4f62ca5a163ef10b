//! Selects the rules and the columns that are worth measuring on all rows.

use lakegate_config::{file::ColumnType, rules_text::RuleLine};
use lakegate_quality::Column;

use crate::{ColumnSample, ConstraintKind, Subject, categories, keys, names::Words};

/// A key takes two aggregates, so these and those of the columns fit one Postgres query.
const MAX_MEASURED_CONSTRAINTS: usize = 200;
/// The values of all candidates are counted from one array per row, and Trino limits the arguments of a call.
pub(crate) const MAX_CATEGORY_COLUMNS: usize = 100;

/// Why a rule is measured.
pub(crate) enum Origin {
    /// The label of a constraint.
    Declared(String),
    /// The reason to take distinct values for a key.
    Key(&'static str),
    Nulls,
    Negatives,
}

/// A rule without bounds, whose measure decides whether it is suggested.
pub(crate) struct Candidate {
    pub rule: RuleLine,
    pub origin: Origin,
    /// The names of its columns, for a comment.
    pub columns: Vec<String>,
}

/// The measures to take of a [`Subject`].
pub struct ProfilePlan<'a> {
    pub(crate) subject: &'a Subject,
    pub(crate) candidates: Vec<Candidate>,
    pub(crate) categories: Vec<(&'a Column, ColumnSample)>,
    /// One comment for each constraint that has no rule.
    pub(crate) omissions: Vec<String>,
}

impl<'a> ProfilePlan<'a> {
    /// `sample` has one entry for each column of [`Subject::plan_sample`].
    pub fn new(subject: &'a Subject, sample: Vec<ColumnSample>) -> Self {
        let mut sampled: Vec<(&Column, ColumnSample)> = subject.plan_sample().0.into_iter().zip(sample).collect();
        let mut plan = Self { subject, candidates: Vec::new(), categories: Vec::new(), omissions: Vec::new() };
        plan.add_constraints();
        for key in keys::find_keys(subject, &sampled) {
            let rule = RuleLine::new("duplicates").with_setting("columns", key.columns.clone());
            plan.candidates.push(Candidate { rule, origin: Origin::Key(key.reason), columns: key.columns });
        }
        subject.list_profiled_columns().iter().for_each(|column| plan.add_column(column));
        sampled.retain(|(column, sample)| {
            categories::is_candidate(column, sample)
                && !subject.constraints.iter().any(|constraint| constraint.lists_values_of(column))
        });
        sampled.truncate(MAX_CATEGORY_COLUMNS);
        Self { categories: sampled, ..plan }
    }

    /// The rules whose violations must be counted.
    pub fn list_rules(&self) -> Vec<&RuleLine> {
        self.candidates.iter().map(|candidate| &candidate.rule).collect()
    }

    /// The columns whose values must be counted.
    pub fn list_category_columns(&self) -> Vec<&Column> {
        self.categories.iter().map(|(column, _)| *column).collect()
    }

    fn add_constraints(&mut self) {
        let constraints = self.subject.constraints.iter();
        for constraint in constraints.filter(|constraint| !matches!(constraint.kind, ConstraintKind::NotNull)) {
            let (label, has_capacity) = (constraint.format_label(), self.candidates.len() < MAX_MEASURED_CONSTRAINTS);
            match constraint.build_rule().and_then(|rule| has_capacity.then_some(rule).ok_or("there are too many")) {
                Ok(rule) if self.candidates.iter().any(|candidate| candidate.rule == rule) => {}
                Ok(rule) => self.candidates.push(Candidate {
                    rule,
                    origin: Origin::Declared(label),
                    columns: constraint.columns.clone(),
                }),
                Err(reason) => self.omissions.push(format!("No rule for the {label}: {reason}.")),
            }
        }
    }

    fn add_column(&mut self, column: &Column) {
        let (constraints, words) = (&self.subject.constraints, Words::new(&column.name));
        let mut add_candidate =
            |rule, origin| self.candidates.push(Candidate { rule, origin, columns: vec![column.name.clone()] });
        let start_rule = |measure| RuleLine::new(measure).with_setting("column", column.name.as_str());
        let not_null = constraints.iter().find(|constraint| {
            matches!(constraint.kind, ConstraintKind::NotNull) && constraint.columns.contains(&column.name)
        });
        add_candidate(
            start_rule("nulls"),
            not_null.map_or(Origin::Nulls, |constraint| Origin::Declared(constraint.format_label())),
        );
        let is_quantity = matches!(column.kind, ColumnType::Integer | ColumnType::Decimal | ColumnType::Float)
            && !self.subject.opaque_columns.contains(&column.name)
            && !words.is_identifier()
            && !words.is_signed();
        // A declared lower bound may be negative.
        if is_quantity && !constraints.iter().any(|constraint| constraint.is_check_of(column, " >")) {
            add_candidate(start_rule("range").with_setting("from", 0), Origin::Negatives);
        }
    }
}
