//! The paths and URLs among a call's arguments: their resolved forms, and what else they reach.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use unicode_normalization::UnicodeNormalization;

use super::{
    arguments::resource,
    pointer::{Unreadable, find, spread},
};
use crate::{
    config::{ResourceRule, Source, ToolRule},
    fair::{Holder, Pool},
    lease::{Effect, Identity, MAX_PARENTS, PathFlaw, Resource},
    mcp::{Edits, Value, quote},
    target::{Entry, NamedPaths, Resolved, Resolver, Search},
    upstream::{Destination, Upstream},
};

/// So many requests look at the disk at once, since cancels need the same threads.
pub(crate) const AT_ONCE: usize = 16;
pub(crate) static TURNS: LazyLock<Arc<Pool>> = LazyLock::new(|| Pool::of_slots(AT_ONCE));

/// For whom a path is resolved, and at which server.
pub(crate) type Site<'a> = (&'a Upstream, &'a Destination, &'a Identity, Holder);

/// What is known of the rules that will decide.
pub(crate) struct Rules {
    pub(crate) named: Vec<Arc<NamedPaths>>,
    pub(crate) has_engine: bool,
}

pub(crate) enum Refused {
    Unreadable(Unreadable),
    Path(PathFlaw),
    /// It reaches the gateway's own files, which its caller is not told.
    OwnFiles,
}

/// A refusal, with the argument that it is about.
pub(crate) struct Unresolved {
    pub(crate) why: Refused,
    argument: String,
}

impl Refused {
    fn of(self, rule: &ResourceRule) -> Unresolved {
        let argument = if let Source::At(at) = &rule.source { at.0.join("/") } else { "".into() };
        Unresolved { why: self, argument }
    }
}

impl Unresolved {
    pub(crate) fn for_receipt(&self) -> String {
        let what = match self.why {
            Refused::Unreadable(_) => {
                "was no path or URL with one meaning inside the server's folders, or was past the \
                 limit of 10000 of them"
            }
            Refused::Path(PathFlaw::Spelling) => {
                "had a path that servers read in different ways: with a leading `~`, outer white \
                 space, control characters, `%` escapes or `\\`, or past the limit of 255 bytes a name \
                 or 4096 in all"
            }
            Refused::Path(PathFlaw::Size) => {
                "had a folder that could not be read, or was past the limit of 1,000,000 entries or of \
                 10000 resources"
            }
            Refused::OwnFiles => "reached the gateway's own files",
        };
        format!("The argument `{}` {what}.", self.argument)
    }
}

impl From<Unreadable> for Refused {
    fn from(why: Unreadable) -> Self {
        Self::Unreadable(why)
    }
}

#[derive(Default)]
pub(crate) struct Targets {
    /// They put the resolved forms into the call.
    pub(crate) edits: Option<Edits>,
    /// Each string that is replaced is here as it was and as it will be.
    pub(crate) texts: Vec<(String, String)>,
    /// The call reaches these besides the resources that it names.
    pub(crate) resources: Vec<Resource>,
}

