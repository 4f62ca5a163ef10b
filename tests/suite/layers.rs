//! The workspace keeps the layers of `docs/architecture.md`.

use std::{
    collections::{BTreeMap, BTreeSet},
    process::Command,
};

use lakegate_tests::get_repository_root;
use serde_json::Value;

/// The directories of each layer, lowest first.
const LAYERS: [&[&str]; 9] = [
    &["crates/core"],
    &["crates/sql", "crates/config", "crates/state"],
    &["statemachine"],
    &["crates/quality", "crates/columnar", "crates/suggest", "crates/rule-import"],
    &["crates/connector"],
    &["crates/aws", "crates/file-check", "crates/text-reader"],
    &["crates/connectors"],
    &["crates/runtime"],
    &["functions", "crates/cli", "tests"],
];
const FIRST_NETWORK_LAYER: usize = 4;

struct Package {
    directory: String,
    layer: usize,
    dependencies: Vec<String>,
}

fn load_packages() -> BTreeMap<String, Package> {
    let root = get_repository_root().canonicalize().unwrap();
    let arguments = ["metadata", "--format-version", "1", "--no-deps", "--offline"];
    let output = Command::new(env!("CARGO")).args(arguments).current_dir(&root).output().unwrap();
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let get_name = |value: &Value| value["name"].as_str().unwrap().to_owned();
    let parse_package = |package: &Value| {
        let manifest = std::path::Path::new(package["manifest_path"].as_str().unwrap()).strip_prefix(&root).unwrap();
        let layer = LAYERS.iter().position(|layer| layer.iter().any(|directory| manifest.starts_with(directory)));
        let layer = layer.unwrap_or_else(|| panic!("add {} to LAYERS", manifest.display()));
        let dependencies = package["dependencies"].as_array().unwrap().iter().map(get_name).collect();
        (
            get_name(package),
            Package { directory: manifest.parent().unwrap().display().to_string(), layer, dependencies },
        )
    };
    metadata["packages"].as_array().unwrap().iter().map(parse_package).collect()
}

/// The dependencies of `name` and of the workspace crates that it links.
fn collect_dependencies(packages: &BTreeMap<String, Package>, name: &str) -> BTreeSet<String> {
    let direct = packages.get(name).into_iter().flat_map(|package| &package.dependencies);
    direct.flat_map(|name| collect_dependencies(packages, name).into_iter().chain([name.clone()])).collect()
}

#[test]
fn no_crate_depends_on_a_higher_layer() {
    let packages = load_packages();
    for (name, package) in &packages {
        for dependency in package.dependencies.iter().filter_map(|name| packages.get(name)) {
            assert!(dependency.layer <= package.layer, "{name} depends on {}", dependency.directory);
        }
    }
}

#[test]
fn the_low_layers_link_no_network_client_and_no_polars() {
    let packages = load_packages();
    for name in packages.keys().filter(|name| packages[*name].layer < FIRST_NETWORK_LAYER) {
        for dependency in collect_dependencies(&packages, name) {
            let prefixes = ["aws-", "google-", "reqwest", "hyper", "tokio", "polars"];
            assert!(!prefixes.iter().any(|prefix| dependency.starts_with(prefix)), "{name} links {dependency}");
        }
    }
}

#[test]
fn no_function_links_the_text_reader() {
    let packages = load_packages();
    for name in packages.keys().filter(|name| packages[*name].directory.starts_with("functions")) {
        assert!(!collect_dependencies(&packages, name).contains("lakegate-text-reader"), "{name}");
    }
}

#[test]
fn the_runtime_links_no_source_or_destination_vendor() {
    let packages = load_packages();
    let mut vendors = collect_dependencies(&packages, "lakegate-runtime");
    vendors
        .retain(|name| packages.get(name).is_some_and(|package| package.directory.starts_with("crates/connectors/")));
    assert_eq!(Vec::from_iter(vendors), ["lakegate-notify"]);
}
