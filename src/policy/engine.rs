//! The policy set in force, and its replacement when the files change. While a change is unsure,
//! less is allowed and nothing new is denied, since a denial would cancel work.

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Weak},
    thread,
    time::Instant,
};

use arc_swap::ArcSwap;
use async_trait::async_trait;
use parking_lot::Mutex;

use super::{
    Archive, Edit, Loaded,
    loader::{Loader, SAVE_TIME, STILL_TIME, Set},
    reach::has_at_most,
    sources::{Stamp, Unloaded},
};
use crate::{
    client::BoxError,
    config::{FileError, Settings},
    fair::turns::Movable,
    lease::{Access, Answer, Caller, Policy, PolicyRevision, Question},
    target::NamedPaths,
};

/// A question with more parents than this is answered off the threads that serve requests.
const FEW_PARENTS: usize = 32;

pub(crate) struct Engine {
    current: ArcSwap<InForce>,
    /// Held through a reload, so that generations rise in order.
    following: Mutex<Following>,
}

struct Following {
    loader: Loader,
    /// How the files looked when they were last read.
    loaded: Option<Stamp>,
    watcher: Option<Box<dyn Fn(Edit) + Send>>,
    /// Why the files last failed to load, unless they have loaded since.
    problem: Option<String>,
}

#[derive(Clone)]
struct InForce {
    newest: Arc<Set>,
    /// The sets with a file that has since been emptied or removed, oldest first, and until when
    /// each must still allow too. That time may stand still while the files do not load.
    earlier: Vec<(Arc<Set>, Option<Instant>)>,
    /// The files have changed, and the disk keeps that change from coming into force.
    is_behind: bool,
    generation: u64,
}

impl Engine {
    /// Loads the policy and follows its files for as long as the engine lives.
    pub(crate) fn start(settings: &Settings, archive: Archive) -> Result<Arc<Self>, BoxError> {
        let loader = Loader::new(settings, Arc::new(archive));
        loader.await_empty_files();
        let (loaded, set) = loader.load();
        let current = ArcSwap::from_pointee(InForce::only(set.map_err(FileError::from)?, 0));
        let following = Following { loader, loaded, watcher: None, problem: None }.into();
        let engine = Arc::new(Self { current, following });
        let followed = Arc::downgrade(&engine);
        thread::Builder::new().name("policy".into()).spawn(move || follow(&followed))?;
        Ok(engine)
    }

    /// Shows `present` the set that is in force, and `watcher` what becomes of each later edit.
    pub(crate) fn watch(
        &self,
        present: impl FnOnce(Loaded),
        watcher: impl Fn(Edit) + Send + 'static,
    ) {
        let mut following = self.following.lock();
        present(Loaded(self.current.load().newest.clone()));
        following.watcher = Some(Box::new(watcher));
    }

    /// Takes the policy that `settings` name. Unless that fails, `first` runs just before it comes
    /// into force, and every lease ends.
    pub(crate) fn replace(
        &self,
        settings: &Settings,
        first: impl FnOnce(Loaded),
    ) -> Result<(), FileError> {
        let mut following = self.following.lock();
        let loader = Loader::new(settings, following.loader.archive.clone());
        let is_same_folder = loader.files == following.loader.files;
        if !is_same_folder {
            loader.await_empty_files();
        }
        let (loaded, set) = loader.load();
        let (set, current) = (set?, self.current.load());
        let next = if is_same_folder {
            current.followed_by(set)
        } else {
            InForce::only(set, current.generation + 1)
        };
        first(Loaded(next.newest.clone()));
        self.current.store(Arc::new(next));
        (following.loader, following.loaded, following.problem) = (loader, loaded, None);
        Ok(())
    }

