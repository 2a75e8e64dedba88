//! Bringing a path or a URL to the one form that is decided on and forwarded.

mod named;
mod path;
mod search;
mod spelling;
mod url;

use std::{cell::Cell, path::PathBuf};

use percent_encoding::percent_decode_str;

pub(crate) use self::{
    named::{ANY, NamedPaths, Pattern, PatternRule, inside},
    path::tidy,
    search::Search,
    spelling::{as_numbers, is_space, respelled},
};

/// What an argument is resolved against.
#[derive(Clone, Default)]
pub(crate) struct Resolver {
    pub(crate) is_url: bool,
    /// The server sees the files that the gateway sees.
    pub(crate) local: bool,
    pub(crate) base: Option<PathBuf>,
    /// If there are any, a local path must lead into one.
    pub(crate) roots: Vec<PathBuf>,
    pub(crate) deep: bool,
    /// An outside engine's rules are unknown, so it is asked about every folder below a deep path.
    pub(crate) lists_all: bool,
    /// How many it has looked at so far.
    pub(crate) entries: Cell<usize>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Resolved {
    pub(crate) form: String,
    /// What else the server may reach by it.
    pub(crate) also: Vec<String>,
    pub(crate) entry: Entry,
    /// A local path before its links were followed, if that is another.
    pub(crate) sent: Option<String>,
}

/// What is at a path now.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Entry {
    Folder,
    File,
    Missing,
    /// The server's files are not the gateway's.
    Unseen,
}

impl Resolver {
    /// Whether it has given up on the size of a folder.
    pub(crate) fn is_spent(&self) -> bool {
        self.entries.get() >= path::MAX_ENTRIES
    }

    /// Whether `text` is refused for its spelling alone, whatever is on the disk.
    pub(crate) fn is_odd_path(&self, text: &str) -> bool {
        let decoded = percent_decode_str(text).decode_utf8_lossy();
        let is_odd = |text: &str| {
            text.starts_with('~')
                || text.trim() != text
                || text.trim_end_matches('/').ends_with(char::is_whitespace)
                || text.contains(char::is_control)
                || text.len() > path::MAX_PATH_BYTES
                || text.split('/').any(|name| name.len() > path::MAX_NAME_BYTES)
        };
        let is_escaped = !self.local && (decoded != text || text.contains('\\'));
        !self.is_url && (is_odd(text) || is_odd(&decoded) || is_escaped)
    }

    /// `None` if `text` has no one meaning. For a local server, this blocks.
    pub(crate) fn resolve(&self, text: &str) -> Option<Resolved> {
        // Servers trim these, or stop at them.
        if text.trim() != text || text.contains(char::is_control) {
            return None;
        }
        if self.is_url { url::resolve(self, text) } else { path::resolve(self, text) }
    }
}

#[cfg(test)]
mod tests;
