//! Errors in a pipeline file, with their positions.

use std::fmt;

use lakegate_core::Error;

const MAX_SHOWN_PROBLEMS: usize = 8;
/// The fix for text that YAML parsed as structure.
pub const QUOTING_FIX: &str =
    "put SQL and templates in quotes, or on their own lines after `>-`, so that YAML leaves them alone";

/// A position in one of the [`Source`]s of a document.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// 0 for the document itself, and from 1 for its rules files.
    pub source_index: usize,
    pub line: usize,
    pub column: usize,
}

impl Position {
    /// A position in the document itself. `line` and `column` count from 1.
    pub const fn new(line: usize, column: usize) -> Self {
        Self { source_index: 0, line, column }
    }
}

/// A file that errors can quote.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub name: &'a str,
    pub text: &'a str,
}

/// An error in a pipeline file, with its position if known.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub position: Option<Position>,
    pub error: Error,
}

impl Problem {
    /// Creates a problem at `position`.
    pub fn at(position: Position, error: Error) -> Self {
        Self { position: Some(position), error }
    }

    /// Sets the position, unless an inner node has set one.
    pub fn or_at(self, position: Position) -> Self {
        Self { position: self.position.or(Some(position)), ..self }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for Problem {}

impl serde::de::Error for Problem {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self { position: None, error: Error::invalid(message) }
    }

    fn unknown_variant(word: &str, expected: &'static [&'static str]) -> Self {
        Self {
            position: None,
            error: Error::invalid(format!("unknown word `{word}`")).with_fix(suggest_name(word, expected)),
        }
    }

    fn unknown_field(key: &str, expected: &'static [&'static str]) -> Self {
        // A comma in unquoted SQL between braces starts a new key.
        let fix = if key.chars().all(|c| c.is_alphanumeric() || "_-".contains(c)) {
            suggest_name(key, expected)
        } else {
            QUOTING_FIX.into()
        };
        Self { position: None, error: Error::invalid(format!("unknown key `{key}`")).with_fix(fix) }
    }

    fn missing_field(key: &'static str) -> Self {
        Self {
            position: None,
            error: Error::invalid(format!("the key `{key}` is missing")).with_fix(format!("add `{key}:` here")),
        }
    }
}

/// Returns a fix for the unknown name `word`: the most similar of `known`, or else all of them.
pub fn suggest_name<S: AsRef<str>>(word: &str, known: &[S]) -> String {
    let known: Vec<&str> = known.iter().map(AsRef::as_ref).collect();
    let similarity = |candidate: &str| strsim::jaro_winkler(&word.to_lowercase(), candidate);
    match known.iter().max_by(|a, b| similarity(a).total_cmp(&similarity(b))) {
        None => "remove it".into(),
        Some(nearest) if similarity(nearest) > 0.8 => format!("did you mean `{nearest}`?"),
        Some(_) => format!("use one of {}", lakegate_core::truncate_text(&known.join(", "), 300)),
    }
}

/// All problems of one file.
#[derive(Debug, Default)]
pub struct Problems(pub Vec<Problem>);

impl From<Problem> for Problems {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

impl Problems {
    /// Returns `value` if there are no problems.
    pub fn or_ok<T>(self, value: T) -> Result<T, Self> {
        if self.0.is_empty() { Ok(value) } else { Err(self) }
    }

    /// Formats the problems in file order, each with its line from `sources`.
    pub fn into_error(mut self, sources: &[Source]) -> Error {
        self.0.sort_by_key(|problem| problem.position);
        // A matrix repeats each mistake.
        self.0.dedup();
        let describe = |problem: &Problem| {
            let Position { source_index, line, column } = problem.position.unwrap_or(Position::new(1, 1));
            let Source { name: file, text } = sources[source_index];
            let source = text.lines().nth(line.saturating_sub(1)).unwrap_or_default();
            // Someone may have pasted a credential where a secret's name belongs.
            let private = ["secret:", "password:", "token:"]
                .into_iter()
                .filter_map(|key| Some(source.find(key)? + key.len()))
                .min();
            let source = lakegate_core::truncate_text(
                &private.map_or(source.into(), |end| format!("{} …", &source[..end])),
                160,
            );
            let fix = problem.error.fix.as_ref().map(|fix| format!("\nFix: {fix}")).unwrap_or_default();
            let caret = column.min(160);
            format!("{file}:{line}:{column}: {}\n  | {source}\n  | {:>caret$}{fix}", problem.error.message, "^")
        };
        let mut parts: Vec<String> = self.0.iter().take(MAX_SHOWN_PROBLEMS).map(describe).collect();
        if self.0.len() > MAX_SHOWN_PROBLEMS {
            parts.push(format!("and {} more", self.0.len() - MAX_SHOWN_PROBLEMS));
        }
        Error::invalid(parts.join("\n\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suggests_a_similar_name_or_lists_all() {
        assert_eq!(suggest_name("Colum", &["column", "max"]), "did you mean `column`?");
        assert_eq!(suggest_name("zzz", &["column", "max"]), "use one of column, max");
    }

    #[test]
    fn error_quotes_the_line_with_a_caret_and_merges_duplicates() {
        let problem = Problem::at(Position::new(2, 4), Error::invalid("wrong").with_fix("edit it"));
        let error =
            Problems(vec![problem.clone(), problem]).into_error(&[Source { name: "f.yaml", text: "a: 1\nb: 2" }]);
        assert_eq!(error.message, "f.yaml:2:4: wrong\n  | b: 2\n  |    ^\nFix: edit it");
    }

    #[test]
    fn error_shows_at_most_eight_problems() {
        let problems = (1..=10).map(|line| Problem::at(Position::new(line, 1), Error::invalid("wrong"))).collect();
        assert!(Problems(problems).into_error(&[Source { name: "f.yaml", text: "" }]).message.ends_with("and 2 more"));
    }
}