    /// Takes up a change of the files, or the end of the wait for one.
    pub(super) fn catch_up(&self) {
        let mut following = self.following.lock();
        let current = self.current.load_full();
        let next = if current.is_behind || following.loader.stamp() != following.loaded {
            let (loaded, set) = following.loader.load();
            following.loaded = loaded;
            match set {
                Ok(set) => {
                    let next = current.followed_by(set);
                    following.tell(Edit::Taken(Loaded(next.newest.clone())));
                    next
                }
                Err(Unloaded::Disk(_)) if current.is_behind => return,
                Err(Unloaded::Disk(error)) => {
                    tracing::error!(
                        "a disk error is holding up a policy change, and calls get `retry` until \
                         it clears: {error}"
                    );
                    return self.current.store(
                        InForce { is_behind: true, ..current.held(&following.loader.present()) }
                            .into(),
                    );
                }
                Err(Unloaded::Invalid(error)) => {
                    if current.is_behind || !current.earlier.is_empty() {
                        self.current.store(current.held(&following.loader.present()).into());
                    }
                    following.tell(Edit::Refused(error.to_string()));
                    return tracing::error!("policy not reloaded, so the old one stays: {error}");
                }
            }
        } else if current.earlier.iter().any(|(_, until)| has_passed(*until)) {
            let mut next = InForce { generation: current.generation + 1, ..(*current).clone() };
            next.earlier.retain(|(_, until)| !has_passed(*until));
            next
        } else {
            return;
        };
        let (count, is_settled) = (next.newest.compiled.len(), next.earlier.is_empty());
        self.current.store(Arc::new(next));
        if is_settled {
            tracing::info!("policy reloaded ({count} policies); every lease has ended");
        } else {
            tracing::info!(
                "a policy file is empty or gone; for 5 s, a call must be allowed by both the old \
                 and the new policies"
            );
        }
    }
}

impl Following {
    /// Files that keep failing in the same way are told of once.
    fn tell(&mut self, edit: Edit) {
        let problem = if let Edit::Refused(problem) = &edit { Some(problem.clone()) } else { None };
        let is_repeat = problem.is_some() && problem == self.problem;
        self.problem = problem;
        if let Some(watcher) = self.watcher.as_ref().filter(|_| !is_repeat) {
            watcher(edit);
        }
    }
}

impl InForce {
    fn only(set: Set, generation: u64) -> Self {
        Self { newest: set.into(), earlier: Vec::new(), is_behind: false, generation }
    }

    fn followed_by(&self, set: Set) -> Self {
        let mut earlier = self.earlier.clone();
        earlier.push((self.newest.clone(), None));
        earlier.retain_mut(|(old, until)| {
            until.get_or_insert_with(|| Instant::now() + SAVE_TIME);
            !has_passed(*until) && old.files_beyond(&set).next().is_some()
        });
        Self { earlier, ..Self::only(set, self.generation + 1) }
    }

    /// Returns what stays in force while the files do not load. A file that is `present` again has
    /// not been removed.
    fn held(&self, present: &BTreeMap<String, String>) -> Self {
        let mut sets = self.earlier.clone();
        sets.push((self.newest.clone(), None));
        // A set that merely lacks such files of the one before it was only a step of the save.
        sets.dedup_by(|(later, _), (before, _)| {
            later.filled.iter().all(|(name, text)| before.filled.get(name) == Some(text))
                && before.files_beyond(later).all(|(name, _)| present.contains_key(name))
        });
        let newest = sets.pop().map_or_else(|| self.newest.clone(), |(set, _)| set);
        // A `forbid` may be on its way into the file that does not load. A lost `permit` is lost.
        for (set, until) in &mut sets {
            let must_wait = |(name, text): (&String, &String)| {
                name.is_empty()
                    || present.contains_key(name)
                    || ["forbid", "@approval"].iter().any(|word| text.contains(word))
            };
            if until.is_some() && set.files_beyond(&newest).any(must_wait) {
                *until = None;
            }
        }
        Self { newest, earlier: sets, is_behind: false, generation: self.generation + 1 }
    }

    fn sets(&self) -> impl Iterator<Item = &Arc<Set>> {
        self.earlier.iter().map(|(set, _)| set).chain([&self.newest])
    }

    /// Names the oldest set, since any answer that is given is that set's.
    fn revision(&self) -> PolicyRevision {
        let hash = self.sets().next().unwrap_or(&self.newest).archived.hash;
        PolicyRevision { hash, generation: self.generation }
    }

