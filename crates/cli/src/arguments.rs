//! The command line.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Parser, Subcommand};
use lakegate_config::{Document, deployment::Deployment};
use lakegate_core::{Error, ErrorKind, Result, value::Scalar};

use crate::{check::CheckFormat, init::Template};

const DEFAULT_FILE: &str = "lakegate.yaml";

/// Serverless data pipelines with binding quality gates.
#[derive(Parser)]
#[command(
    name = "lakegate",
    version,
    after_help = "\
Examples:
  lakegate rules suggest --connection db --table orders > rules.yaml
  lakegate check --connection db --table orders --rules rules.yaml
  lakegate init --template events_gate && lakegate deploy
  lakegate run events_gate --date 2027-01-31
  lakegate status --env prod

AWS settings come from the usual places: AWS_PROFILE, AWS_REGION and ~/.aws.
Exit status: 0 success or a warning, 1 a gate or run that did not pass, 2 anything else."
)]
pub struct Arguments {
    #[command(flatten)]
    pub project: GlobalOptions,
    #[command(subcommand)]
    pub command: Command,
}

/// The options that every command takes.
#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct GlobalOptions {
    /// The pipeline file
    #[arg(short, long, global = true, default_value = DEFAULT_FILE, env = "LAKEGATE_FILE")]
    pub file: PathBuf,
    /// One of the file's environments, or @dev for the running `lakegate dev`
    #[arg(long, global = true, env = "LAKEGATE_ENV")]
    pub env: Option<String>,
    /// A deployment to operate without its file: its name and any environment, as in shop-prod
    #[arg(long, global = true, value_name = "NAME", env = "LAKEGATE_DEPLOYMENT")]
    pub deployment: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl GlobalOptions {
    /// Whether the user named no other pipeline file.
    pub fn has_default_file(&self) -> bool {
        self.file.as_os_str() == DEFAULT_FILE
    }

    /// Reads the pipeline file.
    pub fn read_document(&self) -> Result<Document> {
        Document::read(&self.file).map_err(|error| match error.kind {
            ErrorKind::NotFound => error.with_fix("name the pipeline file with -f, or write one with `lakegate init`"),
            _ => error,
        })
    }

    /// Reads the pipeline file and compiles it for the selected environment.
    pub fn load_deployment(&self) -> Result<Deployment> {
        if crate::dev::is_selected(self) {
            return crate::dev::load_session_deployment(self);
        }
        let deployment = self.read_document()?.compile_deployment(self.env.as_deref())?;
        let short_name =
            deployment.environment.iter().find_map(|name| deployment.name.strip_suffix(&format!("-{name}")));
        match &self.deployment {
            Some(name) if *name != deployment.name && Some(name.as_str()) != short_name => Err(Error::invalid(
                format!("the file is that of `{}`, and --deployment names `{name}`", deployment.name),
            )
            .with_fix("leave out --deployment and LAKEGATE_DEPLOYMENT: this command uses the file")),
            _ => Ok(deployment),
        }
    }
}

