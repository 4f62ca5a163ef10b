//! The deployed definition. Every deploy tool ships it in the zip of `settle`, so that is where it is read.

use std::io::Cursor;

use lakegate_config::{
    deployment::{Deployment, Function},
    difference::{list_differences, summarize_differences},
};
use lakegate_core::{Error, ErrorKind, Result, error::Cause};
use zip::ZipArchive;

use crate::{arguments::GlobalOptions, client::DeploymentClient, output};

/// The definition is the zip's last entry, and nearly always fits in this.
const TAIL_BYTES: u64 = 256 << 10;

/// What the pipeline file is to the deployment.
#[derive(Default)]
pub enum FileState {
    /// There is none, or it is another deployment's.
    #[default]
    Absent,
    Invalid,
    Valid,
}

impl DeploymentClient {
    /// The deployed definition. `None` if the deployment has no functions.
    pub async fn load_deployed(&self) -> Result<Option<Deployment>> {
        let name = self.deployment.format_function_name(Function::Settle);
        let Some(url) = self.functions.locate_code(&name).await? else { return Ok(None) };
        let text = match extract_definition(self.functions.download_code(&url, Some(TAIL_BYTES)).await?) {
            Err(_) => extract_definition(self.functions.download_code(&url, None).await?)?,
            text => text?,
        };
        serde_json::from_str(&text).map(Some).map_err(|error| {
            Error::invalid(format!("cannot read the definition in {name}: {error}"))
                .with_fix("use the release of the CLI that deployed it")
        })
    }

    /// A client for what is deployed. Fails with [`Cause::NotDeployed`] if nothing is.
    pub async fn connect_deployed(project: &GlobalOptions) -> Result<Self> {
        let client = Self::connect_if_deployed(project).await?;
        if client.is_deployed { Ok(client) } else { Err(client.build_not_deployed_error()) }
    }

    /// Like [`Self::connect_deployed`], but the records of a removed deployment are read by the file's definition.
    pub async fn connect_for_reading(project: &GlobalOptions) -> Result<Self> {
        let client = Self::connect_if_deployed(project).await?;
        match (client.is_deployed, &client.local) {
            (false, None) => return Err(client.build_not_deployed_error()),
            (false, Some(_)) => output::print_stderr(format!("warning: {}", client.build_not_deployed_error().message)),
            (true, _) => {}
        }
        Ok(client)
    }

    /// A client for what is deployed, or else for the file. It warns if the two differ.
    pub async fn connect_if_deployed(project: &GlobalOptions) -> Result<Self> {
        let (identity, file_state) = identify_deployment(project)?;
        let mut client = Self::connect(identity).await?;
        client.local = matches!(file_state, FileState::Valid).then(|| client.deployment.clone());
        client.file_state = file_state;
        let Some(deployed) = client.load_deployed().await? else { return Ok(client) };
        client.differences = client.local.iter().flat_map(|local| list_differences(&deployed, local)).collect();
        (client.deployment, client.is_deployed) = (deployed, true);
        if let Some(difference) = client.describe_difference() {
            output::print_stderr(format!("warning: {difference}"));
        }
        Ok(client)
    }

    /// Leaves only the pipelines `names`, or all if there are none.
    pub fn select_pipelines(mut self, names: &[String]) -> Result<Self> {
        for name in names.iter().filter(|name| !self.local.iter().any(|local| local.pipelines.contains_key(*name))) {
            self.deployment.get_pipeline(name)?;
        }
        for deployment in self.local.iter_mut().chain([&mut self.deployment]).filter(|_| !names.is_empty()) {
            deployment.pipelines.retain(|name, _| names.contains(name));
        }
        Ok(self)
    }

    /// How the file differs from the deployment, if it does.
    pub fn describe_difference(&self) -> Option<String> {
        let [validate, diff] = ["validate", "diff"].map(|command| self.deployment.format_command(command));
        match self.file_state {
            FileState::Invalid => Some(format!("the pipeline file is invalid; `{validate}` says why")),
            FileState::Valid if !self.differences.is_empty() => Some(format!(
                "the pipeline file differs from the deployment in {}; `{diff}` shows how",
                summarize_differences(&self.differences)
            )),
            FileState::Valid | FileState::Absent => None,
        }
    }

