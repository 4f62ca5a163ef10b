//! Errors that a row causes.

use lakegate_core::{Error, ErrorKind};
use polars::prelude::{Expr, coalesce};

/// Why an expression has no value in a row. polars evaluates every branch of a CASE, so these are data, not errors.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    DivisionByZero,
    IntegerDivision,
    OutOfRange,
    InvalidValue,
    Collation,
    NumericText,
    WindowOrder,
    CaseMapping,
    Locale,
}

impl Fault {
    /// The error for `code`, which is a variant's discriminant.
    pub fn build_error(code: usize) -> Error {
        let (message, fix) = [
            ("a row divides by zero", "write `a / nullif(b, 0)`, or leave those rows out with `where`"),
            (
                "a row divides two integers with a remainder, which Postgres would drop and other engines keep",
                "write `a * 1.0 / b` to keep the fraction, or `div(a, b)` to drop it",
            ),
            ("a row gives a result outside the range of its type or function", "leave those rows out with `where`"),
            ("a row has a value that a cast or function cannot read", "use try_cast, or test the value in a CASE"),
            (
                "a row compares text whose order depends on the collation of the database",
                "add COLLATE \"C\" to one operand to compare bytes",
            ),
            (
                "a row compares numbers, dates or intervals that are stored as text, in which 9 sorts after 10",
                "write cast(amount as numeric), or add COLLATE \"C\" to one operand to compare bytes",
            ),
            (
                "a window's ORDER BY has NULLs, or ties that its default frame would include",
                "add a unique column to it, and replace NULLs with coalesce",
            ),
            (
                "text has a character such as ß or İ, whose letter case depends on the collation of the database",
                "replace it first, as in upper(replace(a, 'ß', 'ss')), or add COLLATE \"C\" to map only ASCII letters",
            ),
            (
                "text has a character whose letter case or class in `~` depends on the locale of the database",
                "add COLLATE \"C\" in upper, lower or ILIKE; in `~`, list the characters, as in [A-Za-z], or use `pattern`",
            ),
        ][code];
        ErrorKind::QueryFailed.with_message(message).with_fix(fix)
    }
}

/// The first fault of each row.
pub fn merge_faults(faults: impl IntoIterator<Item = Option<Expr>>) -> Option<Expr> {
    let mut faults: Vec<Expr> = faults.into_iter().flatten().collect();
    if faults.len() > 1 { Some(coalesce(&faults)) } else { faults.pop() }
}
