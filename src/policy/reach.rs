//! The entities that a question touches: those that it names, and those that it reaches through a
//! class, a folder, a move or another spelling.

use std::{collections::BTreeSet, path::Path};

use percent_encoding::percent_decode_str;

use super::{Compiled, entities::Described, names::Names};
use crate::lease::{Access, Effect, Fact, Identity, Resource, Target, normalized};

/// Why an entity is part of a question.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// An approver saw it, or its folder.
    Shown,
    Linked,
    /// It stands for the members of a class that no rule names, and comes before the named ones.
    Unnamed,
    /// A call on its whole class reaches it, or it is another name of a path.
    Member,
    /// As a member, for a URL above one that is linked.
    AboveLink,
    /// It stands for what is in a folder above such a name, and comes before it. It refuses nothing.
    Around,
    /// It is moved, and must be allowed what its destination is, which comes before it.
    Moved,
}

/// One entity of a question, with what is done to it and the tool that is supposed to do it.
type Touch<'a> = (Described, Effect, Role, Option<&'a str>);

/// A move has one destination, and a question few other paths beside its source.
const MAX_DESTINATIONS: usize = 4;

/// Whether the question has at most `count` resources, with those that they reach.
pub(super) fn has_at_most(compiled: &Compiled, count: usize, access: &Access) -> bool {
    let is_open = |names: &Names, own: &Resource| {
        (own.moved && !names.tools.is_empty()) || (own.id.is_none() && names.reads_any_id)
    };
    if compiled.names.iter().any(|names| access.resources.iter().any(|own| is_open(names, own))) {
        return false;
    }
    let readings: usize = access.other_facts.values().map(|own| 1 + own.len()).product();
    let Some(left) = (count / readings).checked_sub(access.resources.len() + access.links.len())
    else {
        return false;
    };
    access
        .resources
        .iter()
        .flat_map(|own| reached(compiled, own, access.effect))
        .nth(left)
        .is_none()
}

/// The ids that a call reaches through a whole class or a folder.
fn reached(
    compiled: &Compiled,
    own: &Resource,
    effect: Effect,
) -> impl Iterator<Item = (String, Effect, Role)> {
    let names = compiled.names.as_ref();
    let of_whole_class = if own.id.is_none() { names } else { None };
    let members = of_whole_class.into_iter().flat_map(move |names| {
        let unnamed = names.unnamed(&own.class).map(|id| (id, effect, Role::Unnamed));
        let named = names.members(&own.class).map(move |id| (id.clone(), effect, Role::Member));
        unnamed.into_iter().chain(named)
    });
    let path = own.alias.as_ref().or(own.id.as_ref());
    let mut below = match (names, path) {
        (Some(names), Some(folder)) if own.deep => names.below(&own.class, folder, &own.searched),
        _ => BTreeSet::new(),
    };
    let (mut around, mut role) = (Vec::new(), Role::Shown);
    if let (Some(names), Some(real), Some(alias)) = (names, &own.id, &own.alias) {
        below.extend(names.tell_apart(&own.class, alias, real).then(|| alias.clone()));
        if !below.is_empty() {
            (around, role) = (names.around(&own.class, alias), Role::Member);
        }
    }
    let effects = [effect].into_iter().chain(own.moved.then_some(Effect::Read));
    let around = around.into_iter().map(|id| (id, Role::Around));
    let below = around.chain(below.into_iter().map(move |id| (id, role)));
    let below = below
        .flat_map(move |(id, role)| effects.clone().map(move |effect| (id.clone(), effect, role)));
    let itself = if own.moved && own.alias.is_none() { own.id.as_ref() } else { None };
    members.chain(below).chain(itself.map(|id| (id.clone(), Effect::Read, Role::Shown)))
}

/// What a rule may compare `resource.id` with, beyond the texts that it has itself.
pub(super) fn texts_of(
    compiled: &Compiled,
    caller: &Identity,
    user: &Described,
    access: &Access,
) -> BTreeSet<String> {
    if !compiled.names.as_ref().is_some_and(|names| names.reads_any_id) {
        return BTreeSet::new();
    }
    let Identity { issuer, principal, tenant, agent, purpose, session, groups, scopes, .. } =
        caller;
    let facts = access.facts.values().flat_map(|fact| match fact {
        Fact::String(text) => std::slice::from_ref(text),
        Fact::Strings(texts) => texts,
        _ => &[],
    });
    let claims = [tenant, agent, purpose, session].into_iter().flatten();
    let texts = claims.chain([principal]).chain(groups).chain(scopes).chain(facts).cloned();
    let tags = user.tags.iter().map(|(_, value)| value.clone());
    texts.chain(tags).chain([issuer.to_string(), access.upstream.to_string()]).collect()
}

