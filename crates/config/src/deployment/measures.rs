//! Which rules get a `Measure` metric. CloudWatch bills each one, so a deployment has a maximum.

use super::{Action, Deployment, Step};

/// The `Measure` metrics of one step, or of one `for_each` item.
#[derive(Debug, PartialEq, Eq)]
pub struct StepMeasures<'a> {
    pub pipeline: &'a str,
    /// The id of the step's record.
    pub step_id: String,
    /// The number of rule results in its report.
    pub rule_count: usize,
    /// How many of them, from the first, are published.
    pub published_count: usize,
}

impl Step {
    /// The ids of the records that hold its rule results: its own, or one for each `for_each` item.
    pub fn list_report_ids(&self) -> Vec<String> {
        match &self.action {
            Action::ForEach(each) => each.items.iter().map(|item| self.format_item_id(item)).collect(),
            _ => vec![self.id.clone()],
        }
    }
}

impl Deployment {
    /// Distributes `max_measure_metrics` in file order. `for_each` items come last, so that they displace no other step.
    pub fn allocate_measure_metrics(&self) -> Vec<StepMeasures<'_>> {
        let mut steps: Vec<(&str, &Step)> = self
            .pipelines
            .values()
            .flat_map(|pipeline| pipeline.list_leaves().into_iter().map(|step| (pipeline.name(), step)))
            .collect();
        steps.sort_by_key(|(_, step)| matches!(step.action, Action::ForEach(_)));
        let (mut allocations, mut available_count) = (Vec::new(), self.max_measure_metrics);
        for (pipeline, step) in steps {
            // A quarantine adds the count of the quarantined rows to the report.
            let rule_count = step.action.rules().len() + usize::from(step.action.has_quarantine());
            for step_id in step.list_report_ids() {
                let published_count = rule_count.min(available_count);
                available_count -= published_count;
                allocations.push(StepMeasures { pipeline, step_id, rule_count, published_count });
            }
        }
        allocations
    }
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    fn list_published_counts(settings: &str, item_count: usize) -> Vec<(String, usize)> {
        let (items, check) = (Vec::from_iter(0..item_count), "{ connection: db, table: t, rules: [row_count, nulls] }");
        let steps = format!("    steps: [for_each: {{ items: {items:?}, check: {check} }}, check: {check}]\n");
        let deployment = load_deployment(&format!("{HEAD}{steps}{settings}")).unwrap();
        deployment.allocate_measure_metrics().into_iter().map(|step| (step.step_id, step.published_count)).collect()
    }

    #[test]
    fn at_most_100_measures_are_published_by_default() {
        let count_published = |settings| list_published_counts(settings, 200).iter().map(|step| step.1).sum::<usize>();
        assert_eq!(["", "max_measure_metrics: 0", "max_measure_metrics: 999"].map(count_published), [100, 0, 402]);
    }

    #[test]
    fn for_each_items_get_the_metrics_that_other_steps_leave() {
        let expected = [("check", 2), ("for_each[0]", 1), ("for_each[1]", 0)];
        assert_eq!(list_published_counts("max_measure_metrics: 3", 2), expected.map(|(id, count)| (id.into(), count)));
    }
}
