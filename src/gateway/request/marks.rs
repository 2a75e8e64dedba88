//! The marks that a config can leave in a text. Two upstreams may serve the same files.

use crate::{
    config::{Secrets, Settings},
    content::{Scanner, Search},
};

pub(crate) struct Marks {
    /// It finds all that any upstream looks for.
    search: Search<'static>,
    cuts: bool,
}

impl Marks {
    pub(crate) fn new(settings: &Settings) -> Self {
        let (mut search, mut cuts) = (Search::default(), false);
        for upstream in settings.upstreams.values() {
            search.secrets |= upstream.strictest.secrets != Secrets::Off;
            search.redact.personal |= upstream.strictest.redact.personal;
            search.redact.paths |= upstream.strictest.redact.paths;
            let mut projections = upstream.rules().flat_map(|(_, rule)| &rule.projection);
            cuts |= projections.any(|projection| projection.max_tokens.is_some());
        }
        Self { search, cuts }
    }

    /// Any other text of a mark's form is someone's own.
    pub(crate) fn include(&self, mark: &str, scanner: &Scanner) -> bool {
        match mark.strip_prefix("[redacted:") {
            Some(rule) => scanner.marks_with(rule.trim_end_matches(']'), self.search),
            None => self.cuts,
        }
    }
}
