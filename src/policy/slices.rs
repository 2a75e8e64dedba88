//! Leaving out the policies whose scope rules a request out, since Cedar evaluates all that it
//! is given. Such a policy is false before its conditions are read, so it can neither apply nor err.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use cedar_policy::{EntityUid, Policy, PolicySet, PrincipalConstraint, ResourceConstraint};
use moka::sync::Cache;

use super::entities::Described;

/// Up to this many, finding the slice costs as much as it saves.
const FEW: usize = 4;
const MAX_KEPT_BYTES: u64 = 4 << 20;
/// What a set takes for each policy, beside the policy's text.
const POLICY_BYTES: usize = 768;

/// What a policy's scope says that the principal and the resource must be, or be in.
type Scope = [Option<EntityUid>; 2];

pub(super) struct Sliced {
    pub(super) all: Arc<Slice>,
    policies: Vec<Indexed>,
    /// They are indexed by the resource of their scope, or else by its principal.
    by_resource: HashMap<EntityUid, Vec<usize>>,
    by_principal: HashMap<EntityUid, Vec<usize>>,
    unscoped: Vec<usize>,
    /// The marks are evaluated beside every slice.
    memberships_of_marks: BTreeSet<EntityUid>,
    slices: Cache<Vec<usize>, Arc<Slice>>,
}

pub(super) struct Slice {
    pub(super) policies: PolicySet,
    /// The groups and tenants that these policies or the marks name.
    pub(super) memberships: BTreeSet<EntityUid>,
    /// The memory that it takes beside the whole set.
    pub(super) copied_bytes: usize,
}

struct Indexed {
    policy: Policy,
    scope: Scope,
    memberships: Vec<EntityUid>,
    bytes: usize,
}

impl Sliced {
    pub(super) fn new(all: PolicySet, marks: &PolicySet) -> Self {
        let index = |policy: &Policy| Indexed {
            policy: policy.clone(),
            scope: scope(policy),
            memberships: memberships(policy),
            bytes: POLICY_BYTES + policy.to_string().len(),
        };
        let policies: Vec<_> = all.policies().map(index).collect();
        let (mut by_resource, mut by_principal, mut unscoped) =
            (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new(), Vec::new());
        for (at, own) in policies.iter().enumerate() {
            match &own.scope {
                [_, Some(resource)] => by_resource.entry(resource.clone()).or_default().push(at),
                [Some(principal), _] => by_principal.entry(principal.clone()).or_default().push(at),
                [None, None] => unscoped.push(at),
            }
        }
        let memberships_of_marks: BTreeSet<_> = marks.policies().flat_map(memberships).collect();
        let named = policies.iter().flat_map(|own| &own.memberships).chain(&memberships_of_marks);
        let all = Slice { policies: all, memberships: named.cloned().collect(), copied_bytes: 0 };
        let bytes = |_: &_, slice: &Arc<Slice>| slice.copied_bytes.try_into().unwrap_or(u32::MAX);
        let slices = Cache::builder().max_capacity(MAX_KEPT_BYTES).weigher(bytes).build();
        let all = all.into();
        Self { all, policies, by_resource, by_principal, unscoped, memberships_of_marks, slices }
    }

    /// The policies whose scope names no resource, and does not rule `user` out.
    pub(super) fn for_any_resource(&self, user: &Described) -> Vec<usize> {
        if self.is_whole() {
            return Vec::new();
        }
        indexed_for(&self.by_principal, user).chain(self.unscoped.iter().copied()).collect()
    }

    /// `general` is what [`Self::for_any_resource`] gave for `user`.
    pub(super) fn that_may_apply(
        &self,
        general: &[usize],
        user: &Described,
        resource: &Described,
    ) -> Option<Arc<Slice>> {
        if self.is_whole() {
            return Some(self.all.clone());
        }
        let fits = |at: &usize| match self.policies.get(*at).map(|own| &own.scope) {
            Some([Some(principal), _]) => user.is_in(principal),
            _ => true,
        };
        let mut members = general.to_vec();
        members.extend(indexed_for(&self.by_resource, resource).filter(fits));
        // A copy of nearly all would save no time.
        if members.len() > self.policies.len() / 8 * 7 + FEW {
            return Some(self.all.clone());
        }
        members.sort_unstable();
        members.dedup();
        self.slices.optionally_get_with_by_ref(&members, || self.copy(&members).map(Arc::new))
    }

    fn is_whole(&self) -> bool {
        self.policies.len() <= FEW || self.unscoped.len() == self.policies.len()
    }

    fn copy(&self, members: &[usize]) -> Option<Slice> {
        let members = || members.iter().filter_map(|at| self.policies.get(*at));
        let policies = PolicySet::from_policies(members().map(|own| own.policy.clone())).ok()?;
        let named = members().flat_map(|own| &own.memberships).chain(&self.memberships_of_marks);
        let memberships: BTreeSet<_> = named.cloned().collect();
        let copied_bytes = POLICY_BYTES
            + members().map(|own| own.bytes).sum::<usize>()
            + 2 * size_of::<EntityUid>() * memberships.len();
        Some(Slice { policies, memberships, copied_bytes })
    }
}

fn indexed_for<'a>(
    index: &'a HashMap<EntityUid, Vec<usize>>,
    entity: &'a Described,
) -> impl Iterator<Item = usize> + 'a {
    entity.ancestors.iter().chain([&entity.uid]).filter_map(|uid| index.get(uid)).flatten().copied()
}

/// The entities in `policy` that a user can be in.
fn memberships(policy: &Policy) -> Vec<EntityUid> {
    let mut named = policy.entity_literals();
    named.retain(|uid| matches!(uid.type_name().basename(), "Group" | "Tenant"));
    named
}

fn scope(policy: &Policy) -> Scope {
    use PrincipalConstraint as P;
    use ResourceConstraint as R;
    let principal = match policy.principal_constraint() {
        P::Eq(uid) | P::In(uid) | P::IsIn(_, uid) => Some(uid),
        P::Any | P::Is(_) => None,
    };
    let resource = match policy.resource_constraint() {
        R::Eq(uid) | R::In(uid) | R::IsIn(_, uid) => Some(uid),
        R::Any | R::Is(_) => None,
    };
    [principal, resource]
}
