//! The keys by which a revocation or a signal finds what it is about, without a scan.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    hash::{BuildHasher, Hash, RandomState},
    sync::LazyLock,
};

use crate::{
    lease::{Access, Field, Identity, Member, Party, Resource, Subject},
    secret::Digest,
};

/// A hash, valid in this process. A collision adds a candidate, which is then matched in full.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Key(u64);

pub(in crate::lease) struct Index<T>(HashMap<Key, Items<T>>);

/// Most keys name one item, and a set for each would take several times the memory.
enum Items<T> {
    One(T),
    #[expect(clippy::box_collection, reason = "it keeps `One` small")]
    Many(Box<HashSet<T>>),
}

impl Key {
    pub(crate) fn owner(owner: Digest) -> Self {
        Self::new((0u8, owner))
    }

    pub(in crate::lease) fn member(member: Member, name: &str) -> Self {
        Self::new((1u8, member, name))
    }

    /// Every caller that `subject` matches has this one.
    pub(crate) fn of_subject(subject: &Subject) -> Option<Self> {
        subject.names().next().map(Self::field)
    }

    pub(in crate::lease) fn of_caller(identity: &Identity) -> impl Iterator<Item = Self> {
        let members = Member::ALL.into_iter().filter(|member| *member != Member::Group);
        let named = |member| identity.goes_by(member).map(move |name| Self::member(member, name));
        identity.names().map(Self::field).chain(members.flat_map(named))
    }

    pub(in crate::lease) fn of_access(access: &Access) -> impl Iterator<Item = Self> {
        let tool = access.tool().map(|tool| (Resource::TOOL, Some(tool)));
        let own = tool.into_iter().chain([(Resource::UPSTREAM, Some(&*access.upstream))]);
        own.chain(access.parents()).flat_map(|(c, id)| [Self::class(c), Self::resource(c, id)])
    }

    /// Every access that a change of `resource` can bear on has one of these.
    pub(in crate::lease) fn reaching(Resource { class, id, .. }: &Resource) -> Vec<Self> {
        match id {
            Some(id) => vec![Self::resource(class, Some(id)), Self::resource(class, None)],
            None => vec![Self::class(class)],
        }
    }

    pub(in crate::lease) fn of_party(party: Party, identity: &Identity) -> Self {
        Self::new((5u8, party.names(identity)))
    }

    fn field(name: (Field, &str)) -> Self {
        Self::new((2u8, name))
    }

    fn class(class: &str) -> Self {
        Self::new((3u8, class))
    }

    /// In any letter case, since a tool's table may have lowered the id.
    fn resource(class: &str, id: Option<&str>) -> Self {
        Self::new((4u8, class, id.map(str::to_lowercase)))
    }

    fn new(value: impl Hash) -> Self {
        static STATE: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self(STATE.hash_one(value))
    }
}

impl<T: Copy + Eq + Hash> Index<T> {
    pub(in crate::lease) fn insert(&mut self, keys: impl IntoIterator<Item = Key>, item: T) {
        for key in keys {
            match self.0.entry(key).or_insert(Items::One(item)) {
                Items::Many(items) => _ = items.insert(item),
                Items::One(own) if *own == item => {}
                items @ &mut Items::One(own) => *items = Items::Many(Box::new([own, item].into())),
            }
        }
    }

    pub(in crate::lease) fn remove(&mut self, keys: impl IntoIterator<Item = Key>, item: T) {
        for key in keys {
            let Entry::Occupied(mut entry) = self.0.entry(key) else { continue };
            let was_last = match entry.get_mut() {
                Items::One(own) => *own == item,
                Items::Many(items) => items.remove(&item) && items.is_empty(),
            };
            if was_last {
                entry.remove();
            }
        }
    }

    pub(in crate::lease) fn has(&self, key: Key) -> bool {
        self.0.contains_key(&key)
    }

    pub(in crate::lease) fn find(&self, keys: &[Key]) -> HashSet<T> {
        let mut found = HashSet::new();
        for items in keys.iter().filter_map(|key| self.0.get(key)) {
            match items {
                Items::One(item) => _ = found.insert(*item),
                Items::Many(items) => found.extend(items.iter()),
            }
        }
        found
    }
}

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
            #![proptest_config(crate::seeded())]

            #[test]
            fn it_finds_what_a_set_of_pairs_would(
                steps in prop::collection::vec((any::<bool>(), 0..3u64, 0..3u8), 0..40),
            ) {
                let (mut index, mut pairs) = (Index::default(), HashSet::new());
                for (adds, key, item) in steps {
                    if adds {
    (index.insert([Key(key)], item), pairs.insert((key, item)))
    } else {
    (index.remove([Key(key)], item), pairs.remove(&(key, item)))
    };
                    let items: HashSet<_> = pairs.iter().filter(|p| p.0 == key).map(|p| p.1).collect();
                    prop_assert_eq!(index.has(Key(key)), !items.is_empty());
                    prop_assert_eq!(index.find(&[Key(key)]), items);
                    let all: HashSet<_> = pairs.iter().map(|pair| pair.1).collect();
                    prop_assert_eq!(index.find(&[0, 1, 2].map(Key)), all);
                }
            }
        }
}
