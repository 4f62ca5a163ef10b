//! What starts a run.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use lakegate_core::{duration::DurationSeconds, template::Template};

use super::{Changes, Mask};

/// What starts a run: one of these.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Trigger {
    /// New and changed rows of a Postgres table.
    NewRows(Box<NewRows>),
    /// Every change of the tables of a Postgres publication.
    Changes(Box<Changes>),
    /// A cron schedule.
    Schedule(Schedule),
    /// Each success of one pipeline, or once for a period the success of all in a list.
    After(After),
    /// An event on the default EventBridge bus.
    Event(EventTrigger),
    /// A marker object in S3 or Cloud Storage, for the date in its path.
    NewObject(NewObject),
}

impl Trigger {
    /// The connection and the poll interval of a trigger that makes batches.
    pub fn get_polled_source(&self) -> Option<(&String, DurationSeconds)> {
        match self {
            Self::NewRows(source) => Some((&source.connection, source.interval())),
            Self::Changes(source) => Some((&source.connection, source.interval())),
            Self::Schedule(_) | Self::Event(_) | Self::After(_) | Self::NewObject(_) => None,
        }
    }

    /// The time between polls, for a trigger with `every`.
    pub fn get_poll_interval(&self) -> Option<DurationSeconds> {
        match self {
            Self::NewRows(source) => Some(source.interval()),
            Self::Changes(source) => Some(source.interval()),
            Self::NewObject(source) => Some(source.interval()),
            Self::Schedule(_) | Self::Event(_) | Self::After(_) => None,
        }
    }
}

/// A pipeline's name, or a list of names.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a pipeline's name or a list of names")]
pub enum After {
    /// Starts a run at each success of this pipeline.
    Each(String),
    /// Starts one run for a period, when all of these have succeeded for it.
    All(Vec<String>),
}

impl After {
    /// The names of the upstream pipelines.
    pub fn list_members(&self) -> &[String] {
        match self {
            Self::Each(name) => std::slice::from_ref(name),
            Self::All(names) => names,
        }
    }
}

/// Starts a run when a marker object appears, once for the date in its path.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewObject {
    /// The marker's URL with its date, as in `s3://drop/events/{{ date }}/_SUCCESS`.
    pub pattern: Template,
    /// A gcp connection, for a `gs://` pattern.
    pub connection: Option<String>,
    /// How often to poll, in whole minutes. Default: 5m.
    pub every: Option<DurationSeconds>,
}

impl NewObject {
    /// The time between polls.
    pub fn interval(&self) -> DurationSeconds {
        self.every.unwrap_or(DurationSeconds::from_minutes(5))
    }
}

/// Polls a Postgres table and makes a batch of its new and changed rows.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewRows {
    /// A postgres connection.
    pub connection: String,
    /// A table, or with `track: {column}` a view.
    pub table: String,
    /// How often to poll, in whole minutes. Default: 5m.
    pub every: Option<DurationSeconds>,
    /// How new rows are found. Default: xmin.
    #[serde(default)]
    pub track: Track,
    /// With `track: xmin`, goes on past 2^32 transactions, where old rows can arrive again.
    #[serde(default)]
    pub allow_repeats: bool,
    /// `now` leaves out the rows that are there at the first poll. Default: beginning.
    #[serde(default)]
    pub start: Start,
    /// Waits for this many rows, but no longer than `max_wait`.
    pub min_rows: Option<u64>,
    /// The longest that rows wait for `min_rows`.
    pub max_wait: Option<DurationSeconds>,
    /// Only these columns.
    pub columns: Option<Vec<String>>,
    /// Every column but these.
    #[serde(default)]
    pub exclude: Vec<String>,
    /// Columns whose values are replaced, each with its method.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub mask: IndexMap<String, Mask>,
    /// The secret whose text is the key of `hash` masks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mask_secret: Option<String>,
    /// Adds the column `_lakegate_batch`, which orders the versions of a row.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub metadata_columns: bool,
    /// What a new column does. Default: `hold` with `exclude` or `mask`, otherwise `deliver`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub new_columns: Option<NewColumns>,
    /// Columns to deliver as their Postgres text.
    #[serde(default)]
    pub as_text: Vec<String>,
    /// A SQL condition on the row alone.
    #[serde(rename = "where")]
    pub filter: Option<Template>,
    /// Columns that identify a row. Default: the primary key. A view needs it to be read in slices.
    pub key: Option<Vec<String>>,
    /// Megabytes of table that one invocation reads in a large batch. Default: 256.
    pub slice_mb: Option<u64>,
}

impl NewRows {
    /// The time between polls.
    pub fn interval(&self) -> DurationSeconds {
        self.every.unwrap_or(DurationSeconds::from_minutes(5))
    }

    /// Whether `columns` and `exclude` let the column `name` through. A name matches as written or in lower case.
    pub fn selects_column(&self, name: &str) -> bool {
        let is_listed = |names: &[String]| names.iter().any(|listed| listed == name || listed.to_lowercase() == name);
        !is_listed(&self.exclude) && self.columns.as_deref().is_none_or(is_listed)
    }

    /// The mask of the column `name`. A name matches as written, or in lower case unless `is_column` is true of it.
    pub fn find_mask(&self, name: &str, is_column: impl Fn(&str) -> bool) -> Option<Mask> {
        let is_match = |written: &str| written == name || (written.to_lowercase() == name && !is_column(written));
        self.mask.iter().filter(|(written, _)| is_match(written)).map(|(_, mask)| *mask).max()
    }

    /// `mask_secret`, if a mask needs it.
    pub fn get_mask_secret(&self) -> Option<&str> {
        self.mask_secret.as_deref().filter(|_| self.mask.values().any(|mask| *mask == Mask::Hash))
    }

    /// Whether a new column holds the pipeline instead of being delivered.
    pub fn holds_new_columns(&self) -> bool {
        self.new_columns.map_or(!self.exclude.is_empty() || !self.mask.is_empty(), |policy| policy == NewColumns::Hold)
    }
}

/// What a new column of the source does.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum NewColumns {
    Hold,
    Deliver,
}

/// Where a row's transaction id is read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Track {
    /// The system column. Needs SELECT only, and scans the table.
    #[default]
    Xmin,
    /// An indexed `xid8` column that a trigger sets; `lakegate doctor` prints the DDL.
    Column(String),
}

/// Whether the first poll includes existing rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    #[default]
    Beginning,
    Now,
}

/// Starts a run at each tick.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Schedule {
    /// Five fields: minute, hour, day of month, month, day of week.
    pub cron: String,
    /// Default: the file's time zone.
    pub timezone: Option<String>,
    /// The period that a tick's run is for. Default: current_day.
    #[serde(default)]
    pub covers: Covers,
    /// How many missed ticks are run, the newest ones. Default: 1.
    pub catch_up: Option<usize>,
}

/// The period of a run, relative to its tick.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Covers {
    #[default]
    CurrentDay,
    PreviousDay,
    CurrentHour,
    PreviousHour,
}

impl Covers {
    /// Whether the period is an hour rather than a day.
    pub fn is_hourly(self) -> bool {
        matches!(self, Self::CurrentHour | Self::PreviousHour)
    }
}

/// Starts a run for each matching event.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EventTrigger {
    /// An EventBridge event pattern.
    pub pattern: serde_json::Map<String, serde_json::Value>,
    /// Parameters taken from the event, as in `{{ event.detail.object.key }}`.
    #[serde(default)]
    pub params: IndexMap<String, Template>,
}