impl Targets {
    pub(crate) async fn of(
        rule: &ToolRule,
        effect: Effect,
        site: Site<'_>,
        arguments: Option<Value<'_>>,
        Rules { named, has_engine }: &Rules,
    ) -> Result<Self, Unresolved> {
        let (mut targets, mut paths) = (Self::default(), Vec::new());
        for own in rule.resources.iter().filter(|own| own.resolve.is_some()) {
            let Source::At(pointer) = &own.source else { continue };
            let found = find(pointer, arguments).map_err(|why| Refused::from(why).of(own))?;
            let mut values: Vec<_> = found.into_iter().flatten().flat_map(spread).collect();
            values.retain(|value| !own.optional || value.raw() != r#""""#);
            let texts = values.iter().map(|value| Some(value.as_str()?.into())).collect();
            let resolved =
                resolve(*has_engine, own, site, texts).await.map_err(|why| why.of(own))?;
            for (value, resolved) in values.into_iter().zip(resolved) {
                targets.resources.extend(aliases(own, &resolved, named));
                let path = path_of(own, &resolved).cloned();
                let Resolved { form, also, entry, sent } = resolved;
                paths.extend(path.map(|path| Given { rule: own, path, entry, sent }));
                targets.resources.extend(also.into_iter().map(|id| resource(own, id)));
                if let Some(old) = value.as_str().filter(|old| *old != form) {
                    targets.edits.get_or_insert_default().replace(value, quote(&form));
                    targets.texts.push((old.into_owned(), form));
                }
            }
        }

        let moves = rule.moves && effect != Effect::Read;
        // With a source and a destination, a single file can change its name too.
        let renames = moves && paths.windows(2).any(|two| matches!(two, [a, b] if a.pairs_with(b)));
        let moves_folder = moves && paths.iter().any(|given| given.entry == Entry::Folder);
        let mut reaches = Vec::new();
        for given in &paths {
            let is_deep = given.rule.resolve.as_ref().is_some_and(|resolve| resolve.deep);
            let (deep, moved) = match given.entry {
                Entry::Folder => (moves || is_deep, moves),
                Entry::File => (false, renames),
                // It may be where the folder goes.
                Entry::Missing => (moves_folder, false),
                Entry::Unseen => (moves, renames),
            };
            if deep && site.0.own_files.overlap(Path::new(&given.path)).is_some() {
                return Err(Refused::OwnFiles.of(given.rule));
            }
            if deep || moved {
                reaches.push((
                    given,
                    Resource { deep, moved, ..resource(given.rule, given.path.clone()) },
                ));
            }
        }

        let mut searched = BTreeSet::new();
        let has_patterns = named.iter().any(|own| own.has_patterns());
        for (given, reach) in &reaches {
            let may_hold =
                given.entry == Entry::Folder || (given.entry == Entry::Unseen && renames);
            if has_patterns && reach.deep && may_hold {
                let others = if renames { &*paths } else { &[] };
                let found = targets.search(given, others, reach.moved, named, site.3).await;
                searched.extend(found.map_err(|why| why.of(given.rule))?);
            }
        }
        // Any other write may make files that are not there yet.
        let entries = Vec::from_iter(paths.iter().map(|given| given.entry));
        let is_known = effect == Effect::Read
            || (renames
                && matches!(
                    *entries,
                    [Entry::Folder, Entry::Missing] | [Entry::Missing, Entry::Folder]
                ));
        for (given, reach) in reaches {
            let others = other_names(&given.path, given.sent.as_deref(), reach.deep, named);
            let alias = |names| Resource {
                deep: reach.deep,
                moved: reach.moved,
                ..alias(given.rule, names)
            };
            targets.resources.extend(others.into_iter().map(alias));
            let searched = if is_known && entries.len() <= 2 {
                searched.iter().cloned().collect()
            } else {
                Default::default()
            };
            targets.resources.push(Resource { searched, ..reach });
        }
        Ok(targets)
    }

    /// Adds what policy's patterns match below a folder. Returns those that could match there.
    async fn search(
        &mut self,
        folder: &Given<'_>,
        others: &[Given<'_>],
        moved: bool,
        named: &[Arc<NamedPaths>],
        holder: Holder,
    ) -> Result<Vec<String>, Refused> {
        let others = others.iter().filter(|other| other.pairs_with(folder));
        let others = others.map(|other| (&*other.path, other.entry));
        let search = Search::new(&folder.path, folder.entry, others, folder.rule.lower);
        let sets = named.to_vec();
        let found = on_disk(holder, move || search.run(&sets))
            .await
            .flatten()
            .ok_or(Refused::Path(PathFlaw::Size))?;
        let sources = found.sources.into_iter().map(|path| (path, moved));
        for (path, moved) in sources.chain(found.destinations.into_iter().map(|path| (path, false)))
        {
            let others = other_names(&path, None, false, named).into_iter();
            self.resources
                .extend(others.map(|names| Resource { moved, ..alias(folder.rule, names) }));
            let own = resource(folder.rule, path);
            self.resources.extend(moved.then(|| Resource { moved, ..own.clone() }));
            self.resources.push(own);
        }
        if self.resources.len() > MAX_PARENTS {
            return Err(Refused::Path(PathFlaw::Size));
        }
        Ok(found.patterns)
    }
}

/// A path among the arguments.
struct Given<'a> {
    rule: &'a ResourceRule,
    path: String,
    entry: Entry,
    sent: Option<String>,
}

impl Given<'_> {
    /// Whether the two may be a source and its destination.
    fn pairs_with(&self, other: &Self) -> bool {
        !std::ptr::eq(self.rule, other.rule)
    }
}

/// Returns `None` for a URL that names no local file.
fn path_of<'a>(rule: &ResourceRule, resolved: &'a Resolved) -> Option<&'a String> {
    if rule.resolve.as_ref().is_some_and(|resolve| resolve.is_url) {
        resolved.also.iter().rfind(|id| id.starts_with('/'))
    } else {
        Some(&resolved.form)
    }
}