    /// The work leaves the threads that serve requests, and stops when this future is dropped.
    async fn answers_in_turns(
        self: Arc<Self>,
        caller: Arc<Caller>,
        accesses: Arc<[Access]>,
        disclose: bool,
    ) -> Vec<Answer> {
        let holder = caller.holder;
        let work = async move {
            let mut of_each_set = Vec::new();
            for set in Vec::from_iter(self.sets()) {
                let answers = set.compiled.answer_in_turns(&caller.identity, &accesses, disclose);
                of_each_set.push(answers.await);
            }
            each_agreed(&of_each_set, accesses.len())
        };
        Movable::new(holder, Box::pin(work)).await
    }
}

/// The oldest set's answer, or none if a later set allows less.
fn agreed(mut answers: impl Iterator<Item = Answer>) -> Answer {
    match answers.next() {
        Some(Answer::Deny) => Answer::Deny,
        Some(first) if answers.all(|later| later == first || later == Answer::Allow) => first,
        _ => Answer::None,
    }
}

/// Takes what each set answers to a number of questions.
fn each_agreed(of_each_set: &[Vec<Answer>], count: usize) -> Vec<Answer> {
    let of_one = |at| of_each_set.iter().map(move |own| own.get(at).copied());
    (0..count).map(|at| agreed(of_one(at).map(|own| own.unwrap_or(Answer::None)))).collect()
}

fn has_passed(time: Option<Instant>) -> bool {
    time.is_some_and(|time| time <= Instant::now())
}

fn follow(engine: &Weak<Engine>) {
    loop {
        thread::sleep(STILL_TIME);
        let Some(engine) = engine.upgrade() else { return };
        let round = || {
            engine.named_paths().iter().for_each(|paths| paths.follow_links());
            engine.catch_up();
        };
        if catch_unwind(AssertUnwindSafe(round)).is_err() {
            tracing::error!(
                "the policy files could not be read, and calls get `retry` until they are"
            );
            let _following = engine.following.lock();
            engine.current.rcu(|now| InForce { is_behind: true, ..InForce::clone(now) });
        }
    }
}

#[async_trait]
impl Policy for Engine {
    fn revision(&self) -> PolicyRevision {
        self.current.load().revision()
    }

    fn named_paths(&self) -> Vec<Arc<NamedPaths>> {
        self.current.load().sets().filter_map(|set| set.compiled.named_paths()).collect()
    }

    async fn ask(&self, question: &Question, disclose: bool) -> (Answer, PolicyRevision) {
        let (current, Question { caller, access, .. }) = (self.current.load_full(), question);
        let revision = current.revision();
        if current.is_behind {
            return (Answer::None, revision);
        }
        if current.sets().all(|set| has_at_most(&set.compiled, FEW_PARENTS, access)) {
            let ask = |set: &Arc<Set>| set.prepared.answer(&set.compiled, question, disclose);
            return (agreed(current.sets().map(ask)), revision);
        }
        let long = current.answers_in_turns(caller.clone(), [access.clone()].into(), disclose);
        (Box::pin(long).await.pop().unwrap_or(Answer::None), revision)
    }

    async fn ask_each(
        &self,
        caller: &Arc<Caller>,
        items: &Arc<[Access]>,
    ) -> (Vec<Answer>, PolicyRevision) {
        let current = self.current.load_full();
        let revision = current.revision();
        if current.is_behind {
            return (vec![Answer::None; items.len()], revision);
        }
        let is_short = |set: &Arc<Set>| {
            let parents = FEW_PARENTS / items.len().max(1);
            parents > 0 && items.iter().all(|item| has_at_most(&set.compiled, parents - 1, item))
        };
        if current.sets().all(is_short) {
            let ask = |set: &Arc<Set>| set.compiled.answer_each(&caller.identity, items, false);
            return (each_agreed(&Vec::from_iter(current.sets().map(ask)), items.len()), revision);
        }
        (current.answers_in_turns(caller.clone(), items.clone(), false).await, revision)
    }
}
