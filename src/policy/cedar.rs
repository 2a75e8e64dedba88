//! A question, put to Cedar: one request for the tool and one for each parent. All must allow.
//!
//! Values are built with the typed constructors, never from JSON, where a caller's text could
//! turn into an entity reference.

use std::{
    borrow::Borrow,
    collections::{BTreeMap, HashSet},
    path::Path,
    sync::Arc,
};

use cedar_policy::{
    Authorizer, Context, Decision, Entities, Entity, EntityId, EntityTypeName, EntityUid,
    EvalResult, PolicySet, Request, Response, RestrictedExpression as Expression,
};

use super::{
    Compiled,
    grounds::Trail,
    reach::{self, Role},
};
use crate::lease::{Access, Answer, Approval, Effect, Fact, Identity};

pub(super) type Failure = Box<dyn std::error::Error>;

/// Makes the entities of a question, with what the entities file says of each.
pub(super) struct EntityMaker {
    pub(super) kinds: Kinds,
    filed: Entities,
}

/// The entity types, parsed once.
pub(super) struct Kinds {
    action: EntityTypeName,
    user: EntityTypeName,
    group: EntityTypeName,
    tenant: EntityTypeName,
    pub(super) upstream: EntityTypeName,
    pub(super) tool: EntityTypeName,
    pub(super) prompt: EntityTypeName,
    pub(super) class: EntityTypeName,
    resource: EntityTypeName,
}

/// What Cedar is asked about one entity of a question.
pub(super) struct Part {
    id: EntityUid,
    entities: Entities,
    policies: Arc<PolicySet>,
    /// There is one request for each action and each reading of the facts.
    requests: Vec<(&'static str, Request)>,
    role: Role,
    groups_unknown: bool,
}

impl Part {
    /// Stands for the memory that it takes, and that its slice of the policies cannot give back.
    pub(super) fn weight(&self) -> usize {
        let ancestors =
            |own: &Entity| self.entities.ancestors(&own.uid()).map_or(0, Iterator::count);
        30 + 2 * self.requests.len()
            + self.policies.num_of_policies()
            + self.entities.iter().map(ancestors).sum::<usize>()
    }
}

/// Made one by one, since a question may have 10,000.
pub(super) fn parts<'a>(
    compiled: &'a Compiled,
    caller: &Identity,
    access: &'a Access,
    disclose: bool,
) -> Result<impl Iterator<Item = Result<Part, Failure>>, Failure> {
    let user = compiled.entities.user(caller)?;
    let contexts = access
        .fact_readings()
        .into_iter()
        .map(|facts| context(access, facts, access.tool(), access.effect));
    let contexts = contexts.collect::<Result<Vec<_>, _>>()?;
    let groups_unknown = caller.groups_unknown;
    let (policies, _) = compiled.rules(groups_unknown).ok_or("no rules")?;
    let own = reach::texts_of(compiled, caller, &user, access);
    let touched = reach::touched(compiled, access, own)
        .map(|(entity, effect, role)| (entity, effect, role, None));
    Ok(touched.chain(reach::after_move(compiled, access)).map(
        move |(entity, effect, role, tool)| {
            let entity = entity?;
            let supposed =
                tool.map(|_| context(access, BTreeMap::from_iter(&access.facts), tool, effect));
            let supposed = supposed.transpose()?;
            let contexts = supposed.as_ref().map_or(&*contexts, std::slice::from_ref);
            let (principal, id) = (user.uid(), entity.uid());
            let entities = Entities::from_entities([user.clone(), entity], None)?;
            let policies =
                policies.that_may_apply([&principal, &id], &entities).ok_or("no slice")?;
            let request = |(name, context): (_, &Context)| {
                let action = uid(&compiled.entities.kinds.action, name);
                Ok((
                    name,
                    Request::new(principal.clone(), action, id.clone(), context.clone(), None)?,
                ))
            };
            let actions = [effect.as_str()].into_iter().chain(disclose.then_some("disclose"));
            let requests = actions.flat_map(|name| contexts.iter().map(move |own| (name, own)));
            let requests = requests.map(request).collect::<Result<_, Failure>>()?;
            Ok(Part { id, entities, policies, requests, role, groups_unknown })
        },
    ))
}

pub(super) fn ask(
    compiled: &Compiled,
    parts: impl Iterator<Item = Result<impl Borrow<Part>, Failure>>,
    access: &Access,
    mut trail: Option<&mut Trail>,
) -> Result<Answer, Failure> {
    let mut marked = access.approval == Some(Approval::Needed);
    let listing = access.facts.values().any(|fact| *fact == Fact::Unknown);
    // A grant answers the marks of the request that was shown, and no others that its result meets.
    let mut answered = HashSet::new();
    // The actions that the members of the present class are permitted as a rule.
    let (mut usual, mut last) = (Vec::new(), Role::Shown);
    for part in parts {
        let part = part?;
        let Part { id, entities, policies, requests, role, groups_unknown } = part.borrow();
        let (_, marks) = compiled.rules(*groups_unknown).ok_or("no rules")?;
        if matches!(role, Role::Unnamed | Role::Shown) || (*role == Role::Around && last != *role) {
            usual.clear();
        }
        last = *role;
        for (name, request) in requests {
            let (permits, response) = permits(request, policies, entities, listing);
            // A permit on the class alone covers its members, unless a rule singles one out.
            let is_covered = *role == Role::Unnamed
                || (matches!(role, Role::Member | Role::AboveLink) && !usual.contains(name));
            if matches!(role, Role::Unnamed | Role::Around) && permits {
                usual.push(*name);
            }
            if *role == Role::Around || (*role == Role::Moved && (permits || !usual.contains(name)))
            {
                continue;
            }
            let permits = permits || (is_covered && response.as_ref().is_some_and(is_silent));
            if let Some(trail) = trail.as_deref_mut() {
                trail.note(permits, response.as_ref(), name, id);
            }
            if !permits {
                return Ok(Answer::Deny);
            }
            if !marks.is_empty() && !listing {
                let response = Authorizer::new().is_authorized(request, marks, entities);
                let is_sound = response.diagnostics().errors().next().is_none();
                if let Some(trail) = trail.as_deref_mut() {
                    trail.note(is_sound, Some(&response), name, id);
                }
                if !is_sound {
                    return Ok(Answer::Deny);
                }
                if !matches!(role, Role::Linked | Role::AboveLink) && access.grant().is_some() {
                    answered.extend(response.diagnostics().reason().cloned());
                }
                marked |= response.diagnostics().reason().any(|mark| !answered.contains(mark));
            }
        }
    }
    Ok(if marked { Answer::Approval } else { Answer::Allow })
}