/// A rule may be kept to some tools, and a move must not take a file out from under that either.
pub(super) fn after_move<'a>(
    compiled: &'a Compiled,
    access: &'a Access,
) -> impl Iterator<Item = Touch<'a>> {
    let tools = compiled.names.iter().flat_map(|names| &names.tools);
    let moved = access.resources.iter().filter(|own| own.moved);
    let all = moved.flat_map(move |own| {
        tools.clone().map(move |tool| (own, tool.as_deref().or(access.tool())))
    });
    all.flat_map(move |(own, tool)| {
        let paths = access.resources.iter().filter(|other| other.path && !other.is_reach());
        let is_outside =
            |path: &&String| own.id.as_ref().is_some_and(|own| !Path::new(path).starts_with(own));
        let destinations = paths.filter_map(|other| other.id.as_ref()).filter(is_outside);
        let destinations = destinations.take(MAX_DESTINATIONS).map(|id| (id.clone(), Role::Around));
        let sources =
            reached(compiled, own, access.effect).filter(|(.., role)| *role != Role::Around);
        let sources = BTreeSet::from_iter(sources.map(|(id, ..)| id));
        let mut ids = if sources.is_empty() { Vec::new() } else { Vec::from_iter(destinations) };
        if !ids.is_empty() {
            ids.extend(sources.into_iter().map(|id| (id, Role::Moved)));
        }
        ids.into_iter().flat_map(move |(id, role)| {
            [access.effect, Effect::Read].map(|effect| {
                (
                    compiled.entities.resource(&access.upstream, &own.class, &id, true),
                    effect,
                    role,
                    tool,
                )
            })
        })
    })
}

/// Returns each entity with what is done to it. `texts` may be members of a whole class.
pub(super) fn touched(
    compiled: &Compiled,
    access: &Access,
    texts: BTreeSet<String>,
) -> impl Iterator<Item = (Described, Effect, Role)> {
    let upstream = &access.upstream;
    let target = match &access.target {
        Target::Upstream => {
            compiled.entities.named(upstream, &compiled.entities.kinds.upstream, upstream)
        }
        Target::Tool(name) => {
            compiled.entities.named(upstream, &compiled.entities.kinds.tool, name)
        }
        Target::Prompt(name) => {
            compiled.entities.named(upstream, &compiled.entities.kinds.prompt, name)
        }
        Target::Resource(uri) => compiled.entities.resource(upstream, Resource::URI, uri, false),
    };
    let arguments = access.resources.iter().flat_map(move |own| {
        let named = (!own.is_reach()).then(|| match &own.id {
            Some(id) => compiled.entities.resource(upstream, &own.class, id, own.path),
            None => compiled.entities.named(upstream, &compiled.entities.kinds.class, &own.class),
        });
        let more = if own.id.is_none() { texts.clone() } else { BTreeSet::new() };
        let more = more.into_iter().map(|id| (id, access.effect, Role::Member));
        let named_id = if own.is_reach() { None } else { own.id.as_ref() };
        let kin = named_id.into_iter().flat_map(|id| kin_of(compiled, &own.class, id));
        let more = more.chain(kin.map(|(id, role)| (id, access.effect, role)));
        let reached =
            reached(compiled, own, access.effect).chain(more).map(move |(id, effect, role)| {
                let is_path =
                    own.path || compiled.names.iter().any(|names| names.is_path(&own.class, &id));
                (compiled.entities.resource(upstream, &own.class, &id, is_path), effect, role)
            });
        named.map(|entity| (entity, access.effect, Role::Shown)).into_iter().chain(reached)
    });
    let linked = access.links.iter().map(move |uri| {
        let is_target = matches!(&access.target, Target::Resource(own) if normalized(own).as_ref().unwrap_or(own) == uri);
        let role = if is_target { Role::Shown } else { Role::Linked };
        (compiled.entities.resource(upstream, Resource::URI, uri, false), Effect::Read, role)
    });
    let own =
        if let Target::Resource(uri) = &access.target { Some((uri, Role::Shown)) } else { None };
    let uris = own.into_iter().chain(access.links.iter().map(|uri| (uri, Role::Linked)));
    let aliases = uris.flat_map(move |(uri, role)| {
        let aliases = compiled.names.iter().flat_map(|names| names.aliases(uri));
        let all = BTreeSet::from_iter(aliases);
        let plain = percent_decode_str(uri).decode_utf8_lossy();
        let mut kin = Vec::from_iter(kin_of(compiled, Resource::URI, &plain));
        if plain != **uri {
            kin.extend(kin_of(compiled, Resource::URI, uri));
        }
        let kin = kin.into_iter().map(move |(uri, own)| {
            (uri, if (own, role) == (Role::Member, Role::Linked) { Role::AboveLink } else { own })
        });
        all.into_iter().map(move |uri| (uri, role)).chain(kin).map(move |(uri, role)| {
            (compiled.entities.resource(upstream, Resource::URI, &uri, false), Effect::Read, role)
        })
    });
    [(target, access.effect, Role::Shown)].into_iter().chain(arguments).chain(aliases).chain(linked)
}

fn kin_of(
    compiled: &Compiled,
    class: &str,
    id: &str,
) -> impl Iterator<Item = (String, Role)> + use<> {
    let kin = compiled.names.as_ref().map(|names| names.kin(class, id)).unwrap_or_default();
    kin.into_iter().flat_map(|(beside, id)| [(beside, Role::Around), (id, Role::Member)])
}
