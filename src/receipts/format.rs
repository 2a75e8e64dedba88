//! One line of the chain.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    lease::{Access, Basis, Facts, Field, Happening, Identity, Verdict},
    secret::{Digest, Secret, as_hex},
};

pub(super) const VERSION: u32 = 1;

/// What a segment's own key encrypts.
pub(super) const DETAIL_CONTEXT: &[u8] = b"receipt detail";

#[derive(Serialize, Deserialize)]
pub(super) struct Line<'a> {
    pub(super) v: u32,
    pub(super) seq: u64,
    pub(super) time: String,
    #[serde(flatten)]
    pub(super) body: Body<'a>,
    pub(super) replica: Cow<'a, str>,
    /// Names the secret behind the signature.
    pub(super) key: Cow<'a, str>,
    /// SHA-256 of the line before, without its line feed.
    #[serde(serialize_with = "as_hex", deserialize_with = "hex::deserialize")]
    pub(super) prev: [u8; 32],
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Body<'a> {
    Segment {
        public_key: String,
    },
    Decision {
        id: Uuid,
        verdict: Verdict,
        upstream: Cow<'a, str>,
        method: Cow<'a, str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        tool: Option<Cow<'a, str>>,
        facts: Facts,
        execution: Uuid,
        #[serde(skip_serializing_if = "Option::is_none")]
        continues: Option<Uuid>,
        #[serde(skip_serializing_if = "Option::is_none")]
        task: Option<Uuid>,
        /// The approval under which it ran.
        #[serde(skip_serializing_if = "Option::is_none")]
        grant: Option<Uuid>,
        #[serde(skip_serializing_if = "Option::is_none")]
        policy: Option<Digest>,
        #[serde(default, skip_serializing_if = "Basis::is_empty")]
        basis: Basis,
        #[serde(skip_serializing_if = "Option::is_none")]
        request: Option<Digest>,
        subjects: Arc<Subjects>,
        resources: Arc<[Digest]>,
        question: Stored,
    },
    Event {
        id: Uuid,
        #[serde(flatten)]
        what: Happening,
        about: Uuid,
        #[serde(skip_serializing_if = "Option::is_none")]
        upstream: Option<Cow<'a, str>>,
        subjects: Subjects,
        /// The names behind `subjects`, encrypted.
        names: String,
        /// An operator's, encrypted.
        #[serde(skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        operator: Option<Digest>,
        /// The name behind `operator`, encrypted.
        #[serde(skip_serializing_if = "Option::is_none")]
        operator_name: Option<String>,
    },
    /// The decision `of` was made `count` more times.
    Summary {
        of: Uuid,
        count: u64,
    },
    Checkpoint {
        /// Lines before this one were removed by retention.
        first: u64,
        /// Nothing follows in this segment.
        closed: bool,
        signature: String,
    },
}

pub(super) type Subjects = BTreeMap<Field, Digest>;

/// An encrypted [`Asked`], or the `seq` of the line in this segment that holds it.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Stored {
    At(u64),
    Encrypted(String),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Asked<'a> {
    pub(super) caller: Cow<'a, Identity>,
    pub(super) access: Cow<'a, Access>,
}

/// The end of a chain. A copy in the store shows when a tail has been cut off.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Head {
    pub(super) seq: u64,
    #[serde(with = "hex")]
    pub(super) hash: [u8; 32],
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