impl EntityMaker {
    pub(super) fn new(filed: Entities) -> Result<Self, Failure> {
        Ok(Self { kinds: Kinds::new()?, filed })
    }

    pub(super) fn named(
        &self,
        upstream: &str,
        kind: &EntityTypeName,
        name: &str,
    ) -> Result<Entity, Failure> {
        let (upstream, uid) = (uid(&self.kinds.upstream, upstream), uid(kind, name));
        let parents = if uid == upstream { vec![] } else { vec![upstream] };
        self.entity(uid, vec![("name", text(name))], parents)
    }

    pub(super) fn resource(
        &self,
        upstream: &str,
        class: &str,
        id: &str,
        is_path: bool,
    ) -> Result<Entity, Failure> {
        let of_class = |id: &str| uid(&self.kinds.resource, &format!("{class}:{id}"));
        let mut parents = vec![uid(&self.kinds.class, class), uid(&self.kinds.upstream, upstream)];
        if is_path {
            // People write a folder with or without its final slash.
            let folders = Path::new(id).ancestors().flat_map(Path::to_str);
            let names = folders.flat_map(|folder| [folder.to_owned(), format!("{folder}/")]);
            parents.extend(names.filter(|name| name != id).map(|name| of_class(&name)));
        }
        self.entity(of_class(id), vec![("class", text(class)), ("id", text(id))], parents)
    }

    fn user(&self, caller: &Identity) -> Result<Entity, Failure> {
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
        self.entity(uid(&self.kinds.user, &id), attributes, parents.collect())
    }

    /// Adds the ancestors and tags that the entities file gives.
    fn entity(
        &self,
        uid: EntityUid,
        attributes: Vec<(&str, Expression)>,
        parents: Vec<EntityUid>,
    ) -> Result<Entity, Failure> {
        let filed = parents.iter().chain([&uid]).filter_map(|uid| self.filed.ancestors(uid));
        let ancestors: HashSet<_> = filed.flatten().chain(&parents).cloned().collect();
        let tags = self.filed.get(&uid).into_iter().flat_map(Entity::tags);
        let tags = tags.filter_map(|(key, value)| match value {
            Ok(EvalResult::String(value)) => Some((key.to_owned(), text(&value))),
            _ => None,
        });
        let attributes = attributes.into_iter().map(|(key, value)| (key.to_owned(), value));
        Ok(Entity::new_with_tags(uid.clone(), attributes, ancestors, tags)?)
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

/// Cedar skips a policy that errors, even a `forbid`, so an error must deny.
fn permits(
    request: &Request,
    policies: &PolicySet,
    entities: &Entities,
    listing: bool,
) -> (bool, Option<Response>) {
    if listing {
        // A tool is listed unless it would be denied whatever its arguments.
        let response = Authorizer::new().is_authorized_partial(request, policies, entities);
        let is_sound = response.definitely_errored().next().is_none();
        return (response.decision() != Some(Decision::Deny) && is_sound, None);
    }
    let response = Authorizer::new().is_authorized(request, policies, entities);
    let is_sound = response.diagnostics().errors().next().is_none();
    (response.decision() == Decision::Allow && is_sound, Some(response))
}

/// No policy applied, and none failed.
fn is_silent(response: &Response) -> bool {
    let diagnostics = response.diagnostics();
    diagnostics.reason().next().is_none() && diagnostics.errors().next().is_none()
}

fn context(
    access: &Access,
    facts: BTreeMap<&String, &Fact>,
    tool: Option<&str>,
    effect: Effect,
) -> Result<Context, Failure> {
    let facts = facts.into_iter().map(|(name, fact)| {
        let value = match fact {
            Fact::Long(number) => Expression::new_long(*number),
            Fact::Decimal(number) => Expression::new_decimal(number),
            Fact::String(string) => text(string),
            Fact::Bool(flag) => Expression::new_bool(*flag),
            Fact::Strings(strings) => texts(strings),
            Fact::Unknown => Expression::new_unknown(name),
        };
        (name.clone(), value)
    });
    let always = [
        ("upstream", text(&access.upstream)),
        ("effect", text(effect.as_str())),
        ("facts", Expression::new_record(facts)?),
        ("recently_read", texts(&access.recently_read)),
    ];
    let pairs = always.into_iter().chain(tool.map(|tool| ("tool", text(tool))));
    Ok(Context::from_pairs(pairs.map(|(key, value)| (key.to_owned(), value)))?)
}

fn uid(kind: &EntityTypeName, id: &str) -> EntityUid {
    EntityUid::from_type_name_and_id(kind.clone(), EntityId::new(id))
}

fn text(text: &str) -> Expression {
    Expression::new_string(text.to_owned())
}

fn texts(texts: &[String]) -> Expression {
    Expression::new_set(texts.iter().map(|item| text(item)))
}
