//! A queue that serves tenants in turn, and within each tenant its principals.

use std::collections::{HashMap, VecDeque};

use super::Holder;
use crate::secret::Digest;

pub(super) struct Rota<T>(Ring<Ring<VecDeque<T>>>);

/// Only a key with something that waits is in it.
struct Ring<T> {
    order: VecDeque<Digest>,
    waiting: HashMap<Digest, T>,
}

impl<T> Rota<T> {
    pub(super) fn push(&mut self, holder: Holder, item: T) {
        self.0.entry(holder.tenant).entry(holder.principal).push_back(item);
    }

    /// It goes ahead of its own principal's other items, and of nobody else's.
    pub(super) fn push_first(&mut self, holder: Holder, item: T) {
        self.0.entry(holder.tenant).entry(holder.principal).push_front(item);
    }

    pub(super) fn holders(&self) -> impl Iterator<Item = Holder> {
        self.0.waiting.iter().flat_map(|(&tenant, principals)| {
            principals.order.iter().map(move |&principal| Holder { tenant, principal })
        })
    }

    /// Takes the first item that `may_go`, of those that are their principal's oldest.
    pub(super) fn pop(&mut self, may_go: impl Fn(Holder, &T) -> bool) -> Option<(Holder, T)> {
        self.0.serve(|tenant, principals| {
            let served = principals.serve(|principal, own| {
                let holder = Holder { tenant, principal };
                let item = own.pop_front_if(|item| may_go(holder, item))?;
                Some(((holder, item), own.is_empty()))
            });
            Some((served?, principals.order.is_empty()))
        })
    }
}

impl<T: Default> Ring<T> {
    fn entry(&mut self, key: Digest) -> &mut T {
        self.waiting.entry(key).or_insert_with(|| {
            self.order.push_back(key);
            T::default()
        })
    }

    /// The first key from which `take` gets something goes last, or leaves if nothing is left.
    fn serve<I>(&mut self, take: impl Fn(Digest, &mut T) -> Option<(I, bool)>) -> Option<I> {
        let mut keys = self.order.iter().enumerate();
        let (at, (item, is_empty)) =
            keys.find_map(|(at, key)| Some((at, take(*key, self.waiting.get_mut(key)?)?)))?;
        let key = self.order.remove(at)?;
        if is_empty {
            self.waiting.remove(&key);
        } else {
            self.order.push_back(key);
        }
        Some(item)
    }
}

impl<T> Default for Rota<T> {
    fn default() -> Self {
        Self(Ring::default())
    }
}

impl<T> Default for Ring<T> {
    fn default() -> Self {
        Self { order: VecDeque::new(), waiting: HashMap::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tenants_take_turns_however_many_principals_and_items_they_have() {
        let mut rota = Rota::default();
        for (tenant, principal, item) in
            [(1, 1, 'a'), (1, 1, 'b'), (1, 1, 'c'), (1, 2, 'd'), (2, 1, 'x'), (2, 1, 'y')]
        {
            rota.push(Holder::numbered(tenant, principal), item);
        }
        rota.push_first(Holder::numbered(2, 1), 'w');
        let served = String::from_iter(std::iter::from_fn(|| Some(rota.pop(|_, _| true)?.1)));
        assert_eq!(served, "awdxbyc");
        assert!(rota.0.waiting.is_empty());
    }

    #[test]
    fn a_tenant_that_may_not_go_keeps_its_place() {
        let (mut rota, first) = (Rota::default(), Holder::numbered(1, 1));
        rota.push(first, 'a');
        rota.push(Holder::numbered(2, 1), 'x');
        rota.push(Holder::numbered(2, 1), 'y');
        assert_eq!(rota.pop(|holder, _| holder != first).unwrap().1, 'x');
        assert_eq!(rota.pop(|_, _| true).unwrap().1, 'a');
    }
}
