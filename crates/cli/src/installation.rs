//! Where the function zips and the CDK app are: in the release package, or in the source that `cargo install` built from.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use lakegate_config::{deployment::Function, file::Architecture};
use lakegate_core::{Error, ErrorKind, Result, compute_digest};

use crate::output;

/// Where the function zips and the CDK app are.
pub enum Installation {
    Package(PathBuf),
    Source(PathBuf),
}

/// What each tool calls an architecture.
struct Target {
    directory: &'static str,
    machine: &'static str,
    flag: &'static str,
    /// Lambda's processors have at least this one's features.
    processor: &'static str,
}

impl Target {
    fn from_root(architecture: Architecture) -> Self {
        match architecture {
            Architecture::X86_64 => {
                Self { directory: "x86_64", machine: "x86_64", flag: "--x86-64", processor: "x86-64-v3" }
            }
            Architecture::Arm64 => {
                Self { directory: "arm64", machine: "aarch64", flag: "--arm64", processor: "neoverse-n1" }
            }
        }
    }
}

impl Installation {
    /// The installation of the running executable.
    pub fn locate_installation() -> Self {
        let beside = env::current_exe().ok().and_then(|binary| Some(binary.parent()?.parent()?.join("share/lakegate")));
        match env::var_os("LAKEGATE_HOME").map(PathBuf::from).or(beside.filter(|share| share.is_dir())) {
            Some(share) => Self::Package(share),
            None => Self::Source(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")),
        }
    }

    /// Each function's zip. From source they are built if `may_build`, and `None` if they never have been.
    pub fn find_function_zips(
        &self,
        architecture: Architecture,
        functions: &[Function],
        may_build: bool,
    ) -> Result<Option<Vec<(Function, PathBuf)>>> {
        let target = Target::from_root(architecture);
        let directory = target.directory;
        let built = |source: &Path| {
            get_cache_directory()
                .join("functions")
                .join(&compute_digest(&[&source.to_string_lossy()])[..12])
                .join(directory)
        };
        let zip = |function: &Function| match self {
            Self::Package(share) => share.join(format!("functions/{directory}/{function}.zip")),
            Self::Source(source) => built(source).join(format!("{function}/bootstrap.zip")),
        };
        if let (Self::Source(source), true) = (self, may_build) {
            build_functions(source, &target, functions, &built(source))?;
        }
        match (functions.iter().map(zip).find(|zip| !zip.is_file()), self) {
            (None, _) => Ok(Some(functions.iter().map(|function| (*function, zip(function))).collect())),
            (Some(_), Self::Source(_)) if !may_build => Ok(None),
            (Some(missing), _) => Err(ErrorKind::NotFound
                .with_message(format!("this installation has no {}", missing.display()))
                .with_fix("use a release with functions for this `architecture`")),
        }
    }

    /// The directory of the CDK app, ready to run. It is installed into the cache the first time.
    pub fn cdk_app(&self) -> Result<PathBuf> {
        let app = match self {
            Self::Package(share) => share.join("cdk"),
            Self::Source(source) => source.join("infra/cdk"),
        };
        let is_ready =
            |app: &Path| app.join("node_modules/aws-cdk").is_dir() && app.join("dist/bin/deploy.js").is_file();
        if is_ready(&app) {
            return Ok(app);
        }
        let files = read_tree(&app, Path::new("")).map_err(|error| build_missing_error(&app, error))?;
        let contents: Vec<&str> = files.iter().map(|(_, text)| text.as_str()).collect();
        let installed = get_cache_directory().join("cdk").join(&compute_digest(&contents)[..12]);
        if !is_ready(&installed) {
            output::print_stderr("Installing the CDK app, once.");
            fs::create_dir_all(get_cache_directory().join("cdk"))?;
            // Renamed only when complete, so an interrupted install is never used.
            let staging = tempfile::tempdir_in(get_cache_directory().join("cdk"))?;
            for (name, text) in &files {
                fs::create_dir_all(staging.path().join(name.parent().unwrap_or(name)))?;
                fs::write(staging.path().join(name), text)?;
            }
            let npm = |arguments: &[&str]| {
                run_program(
                    Command::new("npm").args(arguments).current_dir(staging.path()),
                    "install Node.js 26 or later",
                )
            };
            let is_built = staging.path().join("dist/bin/deploy.js").is_file();
            npm(&[
                "ci",
                "--no-audit",
                "--no-fund",
                "--ignore-scripts",
                if is_built { "--omit=dev" } else { "--include=dev" },
            ])?;
            if !is_built {
                npm(&["run", "--silent", "build"])?;
            }
            fs::rename(staging.path(), &installed)
                .or_else(|error| if is_ready(&installed) { Ok(()) } else { Err(error) })?;
        }
        Ok(installed)
    }
}

fn build_missing_error(directory: &Path, error: std::io::Error) -> Error {
    ErrorKind::NotFound.with_message(format!("cannot read {}: {error}", directory.display())).with_fix(
        "keep bin/ and share/ of the release together, set LAKEGATE_HOME to its share/lakegate, or install again",
    )
}

/// Where builds, tools and sessions go.
pub fn get_cache_directory() -> PathBuf {
    let base =
        env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| env::home_dir().map(|home| home.join(".cache")));
    env::var_os("LAKEGATE_CACHE").map_or_else(|| base.unwrap_or_else(env::temp_dir).join("lakegate"), PathBuf::from)
}

