//! The paths and patterns that a policy set names, and where its links lead now.

use std::{
    collections::BTreeSet,
    path::Path,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, RwLock};
use wildmatch::WildMatchPattern;

use super::{Resolver, path::real_path};

/// Stands for `*` in a pattern, and so for any text in an id. No path has it.
pub(crate) const ANY: char = '\u{1}';

pub(crate) type Pattern = WildMatchPattern<ANY, '\u{2}'>;

/// Following links takes at most one part in this many of a core, however many paths there are.
const REST: u32 = 50;
const MAX_REST: Duration = Duration::from_secs(10);

pub(crate) struct NamedPaths {
    pub(super) rules: Vec<PatternRule>,
    /// The ids of all entities, without a final slash.
    pub(super) entities: BTreeSet<String>,
    /// The local paths that are named, and the folders above them.
    steps: BTreeSet<String>,
    /// Those of `steps` that lead elsewhere, each with its real path.
    pub(super) links: RwLock<Vec<(String, String)>>,
    next_look: Mutex<Instant>,
}

/// All by which a rule that has a pattern can tell two paths apart.
#[derive(Clone, Default)]
pub(crate) struct PatternRule {
    pub(crate) patterns: Vec<String>,
    /// The names have no final slash.
    pub(crate) names: BTreeSet<String>,
    /// It tests for a parent that the entities file gives.
    pub(crate) reads_parents: bool,
}

impl NamedPaths {
    /// With `is_local`, this blocks.
    pub(crate) fn new<'a>(
        rules: Vec<PatternRule>,
        entities: impl Iterator<Item = &'a String>,
        ids: impl Iterator<Item = &'a String>,
        is_local: bool,
    ) -> Self {
        let entities = BTreeSet::from_iter(entities.map(|id| id.trim_end_matches('/').to_owned()));
        let named =
            entities.iter().map(String::as_str).chain(Vec::from_iter(ids.map(String::as_str)));
        let paths = named.filter(|id| is_local && id.starts_with('/')).map(Path::new);
        let steps = paths.flat_map(Path::ancestors).flat_map(Path::to_str);
        let steps = steps.filter(|step| !step.contains(ANY)).map(String::from).collect();
        let next_look = Instant::now().into();
        let named = Self { rules, entities, steps, links: RwLock::default(), next_look };
        named.follow_links();
        named
    }

    pub(crate) fn has_patterns(&self) -> bool {
        !self.rules.is_empty()
    }

    /// Looks at the disk again, unless it has just done so. This blocks.
    pub(crate) fn follow_links(&self) {
        let (began, mut next_look) = (Instant::now(), self.next_look.lock());
        if began < *next_look {
            return;
        }
        let link = |step: &String| {
            let real = real_path(&Resolver::default(), Path::new(step))?;
            Some((step.clone(), real.to_str().filter(|real| real != step)?.to_owned()))
        };
        // A name with accents may be stored in another of its spellings.
        let steps = self.steps.iter().filter(|own| !own.is_ascii() || Path::new(own).is_symlink());
        let links = steps.filter_map(link).collect();
        *self.links.write() = links;
        *next_look = began + (began.elapsed() * REST).min(MAX_REST);
    }

    /// `path` with each name that a link gives it. With `deep`, each link's target below it too.
    pub(crate) fn through_links(&self, path: &str, deep: bool) -> Vec<(String, String)> {
        let other = |(link, real): &(String, String)| match Path::new(path).strip_prefix(real) {
            Ok(rest) if rest.as_os_str().is_empty() => Some((path.into(), link.clone())),
            Ok(rest) => Some((path.into(), inside(link, rest.to_str()?))),
            Err(_) => {
                (deep && Path::new(real).starts_with(path)).then(|| (real.clone(), link.clone()))
            }
        };
        self.links.read().iter().filter_map(other).collect()
    }
}

/// The path of `rest` in `folder`.
pub(crate) fn inside(folder: &str, rest: &str) -> String {
    match folder {
        "." | "" => rest.into(),
        _ => format!("{}/{rest}", folder.trim_end_matches('/')),
    }
}
