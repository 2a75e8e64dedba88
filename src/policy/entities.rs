//! The entities of a question, with what the entities file says of each.
//!
//! Values are built with the typed constructors, never from JSON, where a caller's text could
//! turn into an entity reference.

use std::{collections::HashSet, path::Path};

use cedar_policy::{
    Entities, Entity, EntityId, EntityTypeName, EntityUid, EvalResult,
    RestrictedExpression as Expression,
};

use crate::lease::Identity;

pub(super) type Failure = Box<dyn std::error::Error + Send + Sync>;

pub(super) struct EntityMaker {
    pub(super) kinds: Kinds,
    filed: Entities,
}

/// The entity types, parsed once.
pub(super) struct Kinds {
    pub(super) action: EntityTypeName,
    user: EntityTypeName,
    group: EntityTypeName,
    tenant: EntityTypeName,
    pub(super) upstream: EntityTypeName,
    pub(super) tool: EntityTypeName,
    pub(super) prompt: EntityTypeName,
    pub(super) class: EntityTypeName,
    resource: EntityTypeName,
}

/// An entity before Cedar has it, since Cedar's own does not show its ancestors.
pub(super) struct Described {
    pub(super) uid: EntityUid,
    pub(super) ancestors: HashSet<EntityUid>,
    pub(super) tags: Vec<(String, String)>,
    attributes: Vec<(&'static str, Expression)>,
}

impl EntityMaker {
    pub(super) fn new(filed: Entities) -> Result<Self, Failure> {
        Ok(Self { kinds: Kinds::new()?, filed })
    }

    /// The entities of the entities file.
    pub(super) fn filed(&self) -> impl Iterator<Item = EntityUid> {
        self.filed.iter().map(Entity::uid)
    }

    pub(super) fn named(&self, upstream: &str, kind: &EntityTypeName, name: &str) -> Described {
        let (upstream, uid) = (uid(&self.kinds.upstream, upstream), uid(kind, name));
        let parents = if uid == upstream { vec![] } else { vec![upstream] };
        self.describe(uid, vec![("name", text(name))], parents)
    }

    pub(super) fn resource(
        &self,
        upstream: &str,
        class: &str,
        id: &str,
        is_path: bool,
    ) -> Described {
        let of_class = |id: &str| uid(&self.kinds.resource, &format!("{class}:{id}"));
        let mut parents = vec![uid(&self.kinds.class, class), uid(&self.kinds.upstream, upstream)];
        if is_path {
            // People write a folder with or without its final slash.
            let folders = Path::new(id).ancestors().flat_map(Path::to_str);
            let names = folders.flat_map(|folder| [folder.to_owned(), format!("{folder}/")]);
            parents.extend(names.filter(|name| name != id).map(|name| of_class(&name)));
        }
        self.describe(of_class(id), vec![("class", text(class)), ("id", text(id))], parents)
    }

    pub(super) fn user(&self, caller: &Identity) -> Described {
        let mut attributes = vec![
            ("issuer", text(&caller.issuer)),
            ("name", text(&caller.principal)),
            ("groups", texts(&caller.groups)),
            ("scopes", texts(&caller.scopes)),
        ];
        let Identity { tenant, agent, purpose, session, .. } = caller;
        let optional =
            [("tenant", tenant), ("agent", agent), ("purpose", purpose), ("session", session)];
        attributes
            .extend(optional.iter().filter_map(|(key, claim)| Some((*key, text(claim.as_ref()?)))));
        let groups = caller.groups.iter().map(|group| uid(&self.kinds.group, group));
        let parents = groups.chain(tenant.iter().map(|tenant| uid(&self.kinds.tenant, tenant)));
        // An issuer's URL cannot hold `#`, so no two users share an id.
        let id = format!("{}#{}", caller.issuer, caller.principal);
        self.describe(uid(&self.kinds.user, &id), attributes, parents.collect())
    }

    /// Adds the ancestors and tags that the entities file gives.
    fn describe(
        &self,
        uid: EntityUid,
        attributes: Vec<(&'static str, Expression)>,
        parents: Vec<EntityUid>,
    ) -> Described {
        let filed = parents.iter().chain([&uid]).filter_map(|uid| self.filed.ancestors(uid));
        let mut ancestors: HashSet<_> = filed.flatten().cloned().collect();
        ancestors.extend(parents);
        let tags = self.filed.get(&uid).into_iter().flat_map(Entity::tags);
        let tags = tags.filter_map(|(key, value)| match value {
            Ok(EvalResult::String(value)) => Some((key.to_owned(), value)),
            _ => None,
        });
        Described { tags: tags.collect(), uid, ancestors, attributes }
    }
}

impl Described {
    pub(super) fn is_in(&self, uid: &EntityUid) -> bool {
        self.uid == *uid || self.ancestors.contains(uid)
    }

    pub(super) fn with_ancestors(&self, ancestors: HashSet<EntityUid>) -> Self {
        let (uid, tags, attributes) =
            (self.uid.clone(), self.tags.clone(), self.attributes.clone());
        Self { uid, ancestors, tags, attributes }
    }

    pub(super) fn into_entity(self) -> Result<Entity, Failure> {
        let attributes = self.attributes.into_iter().map(|(key, value)| (key.to_owned(), value));
        let tags = self.tags.into_iter().map(|(key, value)| (key, Expression::new_string(value)));
        Ok(Entity::new_with_tags(self.uid, attributes, self.ancestors, tags)?)
    }
}

impl Kinds {
    fn new() -> Result<Self, Failure> {
        Ok(Self {
            action: "Action".parse()?,
            user: "User".parse()?,
            group: "Group".parse()?,
            tenant: "Tenant".parse()?,
            upstream: "Upstream".parse()?,
            tool: "Tool".parse()?,
            prompt: "Prompt".parse()?,
            class: "Class".parse()?,
            resource: "Resource".parse()?,
        })
    }
}

pub(super) fn uid(kind: &EntityTypeName, id: &str) -> EntityUid {
    EntityUid::from_type_name_and_id(kind.clone(), EntityId::new(id))
}

pub(super) fn text(text: &str) -> Expression {
    Expression::new_string(text.to_owned())
}

pub(super) fn texts(texts: &[String]) -> Expression {
    Expression::new_set(texts.iter().map(|item| text(item)))
}
