//! A caller, prepared once for all the entities that Cedar is asked about.
//!
//! Cedar copies and walks an entity's ancestors whenever it is loaded. No attribute holds an entity,
//! so a policy can test the caller only for the groups and tenants that it names. Cedar is shown those.

use std::sync::Arc;

use cedar_policy::{Entities, EntityUid};

use super::{
    Compiled,
    entities::{Described, Failure},
    slices::{Slice, Sliced},
};
use crate::lease::Identity;

/// The most forms of the caller that are kept at once.
const MAX_FORMS: usize = 16;

pub(super) struct Principal<'a> {
    pub(super) compiled: &'a Compiled,
    pub(super) caller: &'a Identity,
    pub(super) user: Described,
    policies: &'a Sliced,
    /// The policies that may apply to the caller whatever the resource.
    general: Vec<usize>,
    /// The caller as Cedar has it, by the ancestors that it is shown.
    forms: Vec<(Vec<EntityUid>, Entities)>,
}

impl<'a> Principal<'a> {
    pub(super) fn new(compiled: &'a Compiled, caller: &'a Identity) -> Option<Self> {
        let (policies, _) = compiled.rules(caller.groups_unknown)?;
        let user = compiled.entities.user(caller);
        let general = policies.for_any_resource(&user);
        Some(Self { compiled, caller, user, policies, general, forms: Vec::new() })
    }

    /// Returns the policies that may apply to `resource`, and the entities that they can see.
    pub(super) fn inputs_for(
        &mut self,
        resource: Described,
    ) -> Result<(Arc<Slice>, Entities), Failure> {
        let slice = self.policies.that_may_apply(&self.general, &self.user, &resource);
        let slice = slice.ok_or("no slice")?;
        let shown = slice.memberships.iter().filter(|uid| self.user.ancestors.contains(uid));
        let user = self.form(shown.cloned().collect())?;
        Ok((slice, user.add_entities([resource.into_entity()?], None)?))
    }

    fn form(&mut self, shown: Vec<EntityUid>) -> Result<Entities, Failure> {
        if let Some((_, known)) = self.forms.iter().find(|(own, _)| *own == shown) {
            return Ok(known.clone());
        }
        let user = self.user.with_ancestors(shown.iter().cloned().collect()).into_entity()?;
        let form = Entities::from_entities([user], None)?;
        if self.forms.len() == MAX_FORMS {
            self.forms.clear();
        }
        self.forms.push((shown, form.clone()));
        Ok(form)
    }
}
