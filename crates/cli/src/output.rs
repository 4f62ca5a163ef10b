//! Printing. Colour is dropped unless the stream is a terminal and NO_COLOR is unset.

use std::{fmt::Display, io::Write};

use anstyle::{AnsiColor, Style};
use indicatif::{ProgressBar, ProgressStyle};
use jiff::Timestamp;
use lakegate_core::{Error, duration::DurationSeconds};
use serde::Serialize;

/// The process's exit status.
pub enum ExitStatus {
    Success,
    /// A gate or a run did not pass.
    Failed,
    /// An error that the command has printed.
    Error,
}

impl ExitStatus {
    /// The status of a command whose checks did or did not pass.
    pub fn from_success(passed: bool) -> Self {
        if passed { Self::Success } else { Self::Failed }
    }
}

/// Prints text or, with `--json`, JSON.
#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints `data` as JSON, or else `text`.
    pub fn print_result(self, data: &impl Serialize, text: impl FnOnce() -> String) {
        print_stdout(if self.json { serde_json::to_string_pretty(data).unwrap_or_default() } else { text() });
    }

    /// Prints `error` in the selected format.
    pub fn print_error(self, error: &Error) {
        if self.json {
            print_stdout(serde_json::json!({"verdict": "error", "error": error}));
        }
        print_stderr(format!("{}: {error}", colorize_word("error", 0)));
    }
}

/// A closed pipe, as after `| head`, is no error.
pub fn print_stdout(text: impl Display) {
    let _ = writeln!(anstream::stdout(), "{}", text.to_string().trim_end());
}

/// Prints a line to stderr.
pub fn print_stderr(text: impl Display) {
    let _ = writeln!(anstream::stderr(), "{text}");
}

/// A line on stderr that shows a command is at work. It is drawn only on a terminal.
pub fn start_spinner(message: String) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{spinner} {wide_msg} {elapsed}").unwrap_or(ProgressStyle::default_spinner());
    let spinner = ProgressBar::new_spinner().with_style(style).with_message(message);
    spinner.enable_steady_tick(std::time::Duration::from_millis(200));
    spinner
}

/// A word for an outcome or a verdict, in its colour and padded to `width`.
pub fn colorize_word(word: impl Display, width: usize) -> String {
    let word = word.to_string();
    let style = match word.as_str() {
        "succeeded" | "pass" | "ok" | "done" | "equal" => AnsiColor::Green.on_default(),
        "failed" | "fail" | "no_data" | "error" | "held" | "problem" | "differs" | "not deployed" => {
            AnsiColor::Red.on_default().bold()
        }
        "warn" | "gaps" | "paused" | "skipped" | "retrying" | "snapshot" | "advice" | "unproven" | "not proven" => {
            AnsiColor::Yellow.on_default()
        }
        _ => Style::new(),
    };
    format!("{style}{word}{style:#}{}", " ".repeat(width.saturating_sub(word.chars().count())))
}

/// Aligns `rows` in columns under `header`.
pub fn format_table(header: &[&str], rows: &[Vec<String>]) -> String {
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .chain([header[column].chars().count()])
            .max()
            .unwrap_or_default()
    };
    let widths: Vec<usize> = (0..header.len()).map(width).collect();
    let line = |row: &Vec<String>| {
        row.iter()
            .zip(&widths)
            .map(|(cell, width)| colorize_word(cell, *width))
            .collect::<Vec<_>>()
            .join("  ")
            .trim_end()
            .to_owned()
    };
    let header = header.iter().map(ToString::to_string).collect();
    std::iter::once(&header).chain(rows).map(line).collect::<Vec<_>>().join("\n")
}

/// The value, or a placeholder.
pub fn format_optional(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// To the largest unit or two, which is as much as anyone reads.
pub fn format_duration(span: DurationSeconds) -> String {
    let unit = [(86_400, 3600), (60, 60)].into_iter().find(|(from, _)| span.0 >= *from).map_or(1, |(_, unit)| unit);
    DurationSeconds(span.0.max(0) / unit * unit).to_string()
}

/// The time since `time`.
pub fn format_age(time: Timestamp) -> String {
    format!("{} ago", format_duration(DurationSeconds::between(time, Timestamp::now())))
}

/// Indents each line by `spaces`.
pub fn indent_lines(text: impl Display, spaces: usize) -> String {
    text.to_string().lines().map(|line| format!("{:spaces$}{line}", "")).collect::<Vec<_>>().join("\n")
}
