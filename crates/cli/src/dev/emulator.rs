//! Installs and runs ministack, the AWS emulator, on a loopback port.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use aws_config::Region;
use aws_credential_types::{Credentials, provider::SharedCredentialsProvider};
use lakegate_aws::{Aws, SdkConfig};
use lakegate_config::deployment::Deployment;
use lakegate_core::{Error, Result};
use tokio::{
    net::TcpStream,
    process::{Child, ChildStdin},
};

use super::build_missing_program_error;
use crate::{
    client::DeploymentClient,
    installation::{get_cache_directory, run_program},
    output::print_stderr,
};

/// The emulator's account.
pub const ACCOUNT: &str = "000000000000";
/// The emulator's region.
pub const REGION: &str = "us-east-1";
const ACCESS_KEY: &str = "test";
/// The pinned version. The tests install the same file.
const REQUIREMENT: &str = include_str!("requirements.txt").trim_ascii();
const PROGRAM_VARIABLE: &str = "LAKEGATE_EMULATOR";
const START_TIMEOUT: Duration = Duration::from_secs(120);
const LOG_TAIL_LINES: usize = 20;
/// Kills its process group, which has the functions too, when the emulator exits or stdin closes. The kernel closes
/// stdin when `lakegate` ends, even by SIGKILL.
const SUPERVISOR_SCRIPT: &str = r#"("$0" </dev/null; kill -KILL 0) & read -r line; kill -KILL 0"#;

/// The variables that give an AWS client test credentials and, with `endpoint`, the emulator.
pub fn list_aws_variables(endpoint: Option<&str>) -> Vec<(&'static str, &str)> {
    let mut variables = vec![
        ("AWS_ACCESS_KEY_ID", ACCESS_KEY),
        ("AWS_SECRET_ACCESS_KEY", ACCESS_KEY),
        ("AWS_REGION", REGION),
        ("AWS_DEFAULT_REGION", REGION),
        ("AWS_CONFIG_FILE", "/dev/null"),
        ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("CDK_DISABLE_CLI_TELEMETRY", "true"),
    ];
    variables.extend(endpoint.into_iter().flat_map(|url| [("AWS_ENDPOINT_URL", url), ("AWS_ENDPOINT_URL_S3", url)]));
    variables
}

/// The SDK settings for the emulator at `endpoint`.
pub fn build_config(endpoint: &str) -> SdkConfig {
    let credentials = SharedCredentialsProvider::new(Credentials::new(ACCESS_KEY, ACCESS_KEY, None, None, "emulator"));
    let builder = lakegate_aws::sdk_defaults().region(Region::new(REGION));
    builder.credentials_provider(credentials).endpoint_url(endpoint).build()
}

/// Clients for the resources of the deployment `deployment` in the emulator's account.
pub fn create_aws(deployment: &Deployment, config: &SdkConfig) -> Aws {
    let machines = deployment.format_machine_arn_prefix("aws", REGION, ACCOUNT);
    Aws::new(config, deployment.format_bucket_name(ACCOUNT, REGION), machines)
}

/// A client of `deployment` on the emulator at `endpoint`.
pub fn create_client(deployment: Deployment, endpoint: &str) -> DeploymentClient {
    let aws = create_aws(&deployment, &build_config(endpoint));
    DeploymentClient::new(deployment, aws, REGION.into())
}

/// A loopback port that nothing listens on.
pub fn find_free_port() -> Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

/// The URL of the emulator on `port`.
pub fn format_endpoint(port: u16) -> String {
    format!("http://{}:{port}", Ipv4Addr::LOCALHOST)
}

/// The emulator's executable. It is installed into the cache the first time.
pub fn install_emulator() -> Result<PathBuf> {
    if let Some(program) = env::var_os(PROGRAM_VARIABLE) {
        let fix = format!("set {PROGRAM_VARIABLE} to the path of the executable of {REQUIREMENT}, or unset it");
        return fs::canonicalize(&program).map_err(|error| build_missing_program_error(&program, &error, &fix));
    }
    let parent = std::path::absolute(get_cache_directory().join("dev"))?;
    let directory = parent.join(REQUIREMENT.replace("==", "-"));
    let lock = File::create(parent.join("install.lock"))?;
    lock.lock()?;
    // A virtual environment cannot be renamed, so a stamp marks it as complete. Its interpreter is a symbolic link.
    let (stamp, python) = (directory.join("installed"), directory.join("bin/python"));
    if !(stamp.exists() && python.exists()) {
        print_stderr(format!("Installing {REQUIREMENT} into {}, once.", directory.display()));
        let run_python = |command: &mut Command| {
            for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"LAKEGATE_")) {
                command.env_remove(name);
            }
            run_program(command, "install Python 3.10 or later with `venv` (Debian: apt-get install python3-venv)")
        };
        run_python(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&directory))?;
        run_python(Command::new(&python).args(["-I", "-m", "pip", "install", "--quiet", REQUIREMENT]))?;
        fs::write(stamp, "")?;
    }
    Ok(directory.join("bin/ministack"))
}

