//! Leaving out the policies whose scope rules a request out, since Cedar evaluates all that it
//! is given. Such a policy is false before its conditions are read, so it can neither apply nor err.

use std::{collections::HashMap, sync::Arc};

use cedar_policy::{
    Entities, EntityUid, Policy, PolicySet, PrincipalConstraint, ResourceConstraint,
};
use moka::sync::Cache;

/// Up to this many, finding the slice costs as much as it saves.
const FEW: usize = 4;
/// The policies in all kept slices together.
const MAX_KEPT: u64 = 100_000;

/// What a policy's scope says that the principal and the resource must be, or be in.
type Scope = [Option<EntityUid>; 2];

pub(super) struct Sliced {
    pub(super) all: Arc<PolicySet>,
    policies: Vec<(Policy, Scope)>,
    /// They are indexed by the resource of their scope, or else by its principal.
    by_entity: HashMap<Option<EntityUid>, Vec<usize>>,
    slices: Cache<Vec<usize>, Arc<PolicySet>>,
}

impl Sliced {
    pub(super) fn new(all: PolicySet) -> Self {
        let policies: Vec<_> = all.policies().map(|own| (own.clone(), scope(own))).collect();
        let mut by_entity = HashMap::<_, Vec<_>>::new();
        for (at, (_, [principal, resource])) in policies.iter().enumerate() {
            by_entity.entry(resource.clone().or(principal.clone())).or_default().push(at);
        }
        let weight =
            |members: &Vec<usize>, _: &_| u32::try_from(members.len() + 1).unwrap_or(u32::MAX);
        let slices = Cache::builder().max_capacity(MAX_KEPT).weigher(weight).build();
        Self { all: all.into(), policies, by_entity, slices }
    }

    pub(super) fn that_may_apply(
        &self,
        principal_and_resource: [&EntityUid; 2],
        entities: &Entities,
    ) -> Option<Arc<PolicySet>> {
        if self.policies.len() <= FEW || self.by_entity.keys().all(Option::is_none) {
            return Some(self.all.clone());
        }
        let lines = principal_and_resource.map(|uid| {
            entities.ancestors(uid).into_iter().flatten().chain([uid]).collect::<Vec<_>>()
        });
        let keys = lines.iter().flatten().map(|uid| Some((*uid).clone())).chain([None]);
        let fits = |at: &usize| {
            let scope = self.policies.get(*at).into_iter().flat_map(|own| &own.1);
            scope
                .zip(&lines)
                .all(|(named, line)| named.as_ref().is_none_or(|uid| line.contains(&uid)))
        };
        let mut members: Vec<_> = keys
            .filter_map(|key| self.by_entity.get(&key))
            .flatten()
            .copied()
            .filter(fits)
            .collect();
        members.sort_unstable();
        members.dedup();
        self.slices.optionally_get_with_by_ref(&members, || {
            let policies = members.iter().filter_map(|at| self.policies.get(*at));
            PolicySet::from_policies(policies.map(|own| own.0.clone())).ok().map(Arc::new)
        })
    }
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
