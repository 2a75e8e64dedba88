//! One case for `leasegate policy test`: a question, turned back into a call that asks it.

use serde_json::{Map, Value, json};

use super::text::toml;
use crate::{
    config::{Piece, Source, ToolRule},
    fair::Holder,
    gateway::{
        arguments,
        targets::{Rules, Targets},
    },
    lease::{Access, Answer, Approval, Effect, Fact, Identity, Resource, Target},
    mcp::Json,
    policy::Compiled,
    upstream::Upstream,
};

const MAX_DEPTH: usize = 256;

#[derive(Clone)]
pub(super) struct Case {
    pub(super) caller: Identity,
    pub(super) access: Access,
    pub(super) discloses: bool,
}

impl Case {
    /// Keeps what a case can say of `caller`.
    pub(super) fn new(caller: &Identity, access: &Access, discloses: bool) -> Self {
        let caller = Identity { session: None, groups_unknown: false, ..caller.clone() };
        Self { caller, access: access.clone(), discloses }
    }

    /// What `policy test` will answer. `None` if the case does not get as far as policy.
    pub(super) async fn answer(&self, upstream: &Upstream, policy: &Compiled) -> Option<Answer> {
        let destination = upstream.destination(&self.caller)?;
        let (name, target) = (&upstream.name, self.access.target.clone());
        let usual_effect = match &target {
            Target::Tool(_) => Effect::default(),
            Target::Prompt(_) => Effect::Read,
            Target::Resource(uri) => {
                return Some(self.ask(policy, &Access::of_resource(name, uri)));
            }
            Target::Upstream => return Some(self.ask(policy, &Access::read(name, target))),
        };
        let rule = self.table(upstream)?;
        let json = Json::parse(self.arguments(rule).to_string().into(), MAX_DEPTH).ok()?;
        let effect = rule.effect.unwrap_or(usual_effect);
        let rules = Rules { named: Vec::from_iter(policy.named_paths()), has_engine: false };
        let site = (upstream, &*destination, &self.caller, Holder::GATEWAY);
        let targets = Targets::of(rule, effect, site, Some(json.root()), &rules).await.ok()?;
        let resolved = targets.edits.unwrap_or_default().render(json.root());
        let json = Json::parse(resolved.into(), MAX_DEPTH).ok()?;
        let mut resources = arguments::resources(rule, Some(json.root()), None).ok()?;
        resources.extend(targets.resources);
        let (facts, other_facts) = arguments::facts(rule, Some(json.root()), None).ok()?;
        let access = Access {
            effect,
            resources,
            facts,
            other_facts,
            scopes: rule.scopes.clone(),
            approval: rule.approval.then_some(Approval::Needed),
            recently_read: if effect == Effect::Publish {
                self.access.recently_read.clone()
            } else {
                Vec::new()
            },
            ..Access::read(name, target)
        };
        (!access.needs_more_than(&self.caller.scopes)).then(|| self.ask(policy, &access))
    }

    /// Its table, without a `name` and an `expect`.
    pub(super) fn text(&self, upstream: &Upstream) -> String {
        let Identity { issuer, principal, tenant, agent, purpose, groups, scopes, .. } =
            &self.caller;
        let target = match &self.access.target {
            Target::Upstream => ("tool", Value::Null),
            Target::Tool(name) => ("tool", json!(name)),
            Target::Prompt(name) => ("prompt", json!(name)),
            Target::Resource(uri) => ("resource", json!(uri)),
        };
        let members = [
            ("issuer", json!((issuer != Identity::KEY_ISSUER).then_some(issuer))),
            ("principal", json!(principal)),
            ("tenant", json!(tenant)),
            ("agent", json!(agent)),
            ("purpose", json!(purpose)),
            ("groups", json!(groups)),
            ("scopes", json!(scopes)),
            ("upstream", json!(upstream.name)),
            target,
            ("arguments", json!(self.table(upstream).map(|rule| self.arguments(rule)))),
            ("recently_read", json!(self.access.recently_read)),
            ("disclose", json!(self.discloses)),
        ];
        let usual = [Value::Null, json!([]), json!({}), json!(false)];
        let given = members.iter().filter(|(_, value)| !usual.contains(value));
        given.map(|(key, value)| format!("{key} = {}\n", toml(value))).collect()
    }

