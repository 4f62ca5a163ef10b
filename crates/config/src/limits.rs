//! The limits on a pipeline file or a rules file, which bound the time that it takes to compile.

use lakegate_core::Error;

/// The maximum size of the file, and of each `rules_file`, `sql_file` and `ca_file`.
pub const MAX_FILE_BYTES: usize = 2 << 20;
/// The maximum nesting of lists and mappings.
pub const MAX_DEPTH: usize = 64;
/// The maximum number of YAML values, with aliases expanded.
pub const MAX_NODES: usize = 200_000;
/// The maximum number of keys in one mapping. Finding a key takes linear time.
pub const MAX_KEYS: usize = 10_000;
/// The maximum number of values, with `matrix` and `for_each` expanded too.
pub const MAX_EXPANDED_NODES: usize = 1_000_000;
/// The maximum total length of those values, and of the files that they name.
pub const MAX_EXPANDED_BYTES: usize = 32 << 20;
/// The maximum number of pipelines.
pub const MAX_PIPELINES: usize = 1000;
/// The maximum number of steps in a pipeline, including the branches of `parallel`.
pub const MAX_STEPS: usize = 500;
/// The maximum number of steps in all pipelines.
pub const MAX_TOTAL_STEPS: usize = 10_000;
/// The maximum number of rules in a check, with `columns` expanded.
pub const MAX_RULES: usize = 200;

/// The error for a file that is past `limit`, such as "64 levels of nesting".
pub fn build_limit_error(limit: impl std::fmt::Display) -> Error {
    Error::invalid(format!("this is past the limit of {limit}")).with_fix("make it smaller, or split the file")
}

/// The size of what a file has expanded to so far.
#[derive(Default)]
pub struct ExpandedSize {
    node_count: usize,
    byte_count: usize,
}

impl ExpandedSize {
    /// Adds values and their bytes. Fails once either total is past its limit.
    pub fn add_values(&mut self, node_count: usize, byte_count: usize) -> Result<(), Error> {
        self.node_count = self.node_count.saturating_add(node_count);
        self.byte_count = self.byte_count.saturating_add(byte_count);
        if self.node_count > MAX_EXPANDED_NODES {
            return Err(build_limit_error(format!(
                "{MAX_EXPANDED_NODES} values, with `matrix` and `for_each` expanded"
            )));
        }
        if self.byte_count > MAX_EXPANDED_BYTES {
            return Err(build_text_limit_error());
        }
        Ok(())
    }
}

/// The error for a file that expands to more than [`MAX_EXPANDED_BYTES`].
pub fn build_text_limit_error() -> Error {
    build_limit_error(format!("{} MB of text, with aliases, templates and files expanded", MAX_EXPANDED_BYTES >> 20))
}

#[cfg(test)]
mod tests {
    use crate::{Document, test_support::*};

    const NOTIFY: &str = "notify: { to: slack, text: hi }";

    fn format_list(count: usize, format_item: impl Fn(usize) -> String) -> String {
        (0..count).map(format_item).collect::<Vec<_>>().join(", ")
    }

    #[track_caller]
    fn assert_past_limit(text: &str, limit: &str) {
        assert_contains(load_deployment(text).err().unwrap(), &[&format!("limit of {limit}")]);
    }

    #[test]
    fn pipelines_can_share_one_anchor() {
        let others: String = (1..130).map(|n| format!("  p{n}: *base\n  q{n}: {{ <<: *base }}\n")).collect();
        let deployment = load_deployment(&format!("{HEAD}    &base {{ steps: [{NOTIFY}] }}\n{others}")).unwrap();
        assert_eq!(deployment.pipelines.len(), 259);
    }

    #[test]
    fn alias_bombs_are_rejected() {
        let levels = (1..10).map(|n| format!("a{n}: &a{n} [{}]\n", format_list(9, |_| format!("*a{}", n - 1))));
        assert_past_limit(&format!("a0: &a0 [x]\n{}", levels.collect::<String>()), "200000 values");
        let long = "x".repeat(100_000);
        assert_past_limit(&format!("a: &a {long}\nb: [{}]", format_list(400, |_| "*a".into())), "32 MB");
    }

    #[test]
    fn deep_nesting_and_wide_mappings_are_rejected() {
        for opener in ["[", "{a: ", "- "] {
            assert_past_limit(&opener.repeat(100_000), "64 levels");
        }
        assert_past_limit(&format!("{{{}}}", format_list(10_001, |n| format!("k{n}"))), "10000 keys");
    }

    #[test]
    fn endless_file_is_rejected() {
        assert_contains(Document::read("/dev/zero".as_ref()).err().unwrap(), &["limit of 2 MB"]);
    }

    #[test]
    fn repeated_values_count_toward_the_limits() {
        let (long, items) = ("x".repeat(100_000), format_list(200, |n| format!("t{n}")));
        for (section, name) in [("vars", "vars.a"), ("    params", "params.a")] {
            let text = format!("{{{{ {name} }}}}").repeat(400);
            assert_past_limit(
                &format!("{HEAD}    steps: [notify: {{ to: slack, text: '{text}' }}]\n{section}: {{ a: {long} }}"),
                "32 MB",
            );
        }
        let rules = format!("[allowed: {{ column: a, values: [{}] }}]", format_list(6000, |n| n.to_string()));
        let check = format!("check: {{ connection: db, table: t, rules: {rules} }}");
        assert_past_limit(&format!("{HEAD}    steps: [for_each: {{ items: [{items}], {check} }}]"), "1000000 values");
        let matrix = format!("  '{{{{ matrix.t }}}}': {{ matrix: {{ t: [{items}] }}, steps: [{check}] }}");
        assert_past_limit(&format!("{HEAD}{matrix}"), "1000000 values");
    }

    #[test]
    fn sql_files_count_toward_the_limits() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("a.sql"), "x".repeat(2 << 20)).unwrap();
        let steps = format_list(17, |_| "execute: { connection: db, sql_file: a.sql }".into());
        let document =
            Document::parse(&directory.path().join("f.yaml"), format!("{HEAD}    steps: [{steps}]")).unwrap();
        assert_contains(document.compile_deployment(None).err().unwrap(), &["limit of 32 MB"]);
    }

    #[test]
    fn pipelines_and_steps_are_limited() {
        let format_steps = |count| format_list(count, |_| NOTIFY.into());
        assert_past_limit(&format!("{HEAD}    steps: [parallel: [{}]]", format_steps(500)), "500 steps");
        let pipelines: String = (0..1000).map(|n| format!("  p{n}:\n")).collect();
        assert_past_limit(&format!("{HEAD}{pipelines}"), "1000 pipelines");
        let matrix = format!("matrix: {{ t: [{}] }}", format_list(101, |n| format!("t{n}")));
        let pipeline = format!("  '{{{{ matrix.t }}}}': {{ {matrix}, steps: [{}] }}", format_steps(100));
        assert_past_limit(&format!("{HEAD}{pipeline}"), "10000 steps");
    }
}
