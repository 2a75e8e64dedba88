//! The one way from policy files to a set that can come into force.

use std::{
    collections::BTreeMap,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use super::{
    Archive, Compiled, Sources,
    archive::Archived,
    prepared::Prepared,
    sources::{Stamp, Unloaded},
    vocabulary::Vocabulary,
};
use crate::config::{FileError, PolicyFiles, PolicyLinks, Settings};

/// Files must stay the same for this long before they count. An editor that is halfway through
/// saving would otherwise take a `forbid` away for a moment.
pub(super) const STILL_TIME: Duration = Duration::from_millis(150);
/// How long an empty or missing file may still be on its way back.
pub(super) const SAVE_TIME: Duration = Duration::from_secs(5);

pub(super) struct Loader {
    pub(super) files: Option<PolicyFiles>,
    vocabulary: Vocabulary,
    links: PolicyLinks,
    pub(super) archive: Arc<Archive>,
}

/// A policy set that has been compiled and archived.
pub(super) struct Set {
    pub(super) compiled: Compiled,
    pub(super) prepared: Prepared,
    pub(super) archived: Archived,
    /// The files that had anything in them.
    pub(super) filled: BTreeMap<String, String>,
    /// The other files, which had comments at most.
    pub(super) without_rules: BTreeMap<String, String>,
}

impl Set {
    /// Returns this set's files that `later` lacks, with their texts.
    pub(super) fn files_beyond(&self, later: &Self) -> impl Iterator<Item = (&String, &String)> {
        self.filled.iter().filter(|(name, _)| !later.filled.contains_key(*name))
    }
}

impl Loader {
    pub(super) fn new(settings: &Settings, archive: Arc<Archive>) -> Self {
        Self {
            files: settings.policy.files.clone(),
            vocabulary: Vocabulary::of(settings),
            links: PolicyLinks::of(settings),
            archive,
        }
    }

    pub(super) fn stamp(&self) -> Option<Stamp> {
        self.files.as_ref().map(Sources::stamp)
    }

    /// The files that have anything in them now, whether or not they load.
    pub(super) fn present(&self) -> BTreeMap<String, String> {
        let sources = Sources::try_read(self.files.as_ref(), &self.vocabulary);
        sources.map(|own| own.filled()).unwrap_or_default()
    }

    /// Waits until the files are still. Returns how they looked, with what came of them.
    pub(super) fn load(&self) -> (Option<Stamp>, Result<Set, Unloaded>) {
        let began = Instant::now();
        loop {
            let stamp = self.stamp();
            let sources = Sources::try_read(self.files.as_ref(), &self.vocabulary);
            let Some(files) = &self.files else {
                return (stamp, sources.and_then(|own| self.set(&own)));
            };
            thread::sleep(STILL_TIME.saturating_sub(Sources::still_for(files)));
            if self.stamp() == stamp {
                return (stamp, sources.and_then(|sources| self.set(&sources)));
            }
            if began.elapsed() > SAVE_TIME {
                let problem = "the policy files keep changing; try again once they are saved";
                return (None, Err(Unloaded::Invalid(FileError::new(&files.dir, problem))));
            }
        }
    }

    /// At a start there is no earlier set to stand in for a file that is being saved.
    pub(super) fn await_empty_files(&self) {
        let began = Instant::now();
        while began.elapsed() < SAVE_TIME
            && self.files.as_ref().is_some_and(|own| Sources::has_empty_file(own, SAVE_TIME))
        {
            thread::sleep(STILL_TIME);
        }
    }

    fn set(&self, sources: &Sources) -> Result<Set, Unloaded> {
        self.links.check().map_err(Unloaded::Invalid)?;
        let compiled = Compiled::checked(sources, self.files.as_ref(), Some(&self.vocabulary));
        let compiled = compiled.map_err(Unloaded::Invalid)?;
        // Archived first, so that no receipt names a policy that cannot be found.
        let archived = self.archive.keep(sources).map_err(Unloaded::Disk)?;
        for warning in &compiled.warnings {
            tracing::warn!("{warning}");
        }
        let filled = sources.filled();
        let others = sources.policies.iter().filter(|(name, _)| !filled.contains_key(*name));
        let without_rules = others.map(|(name, text)| (name.clone(), text.clone())).collect();
        Ok(Set { compiled, prepared: Prepared::new(), archived, filled, without_rules })
    }
}
