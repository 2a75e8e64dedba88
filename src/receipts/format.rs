//! One line of the chain.

use std::{borrow::Cow, collections::BTreeMap, mem::take, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, from_value};
use uuid::Uuid;

use crate::{
    lease::{
        Access, Answer, Answers, Basis, Ended, Fact, Facts, Field, Happening, Identity, Step,
        Verdict,
    },
    secret::{Digest, Secret, as_hex},
};

/// Version 1 has each question whole, and no lists.
pub(super) const VERSION: u32 = 2;

/// What a segment's own key encrypts.
pub(super) const DETAIL_CONTEXT: &[u8] = b"receipt detail";
pub(super) const VALUES_CONTEXT: &[u8] = b"receipt values";
pub(super) const ITEMS_CONTEXT: &[u8] = b"receipt items";

// Its schema describes what the admin API shows of a line, and so skips what `Found::row` hides.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Line<'a> {
    #[schemars(skip)]
    pub(super) v: u32,
    /// The line's number in its replica's chain.
    pub(super) seq: u64,
    /// When the decision was made, or the event happened.
    #[schemars(extend("format" = "date-time"))]
    pub(super) time: String,
    #[serde(flatten)]
    pub(super) body: Body<'a>,
    /// The replica that wrote the receipt.
    pub(super) replica: Cow<'a, str>,
    /// Names the secret behind the signature.
    #[schemars(skip)]
    pub(super) key: Cow<'a, str>,
    /// SHA-256 of the line before, without its line feed.
    #[serde(serialize_with = "as_hex", deserialize_with = "hex::deserialize")]
    #[schemars(skip)]
    pub(super) prev: [u8; 32],
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "most lines are decisions, and none is kept")]
pub(super) enum Body<'a> {
    #[schemars(skip)]
    Segment { public_key: String },
    Decision {
        /// The id that a refusal tells the caller.
        #[schemars(with = "String", extend("format" = "uuid"))]
        id: Uuid,
        verdict: Verdict,
        /// The upstream that was called.
        upstream: Cow<'a, str>,
        /// The MCP method, or a name in parentheses for a decision about the gateway's or a worker's
        /// own step.
        method: Cow<'a, str>,
        /// The name of the tool, as the caller sent it.
        #[serde(skip_serializing_if = "Option::is_none")]
        tool: Option<Cow<'a, str>>,
        facts: Facts,
        #[serde(default, skip_serializing_if = "Step::is_call")]
        step: Step,
        /// The id of a `pending` receipt among whose repeats this call was counted at first.
        #[serde(skip_serializing_if = "Option::is_none")]
        #[schemars(with = "Option<String>", extend("format" = "uuid"))]
        instead_of: Option<Uuid>,
        /// The call's id.
        #[schemars(with = "String", extend("format" = "uuid"))]
        execution: Uuid,
        /// The id of the call's earlier round.
        #[serde(skip_serializing_if = "Option::is_none")]
        #[schemars(with = "Option<String>", extend("format" = "uuid"))]
        continues: Option<Uuid>,
        /// The task's id.
        #[serde(skip_serializing_if = "Option::is_none")]
        #[schemars(with = "Option<String>", extend("format" = "uuid"))]
        task: Option<Uuid>,
        /// The id of the approval under which the call ran.
        #[serde(skip_serializing_if = "Option::is_none")]
        #[schemars(with = "Option<String>", extend("format" = "uuid"))]
        grant: Option<Uuid>,
        /// The id of the request for approval whose denial refused the call.
        #[serde(skip_serializing_if = "Option::is_none")]
        #[schemars(with = "Option<String>", extend("format" = "uuid"))]
        denial: Option<Uuid>,
        /// The hash of the policy set that answered.
        #[serde(skip_serializing_if = "Option::is_none")]
        policy: Option<Digest>,
        #[serde(default, skip_serializing_if = "Basis::is_empty")]
        basis: Basis,
        /// A keyed hash of the request and its owner.
        #[serde(skip_serializing_if = "Option::is_none")]
        request: Option<Digest>,
        /// Keyed hashes of the caller's names.
        subjects: Arc<Subjects>,
        /// A keyed hash of each resource.
        resources: Arc<[Digest]>,
        #[schemars(skip)]
        question: StoredQuestion,
        /// Present if the decision was on the items of a list.
        #[serde(skip_serializing_if = "Option::is_none")]
        list: Option<ListCounts>,
        #[serde(skip_serializing_if = "Option::is_none")]
        #[schemars(skip)]
        items: Option<Box<StoredItems>>,
    },
    Event {
        #[schemars(with = "String", extend("format" = "uuid"))]
        id: Uuid,
        #[serde(flatten)]
        what: Happening,
        /// The id of the call, task, session, approval, revocation, signal or key.
        #[schemars(with = "String", extend("format" = "uuid"))]
        about: Uuid,
        /// The upstream that the event concerns.
        #[serde(skip_serializing_if = "Option::is_none")]
        upstream: Option<Cow<'a, str>>,
        /// Keyed hashes of the names that the event concerns.
        subjects: Subjects,
        /// The names behind `subjects`, encrypted.
        #[schemars(skip)]
        names: String,
        /// An operator's, encrypted.
        #[serde(skip_serializing_if = "Option::is_none")]
        #[schemars(skip)]
        reason: Option<String>,
        /// A keyed hash of the name of the operator who caused the event.
        #[serde(skip_serializing_if = "Option::is_none")]
        operator: Option<Digest>,
        /// The name behind `operator`, encrypted.
        #[serde(skip_serializing_if = "Option::is_none")]
        #[schemars(skip)]
        operator_name: Option<String>,
        /// A JSON object, encrypted.
        #[serde(skip_serializing_if = "Option::is_none")]
        #[schemars(skip)]
        details: Option<String>,
    },
    /// The decision or event `of` came `count` more times.
    #[schemars(skip)]
    Summary { of: Uuid, count: u64 },
    /// How some calls ended.
    #[schemars(skip)]
    Outcomes { calls: Cow<'a, [Ended]> },
    #[schemars(skip)]
    Checkpoint {
        /// Lines before this one were removed by retention.
        first: u64,
        /// Nothing follows in this segment.
        closed: bool,
        signature: String,
    },
}