/// The other names by which policy may know a path.
pub(crate) fn aliases(
    rule: &ResourceRule,
    resolved: &Resolved,
    named: &[Arc<NamedPaths>],
) -> Vec<Resource> {
    let Resolved { also, sent, .. } = resolved;
    let Some(own) = path_of(rule, resolved) else { return Vec::new() };
    let beside = also.iter().filter(|id| id.starts_with('/') && !Path::new(id).starts_with(own));
    let beside = beside.flat_map(|path| other_names(path, None, false, named));
    let all = other_names(own, sent.as_deref(), false, named).into_iter().chain(beside);
    all.map(|names| alias(rule, names)).collect()
}

/// Returns each as the real path and its other name. With `deep`, it includes the names that links
/// give to what is below.
fn other_names(
    path: &str,
    sent: Option<&str>,
    deep: bool,
    named: &[Arc<NamedPaths>],
) -> BTreeSet<(String, String)> {
    let composed =
        [path].into_iter().chain(sent).filter(|own| !own.is_ascii()).map(|own| own.nfc().collect());
    let spellings = composed.chain(sent.map(String::from)).filter(|other| other != path);
    let linked = named.iter().flat_map(|own| own.through_links(path, deep));
    spellings.map(|other| (path.to_owned(), other)).chain(linked).collect()
}

fn alias(rule: &ResourceRule, (path, other): (String, String)) -> Resource {
    Resource { alias: resource(rule, other).id, ..resource(rule, path) }
}

async fn on_disk<T: Send + 'static>(
    holder: Holder,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let turn = TURNS.take(holder, 1).await;
    tokio::task::spawn_blocking(move || (work(), drop(turn)).0).await.ok()
}

/// It fails if any of `texts` has no one form at this site, or leads to a file of the gateway's own.
pub(crate) async fn resolve(
    has_engine: bool,
    rule: &ResourceRule,
    (upstream, destination, caller, holder): Site<'_>,
    texts: Option<Vec<String>>,
) -> Result<Vec<Resolved>, Refused> {
    let texts = texts.filter(|all| all.len() <= MAX_PARENTS);
    let (settings, texts) = rule.resolve.as_ref().zip(texts).ok_or(Unreadable::Bad)?;
    let (local, roots) = (settings.local.unwrap_or(upstream.is_stdio()), destination.roots.paths());
    let mut base = match &settings.base {
        Some(base) => Some(PathBuf::from(base.fill(caller).ok_or(Unreadable::Bad)?)),
        None => None,
    };
    if local {
        let own =
            base.or_else(|| roots.first().cloned()).map(|own| upstream.settings.folder.join(own));
        base = own.or_else(|| Some(upstream.settings.working_folder().into()));
    }
    let resolver = Resolver {
        is_url: settings.is_url,
        local,
        base,
        roots,
        deep: settings.deep,
        lists_all: has_engine,
        ..Resolver::default()
    };
    let own_files = upstream.own_files.clone();
    let all = move || {
        let mut count = 0;
        let one = |text: &String| {
            let Some(resolved) = resolver.resolve(text) else {
                return Err(if resolver.is_odd_path(text) {
                    Refused::Path(PathFlaw::Spelling)
                } else if resolver.is_spent() {
                    Refused::Path(PathFlaw::Size)
                } else {
                    Unreadable::Bad.into()
                });
            };
            count += resolved.also.len();
            let is_own = |name: &String| own_files.holds(Path::new(name));
            let is_own = is_own(&resolved.form) || resolved.also.iter().any(is_own);
            if is_own {
                Err(Refused::OwnFiles)
            } else if count > MAX_PARENTS {
                Err(Refused::Path(PathFlaw::Size))
            } else {
                Ok(resolved)
            }
        };
        texts.iter().map(one).collect()
    };
    if local { on_disk(holder, all).await.ok_or(Unreadable::Bad)? } else { all() }
}

/// What a caller is told of a path that could not be checked.
pub(crate) fn advice(flaw: PathFlaw) -> &'static str {
    match flaw {
        PathFlaw::Spelling => {
            "Denied, and not sent to the server: servers read this path in different ways. Write it \
             without a leading `~`, outer white space, control characters, `%` escapes or `\\`, and \
             with at most 255 bytes a name and 4096 in all. For a name that begins with `~`, give \
             its absolute path"
        }
        PathFlaw::Size => {
            "Denied, and not sent to the server: the gateway could not check all that is in this \
             folder. It checks up to 1,000,000 entries, or 10,000 folders for a policy engine, and \
             must be able to read each folder. Try again with a smaller folder"
        }
    }
}
