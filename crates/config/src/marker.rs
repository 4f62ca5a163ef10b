//! The `pattern` of a `new_object` trigger: which directories to list, and the date in each name.

use jiff::{Span, civil::DateTime};
use lakegate_core::{
    Error, Result,
    location::ObjectUrl,
    template::{Piece, Slot, Template},
};

/// The strftime directive and the digit count of the year, the month, the day and the hour.
const FIELDS: [(char, usize); 4] = [('Y', 4), ('m', 2), ('d', 2), ('H', 2)];
const HOUR_FIELD: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Token {
    Literal(char),
    /// An index into [`FIELDS`].
    Field(usize),
}

/// A parsed `pattern`.
#[derive(Debug)]
pub struct MarkerPattern {
    /// The bucket, with an empty key.
    pub bucket: ObjectUrl,
    tokens: Vec<Token>,
}

/// A key prefix that matches the start of a pattern, extended as far as its date determines the key.
#[derive(Clone, Debug)]
pub struct PatternMatch {
    pub key: String,
    /// The number of tokens that `key` covers.
    token_count: usize,
    values: [Option<i16>; 4],
}

impl MarkerPattern {
    /// Parses `template`, which must name one object for each day or hour.
    pub fn parse(template: &Template) -> Result<Self> {
        let prefix = template.fixed_prefix();
        if !template.is_fixed() && prefix.matches('/').count() < 3 {
            return Err(Error::invalid("`pattern` must start with a bucket that is known when deploying")
                .with_fix("write s3://bucket/ or gs://bucket/ before the first value"));
        }
        let bucket = ObjectUrl { key: String::new(), ..ObjectUrl::parse(&template.0, &["s3", "gs"])? };
        let mut tokens = Vec::new();
        for piece in template.parse_pieces()? {
            match piece {
                Piece::Text(text) => tokens.extend(text.chars().map(Token::Literal)),
                Piece::Slot(slot) => tokens.extend(parse_slot(&slot)?),
            }
        }
        tokens.drain(..bucket.to_string().len().min(tokens.len()));
        validate_tokens(&tokens)?;
        Ok(Self { bucket, tokens })
    }

    /// Whether a marker stands for an hour rather than a day.
    pub fn is_hourly(&self) -> bool {
        self.tokens.contains(&Token::Field(HOUR_FIELD))
    }

    /// The text before the first value.
    pub fn match_root(&self) -> PatternMatch {
        self.extend_match(PatternMatch { key: String::new(), token_count: 0, values: [None; 4] })
    }

    /// Whether the key of `matched` names a marker, rather than a prefix to list.
    pub fn is_marker(&self, matched: &PatternMatch) -> bool {
        matched.token_count == self.tokens.len()
    }

    /// Matches `entry`, a key or a directory with its final `/` in the listing of `parent`.
    pub fn match_entry(&self, parent: &PatternMatch, entry: &str) -> Option<PatternMatch> {
        let mut rest = entry.strip_prefix(&parent.key)?;
        let mut child = PatternMatch { key: entry.into(), ..*parent };
        for token in &self.tokens[parent.token_count..] {
            child.token_count += 1;
            match *token {
                Token::Literal(character) => rest = rest.strip_prefix(character)?,
                Token::Field(index) => {
                    let (digits, after) = rest.split_at_checked(FIELDS[index].1)?;
                    let value = digits.parse().ok().filter(|_| digits.bytes().all(|byte| byte.is_ascii_digit()))?;
                    if *child.values[index].get_or_insert(value) != value {
                        return None;
                    }
                    rest = after;
                }
            }
            if *token == Token::Literal('/') {
                break;
            }
        }
        (rest.is_empty() && child.compute_range().is_some()).then(|| self.extend_match(child))
    }

    fn extend_match(&self, mut matched: PatternMatch) -> PatternMatch {
        for token in &self.tokens[matched.token_count..] {
            match *token {
                Token::Literal(character) => matched.key.push(character),
                Token::Field(index) => match matched.values[index] {
                    Some(value) => matched.key += &format!("{value:0width$}", width = FIELDS[index].1),
                    None => break,
                },
            }
            matched.token_count += 1;
        }
        matched
    }
}

impl PatternMatch {
    /// The local start and exclusive end of its year, month, day or hour. `None` for the root and for invalid dates.
    pub fn compute_range(&self) -> Option<(DateTime, DateTime)> {
        let [year, month, day, hour] = self.values;
        let year = year.filter(|year| (1900..9000).contains(year))?;
        let [month, day, hour] = [month, day, hour].map(|value| value.map(|value| value as i8));
        let start = DateTime::new(year, month.unwrap_or(1), day.unwrap_or(1), hour.unwrap_or(0), 0, 0, 0).ok()?;
        let length = match (month, day, hour) {
            (None, ..) => Span::new().years(1),
            (_, None, _) => Span::new().months(1),
            (.., None) => Span::new().days(1),
            (.., Some(_)) => Span::new().hours(1),
        };
        Some((start, start.checked_add(length).ok()?))
    }
}

