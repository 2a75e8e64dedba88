//! Finding what policy's patterns match below a folder: one path for each way in which they do.

use std::{
    collections::{BTreeSet, HashSet},
    path::Path,
    sync::Arc,
};

use unicode_normalization::UnicodeNormalization;
use walkdir::WalkDir;

use super::{ANY, Entry, NamedPaths, Pattern, PatternRule, inside, path::MAX_ENTRIES};

pub(crate) struct Search {
    folder: String,
    is_local: bool,
    /// The names that a move may give the folder.
    homes: Vec<String>,
    lower: bool,
}

#[derive(Default)]
pub(crate) struct Found {
    pub(crate) sources: BTreeSet<String>,
    pub(crate) destinations: BTreeSet<String>,
    /// The patterns that could match.
    pub(crate) patterns: Vec<String>,
}

/// A rule with a pattern that could match below the folder, under one of its names.
struct Candidate<'a> {
    set: &'a NamedPaths,
    rule: &'a PatternRule,
    patterns: Vec<(String, Pattern)>,
}

/// All that a rule sees of a path.
#[derive(Clone, PartialEq, Eq, Hash)]
struct View<'a> {
    matches: Vec<bool>,
    within: Vec<&'a String>,
}

impl Search {
    /// `others` are the paths to which a move may take `folder`.
    pub(crate) fn new<'a>(
        folder: &str,
        entry: Entry,
        others: impl Iterator<Item = (&'a str, Entry)>,
        lower: bool,
    ) -> Self {
        let name = Path::new(folder).file_name().and_then(|name| name.to_str());
        let homes = others.flat_map(|(other, entry)| {
            let name = if matches!(entry, Entry::Folder | Entry::Unseen) { name } else { None };
            name.map(|name| inside(other, name)).into_iter().chain([other.into()])
        });
        Self {
            folder: folder.into(),
            is_local: entry == Entry::Folder,
            homes: homes.collect(),
            lower,
        }
    }

    /// `None` if the folder cannot be read or holds too much. This blocks.
    pub(crate) fn run(&self, sets: &[Arc<NamedPaths>]) -> Option<Found> {
        let all =
            sets.iter().flat_map(|set| set.rules.iter().map(move |rule| Candidate::new(set, rule)));
        let starts =
            Vec::from_iter(self.homes.iter().chain([&self.folder]).map(|own| self.id(own, "")));
        let mut candidates = Vec::from_iter(all);
        candidates.retain(|own| starts.iter().any(|start| own.endings(start).next().is_some()));
        let patterns = candidates.iter().flat_map(|own| own.rule.patterns.clone()).collect();
        let mut found = Found { patterns, ..Found::default() };
        if !self.is_local {
            self.suppose(&candidates, &mut found);
        } else if !candidates.is_empty() {
            self.walk(&candidates, &mut found)?;
        }
        Some(found)
    }

    fn walk(&self, candidates: &[Candidate<'_>], found: &mut Found) -> Option<()> {
        let views = |id: &str| Vec::from_iter(candidates.iter().map(|own| own.view(id)));
        let (mut seen, mut left) = (HashSet::new(), MAX_ENTRIES);
        for entry in WalkDir::new(&self.folder).min_depth(1) {
            left = left.checked_sub(self.homes.len().max(1))?;
            let path = entry.ok()?.into_path();
            let rest = path.strip_prefix(&self.folder).ok()?.to_string_lossy();
            let source = self.id(&self.folder, &rest);
            let here = views(&source);
            for destination in self.homes.iter().map(|home| self.id(home, &rest)) {
                let there = views(&destination);
                let changes = here.iter().zip(&there).any(|(here, there)| here.changes_to(there));
                if changes && seen.insert((here.clone(), there)) {
                    found.sources.insert(source.clone());
                    found.destinations.insert(destination);
                }
            }
            if self.homes.is_empty() && seen.insert((here, Vec::new())) {
                found.sources.insert(source);
            }
        }
        Some(())
    }

    /// A remote folder may hold anything.
    fn suppose(&self, candidates: &[Candidate<'_>], found: &mut Found) {
        for own in candidates {
            for rest in own.endings(&self.id(&self.folder, "")) {
                let source = self.id(&self.folder, &rest);
                for destination in self.homes.iter().map(|home| self.id(home, &rest)) {
                    if own.view(&source).changes_to(&own.view(&destination)) {
                        found.sources.insert(source.clone());
                        found.destinations.insert(destination);
                    }
                }
            }
        }
    }

    fn id(&self, folder: &str, rest: &str) -> String {
        let path = inside(folder, rest);
        let path = if path.is_ascii() { path } else { path.nfc().collect() };
        if self.lower { path.to_lowercase() } else { path }
    }
}

impl<'a> Candidate<'a> {
    fn new(set: &'a NamedPaths, rule: &'a PatternRule) -> Self {
        let mut patterns = rule.patterns.clone();
        for (link, real) in set.links.read().iter() {
            let rests =
                rule.patterns.iter().filter_map(|own| own.strip_prefix(link)?.strip_prefix('/'));
            patterns.extend(rests.map(|rest| inside(real, rest)));
        }
        let patterns = patterns.into_iter().map(|own| (own.clone(), Pattern::new(&own))).collect();
        Self { set, rule, patterns }
    }

    /// An example for each way in which a path that begins with `start` can go on to match.
    fn endings(&self, start: &str) -> impl Iterator<Item = String> {
        self.patterns.iter().flat_map(move |(pattern, _)| {
            let cuts = pattern.match_indices(['/', ANY]).map(|(at, _)| at + 1).chain([0]);
            cuts.filter_map(move |at| {
                let (head, rest) = pattern.split_at_checked(at)?;
                let open = if head.ends_with(ANY) { "*" } else { "" };
                Pattern::new(head).matches(start).then(|| open.to_owned() + &rest.replace(ANY, "*"))
            })
        })
    }

    fn view(&self, id: &str) -> View<'a> {
        let line = || Path::new(id).ancestors().flat_map(Path::to_str);
        let filed = if self.rule.reads_parents {
            line().find_map(|own| self.set.entities.get(own))
        } else {
            None
        };
        View {
            matches: self.patterns.iter().map(|(_, own)| own.matches(id)).collect(),
            within: line().filter_map(|own| self.rule.names.get(own)).chain(filed).collect(),
        }
    }
}

impl View<'_> {
    /// Whether a move changes what the rule says of a path that one of its patterns matches.
    fn changes_to(&self, other: &Self) -> bool {
        self != other && self.matches.iter().chain(&other.matches).any(|own| *own)
    }
}
