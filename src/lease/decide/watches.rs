//! The running work that the watchdog decides again, in the order in which it is due.

mod agenda;

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use parking_lot::Mutex;
use serde_json::json;
use slab::Slab;
use tokio::{sync::Notify, time::Instant};
use uuid::Uuid;

use self::agenda::{Agenda, Tenant};
use crate::{
    lease::{Execution, History, Identity, Key, Party, Question, model::index::Index},
    secret::Digest,
};

pub(crate) struct Watches {
    state: Mutex<State>,
    /// Signals that a watch may be due sooner than any was.
    pub(crate) changed: Notify,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct WatchId([u8; 16]);

/// Work that one credential started with one question, and that one recheck therefore serves.
#[derive(Clone)]
pub(crate) struct Watched {
    pub(crate) id: WatchId,
    pub(crate) kind: WatchKind,
    pub(crate) origin: Arc<Question>,
    pub(crate) tasks: Vec<Uuid>,
    pub(crate) calls: Vec<Arc<Execution>>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum WatchKind {
    /// Live tasks and calls, which are decided from their owner's stored caller.
    Work,
    /// A standing stream, which is decided from its own credential.
    Stream,
    /// A wait for a sealed task's result, likewise.
    Wait,
}

/// When a watch is next looked at.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Due {
    /// The generation of the policy that last decided it, so that a reload makes it due without
    /// touching it. With `None`, the watch goes ahead of all that are merely due.
    pub(crate) generation: Option<u64>,
    pub(crate) at: Instant,
}

/// Keeps a call watched.
pub(crate) struct Watching<'a>(&'a Watches, WatchId, Arc<Execution>);

/// A watch's place in the slab. The index holds a dozen for each, and an id is four times as large.
type Slot = u32;

#[derive(Default)]
struct State {
    watches: Slab<Watch>,
    slots: HashMap<WatchId, Slot>,
    queue: Agenda,
    index: Index<Slot>,
    by_task: HashMap<Uuid, WatchId>,
    /// How many tasks each party has.
    task_counts: HashMap<Key, usize>,
    /// The histories of watches that are over, whose repeats are still to be put on record.
    ended: Vec<History>,
}

struct Watch {
    watched: Watched,
    /// This is `None` while the watch is being decided, as `history` is.
    due: Option<Due>,
    history: Option<History>,
    /// Something changed while it was being decided.
    again: bool,
}

impl Watches {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), changed: Notify::new() })
    }

    /// A new watch comes first, so that a revocation either finds it or is found by its recheck.
    pub(crate) fn add_task(&self, origin: Arc<Question>, task: Uuid, due: Due) {
        let id = id_of(&origin, WatchKind::Work);
        let mut state = self.state.lock();
        if let Entry::Vacant(place) = state.by_task.entry(task) {
            place.insert(id);
            parties(&origin)
                .into_iter()
                .for_each(|key| *state.task_counts.entry(key).or_default() += 1);
            state.join(id, WatchKind::Work, origin, due, |watched| watched.tasks.push(task));
        }
        self.changed.notify_one();
    }

    pub(crate) fn add_call(&self, call: &Arc<Execution>, kind: WatchKind) -> Watching<'_> {
        let origin = call.request.question.clone();
        let (id, join) = (id_of(&origin, kind), |w: &mut Watched| w.calls.push(call.clone()));
        self.state.lock().join(id, kind, origin, Due::first(), join);
        self.changed.notify_one();
        Watching(self, id, call.clone())
    }

    pub(crate) fn remove_task(&self, task: Uuid) {
        let mut state = self.state.lock();
        if let Some(id) = state.by_task.remove(&task) {
            let origin = state.watch(id).map(|watch| parties(&watch.watched.origin));
            for key in origin.into_iter().flatten() {
                let left = state.task_counts.remove(&key).unwrap_or_default().saturating_sub(1);
                state.task_counts.extend((left > 0).then_some((key, left)));
            }
            state.leave(id, |watched| watched.tasks.retain(|other| *other != task));
        }
    }

    pub(crate) fn tasks_of(&self, party: Party, identity: &Identity) -> usize {
        let key = Key::of_party(party, identity);
        self.state.lock().task_counts.get(&key).copied().unwrap_or_default()
    }

    pub(crate) fn find(&self, keys: &[Key]) -> Vec<WatchId> {
        let state = self.state.lock();
        let watch = |slot| state.watches.get(slot as usize);
        state.index.find(keys).into_iter().filter_map(watch).map(|watch| watch.watched.id).collect()
    }

    pub(crate) fn has(&self, key: Key) -> bool {
        self.state.lock().index.has(key)
    }

    pub(crate) fn get(&self, id: WatchId) -> Option<Watched> {
        self.state.lock().watch(id).map(|watch| watch.watched.clone())
    }

    pub(crate) fn of_task(&self, task: Uuid) -> Option<Watched> {
        let id = *self.state.lock().by_task.get(&task)?;
        self.get(id)
    }

    /// Puts these ahead of all that are merely due.
    pub(crate) fn urge(&self, ids: impl IntoIterator<Item = WatchId>) {
        ids.into_iter().for_each(|id| self.state.lock().advance(id, Due::first()));
        self.changed.notify_one();
    }

    /// Hands out the next watch that is due, until [`Self::put_back`]. Else says when one will be.
    pub(crate) fn take(&self, generation: u64) -> Result<(Watched, History), Option<Instant>> {
        let mut state = self.state.lock();
        let id = state.queue.take(generation)?;
        let watch = state.watch(id).ok_or_else(|| Some(Instant::now()))?;
        (watch.due, watch.again) = (None, false);
        Ok((watch.watched.clone(), watch.history.take().unwrap_or_default()))
    }

    pub(crate) fn put_back(&self, id: WatchId, history: History, due: Due) {
        let mut state = self.state.lock();
        match state.watch(id).filter(|watch| watch.due.is_none()) {
            Some(watch) => {
                let due = if watch.again { Due::first() } else { due };
                (watch.due, watch.history) = (Some(due), Some(history));
                let tenant = watch.watched.tenant();
                state.queue.insert(tenant, due, id);
                self.changed.notify_one();
            }
            None => state.ended.push(history),
        }
    }

    /// Makes due all that was handed out to a watchdog which has died since. They go behind what
    /// is due already, in case one of them was the cause.
    pub(crate) fn take_back(&self, generation: u64) {
        let State { watches, queue, .. } = &mut *self.state.lock();
        let due = Due { generation: Some(generation), at: Instant::now() };
        for (_, watch) in watches.iter_mut().filter(|(_, watch)| watch.due.is_none()) {
            queue.insert(watch.watched.tenant(), *watch.due.insert(due), watch.watched.id);
        }
    }

    /// The histories of the watches that are over or, with `all`, of every one.
    pub(crate) fn take_histories(&self, all: bool) -> Vec<History> {
        let mut state = self.state.lock();
        let mut histories = std::mem::take(&mut state.ended);
        if all {
            histories
                .extend(state.watches.iter_mut().filter_map(|(_, watch)| watch.history.take()));
        }
        histories
    }
}