pub(super) type Subjects = BTreeMap<Field, Digest>;

/// Something encrypted, or the `seq` of the line in this segment that holds it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Stored {
    At(u64),
    Encrypted(String),
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum StoredQuestion {
    /// The `seq` of the line in this segment that holds the same question.
    At(u64),
    Parts(Parts),
    /// An encrypted [`Asked`], as version 1 has it.
    Whole(String),
}

/// A question in parts, each of which a segment holds once.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Parts {
    /// The [`Identity`] without its groups.
    pub(super) caller: Stored,
    /// They are on the line that holds the caller, if there are any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) groups: Option<Stored>,
    /// The [`Access`]. With `values`, it has blanks in their place.
    pub(super) access: Stored,
    /// The [`Values`], encrypted under the line's `seq`. Hex compresses best beside hashes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) values: Option<String>,
}

/// The ids and the facts of an [`Access`], in their order. They are the costliest part of a line at
/// rest, so they are a bare JSON array, and the facts' types stay with the blanks.
#[derive(Serialize, Deserialize)]
pub(super) struct Values(Vec<Value>);

#[derive(Deserialize)]
pub(super) struct Asked {
    pub(super) caller: Identity,
    pub(super) access: Access,
}

/// How many items a list had.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(super) struct ListCounts {
    /// The items that were decided. Those that the config hides are not.
    pub(super) items: usize,
    /// The items that policy or the outside engine denied.
    pub(super) denied: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct StoredItems {
    /// The packed items, in hex and encrypted under the line's `seq`.
    pub(super) questions: Stored,
    /// One letter for each item.
    policy: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    engine: Option<String>,
}

