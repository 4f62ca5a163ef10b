//! `regexp_replace`. Postgres replaces the longest match, where the regex crate prefers the first alternative.

use lakegate_core::{Error, Result};
use regex_automata::{Anchored, Input, MatchKind, meta::Regex};

use super::{letter_case::add_regex_fault, term::Term, types::Type};

/// Lazy quantifiers, flags and word boundaries, which Postgres reads differently.
const UNSUPPORTED_SYNTAX: [&str; 11] = ["*?", "+?", "??", "}?", "(?", r"\b", r"\B", r"\<", r"\>", "[:<:]", "[:>:]"];

struct Replacer {
    /// Finds where a match starts.
    leftmost: Regex,
    /// Finds where the longest match ends, in an anchored search.
    longest: Regex,
    replacement: String,
    is_global: bool,
}

impl Replacer {
    fn replace_matches(&self, text: &str) -> Option<String> {
        let (mut result, mut copied_end, mut search_start) = (String::new(), 0, 0);
        while search_start <= text.len()
            && let Some(first) = self.leftmost.search(&Input::new(text).range(search_start..))
        {
            let start = first.start();
            result.extend([&text[copied_end..start], &self.replacement]);
            copied_end = self.longest.search_half(&Input::new(text).range(start..).anchored(Anchored::Yes))?.offset();
            if !self.is_global {
                break;
            }
            // As in Postgres, an empty match may directly follow another match.
            let next_length = text[copied_end..].chars().next().map_or(1, char::len_utf8);
            search_start = copied_end + if copied_end == start { next_length } else { 0 };
        }
        Some(result + &text[copied_end..])
    }
}

/// `subject` with the first match of `regex`, or each one if `is_global`, replaced by `replacement`.
pub fn build_regex_replace(subject: &Term, regex: &str, replacement: &str, is_global: bool) -> Result<Term> {
    let syntax = regex.replace(r"\\", "a").replace(r"\(", "a").replace(r"\+", "a").replace("(?:", "(");
    if replacement.contains('\\') || UNSUPPORTED_SYNTAX.iter().any(|unsupported| syntax.contains(unsupported)) {
        return Err(Error::invalid(
            "on files, regexp_replace has no lazy quantifier, flag, word boundary or backslash in its replacement",
        )
        .with_fix("write it without those, or check the table itself"));
    }
    let regex_with_flags = format!("(?s){regex}");
    // This error has the position and the cause.
    regex::Regex::new(&regex_with_flags)
        .map_err(|error| Error::invalid(error).with_fix("correct the regular expression"))?;
    let compile_regex = |kind| {
        Regex::builder().configure(Regex::config().match_kind(kind)).build(&regex_with_flags).map_err(Error::invalid)
    };
    let replacer = Replacer {
        leftmost: compile_regex(MatchKind::LeftmostFirst)?,
        longest: compile_regex(MatchKind::All)?,
        replacement: replacement.into(),
        is_global,
    };
    let text = subject.require_text("regexp_replace")?;
    let result = Term::map_rows(&[&text], Type::Text, move |row| replacer.replace_matches(row[0].get_str()?));
    Ok(add_regex_fault(result, subject, regex, false))
}