    fn ask(&self, policy: &Compiled, access: &Access) -> Answer {
        policy.answer(&self.caller, access, self.discloses)
    }

    fn table<'a>(&self, upstream: &'a Upstream) -> Option<&'a ToolRule> {
        match &self.access.target {
            Target::Tool(name) => upstream.settings.tools.rule(name),
            Target::Prompt(name) => upstream.settings.prompts.rule(name),
            Target::Upstream | Target::Resource(_) => None,
        }
    }

    /// A question does not say which argument named which resource, so they are taken in order.
    fn arguments(&self, rule: &ToolRule) -> Value {
        let (mut arguments, all) = (json!({}), &self.access.resources);
        let mut named =
            Vec::from_iter(all.iter().filter(|own| !own.is_reach() && own.id.is_some()));
        let moved = Vec::from_iter(all.iter().filter(|own| own.moved).take(2).map(|own| &own.id));
        named.sort_by_key(|own| !moved.contains(&&own.id));
        for (at, own) in rule.resources.iter().enumerate() {
            let earlier =
                rule.resources.iter().take(at).filter(|other| other.class == own.class).count();
            let of_class = named.iter().filter(|resource| resource.class == own.class);
            let Some(Resource { id: Some(id), .. }) = of_class.take(earlier + 1).last().copied()
            else {
                continue;
            };
            match &own.source {
                Source::At(pointer) => put(&mut arguments, &pointer.0, json!(id)),
                Source::Template(pieces) => _ = put_pieces(&mut arguments, pieces, id),
                Source::WholeClass => {}
            }
        }
        for (name, own) in &rule.facts {
            let value = match self.access.facts.get(&name.0) {
                Some(Fact::Long(number)) => json!(number),
                Some(Fact::Decimal(text)) => text.parse::<f64>().map_or(json!(0), |own| json!(own)),
                Some(Fact::String(text)) => json!(text),
                Some(Fact::Bool(flag)) => json!(flag),
                Some(Fact::Strings(texts)) => json!(texts),
                Some(Fact::Unknown) | None => continue,
            };
            put(&mut arguments, &own.at.0, value);
        }
        arguments
    }
}

/// Puts `value` where a pointer finds it. A `*` becomes a list of one item.
fn put(at: &mut Value, steps: &[String], value: Value) {
    let Some((step, rest)) = steps.split_first() else { return *at = value };
    let inner = if step == "*" && !at.is_object() {
        if !at.is_array() {
            *at = json!([null]);
        }
        at.get_mut(0)
    } else {
        if !at.is_object() {
            *at = Map::new().into();
        }
        at.as_object_mut().map(|members| members.entry(step.as_str()).or_insert(Value::Null))
    };
    if let Some(inner) = inner {
        put(inner, rest, value);
    }
}

/// Takes an id apart at the separators of its template.
fn put_pieces(arguments: &mut Value, mut pieces: &[Piece], mut id: &str) -> Option<()> {
    loop {
        let (pointer, part);
        (pointer, part, id, pieces) = match pieces {
            [Piece::Text(text), rest @ ..] => (None, "", id.strip_prefix(text.as_str())?, rest),
            [Piece::Argument(at), Piece::Text(end)] => {
                (Some(at), id.strip_suffix(end.as_str())?, "", &[][..])
            }
            [Piece::Argument(at), Piece::Text(separator), rest @ ..] => {
                let (part, after) = id.split_once(separator.as_str())?;
                (Some(at), part, after, rest)
            }
            _ => return Some(()),
        };
        if let Some(pointer) = pointer {
            put(arguments, &pointer.0, json!(part));
        }
    }
}