/// The running emulator. It ends with this process at the latest.
pub struct Emulator {
    supervisor: Child,
    /// `Child::wait` would close it if the child kept it.
    stdin: Option<ChildStdin>,
    port: u16,
    directory: PathBuf,
    pub log: PathBuf,
}

impl Emulator {
    /// Starts `program` on `port`, with its files under `session_directory`.
    pub fn spawn(program: &Path, port: u16, session_directory: &Path) -> Result<Self> {
        let directory = session_directory.join("emulator");
        fs::create_dir_all(&directory)?;
        let log = directory.join("emulator.log");
        let log_file = File::create(&log)?;
        let mut command = tokio::process::Command::new("/bin/sh");
        command.args(["-c", SUPERVISOR_SCRIPT]).arg(program).current_dir(&directory);
        command.env_clear().envs(list_child_variables(port, &directory)).envs([
            ("BIND_HOST", Ipv4Addr::LOCALHOST.to_string()),
            ("GATEWAY_PORT", port.to_string()),
            ("IOT_MTLS_ENABLED", "0".into()),
            ("SFTP_ENABLED", "0".into()),
            ("LAMBDA_EXECUTOR", "local".into()),
            ("DOCKER_HOST", format!("unix://{}/no-docker.sock", directory.display())),
            ("PYTHONUNBUFFERED", "1".into()),
        ]);
        command.env("S3_DATA_DIR", directory.join("s3")).env("STATE_DIR", directory.join("state"));
        command.stdin(Stdio::piped()).stdout(log_file.try_clone()?).stderr(log_file).process_group(0);
        let mut supervisor = command.spawn()?;
        Ok(Self { stdin: supervisor.stdin.take(), supervisor, port, directory, log })
    }

    /// Fails if the emulator exits, or does not listen within [`START_TIMEOUT`].
    pub async fn wait_until_listening(&mut self) -> Result<()> {
        let address = (Ipv4Addr::LOCALHOST, self.port);
        let connect = tokio::time::timeout(START_TIMEOUT, async {
            while TcpStream::connect(address).await.is_err() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        });
        let result = tokio::select! { result = connect => result, error = self.wait_for_exit() => return Err(error) };
        result.map_err(|_| build_log_error(&format!("the emulator did not start in {START_TIMEOUT:?}"), &self.log))
    }

    /// Completes if the emulator exits by itself.
    pub async fn wait_for_exit(&mut self) -> Error {
        let _ = self.supervisor.wait().await;
        build_log_error("the emulator exited", &self.log)
    }

    /// Runs the Node.js tool `command` against the emulator, in its process group. Only a failure shows the output.
    pub async fn run_tool(&self, command: Command) -> Result<()> {
        let (program, log) = (command.get_program().to_owned(), self.directory.join("tool.log"));
        let group = self.supervisor.id().ok_or_else(|| build_log_error("the emulator exited", &self.log))?;
        let (mut command, log_file) = (tokio::process::Command::from(command), File::create(&log)?);
        command.env_clear().envs(list_child_variables(self.port, &self.directory)).process_group(group.cast_signed());
        let status = command.stdin(Stdio::null()).stdout(log_file.try_clone()?).stderr(log_file).status().await;
        match status.map_err(|error| build_missing_program_error(&program, &error, "install Node.js 26 or later"))? {
            status if status.success() => Ok(()),
            status => Err(build_log_error(&format!("{} failed ({status})", program.display()), &log)),
        }
    }

    /// Kills the emulator, the functions and any tool.
    pub async fn stop(mut self) {
        drop(self.stdin.take());
        let _ = self.supervisor.wait().await;
    }
}

/// An allowlist, so that no child gets the user's credentials or proxies.
fn list_child_variables(port: u16, directory: &Path) -> Vec<(&'static str, OsString)> {
    let endpoint = format_endpoint(port);
    let inherited = ["PATH", "HOME"].into_iter().filter_map(|name| Some((name, env::var_os(name)?)));
    let aws = list_aws_variables(Some(&endpoint)).into_iter().map(|(name, value)| (name, value.into()));
    inherited.chain(aws).chain([("LANG", "C.UTF-8".into()), ("TMPDIR", directory.into())]).collect()
}

/// The log is deleted with the session, so the error quotes its end.
fn build_log_error(message: &str, log: &Path) -> Error {
    let text = String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into_owned();
    let lines: Vec<&str> = text.lines().collect();
    Error::unavailable(format!("{message}:\n{}", lines[lines.len().saturating_sub(LOG_TAIL_LINES)..].join("\n")))
}