/// The letter of each answer to an item.
const LETTERS: [(char, Option<Answer>); 4] = [
    ('a', Some(Answer::Allow)),
    ('d', Some(Answer::Deny)),
    ('p', Some(Answer::Approval)),
    ('-', None),
];

/// The end of a chain. A copy in the store shows when a tail has been cut off.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Head {
    /// The number of the last line.
    pub(super) seq: u64,
    /// The SHA-256 of the last line, in hex.
    #[serde(with = "hex")]
    #[schemars(with = "String")]
    pub(super) hash: [u8; 32],
    /// The number of the oldest line that retention has not removed.
    pub(super) first: u64,
}

impl Line<'_> {
    /// What a checkpoint signs. Through `prev` it covers every earlier line.
    pub(super) fn signed(&self, first: u64, closed: bool) -> String {
        let Self { v, seq, time, replica, key, prev, .. } = self;
        let prev = hex::encode(prev);
        format!("leasegate checkpoint {v} {replica} {key} {seq} {time} {prev} {first} {closed}")
    }
}

impl Values {
    /// Leaves blanks in `access`. Returns `None` if it has no values.
    pub(super) fn take(access: &mut Access) -> Option<Self> {
        let mut values = Vec::from_iter(access.ids_mut().map(|id| take(id).into()));
        values.extend(access.facts.values_mut().map(|fact| match fact {
            Fact::Long(number) => take(number).into(),
            Fact::Decimal(text) | Fact::String(text) => take(text).into(),
            Fact::Bool(flag) => take(flag).into(),
            Fact::Strings(texts) => take(texts).into(),
            Fact::Unknown => Value::Null,
        }));
        (!values.is_empty()).then_some(Self(values))
    }

    /// Returns `None` unless they fill the blanks exactly.
    pub(super) fn fill(self, mut access: Access) -> Option<Access> {
        let mut values = self.0.into_iter();
        for id in access.ids_mut() {
            *id = from_value(values.next()?).ok()?;
        }
        for fact in access.facts.values_mut() {
            let value = values.next()?;
            match fact {
                Fact::Long(number) => *number = value.as_i64()?,
                Fact::Decimal(text) | Fact::String(text) => *text = from_value(value).ok()?,
                Fact::Bool(flag) => *flag = value.as_bool()?,
                Fact::Strings(texts) => *texts = from_value(value).ok()?,
                Fact::Unknown => {}
            }
        }
        values.next().is_none().then_some(access)
    }
}

impl ListCounts {
    pub(super) fn of(answers: &[Answers]) -> Self {
        Self { items: answers.len(), denied: answers.iter().filter(|own| own.deny()).count() }
    }
}

impl StoredItems {
    pub(super) fn new(questions: Stored, answers: &[Answers]) -> Self {
        let letter = |answer| LETTERS.iter().find(|own| own.1 == answer).map_or('-', |own| own.0);
        let policy = answers.iter().map(|own| letter(Some(own.policy))).collect();
        let was_asked = answers.iter().any(|own| own.engine.is_some());
        let engine = was_asked.then(|| answers.iter().map(|own| letter(own.engine)).collect());
        Self { questions, policy, engine }
    }

    pub(super) fn answers(&self) -> Vec<Answers> {
        let answer = |letter| LETTERS.iter().find(|own| own.0 == letter)?.1;
        let mut engine = self.engine.iter().flat_map(|letters| letters.chars());
        let both = |policy| Answers {
            policy: answer(policy).unwrap_or(Answer::None),
            engine: engine.next().and_then(answer),
        };
        self.policy.chars().map(both).collect()
    }
}

impl Head {
    pub(super) const START: Self = Self { seq: 0, hash: [0; 32], first: 1 };
}

pub(crate) fn resource_digest(class: &str, id: Option<&str>, secret: &Secret) -> Digest {
    let mut hasher = secret.hasher("resource");
    hasher.part(class).optional(id);
    hasher.finish()
}

pub(crate) fn operator_digest(name: &str, secret: &Secret) -> Digest {
    secret.digest("operator", &[name.as_bytes()])
}
