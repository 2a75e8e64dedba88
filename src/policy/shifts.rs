//! How a rule's condition can change when only the caller does.
//!
//! Cedar's partial evaluation cannot tell, since it leaves all that follows an unknown unevaluated.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{
    entities::{Described, EntityMaker},
    syntax,
};
use crate::{lease::Identity, target::Pattern};

/// Among the attributes that a test reads, these stand for the caller's tags and for all of it.
const TAGS: &str = "#tags";
const WHOLE: &str = "#whole";

/// A condition, as far as it is about the caller.
pub(super) enum Test {
    All(Vec<Test>),
    Any(Vec<Test>),
    Not(Box<Test>),
    Fixed(bool),
    /// The caller is this entity, given by its type and id.
    Is(String, String),
    In(String, String),
    Has(String),
    /// The attribute is this text or, if it is a set, has it.
    Holds(String, String),
    Like(String, Pattern),
    /// The set has something that only a call names.
    HoldsUnknown(String),
    /// Any other test, with the caller's attributes that it reads.
    Other(BTreeSet<String>),
}

/// What a test comes to for two callers. `None` depends on the call.
#[derive(Clone, Copy)]
pub(super) struct Shift {
    before: Option<bool>,
    pub(super) after: Option<bool>,
    /// For some call, it may fail before and hold after.
    pub(super) may_rise: bool,
    pub(super) may_fall: bool,
}

/// A caller, as policy sees it.
pub(super) struct Seen<'a> {
    identity: &'a Identity,
    user: Described,
}

impl Test {
    /// `policy` is in Cedar's JSON form.
    pub(super) fn of_policy(policy: &Value) -> Self {
        let scope = policy.get("principal").and_then(|scope| {
            let (kind, id) = syntax::nodes(scope).find_map(syntax::entity)?;
            let test = if scope.get("op")? == "==" { Self::Is } else { Self::In };
            Some(test(kind.into(), id.into()))
        });
        let clauses = policy.get("conditions").and_then(Value::as_array).into_iter().flatten();
        let clause = |clause: &Value| {
            let body = Self::of(clause.get("body").unwrap_or(clause));
            if clause.get("kind").is_some_and(|kind| kind == "when") { body } else { body.not() }
        };
        Self::All(scope.into_iter().chain(clauses.map(clause)).collect())
    }

    pub(super) fn shift(&self, before: &Seen<'_>, after: &Seen<'_>) -> Shift {
        let known = |holds: &dyn Fn(&Seen<'_>) -> bool| Shift::known(holds(before), holds(after));
        match self {
            Self::All(tests) => Shift::all(tests.iter().map(|own| own.shift(before, after))),
            Self::Any(tests) => {
                Shift::all(tests.iter().map(|own| own.shift(before, after).not())).not()
            }
            Self::Not(test) => test.shift(before, after).not(),
            Self::Fixed(value) => Shift::known(*value, *value),
            Self::Is(kind, id) => known(&|own| is(&own.user.uid, kind, id)),
            Self::In(kind, id) => known(&|Seen { user, .. }| {
                user.ancestors.iter().chain([&user.uid]).any(|own| is(own, kind, id))
            }),
            Self::Has(name) => {
                known(&|own| matches!(&**name, "groups" | "scopes") || !own.texts(name).is_empty())
            }
            Self::Holds(name, text) => known(&|own| own.texts(name).contains(text)),
            Self::Like(name, pattern) => {
                known(&|own| own.texts(name).iter().any(|text| pattern.matches(text)))
            }
            Self::HoldsUnknown(name) => {
                Shift::unknown(after.has_beyond(before, name), before.has_beyond(after, name))
            }
            Self::Other(reads) => {
                let differs = reads.iter().any(|name| before.differs_from(after, name));
                Shift::unknown(differs, differs)
            }
        }
    }

    fn of(node: &Value) -> Self {
        Self::recognized(node).unwrap_or_else(|| Self::Other(reads(node)))
    }

    fn recognized(node: &Value) -> Option<Self> {
        let (operator, operands) = node.as_object()?.iter().next()?;
        let [left, right] = ["left", "right"].map(|side| operands.get(side));
        Some(match &**operator {
            "Value" => Self::Fixed(operands.as_bool()?),
            "!" => Self::of(operands.get("arg")?).not(),
            "&&" => Self::All(vec![Self::of(left?), Self::of(right?)]),
            "||" => Self::Any(vec![Self::of(left?), Self::of(right?)]),
            "==" => Self::equal(left?, right?).or_else(|| Self::equal(right?, left?))?,
            "!=" => Self::equal(left?, right?).or_else(|| Self::equal(right?, left?))?.not(),
            "in" if is_caller(left?) => {
                let within = |own| entity(own).map(|(kind, id)| Self::In(kind, id));
                Self::Any(items(right?).iter().map(within).collect::<Option<_>>()?)
            }
            "has" if is_caller(left?) => Self::Has(operands.get("attr")?.as_str()?.into()),
            "like" => Self::Like(attribute(left?)?, Pattern::new(&syntax::pattern(operands)?)),
            "contains" | "containsAny" | "containsAll" => Self::contains(operator, left?, right?)?,
            _ => return None,
        })
    }

    fn equal(own: &Value, other: &Value) -> Option<Self> {
        if is_caller(own) {
            return entity(other).map(|(kind, id)| Self::Is(kind, id));
        }
        Some(Self::Holds(attribute(own)?, other.get("Value")?.as_str()?.into()))
    }

    fn contains(operator: &str, set: &Value, wanted: &Value) -> Option<Self> {
        let each = |own, all: &Value| -> Option<Vec<_>> {
            items(all).iter().map(|item| Self::equal(own, item)).collect()
        };
        let Some(name) = attribute(set) else {
            return if operator == "containsAll" { None } else { each(wanted, set).map(Self::Any) };
        };
        match each(set, wanted) {
            Some(tests) if operator == "containsAll" => Some(Self::All(tests)),
            Some(tests) => Some(Self::Any(tests)),
            None => reads(wanted).is_empty().then_some(Self::HoldsUnknown(name)),
        }
    }

    fn not(self) -> Self {
        Self::Not(self.into())
    }
}

impl Shift {
    fn known(before: bool, after: bool) -> Self {
        let (may_rise, may_fall) = (after && !before, before && !after);
        Self { before: Some(before), after: Some(after), may_rise, may_fall }
    }

