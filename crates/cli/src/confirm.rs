//! Asks before a command loses, repeats or writes data.

use std::io::{IsTerminal, Write};

use lakegate_core::{Error, Result};

/// Asks `question` on a terminal, and fails unless the answer is yes. Elsewhere it fails with `refusal`.
pub fn require_confirmation(question: &str, refusal: &str) -> Result<()> {
    if !std::io::stdin().is_terminal() || !std::io::stderr().is_terminal() {
        return Err(Error::invalid(refusal).with_fix("pass --yes to confirm"));
    }
    write!(std::io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    if matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
        Ok(())
    } else {
        Err(Error::invalid("not confirmed, so nothing was changed"))
    }
}
