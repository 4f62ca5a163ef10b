//! Keeps samples of the rows that violate a rule.

use lakegate_config::file::Check;
use lakegate_core::Result;
use lakegate_file_check::{FileCheck, Table};
use lakegate_quality::{Scope, select_sample_columns};
use lakegate_runtime::{StepContext, gate};

/// The columns in the sample of each rule.
pub struct Sampler<'a>(Vec<Vec<&'a str>>);

impl<'a> Sampler<'a> {
    /// Fails if `samples` names a column that `table` lacks.
    pub fn new(check: &Check, scope: &Scope, table: &'a Table, key: &[String]) -> Result<Self> {
        let select = |rule| select_sample_columns(scope, rule, check.samples.as_ref(), table.columns(), key);
        (0..check.rules.len()).map(select).collect::<Result<_>>().map(Self)
    }

    /// Stores the sample of the rule at `rule_index`, and returns its URL if it has one.
    pub async fn store_sample(
        &self,
        context: &StepContext<'_>,
        file_check: &FileCheck<'_>,
        rule_index: usize,
    ) -> Option<String> {
        let columns = Some(&self.0[rule_index]).filter(|columns| !columns.is_empty())?;
        gate::store_sample(context, rule_index, file_check.sample_rows(rule_index, columns)).await
    }
}
