//! Letter case. libc maps each character to one, and ICU applies Unicode's full mapping, so Postgres has two results.

use lakegate_core::Result;
use lakegate_quality::Locale;
use polars::prelude::{DataType, Expr, NULL, lit, when};

use super::{
    fault::Fault,
    term::Term,
    text::{build_regex_match, convert_like_pattern},
    types::Type,
};

const NON_ASCII: &str = r"[^\x00-\x7F]";

/// `text` in lower case, as `citext` compares it in a database with `locale`.
pub fn fold_case(text: &str, locale: Locale) -> String {
    let map_characters = |text: &str| text.chars().filter_map(|c| c.to_lowercase().next()).collect();
    match locale {
        Locale::Unknown | Locale::Full => text.to_lowercase(),
        Locale::Simple => map_characters(text),
        Locale::Ascii => text.to_ascii_lowercase(),
        Locale::Turkic => map_characters(&text.replace('I', "ı")),
    }
}

/// Adds `fault` where `condition` is true, and makes `result` NULL there, so that it cannot decide an AND or an OR.
fn fail_rows(result: Term, fault: Fault, condition: Expr) -> Term {
    let expr = when(condition.clone()).then(lit(NULL)).otherwise(result.expr.clone());
    Term { expr, ..result }.with_fault(fault, condition)
}

/// Adds a fault to `result` in the rows in which `text` matches the regular expression `characters`.
fn add_locale_fault(result: Term, text: &Term, characters: &str) -> Term {
    fail_rows(result, Fault::Locale, text.expr.clone().cast(DataType::String).str().contains(lit(characters), true))
}

/// Adds a fault to `result` in the rows in which `locale` may map the case of `text` differently from Unicode.
fn add_case_fault(result: Term, text: &Term, locale: Locale) -> Term {
    match locale {
        Locale::Unknown | Locale::Full | Locale::Simple => result,
        Locale::Ascii => add_locale_fault(result, text, r"[\p{Cased}--\x00-\x7F]"),
        // A term that combines collations has the highest locale, so this includes the case above.
        Locale::Turkic => add_locale_fault(result, text, r"[iI]|[\p{Cased}--\x00-\x7F]"),
    }
}

/// Adds a fault to `is_match` in the rows in which the locale of `subject` can change whether `regex` matches.
pub fn add_regex_fault(is_match: Term, subject: &Term, regex: &str, is_caseless: bool) -> Term {
    let locale = if subject.is_binary_collation && subject.is_postgres { Locale::Ascii } else { subject.locale };
    let is_match = if is_caseless { add_case_fault(is_match, subject, locale) } else { is_match };
    let has_class = [r"\w", r"\W", r"\d", r"\D", r"\s", r"\S"].iter().any(|class| regex.contains(class));
    match locale {
        Locale::Unknown => is_match,
        // The regex crate's POSIX classes are ASCII, and its other classes are Unicode.
        _ if regex.contains("[:") => add_locale_fault(is_match, subject, NON_ASCII),
        _ if !has_class => is_match,
        Locale::Ascii | Locale::Turkic => add_locale_fault(is_match, subject, r"[\w\s--\x00-\x7F]"),
        // Providers agree on letters, but not on other scripts' digits, marks and spaces.
        Locale::Full | Locale::Simple => add_locale_fault(is_match, subject, r"[\w\s--\p{L}\x00-\x7F]"),
    }
}

/// `text` in upper or lower case, or `None` if that depends on the collation provider.
fn map_case(text: &str, is_upper: bool, is_binary_collation: bool) -> Option<String> {
    if is_binary_collation || text.is_ascii() {
        return Some(if is_upper { text.to_ascii_uppercase() } else { text.to_ascii_lowercase() });
    }
    let full = if is_upper { text.to_uppercase() } else { text.to_lowercase() };
    let simple = text.chars().filter_map(|c| if is_upper { c.to_uppercase().next() } else { c.to_lowercase().next() });
    full.chars().eq(simple).then_some(full)
}

/// `upper(text)` if `is_upper`, and otherwise `lower(text)`, of a value from Postgres.
pub fn build_case_mapping(text: &Term, is_upper: bool) -> Term {
    let is_binary_collation = text.is_binary_collation;
    let mapped =
        Term::map_rows(&[text], Type::Text, move |row| map_case(row[0].get_str()?, is_upper, is_binary_collation))
            .with_fault_if_null(Fault::CaseMapping, &[text]);
    if is_binary_collation { mapped } else { add_case_fault(mapped, text, text.locale) }
}

/// `subject ILIKE pattern` of a value from Postgres, which compares both in lower case.
pub fn build_ilike(subject: &Term, pattern: &str, escape: Option<char>) -> Result<Term> {
    let text = if subject.kind == Type::Padded { subject.clone() } else { subject.require_text("a pattern")? };
    let regex = map_case(&convert_like_pattern(pattern, escape, false), false, text.is_binary_collation)
        .ok_or_else(|| Fault::build_error(Fault::CaseMapping as usize))?;
    build_regex_match(&build_case_mapping(&text, false), &regex)
}

/// Whether `text` has a letter with more than two forms, such as `ſ`. Postgres' `~*` matches only two of them.
fn has_third_case(text: &str) -> bool {
    let to_upper = |c: char| c.to_uppercase().next().filter(|_| c.to_uppercase().len() == 1).unwrap_or(c);
    let to_lower = |c: char| c.to_lowercase().next().unwrap_or(c);
    !text.is_ascii()
        && text.chars().any(|c| to_lower(to_upper(c)) != to_lower(c) || to_upper(to_lower(c)) != to_upper(c))
}

/// `subject ~* regex` of a value from Postgres. `regex` has the flag `i` already.
pub fn build_caseless_match(subject: &Term, regex: &str) -> Result<Term> {
    if has_third_case(regex) {
        return Err(Fault::build_error(Fault::CaseMapping as usize));
    }
    let is_match = build_regex_match(subject, regex)?;
    let is_ambiguous = Term::map_rows(&[subject], Type::Boolean, |row| Some(has_third_case(row[0].get_str()?)));
    Ok(fail_rows(is_match, Fault::CaseMapping, is_ambiguous.expr))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_is_mapped_only_where_providers_agree() {
        assert_eq!(map_case("éa", true, false).unwrap(), "ÉA");
        assert_eq!(map_case("ßΣA", false, false).unwrap(), "ßσa");
        assert_eq!(map_case("éßa", true, true).unwrap(), "éßA");
        for (text, is_upper) in [("ß", true), ("ﬁ", true), ("İ", false), ("ΟΣ", false)] {
            assert_eq!(map_case(text, is_upper, false), None, "{text}");
        }
    }
}
