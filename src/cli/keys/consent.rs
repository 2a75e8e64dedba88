//! Asking the person at the terminal.

use std::io::{self, IsTerminal, Write, stderr, stdin};

pub(super) fn can_ask() -> bool {
    stdin().is_terminal() && stderr().is_terminal()
}

/// Anything but a yes is a no.
pub(super) fn ask(question: &str) -> io::Result<bool> {
    write!(stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    stdin().read_line(&mut answer)?;
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}