/// A subcommand with its arguments.
#[derive(Subcommand)]
pub enum Command {
    /// Write a pipeline file to start from
    #[command(after_help = "Example:\n  lakegate init --template daily_rollup --name shop")]
    Init {
        #[arg(long, value_enum, default_value_t = Template::Archive)]
        template: Template,
        /// The deployment's name
        #[arg(long, default_value = "shop")]
        name: String,
    },
    /// Run the pipeline file on this machine, on a local AWS emulator
    #[command(after_help = "\
Examples:
  LAKEGATE_SECRET_DB='postgres://etl@localhost/shop?sslmode=disable' lakegate dev
  lakegate status --env @dev
  lakegate dev rows s3://my-lake/raw/orders/")]
    Dev(crate::dev::DevArguments),
    /// Check the pipeline file, in every environment
    Validate,
    /// Compile the file to state machines and plan.json, for CDK or Terraform
    #[command(after_help = "Example:\n  lakegate synth --env prod --out build/prod")]
    Synth {
        #[arg(long, default_value = "lakegate.out")]
        out: PathBuf,
    },
    /// Print the file's JSON Schema
    Schema {
        /// Print the reference page instead
        #[arg(long)]
        markdown: bool,
        /// Print the JSON Schema of a rules file instead
        #[arg(long, conflicts_with = "markdown")]
        rules: bool,
    },
    /// Deploy the file with CDK
    #[command(after_help = "Example:\n  AWS_PROFILE=prod lakegate deploy --env prod")]
    Deploy {
        /// Where the plan is written
        #[arg(long, default_value = "lakegate.out")]
        out: PathBuf,
        /// Deploy a change that affects data without asking
        #[arg(short, long)]
        yes: bool,
    },
    /// Show what a deploy would change, and what that does to data
    Diff,
    /// Cancel running work, drop the replication slots and remove the stack. The work bucket and delivered data stay
    Destroy {
        /// Do not ask
        #[arg(short, long)]
        yes: bool,
    },
    /// Try every secret, connection, table, privilege, job and bucket, changing nothing
    Doctor,
    /// Start a run and follow it, even if that date has succeeded
    #[command(after_help = "Example:\n  lakegate run events_gate --date 2027-01-31 --param min_rows=500")]
    Run {
        pipeline: String,
        /// The day (2027-01-31), or for an hourly pipeline the hour (2027-01-31T15:00)
        #[arg(long)]
        date: Option<String>,
        /// Override a parameter
        #[arg(long = "param", value_name = "NAME=VALUE", value_parser = parse_parameter)]
        params: Vec<(String, Scalar)>,
        /// Return once it has started
        #[arg(long)]
        no_wait: bool,
        /// Run what is deployed although the file differs
        #[arg(long)]
        deployed: bool,
    },
    /// Look for new rows, changes or objects now, and follow the run
    #[command(after_help = "Example:\n  lakegate poll orders")]
    Poll {
        pipeline: String,
        /// Return once it has started
        #[arg(long)]
        no_wait: bool,
    },
    /// Run the dates of a range that have not succeeded
    #[command(after_help = "Example:\n  lakegate backfill events_gate --from 2027-01-01 --to 2027-01-31")]
    Backfill(Backfill),
    /// Stop triggers from starting runs, without a deploy; what arrives meanwhile waits
    #[command(after_help = "Examples:\n  lakegate pause orders daily_rollup\n  lakegate pause --all")]
    Pause(crate::pause::PipelineSelection),
    /// End a pause, and start the runs that waited, oldest first
    Resume(crate::pause::PipelineSelection),
    /// Resume a failed run, on the definition that is deployed now
    #[command(
        after_help = "Examples:\n  lakegate retry orders\n  lakegate retry orders/20270131T060000Z-3fa9c1d2e4 --from extract"
    )]
    Retry {
        /// PIPELINE/ID, or a pipeline's name for its current or latest run
        run: String,
        /// Go back to this step
        #[arg(long, value_name = "STEP")]
        from: Option<String>,
        /// Record that this step's write, whose outcome was unknown, did take effect
        #[arg(long, value_name = "STEP")]
        done: Vec<String>,
        /// Write a batch again although a newer one followed it
        #[arg(long)]
        force: bool,
        /// Return once it has started
        #[arg(long)]
        no_wait: bool,
    },
    /// Give up a failed run's batch, so that the pipeline goes on
    Skip {
        /// PIPELINE/ID, or a pipeline's name for its current or latest run
        run: String,
    },
    /// Accept a changed source or schema, the deletions that `max_deleted` holds, or else a new usual level
    Accept {
        pipeline: String,
        /// Record that you dropped the replication slot of a removed pipeline, which ends its alerts
        #[arg(long)]
        slot_dropped: bool,
        /// Leave the failed or skipped dates and batches that `status` reports
        #[arg(long, conflicts_with = "slot_dropped")]
        gaps: bool,
    },
    /// Read the source again from the start
    #[command(after_help = "Examples:\n  lakegate resync orders\n  lakegate resync mirror --table public.payment")]
    Resync {
        pipeline: String,
        /// Under `changes`, take a new snapshot of this table only
        #[arg(long)]
        table: Option<String>,
    },
    /// Show each deployed pipeline's state, lag and last delivery, and what needs attention
    #[command(after_help = "Example:\n  lakegate status --deployment shop-prod --check --max-lag 30m")]
    Status(crate::status::StatusArguments),
    /// Print a run's log lines from all functions, in time order
    #[command(after_help = "Example:\n  lakegate logs orders --follow")]
    Logs {
        /// PIPELINE/ID, or a pipeline's name for its current or latest run
        run: String,
        /// Go on until the run has ended
        #[arg(long)]
        follow: bool,
    },
    /// List runs, newest first
    Runs {
        pipeline: Option<String>,
        #[arg(long, default_value_t = 30)]
        limit: usize,
    },
    /// Everything about one run
    Show {
        /// PIPELINE/ID, or a pipeline's name for its current or latest run
        run: String,
    },
    /// Write an HTML page of what needs attention, and of each pipeline's runs, lag, rows and measures
    Report {
        /// Only these pipelines
        pipelines: Vec<String>,
        #[arg(long, default_value = "lakegate-report.html")]
        out: PathBuf,
        /// How far back from each pipeline's latest run
        #[arg(long, default_value_t = 182, value_parser = clap::value_parser!(u16).range(1..))]
        days: u16,
    },
    /// Write one Postgres table to a Parquet, CSV or JSON Lines file; needs no AWS
    #[command(
        after_help = "Example:\n  PGPASSWORD=… lakegate export postgres://etl@db.example.com/shop orders orders.parquet"
    )]
    Export(Export),
    /// Evaluate rules on a live table, a pipeline's tables, or files; needs no AWS
    #[command(after_help = "\