fn build_functions(
    source: &Path,
    Target { machine, flag, processor, .. }: &Target,
    functions: &[Function],
    out: &Path,
) -> Result<()> {
    fs::metadata(source.join("Cargo.lock")).map_err(|error| build_missing_error(source, error))?;
    output::print_stderr("Building the functions. The first time, that can take half an hour.");
    let (target, name) = (get_cache_directory().join("target-release"), source.to_string_lossy());
    let built_from = target.join(format!("lakegate-source-{machine}"));
    // Releases share their dependencies' builds. Cargo assumes that sources in its own home never change, so it
    // would take another release's functions for these. Every one of them depends on lakegate-core.
    if fs::read_to_string(&built_from).ok().as_deref() != Some(&name) {
        let mut clean = Command::new("cargo");
        clean.args(["clean", "--release", "--locked", "--package", "lakegate-core", "--target"]);
        clean.arg(format!("{machine}-unknown-linux-gnu")).env("CARGO_TARGET_DIR", &target);
        run_program(clean.current_dir(source), "install Rust, or use a release package")?;
        fs::create_dir_all(&target)?;
        fs::write(&built_from, name.as_bytes())?;
    }
    let mut cargo = Command::new("cargo");
    cargo.args([
        "lambda",
        "build",
        "--release",
        "--disable-optimizations",
        flag,
        "--locked",
        "--workspace",
        "--exclude",
        "lakegate-tests",
    ]);
    cargo.args(["--output-format", "zip", "--lambda-dir"]).arg(out);
    cargo.args(functions.iter().flat_map(|function| ["--bin".to_owned(), function.to_string()]));
    cargo.env("CARGO_TARGET_DIR", target).env("RUSTFLAGS", format!("-C target-cpu={processor}"));
    run_program(
        cargo.current_dir(source),
        "install Rust and cargo-lambda (pip install cargo-lambda), or use a release package",
    )
}

fn read_tree(root: &Path, directory: &Path) -> std::io::Result<Vec<(PathBuf, String)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(root.join(directory))? {
        let name = directory.join(entry?.file_name());
        match root.join(&name) {
            _ if name.ends_with("node_modules") || name.extension().is_some_and(|extension| extension == "tgz") => {}
            path if path.is_dir() => files.extend(read_tree(root, &name)?),
            path => files.push((name, fs::read_to_string(path)?)),
        }
    }
    files.sort();
    Ok(files)
}

/// Runs a tool with its output on stderr.
pub fn run_program(command: &mut Command, if_missing: &str) -> Result<()> {
    let program = command.get_program().to_string_lossy().into_owned();
    match command.stdout(std::io::stderr()).status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(Error::invalid(format!("{program} failed ({status})"))
            .with_fix(format!("see its output above; if a tool is missing, {if_missing}"))),
        Err(error) => {
            Err(ErrorKind::NotFound.with_message(format!("cannot run {program}: {error}")).with_fix(if_missing))
        }
    }
}
