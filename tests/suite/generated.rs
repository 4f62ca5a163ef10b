//! What is generated is up to date, and what the docs show is valid. `LAKEGATE_UPDATE=1` rewrites the former.

use std::{fs, path::Path};

use lakegate_config::Document;
use lakegate_tests::get_repository_root;

pub fn assert_current(path: &str, text: &str) {
    let path = get_repository_root().join(path);
    if std::env::var_os("LAKEGATE_UPDATE").is_some() {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
    }
    assert!(
        fs::read_to_string(&path).unwrap() == text,
        "{} is stale: run the test with LAKEGATE_UPDATE=1",
        path.display()
    );
}

#[test]
fn the_reference_page_is_that_of_the_types() {
    assert_current("docs/reference.md", &lakegate_config::render_reference_page());
}

#[test]
fn every_pipeline_file_and_rule_list_in_the_docs_is_valid() {
    let pages = fs::read_dir(get_repository_root().join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .chain([get_repository_root().join("README.md")]);
    let mut files = 0;
    for page in pages.filter(|page| page.extension().is_some_and(|extension| extension == "md")) {
        for block in
            fs::read_to_string(&page).unwrap().split("```yaml\n").skip(1).filter_map(|rest| rest.split("```").next())
        {
            let is_file = block.lines().any(|line| line.starts_with("version: 1"));
            let validate = || {
                let source = Document::parse(Path::new("block"), block.into())?;
                if block.starts_with("on: pull_request") {
                    return Ok(());
                } else if !is_file {
                    return source.parse_rules().map(drop);
                } else if !block.contains("\npipelines:") {
                    return source.compile_connections(None).map(drop);
                }
                let names = source.list_environments();
                let environments =
                    if names.is_empty() { vec![None] } else { names.iter().map(|name| Some(name.as_str())).collect() };
                environments
                    .into_iter()
                    .try_for_each(|name| lakegate_statemachine::build_plan(&source.compile_deployment(name)?).map(drop))
            };
            validate().unwrap_or_else(|error| panic!("{}: {error}", page.display()));
            files += usize::from(is_file);
        }
    }
    assert!(files > 0);
}
