//! The ids of a tenant's latest receipts and calls. Outcomes and counts of repeats name no tenant, and
//! only these tell whose they are.

use std::collections::{HashSet, VecDeque};

use base64::prelude::*;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::clock::{self, UnixMs};

/// They travel with each page of an export, in half a MiB.
const MAX_IDS: usize = 24_000;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "Packed", into = "Packed")]
pub(super) struct Recent {
    /// The random half of each id, with the second in which it was made. The oldest is first.
    ids: VecDeque<(u64, u32)>,
    known: HashSet<u64>,
    /// The times of the first and the last id that was forgotten, in seconds.
    forgotten: Option<(u32, u32)>,
}

#[derive(Serialize, Deserialize)]
struct Packed(String, Option<(u32, u32)>);

impl Recent {
    pub(super) fn add(&mut self, id: Uuid) {
        if self.known.insert(key(id)) {
            self.ids.push_back((key(id), second(id)));
        }
        if self.ids.len() > MAX_IDS
            && let Some((key, second)) = self.ids.pop_front()
        {
            self.known.remove(&key);
            let (first, last) = self.forgotten.unwrap_or((second, second));
            self.forgotten = Some((first.min(second), last.max(second)));
        }
    }

    /// `None` if it may have been forgotten.
    pub(super) fn has(&self, id: Uuid) -> Option<bool> {
        let is_old =
            self.forgotten.is_some_and(|(first, last)| (first..=last).contains(&second(id)));
        let is_known = self.known.contains(&key(id));
        (is_known || !is_old).then_some(is_known)
    }
}

fn key(id: Uuid) -> u64 {
    id.as_u64_pair().1
}

fn second(id: Uuid) -> u32 {
    let time: UnixMs = clock::time_of(id);
    (time / 1000).try_into().unwrap_or(u32::MAX)
}

impl From<Recent> for Packed {
    fn from(Recent { ids, forgotten, .. }: Recent) -> Self {
        let bytes =
            |(key, second): (u64, u32)| key.to_be_bytes().into_iter().chain(second.to_be_bytes());
        Self(BASE64_STANDARD.encode(Vec::from_iter(ids.into_iter().flat_map(bytes))), forgotten)
    }
}

impl From<Packed> for Recent {
    fn from(Packed(text, forgotten): Packed) -> Self {
        let bytes = BASE64_STANDARD.decode(text).unwrap_or_default();
        let one = |&[ref key @ .., a, b, c, d]: &[u8; 12]| {
            (u64::from_be_bytes(*key), u32::from_be_bytes([a, b, c, d]))
        };
        let ids = VecDeque::from_iter(bytes.as_chunks().0.iter().map(one));
        Self { known: ids.iter().map(|(key, _)| *key).collect(), ids, forgotten }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_known_or_foreign_and_never_wrongly_either() {
        let id = |second: u64| {
            uuid::Builder::from_unix_timestamp_millis(1000 * second, &rand::random()).into_uuid()
        };
        let ids = Vec::from_iter((100..110 + MAX_IDS as u64).map(id));
        let mut recent = Recent::default();
        ids.iter().for_each(|id| recent.add(*id));
        let recent: Recent = serde_json::from_value(serde_json::json!(recent)).unwrap();
        assert!(ids[..10].iter().all(|id| recent.has(*id).is_none()));
        assert!(ids[10..].iter().all(|id| recent.has(*id) == Some(true)));
        assert_eq!([99, 109, 110].map(|at| recent.has(id(at))), [Some(false), None, Some(false)]);
    }
}
