//! One case for `leasegate policy test`: a question, turned back into a call that asks it.

use serde_json::{Map, Value, json};

use super::text::toml;
use crate::{
    config::{Piece, Source, ToolRule},
    lease::{Access, Answer, Fact, Identity, Resource, Target},
    policy::Compiled,
    review::SupposedCall,
    upstream::Upstream,
};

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
        let (caller, Access { target, recently_read, .. }) = (&self.caller, &self.access);
        let arguments = &json!(self.table(upstream).map(|rule| self.arguments(rule)));
        let call =
            SupposedCall { upstream, caller, target: target.clone(), arguments, recently_read };
        Some(policy.answer(caller, &call.access(policy).await.ok()?, self.discloses))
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