fn parse_slot(slot: &Slot) -> Result<Vec<Token>> {
    let (format, field_count) = match (slot.name, slot.format) {
        ("date", format) => (format.unwrap_or("%F"), HOUR_FIELD),
        ("period.start", Some(format)) => (format, FIELDS.len()),
        (name, _) => {
            return Err(Error::invalid(format!("`pattern` cannot have {{{{ {name} }}}}"))
                .with_fix("use {{ date }}, {{ date | format('%Y%m%d') }} or {{ period.start | format('%H') }}"));
        }
    };
    let format = format.replace("%F", "%Y-%m-%d");
    let (mut characters, mut tokens) = (format.chars(), Vec::new());
    while let Some(character) = characters.next() {
        if character != '%' {
            tokens.push(Token::Literal(character));
            continue;
        }
        let directive = characters.next();
        let index = FIELDS[..field_count].iter().position(|(field, _)| Some(*field) == directive).ok_or_else(|| {
            Error::invalid(format!("the format `{format}` of `{}` cannot be parsed from an object's name", slot.name))
                .with_fix("use only %Y, %m, %d and %F, and with `period.start` also %H")
        })?;
        tokens.push(Token::Field(index));
    }
    Ok(tokens)
}

fn validate_tokens(tokens: &[Token]) -> Result<()> {
    if !(0..HOUR_FIELD).all(|index| tokens.contains(&Token::Field(index))) {
        return Err(Error::invalid("`pattern` has no date with a year, a month and a day")
            .with_fix("write it as s3://bucket/events/{{ date }}/_SUCCESS"));
    }
    if tokens.last() == Some(&Token::Literal('/')) || tokens.contains(&Token::Literal('*')) {
        return Err(Error::invalid("`pattern` must name one object for each date, without wildcards")
            .with_fix("end it with the object's name, such as _SUCCESS"));
    }
    let mut is_known = [false; FIELDS.len()];
    for segment in tokens.split(|token| *token == Token::Literal('/')) {
        for (index, is_known) in is_known.iter_mut().enumerate() {
            *is_known |= segment.contains(&Token::Field(index));
        }
        if is_known.windows(2).any(|pair| !pair[0] && pair[1]) {
            return Err(Error::invalid("the directories of `pattern` are not nested as year, month, day and hour")
                .with_fix("use that order, or put the whole date in one directory's name"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::assert_contains;

    /// Follows `entries` through successive listings, and returns the marker's key and start.
    fn match_entries(path: &str, entries: &[&str]) -> Option<String> {
        let pattern = MarkerPattern::parse(&Template(format!("s3://drop/{path}"))).unwrap();
        let matched =
            entries.iter().try_fold(pattern.match_root(), |parent, entry| pattern.match_entry(&parent, entry))?;
        assert!(pattern.is_marker(&matched), "{}", matched.key);
        Some(format!("{} {}", matched.key, matched.compute_range()?.0))
    }

    #[test]
    fn listed_entries_lead_to_the_marker_and_its_date() {
        for (path, entries, expected) in [
            ("é/dt={{ date }}/_SUCCESS", &["é/dt=2028-02-29/"][..], "é/dt=2028-02-29/_SUCCESS 2028-02-29T00:00:00"),
            ("{{ date | format('%d%m%Y') }}.ok", &["31012027.ok"], "31012027.ok 2027-01-31T00:00:00"),
            (
                "{{ date | format('%Y/%m/%d') }}/x/{{ date }}.ok",
                &["2027/", "2027/01/", "2027/01/05/"],
                "2027/01/05/x/2027-01-05.ok 2027-01-05T00:00:00",
            ),
            (
                "{{ date }}/h={{ period.start | format('%H') }}/ok",
                &["2027-01-05/", "2027-01-05/h=23/"],
                "2027-01-05/h=23/ok 2027-01-05T23:00:00",
            ),
        ] {
            assert_eq!(match_entries(path, entries).as_deref(), Some(expected));
        }
    }

    #[test]
    fn other_entries_do_not_match() {
        for entry in ["2027-02-29/", "2027-1-05/", "2027-+1-05/", "0027-01-05/", "2027-01-05", "2027-01-05x/", "202é/"]
        {
            assert_eq!(match_entries("{{ date }}/ok", &[entry]), None, "{entry}");
        }
        assert_eq!(match_entries("{{ date }}.ok", &["2027-01-05.ok.tmp"]), None);
        assert_eq!(match_entries("{{ date | format('%Y') }}/{{ date }}.ok", &["2027/", "2027/2026-01-05.ok"]), None);
    }

    #[test]
    fn invalid_patterns_are_rejected_with_their_cause() {
        for (pattern, expected) in [
            ("s3://drop", "has no date"),
            ("s3://drop/_SUCCESS", "has no date"),
            ("s3://drop/{{ date | format('%Y%m') }}/ok", "has no date"),
            ("s3://drop-{{ date }}/ok", "must start with a bucket"),
            ("https://drop/{{ date }}/ok", "has the scheme `https`"),
            ("s3://drop/{{ date }}/", "one object"),
            ("s3://drop/{{ date }}/*.csv", "without wildcards"),
            ("s3://drop/{{ date }}/{{ run.id }}", "cannot have {{ run.id }}"),
            ("s3://drop/{{ date | format('%F%H') }}/ok", "with `period.start` also %H"),
            ("s3://drop/{{ date | format('%Y%j') }}/ok", "cannot be parsed"),
            ("s3://drop/{{ date | format('%d/%m/%Y') }}/ok", "not nested"),
        ] {
            assert_contains(MarkerPattern::parse(&pattern.into()).unwrap_err(), &[expected]);
        }
    }
}