impl State {
    fn watch(&mut self, id: WatchId) -> Option<&mut Watch> {
        self.watches.get_mut(*self.slots.get(&id)? as usize)
    }

    fn join(
        &mut self,
        id: WatchId,
        kind: WatchKind,
        origin: Arc<Question>,
        due: Due,
        join: impl FnOnce(&mut Watched),
    ) {
        if let Entry::Vacant(place) = self.slots.entry(id) {
            // Memory runs out long before the slots do.
            let slot = *place.insert(self.watches.vacant_key() as Slot);
            self.index.insert(keys(&origin), slot);
            let (tasks, calls) = (Vec::with_capacity(1), Vec::new());
            let watched = Watched { id, kind, origin, tasks, calls };
            self.queue.insert(watched.tenant(), due, id);
            self.watches.insert(Watch { watched, due: Some(due), history: None, again: false });
        }
        if let Some(watch) = self.watch(id) {
            join(&mut watch.watched);
        }
        self.advance(id, due);
    }

    fn advance(&mut self, id: WatchId, to: Due) {
        let Some(watch) = self.watch(id) else { return };
        match watch.due {
            Some(due) if to < due => {
                watch.due = Some(to);
                let tenant = watch.watched.tenant();
                self.queue.remove(tenant, due, id);
                self.queue.insert(tenant, to, id);
            }
            Some(_) => {}
            None => watch.again = true,
        }
    }

    fn leave(&mut self, id: WatchId, leave: impl FnOnce(&mut Watched)) {
        let Some(Watch { watched, .. }) = self.watch(id) else { return };
        leave(watched);
        if watched.tasks.is_empty()
            && watched.calls.is_empty()
            && let Some(slot) = self.slots.remove(&id)
            && let Some(watch) = self.watches.try_remove(slot as usize)
        {
            self.index.remove(keys(&watch.watched.origin), slot);
            if let Some(due) = watch.due {
                self.queue.remove(watch.watched.tenant(), due, id);
            }
            self.ended.extend(watch.history);
        }
    }
}

impl Watched {
    fn tenant(&self) -> Tenant {
        Uuid::from_bytes(self.origin.caller.holder.tenant.0).as_u64_pair().0
    }
}

impl Due {
    pub(crate) fn first() -> Self {
        Self { generation: None, at: Instant::now() }
    }
}

impl Drop for Watching<'_> {
    fn drop(&mut self) {
        let Self(watches, id, call) = self;
        watches.state.lock().leave(*id, |w| w.calls.retain(|other| !Arc::ptr_eq(other, call)));
    }
}

/// With all that tells two tokens apart, since a signal may end one of them alone.
fn id_of(origin: &Question, kind: WatchKind) -> WatchId {
    let identity = &origin.caller.identity;
    let token = (identity.issued_at, identity.expires_at, &identity.aliases);
    WatchId(Digest::unkeyed(&json!([origin.digest, token, kind as u8])).0)
}

fn keys(origin: &Question) -> impl Iterator<Item = Key> {
    let caller = Key::of_caller(&origin.caller.identity).chain([Key::owner(origin.caller.owner)]);
    caller.chain(Key::of_access(&origin.access))
}

fn parties(origin: &Question) -> [Key; 2] {
    [Party::Principal, Party::Tenant].map(|party| Key::of_party(party, &origin.caller.identity))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        lease::{Access, Bind, Caller, Target},
        secret::Secret,
    };

    #[test]
    fn a_watch_that_was_never_put_back_is_due_again_once_it_is_taken_back() {
        let (secret, watches) = (Secret::new("secret").unwrap(), Watches::new());
        let bind = Bind { session: false, connection: false };
        let caller = Arc::new(Caller::new(Identity::default(), bind, &secret));
        let origin = Question::new(caller, Access::read(&"docs".into(), Target::Upstream), &secret);
        watches.add_task(origin, Uuid::nil(), Due::first());
        let is_taken = || watches.take(0).is_ok();
        assert_eq!([is_taken(), is_taken()], [true, false]);
        watches.take_back(0);
        assert_eq!([is_taken(), is_taken()], [true, false]);
    }
}