Examples:
  export LAKEGATE_SECRET_DB=postgres://etl:PASSWORD@db.example.com/shop
  lakegate check --connection db --table orders --rules rules.yaml
  lakegate check --pipeline events_gate --date 2027-01-31 --format junit
  lakegate check s3://my-lake/raw/orders/ --rules rules.yaml

Exit status: 0 a pass or a warning, 1 a breach, 2 an error.")]
    Check(CheckArguments),
    /// Print a rules file, from a profile of the data or from another tool's checks
    #[command(subcommand)]
    Rules(crate::rules::RulesCommand),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(lakegate completions bash)")]
    Completions { shell: clap_complete::Shell },
}

/// The arguments that select rows of a live table.
#[derive(Args)]
pub struct TableArguments {
    /// A connection of the pipeline file, or one that LAKEGATE_SECRET_<CONNECTION> defines
    #[arg(long, requires = "table")]
    pub connection: Option<String>,
    /// A table or view on that connection
    #[arg(long, requires = "connection")]
    pub table: Option<String>,
    /// A SQL condition that narrows the scope; it may use {{ date }}
    #[arg(long = "where", value_name = "SQL", allow_hyphen_values = true)]
    pub filter: Option<String>,
    /// The value of {{ date }}: a day (2027-01-31) or an hour (2027-01-31T15:00)
    #[arg(long)]
    pub date: Option<String>,
}

/// The arguments of `lakegate check`.
#[derive(Args)]
#[command(group(ArgGroup::new("subject").required(true).args(["data", "connection", "pipeline"])))]
pub struct CheckArguments {
    /// Parquet, CSV or JSON Lines: files, directories, globs or s3:// prefixes, read as one table
    #[arg(conflicts_with = "table")]
    pub data: Vec<String>,
    #[command(flatten)]
    pub table: TableArguments,
    /// A YAML list of rules
    #[arg(long, value_name = "FILE", required_unless_present = "pipeline")]
    pub rules: Option<PathBuf>,
    /// Run this pipeline's table checks, and none of its other steps
    #[arg(long, conflicts_with_all = ["rules", "table", "filter"])]
    pub pipeline: Option<String>,
    /// Run only this step of the pipeline
    #[arg(long, value_name = "ID", conflicts_with_all = ["data", "connection"])]
    pub step: Option<String>,
    /// Override a parameter of the pipeline
    #[arg(long = "param", value_name = "NAME=VALUE", value_parser = parse_parameter, conflicts_with_all = ["data", "connection"])]
    pub params: Vec<(String, Scalar)>,
    /// Let a scope without rows pass
    #[arg(long)]
    pub allow_empty: bool,
    /// The format of stdout
    #[arg(long, value_enum, default_value_t = CheckFormat::Text)]
    pub format: CheckFormat,
    /// Include failing rows in JUnit, Markdown or JSON
    #[arg(long)]
    pub samples: bool,
    /// Leave failing rows out of text
    #[arg(long, conflicts_with = "samples")]
    pub no_samples: bool,
}

/// The arguments of `lakegate backfill`.
#[derive(Args)]
pub struct Backfill {
    pub pipeline: String,
    /// The first day
    #[arg(long)]
    pub from: String,
    /// The last day
    #[arg(long)]
    pub to: String,
    /// Run what is deployed although the file differs
    #[arg(long)]
    pub deployed: bool,
    /// Runs at a time; a pipeline with a `usual` bound runs its periods one by one
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u8).range(1..=32))]
    pub concurrency: u8,
    /// Override a parameter
    #[arg(long = "param", value_name = "NAME=VALUE", value_parser = parse_parameter)]
    pub params: Vec<(String, Scalar)>,
}

/// The arguments of `lakegate export`.
#[derive(Args)]
pub struct Export {
    /// A postgres:// or JDBC URL. TLS is verified unless it says sslmode=disable; PGPASSWORD is used if it has no password
    pub url: String,
    pub table: String,
    /// Its extension names the format: .parquet, .csv or .jsonl
    #[arg(value_name = "FILE")]
    pub out: PathBuf,
    /// Only these columns
    #[arg(long, value_delimiter = ',', conflicts_with = "exclude")]
    pub columns: Option<Vec<String>>,
    /// Every column but these
    #[arg(long, value_delimiter = ',')]
    pub exclude: Vec<String>,
    /// Columns to write as their Postgres text
    #[arg(long, value_delimiter = ',')]
    pub as_text: Vec<String>,
    /// A SQL condition
    #[arg(long = "where", value_name = "SQL")]
    pub filter: Option<String>,
}

fn parse_parameter(text: &str) -> Result<(String, Scalar), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.trim().into(), value.to_owned().into()))
        .ok_or("write it as NAME=VALUE")
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn doc_comments_of_types_stay_out_of_the_help() {
        let mut command = super::Arguments::command();
        assert!(command.render_long_help().to_string().starts_with("Serverless data pipelines"));
        for (name, expected) in [("backfill", "Run the dates"), ("export", "Write one Postgres table")] {
            assert!(command.find_subcommand_mut(name).unwrap().render_long_help().to_string().starts_with(expected));
        }
    }
}