    /// Fails if the file differs from the deployment, so that nobody takes a run for a test of their edit.
    pub fn require_same_definition(&self) -> Result<()> {
        if self.describe_difference().is_none() {
            return Ok(());
        }
        let update = if self.deployment.environment.as_deref() == Some(crate::dev::ENVIRONMENT) {
            "restart the session".into()
        } else {
            format!("run `{}`", self.deployment.format_command("deploy"))
        };
        Err(Error::invalid("nothing was started, since the pipeline file differs from the deployment")
            .with_fix(format!("{update} first, or pass --deployed to run what is deployed")))
    }

    /// The error for a deployment without functions.
    pub fn build_not_deployed_error(&self) -> Error {
        let error = ErrorKind::NotFound
            .with_message(format!(
                "`{}` is not deployed in this account and region ({})",
                self.deployment.name, self.region
            ))
            .with_fix(format!(
                "run `{}`, or check AWS_PROFILE and AWS_REGION",
                self.deployment.format_command("deploy")
            ));
        let error = match self.deployment.name.strip_prefix("lakegate-").filter(|_| self.local.is_none()) {
            Some(name) => error.with_fix(format!("if that is the stack's name, write --deployment {name}")),
            None => error,
        };
        Error { cause: Some(Cause::NotDeployed), ..error }
    }
}

/// A definition with the deployment's name, account and region: the file's, if it is valid and of that deployment.
fn identify_deployment(project: &GlobalOptions) -> Result<(Deployment, FileState)> {
    if crate::dev::is_selected(project) {
        return crate::dev::identify_session_deployment(project);
    }
    let environment = project.env.as_deref();
    let from_file = project.read_document().and_then(|document| match document.compile_deployment(environment) {
        Ok(deployment) => Ok((deployment, FileState::Valid)),
        // An edit in progress must not keep an operator from a failed run.
        Err(error) => Ok((document.compile_connections(environment).map_err(|_| error)?.0, FileState::Invalid)),
    });
    let Some(name) = &project.deployment else {
        return from_file.map_err(|error| {
            let fix = error.fix.as_ref().map(|fix| format!("{fix}; or ")).unwrap_or_default();
            error.with_fix(format!("{fix}name the deployment with --deployment, which needs no file"))
        });
    };
    // The commands in alerts have --env, so it may repeat the end of the name.
    let suffix = environment.map(|environment| format!("-{environment}")).filter(|suffix| !name.ends_with(suffix));
    let name = format!("{name}{}", suffix.unwrap_or_default());
    match from_file {
        Ok((deployment, file_state)) if deployment.name == name => Ok((deployment, file_state)),
        _ => Ok((Deployment::from_name(&name)?, FileState::Absent)),
    }
}

fn extract_definition(zip: Vec<u8>) -> Result<String> {
    let read_entry = || Ok(std::io::read_to_string(ZipArchive::new(Cursor::new(zip))?.by_name("deployment.json")?)?);
    read_entry().map_err(|error: zip::result::ZipError| {
        Error::invalid(format!("the function `settle` has no readable deployment.json: {error}"))
            .with_fix("deploy the zips that `lakegate synth` writes")
    })
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn definition_is_read_from_the_tail_of_a_zip() {
        let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
        let options = zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
        for (name, content) in [("bootstrap", &[7; 5000][..]), ("deployment.json", b"{}")] {
            writer.start_file(name, options).unwrap();
            writer.write_all(content).unwrap();
        }
        let mut bytes = writer.finish().unwrap().into_inner();
        bytes[..4000].fill(0);
        assert_eq!(extract_definition(bytes.clone()).unwrap(), "{}");
        bytes[..5060].fill(0);
        assert!(extract_definition(bytes).is_err());
    }
}