    fn unknown(may_rise: bool, may_fall: bool) -> Self {
        Self { before: None, after: None, may_rise, may_fall }
    }

    fn not(self) -> Self {
        let [before, after] = [self.before, self.after].map(|own| own.map(|holds| !holds));
        Self { before, after, may_rise: self.may_fall, may_fall: self.may_rise }
    }

    fn all(parts: impl Iterator<Item = Self>) -> Self {
        let and = |one: Option<bool>, other| match (one, other) {
            (Some(false), _) | (_, Some(false)) => Some(false),
            _ => one.and(other),
        };
        parts.fold(Self::known(true, true), |one, other| {
            let (before, after) = (and(one.before, other.before), and(one.after, other.after));
            let may_rise = (one.may_rise || other.may_rise) && after != Some(false);
            let may_fall = (one.may_fall || other.may_fall) && before != Some(false);
            Self { before, after, may_rise, may_fall }
        })
    }
}

impl<'a> Seen<'a> {
    pub(super) fn new(entities: &EntityMaker, identity: &'a Identity) -> Self {
        let mut user = entities.user(identity);
        user.tags.sort();
        Self { identity, user }
    }

    /// The attribute's one text, or the texts of its set. An absent one has none.
    fn texts(&self, attribute: &str) -> &[String] {
        let own = self.identity;
        match attribute {
            "issuer" => std::slice::from_ref(&own.issuer),
            "name" => std::slice::from_ref(&own.principal),
            "tenant" => own.tenant.as_slice(),
            "agent" => own.agent.as_slice(),
            "purpose" => own.purpose.as_slice(),
            "session" => own.session.as_slice(),
            "groups" => &own.groups,
            "scopes" => &own.scopes,
            _ => &[],
        }
    }

    fn has_beyond(&self, other: &Self, attribute: &str) -> bool {
        self.texts(attribute).iter().any(|own| !other.texts(attribute).contains(own))
    }

    fn differs_from(&self, other: &Self, attribute: &str) -> bool {
        match attribute {
            TAGS => self.user.tags != other.user.tags,
            WHOLE => self.identity != other.identity,
            _ => self.has_beyond(other, attribute) || other.has_beyond(self, attribute),
        }
    }
}

/// What `node` reads of the caller.
fn reads(node: &Value) -> BTreeSet<String> {
    let (mut found, mut uses, mut plain_uses) = (BTreeSet::new(), 0, 0);
    for own in syntax::nodes(node) {
        // A user who is written out has attributes only while they are the caller.
        let is_user = syntax::entity(own).is_some_and(|(kind, _)| kind == "User");
        uses += usize::from(is_caller(own) || is_user);
        let on_caller =
            |operator| own.get(operator).filter(|it| it.get("left").is_some_and(is_caller));
        let name = on_caller(".").or(on_caller("has")).and_then(|it| it.get("attr")?.as_str());
        if let Some(name) = name.or(on_caller("hasTag").or(on_caller("getTag")).map(|_| TAGS)) {
            plain_uses += 1;
            found.insert(name.to_owned());
        }
    }
    found.extend((uses > plain_uses).then(|| WHOLE.to_owned()));
    found
}

fn is_caller(node: &Value) -> bool {
    node.get("Var").is_some_and(|name| name == "principal")
}

fn is(uid: &cedar_policy::EntityUid, kind: &str, id: &str) -> bool {
    uid.id().unescaped() == id && uid.type_name().basename() == kind
}

fn attribute(node: &Value) -> Option<String> {
    match *syntax::path(node)? {
        ["principal", name] => Some(name.into()),
        _ => None,
    }
}

fn entity(node: &Value) -> Option<(String, String)> {
    let (kind, id) = syntax::entity(node.pointer("/Value/__entity")?)?;
    Some((kind.into(), id.into()))
}

/// The items of a set that is written out, or else `node` alone.
fn items(node: &Value) -> &[Value] {
    node.get("Set").and_then(Value::as_array).map_or(std::slice::from_ref(node), Vec::as_slice)
}
