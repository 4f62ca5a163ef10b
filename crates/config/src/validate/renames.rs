//! Validates `renamed_from`.

use std::collections::HashMap;

use super::Diagnostics;
use crate::{deployment::Deployment, node::Node};

/// `all` is the file's `pipelines`.
pub(super) fn validate_renames(diagnostics: &mut Diagnostics, deployment: &Deployment, all: &Node) {
    let mut claimants = HashMap::new();
    for (name, pipeline) in &deployment.pipelines {
        let Some(former_name) = &pipeline.renamed_from else { continue };
        let node = all.get_or_self(name).get_or_self("renamed_from");
        diagnostics.validate_name(node, former_name, 60);
        diagnostics.require_that(
            !deployment.pipelines.contains_key(former_name),
            node,
            format!("`renamed_from` names `{former_name}`, which is still in the file"),
            "remove that pipeline, or this key",
        );
        let first = claimants.entry(former_name).or_insert(name);
        diagnostics.require_that(
            *first == name,
            node,
            format!("`{first}` and `{name}` are both renamed from `{former_name}`"),
            "keep `renamed_from` on the one that continues from its checkpoint",
        );
    }
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    #[test]
    fn a_former_name_is_a_valid_name_outside_the_file_and_is_claimed_once() {
        let steps = "    steps: [notify: { to: slack, text: hi }]\n";
        let compile = |first: &str, second: &str| {
            compile_pipeline(&format!("    renamed_from: {first}\n{steps}  q:\n    renamed_from: {second}\n{steps}"))
        };
        assert_eq!(compile("a", "b").unwrap().renamed_from.as_deref(), Some("a"));
        assert_contains(compile("q", "b").unwrap_err(), &["`q`, which is still in the file"]);
        assert_contains(compile("p", "b").unwrap_err(), &["`p`, which is still in the file"]);
        assert_contains(compile("a", "a").unwrap_err(), &["`p` and `q` are both renamed from `a`"]);
        assert_contains(compile("a/b", "b").unwrap_err(), &["cannot be a name"]);
    }
}
