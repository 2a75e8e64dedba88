//! Refusals, renewals and events that come again and again. The first gets a receipt, and the others
//! are counted until the next summary.

use std::collections::{HashMap, HashSet, hash_map::Entry};

use parking_lot::Mutex;
use uuid::Uuid;

use crate::{
    lease::{Event, Facts, Happening, Receipt, Step},
    secret::Digest,
};

/// These take 2 MiB. Past this many between two summaries, each gets a line of its own.
const MAX_KINDS: usize = 14_000;

/// The first receipt of each kind, and its repeats so far.
#[derive(Default)]
pub(super) struct Repeats(Mutex<HashMap<Likeness, (Uuid, u64)>>);

#[derive(PartialEq, Eq, Hash)]
enum Likeness {
    Decision {
        question: Digest,
        facts: Facts,
        step: Step,
        method: &'static str,
        task: Option<Uuid>,
        policy: Option<Digest>,
    },
    Redacted(Uuid),
    NothingToCancel(Uuid),
}

impl Repeats {
    /// Counts a repeat, and returns the id of the receipt that stands for it.
    pub(super) fn first_of(&self, receipt: &Receipt) -> Option<Uuid> {
        let likeness = Likeness::of(receipt)?;
        let mut kinds = self.0.lock();
        let has_room = kinds.len() < MAX_KINDS;
        match kinds.entry(likeness) {
            Entry::Occupied(first) => {
                let (id, count) = first.into_mut();
                *count += 1;
                Some(*id)
            }
            Entry::Vacant(place) => {
                has_room.then(|| place.insert((receipt.id(), 0)));
                None
            }
        }
    }

    /// A later repeat must not be given the id of a receipt that was never written.
    pub(super) fn forget(&self, lost: &HashSet<Uuid>) {
        self.0.lock().retain(|_, (id, _)| !lost.contains(id));
    }

    /// Takes the counts so far. Later repeats still get no line of their own.
    pub(super) fn counts(&self) -> Vec<Receipt> {
        let mut kinds = self.0.lock();
        let repeated = kinds.values_mut().filter(|(_, count)| *count > 0);
        repeated
            .map(|(of, count)| Receipt::Summary { of: *of, count: std::mem::take(count) })
            .collect()
    }

    /// Begins to count anew.
    pub(super) fn summaries(&self) -> impl Iterator<Item = Receipt> + use<> {
        let kinds = std::mem::take(&mut *self.0.lock());
        let repeated = kinds.into_values().filter(|(_, count)| *count > 0);
        repeated.map(|(of, count)| Receipt::Summary { of, count })
    }
}

impl Likeness {
    fn of(receipt: &Receipt) -> Option<Self> {
        match receipt {
            Receipt::Decision(own) if own.repeatable => Some(Self::Decision {
                question: own.question.digest,
                facts: own.facts,
                step: own.step,
                method: own.method,
                task: own.task,
                policy: own.policy,
            }),
            Receipt::Event(Event { what, about, operator: None, .. }) => match what {
                Happening::Redacted => Some(Self::Redacted(*about)),
                Happening::NothingToCancel => Some(Self::NothingToCancel(*about)),
                _ => None,
            },
            _ => None,
        }
    }
}
