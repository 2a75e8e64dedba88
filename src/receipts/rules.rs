//! Which rules each of many verdicts rests on.

use std::collections::HashMap;

use super::{Found, Revealer, Segments};
use crate::{
    lease::{Answer, Facts},
    policy::{Archive, Compiled, Grounds, Sources},
    secret::Digest,
};

/// Receipts come in their order, so few policy sets are in use at a time.
const MAX_SETS: usize = 4;

pub(crate) struct RuleFinder {
    archive: Archive,
    sets: HashMap<Digest, Option<(Sources, Compiled)>>,
}

impl RuleFinder {
    pub(crate) fn new(segments: &Segments<'_>) -> Self {
        let archive = Archive::new(segments.folder(), segments.secret().clone());
        Self { archive, sets: HashMap::new() }
    }

    /// Asks the archived policy again, and returns each rule as `FILE:LINE`.
    pub(crate) fn of(&mut self, found: &Found, revealer: &mut Revealer<'_>) -> Option<Vec<String>> {
        let facts = found.member::<Facts>("facts").filter(|facts| facts.policy != Answer::None)?;
        let (hash, asked) = (found.member("policy")?, revealer.asked(found)?);
        if self.sets.len() >= MAX_SETS && !self.sets.contains_key(&hash) {
            self.sets.clear();
        }
        let load = || {
            let sources = self.archive.find(hash)?;
            Compiled::new(&sources, None).ok().map(|compiled| (sources, compiled))
        };
        let (sources, compiled) = self.sets.entry(hash).or_insert_with(load).as_ref()?;
        let discloses = facts.checkpoint.discloses();
        let rules = Grounds::of(compiled, sources, &asked.caller, &asked.access, discloses).rules;
        let places = rules.into_iter().map(|rule| match rule.line {
            Some(line) => format!("{}:{line}", rule.file),
            None => rule.file,
        });
        Some(Vec::from_iter(places)).filter(|places| !places.is_empty())
    }
}
