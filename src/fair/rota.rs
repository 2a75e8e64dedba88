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

    /// The oldest item of the next principal of the next tenant that `may_go`.
    pub(super) fn pop(&mut self, may_go: impl Fn(&Digest) -> bool) -> Option<(Digest, T)> {
        self.0.serve(may_go, |principals| {
            let item = principals.serve(|_| true, |own| (own.pop_front(), own.is_empty()));
            (item.map(|(_, item)| item), principals.order.is_empty())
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

    /// `take` also says whether it has left nothing.
    fn serve<I>(
        &mut self,
        may_go: impl Fn(&Digest) -> bool,
        take: impl FnOnce(&mut T) -> (Option<I>, bool),
    ) -> Option<(Digest, I)> {
        let key = self.order.remove(self.order.iter().position(may_go)?)?;
        let (item, is_empty) = take(self.waiting.get_mut(&key)?);
        if is_empty {
            self.waiting.remove(&key);
        } else {
            self.order.push_back(key);
        }
        Some((key, item?))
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
        let served = String::from_iter(std::iter::from_fn(|| Some(rota.pop(|_| true)?.1)));
        assert_eq!(served, "axdybc");
        assert!(rota.0.waiting.is_empty());
    }

    #[test]
    fn a_tenant_that_may_not_go_keeps_its_place() {
        let (mut rota, first) = (Rota::default(), Holder::numbered(1, 1));
        rota.push(first, 'a');
        rota.push(Holder::numbered(2, 1), 'x');
        rota.push(Holder::numbered(2, 1), 'y');
        assert_eq!(rota.pop(|tenant| *tenant != first.tenant).unwrap().1, 'x');
        assert_eq!(rota.pop(|_| true).unwrap().1, 'a');
    }
}
