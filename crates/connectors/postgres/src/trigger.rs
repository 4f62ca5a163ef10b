//! Recognizes a trigger function that sets a tracking column on every row.

use lakegate_sql::{Dialect, lexer};

use crate::catalog::RowTrigger;

/// The triggers that set all `columns` on every write, and that no later trigger can undo.
pub fn find_tracking_triggers<'a>(triggers: &'a [RowTrigger], columns: &[&String]) -> Vec<&'a RowTrigger> {
    let is_tracking = |index: &usize| {
        let is_set = |column: &&String| {
            sets_transaction_id(&triggers[*index].body, column)
                && !triggers[index + 1..].iter().any(|later| may_replace_column(&later.body, column))
        };
        triggers[*index].always_fires && !columns.is_empty() && columns.iter().all(is_set)
    };
    (0..triggers.len()).filter(is_tracking).map(|index| &triggers[index]).collect()
}

fn split_words(body: &str) -> Vec<String> {
    let tokens = lexer::tokenize_sql(Dialect::Postgres, body).unwrap_or_default();
    tokens
        .iter()
        .filter(|token| !token.is_blank())
        .map(|token| token.to_identifier().unwrap_or(token.text.into()))
        .collect()
}

/// Whether `body` can store another value in `column`: by assigning it, or by returning a row other than `NEW`.
/// Returning `OLD` unchanged writes nothing new.
fn may_replace_column(body: &str, column: &str) -> bool {
    let words = split_words(body);
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    let is_replacement = |index: usize| match words[index..] {
        [";" | "begin" | "then" | "else" | "loop", "new", ".", name, ":" | "=", ..]
        | ["into", "new", ".", name, ..] => name == column,
        [";" | "begin" | "then" | "else" | "loop", "new" | "old", ":" | "=", ..]
        | [";" | "begin" | "then" | "else" | "loop", "old", ".", _, ":" | "=", ..]
        | ["into", "old", ..] => true,
        ["into", "new", next, ..] => next != ".",
        ["return", value, ..] => !["new", "old", "null", "coalesce"].contains(&value),
        _ => false,
    };
    (0..words.len()).any(is_replacement) && !sets_transaction_id(body, column)
}

/// Whether the PL/pgSQL `body` assigns `pg_current_xact_id()` to `NEW.column` once, outside any branch, and before
/// any `RETURN NEW`.
fn sets_transaction_id(body: &str, column: &str) -> bool {
    let words = split_words(body);
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    let (mut depth, mut has_returned, mut assignments) = (0, false, Vec::new());
    for index in 0..words.len() {
        let previous = words.get(index.wrapping_sub(1)).copied().unwrap_or_default();
        match words[index..] {
            ["begin" | "if" | "loop" | "case", ..] if previous != "end" => depth += 1,
            ["end", ..] => depth -= 1,
            ["return", "new", ..] => has_returned = true,
            ["new", ".", name, ":", "=", ref value @ ..] | ["new", ".", name, "=", ref value @ ..]
                if name == column && [";", "begin", "then", "else", "loop"].contains(&previous) =>
            {
                let value = value.strip_prefix(&["pg_catalog", "."]).unwrap_or(value);
                let is_current_id = matches!(
                    value,
                    ["pg_current_xact_id", "(", ")", ";", ..]
                        | ["pg_current_xact_id", "(", ")", ":", ":", "xid8", ";", ..]
                );
                assignments.push(is_current_id && depth == 1 && !has_returned);
            }
            _ => {}
        }
    }
    assignments == [true]
}

#[cfg(test)]
mod tests {
    use super::{may_replace_column, sets_transaction_id};

    #[test]
    fn detects_a_later_trigger_that_can_undo_the_tracking() {
        for body in [
            "begin old.q := new.q; return old; end",
            "begin new.xid = old.xid; return new; end",
            "begin new := old; return new; end",
        ] {
            assert!(may_replace_column(body, "xid"), "{body}");
        }
        assert!(!may_replace_column(
            "begin if tg_op = 'DELETE' then return old; end if; new.at := now(); return new; end",
            "xid"
        ));
    }

    #[test]
    fn accepts_an_unconditional_assignment() {
        for body in [
            r#"BEGIN NEW."xid" := pg_current_xact_id(); RETURN NEW; END"#,
            "begin if new.a < 0 then raise 'bad'; end if; new.at = now(); new.XID = pg_catalog.pg_current_xact_id(); return new; end",
        ] {
            assert!(sets_transaction_id(body, "xid"), "{body}");
        }
    }

    #[test]
    fn rejects_a_body_that_can_leave_the_column_unset() {
        for body in [
            "begin /* new.xid := pg_current_xact_id(); */ return new; end",
            "begin new.other_xid := pg_current_xact_id(); return new; end",
            "begin if tg_op = 'INSERT' then new.xid := pg_current_xact_id(); end if; return new; end",
            "begin if new.draft then return new; end if; new.xid := pg_current_xact_id(); return new; end",
            "begin new.xid := pg_current_xact_id(); new.xid := old.xid; return new; end",
        ] {
            assert!(!sets_transaction_id(body, "xid"), "{body}");
        }
    }
}
