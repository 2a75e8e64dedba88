//! The canonical request, and the question that it puts to policy.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    lease::Caller,
    secret::{Digest, Secret},
};

/// The most resources that one call may name, or one result may link.
pub(crate) const MAX_PARENTS: usize = 10_000;

/// By name, what else a server may take a fact for. `None` is its absence.
pub(crate) type OtherFacts = BTreeMap<String, Vec<Option<Fact>>>;

/// The one reading of a call that is decided on and forwarded.
pub(crate) struct CanonicalRequest {
    pub(crate) method: &'static str,
    pub(crate) question: Arc<Question>,
    /// Covers owner, upstream, method, name and arguments, and nothing that differs on a repeat.
    pub(crate) hash: Option<Digest>,
    pub(crate) terms: Terms,
    pub(crate) flaw: Option<Flaw>,
}

/// What the operator says of a tool, beyond what policy sees.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(crate) work: Work,
    /// It may not run as a task.
    pub(crate) barred: bool,
    /// Its worker is given a permit.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) permit: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) sealed_copy: bool,
    #[serde(default, skip_serializing_if = "Changed::is_none")]
    pub(crate) changed: Changed,
    /// Until when an approved call may go on in further rounds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) approved_until: Option<crate::clock::UnixMs>,
    /// The call was read without the schema that it needs, so it may be refused but not forwarded.
    #[serde(skip)]
    pub(crate) awaits_schema: bool,
    #[serde(skip)]
    pub(crate) path_flaw: Option<PathFlaw>,
}

/// Why a path is refused, where its caller can mend that and learns nothing of policy.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum PathFlaw {
    Spelling,
    Size,
}

/// What the gateway did to a call's arguments, which its answer must say.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Changed {
    pub(crate) redacted: bool,
    pub(crate) dropped: bool,
}

/// Whether a person must approve, or has.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Approval {
    Needed,
    Granted(uuid::Uuid),
    /// Only the receipt of the refusal has this.
    Denied(uuid::Uuid),
}

/// Why a request cannot be allowed, whatever policy would say.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Flaw {
    UnknownTool,
    /// An argument that policy needs is missing or mistyped, or there are too many parents.
    BadArgument,
    BarredFromBackground,
    /// The credential lacks a scope that the tool requires.
    MissingScope,
    /// The caller's tenant is not listed, or its names cannot fill the upstream's templates.
    Unserved,
    /// A handle that never existed, has expired or is someone else's.
    UnknownHandle,
    /// The store could not say whose a handle is, or could not record a new one.
    StoreDown,
    /// Its owner has shown no valid credential for `max_unattended`.
    Unattended,
    /// A worker asked for an action, a class or a method that its execution does not have.
    BeyondPermit,
    /// Sealed work asked for something new.
    Sealed,
    /// The destination is not listed, or resolves to a private address.
    Destination,
    Secret,
    /// The classifier blocked it.
    Classified,
    /// The classifier gave no answer in time.
    Unclassified,
    /// A result does not have the shape that its projection expects.
    Misshapen,
    /// An operator denied its approval.
    Disapproved,
}

/// All that policy sees. A lease answers exactly one.
pub(crate) struct Question {
    pub(crate) caller: Arc<Caller>,
    pub(crate) access: Access,
    pub(crate) digest: Digest,
    /// The size of `access` in a receipt, before it is encrypted.
    pub(crate) bytes: usize,
}

/// The part of a question that is not about the caller.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Access {
    pub(crate) upstream: Arc<str>,
    pub(crate) target: Target,
    pub(crate) effect: Effect,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) resources: Vec<Resource>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) facts: BTreeMap<String, Fact>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) other_facts: OtherFacts,
    /// The optional facts that the call left out. Replay tells them from those that were not read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) absent_facts: Vec<String>,
    /// What is wrong with a flawed request, in a sentence that holds none of the caller's text. It is
    /// for the receipt, and policy does not see it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) fault: Option<Box<str>>,
    /// The URIs that a result links or embeds. They are read, whatever the effect.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) links: Vec<String>,
    /// What the credential must have, whatever policy says.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) scopes: Vec<String>,
    /// No lease may answer it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) fresh: bool,
    /// Where a connection would go. It is for the receipt, and policy does not see it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) destination: Option<String>,
    /// Without this, the call needs approval only if policy asks for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) approval: Option<Approval>,
    /// For publishing: the classes of what the owner has read lately.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) recently_read: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Target {
    /// Connecting and listing.
    Upstream,
    Tool(String),
    Prompt(String),
    /// An MCP resource, by its URI.
    Resource(String),
}

/// What a call does to its resources. A worker may ask for its tool's effect, or an earlier one.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Effect {
    Read,
    #[default]
    Write,
    Publish,
}

/// Whether a task depends on its permission while it runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Work {
    /// Reads or writes as it runs, so it is cancelled when its authority ends.
    #[default]
    Live,
    /// Computes on inputs fixed at its start, so it may finish.
    Sealed,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Resource {
    pub(crate) class: String,
    /// Without an id, the resource is its whole class.
    pub(crate) id: Option<String>,
    /// The id is a resolved path, so the resource is in each folder above it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) path: bool,
    /// It stands for all that policy names below the path.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) deep: bool,
    /// The path may get a name under which it can be read, so the call needs `read` on it too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) moved: bool,
    /// The patterns that were held against the files below, whose matches the question has.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) searched: Vec<String>,
    /// It stands for this other name of the path, which policy must not rule out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) alias: Option<String>,
}

/// An argument that the config shows to policy.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Fact {
    Long(i64),
    Decimal(String),
    String(String),
    Bool(bool),
    Strings(Vec<String>),
    /// A fact is unknown in a list of tools, where no arguments exist yet.
    Unknown,
}

impl CanonicalRequest {
    /// A request with no arguments of its own.
    pub(crate) fn plain(method: &'static str, question: Arc<Question>) -> Self {
        Self { method, question, hash: None, terms: Terms::default(), flaw: None }
    }
}

impl Question {
    pub(crate) fn new(caller: Arc<Caller>, mut access: Access, secret: &Secret) -> Arc<Self> {
        // Each live task keeps one.
        access.resources.shrink_to_fit();
        // The stored form, so that a new field cannot be left out of a lease's key. Strings,
        // integers and maps keyed by strings always serialize.
        let stored = serde_json::to_vec(&access).unwrap_or_default();
        let mut hasher = secret.hasher("question");
        hasher.part(caller.fingerprint.0).part(&stored);
        Arc::new(Self { caller, access, digest: hasher.finish(), bytes: stored.len() })
    }

    pub(crate) fn lacks_scope(&self) -> bool {
        self.access.needs_more_than(&self.caller.identity.scopes)
    }
}

impl Access {
    pub(crate) fn read(upstream: &Arc<str>, target: Target) -> Self {
        Self {
            upstream: upstream.clone(),
            target,
            effect: Effect::Read,
            resources: Vec::new(),
            facts: BTreeMap::new(),
            other_facts: BTreeMap::new(),
            absent_facts: Vec::new(),
            fault: None,
            links: Vec::new(),
            scopes: Vec::new(),
            fresh: false,
            destination: None,
            approval: None,
            recently_read: Vec::new(),
        }
    }

    /// Servers normalize a URI before they look it up, so policy must allow both spellings.
    pub(crate) fn of_resource(upstream: &Arc<str>, uri: &str) -> Self {
        let links = normalized(uri).into_iter().collect();
        Self { links, ..Self::read(upstream, Target::Resource(uri.to_owned())) }
    }

    /// Each way to read the facts, with the one as sent first. Policy must allow them all.
    pub(crate) fn fact_readings(&self) -> Vec<BTreeMap<&String, &Fact>> {
        let mut readings = vec![BTreeMap::from_iter(&self.facts)];
        for (name, others) in &self.other_facts {
            for reading in readings.clone() {
                readings.extend(others.iter().map(|other| {
                    let mut changed = reading.clone();
                    changed.remove(name);
                    changed.extend(other.as_ref().map(|fact| (name, fact)));
                    changed
                }));
            }
        }
        readings
    }

    pub(crate) fn needs_more_than(&self, scopes: &[String]) -> bool {
        self.scopes.iter().any(|scope| !scopes.contains(scope))
    }

    pub(crate) fn tool(&self) -> Option<&str> {
        match &self.target {
            Target::Tool(name) => Some(name),
            _ => None,
        }
    }

    /// The name by which the config has a table for it.
    pub(crate) fn tool_or_prompt(&self) -> Option<&str> {
        match &self.target {
            Target::Tool(name) | Target::Prompt(name) => Some(name),
            _ => None,
        }
    }

    /// The id of the grant under which it runs.
    pub(crate) fn grant(&self) -> Option<uuid::Uuid> {
        if let Some(Approval::Granted(id)) = self.approval { Some(id) } else { None }
    }

    /// The id of the request for approval whose denial refuses it.
    pub(crate) fn denial(&self) -> Option<uuid::Uuid> {
        if let Some(Approval::Denied(id)) = self.approval { Some(id) } else { None }
    }

    /// The names in it that tend to differ from one call of a tool to the next.
    pub(crate) fn ids_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let target = if let Target::Resource(uri) = &mut self.target { Some(uri) } else { None };
        let named =
            self.resources.iter_mut().flat_map(|own| own.id.iter_mut().chain(&mut own.alias));
        target.into_iter().chain(named).chain(&mut self.links)
    }

    /// The classes within which a worker may commit.
    pub(crate) fn classes(&self) -> BTreeSet<&str> {
        self.resources.iter().map(|resource| &*resource.class).collect()
    }

    /// Every resource in the question, as class and id.
    pub(crate) fn parents(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        let target = match &self.target {
            Target::Prompt(name) => Some((Resource::PROMPT, Some(name.as_str()))),
            Target::Resource(uri) => Some((Resource::URI, Some(uri.as_str()))),
            Target::Upstream | Target::Tool(_) => None,
        };
        let named = self
            .resources
            .iter()
            .filter(|r| !r.is_reach())
            .map(|r| (r.class.as_str(), r.id.as_deref()));
        let linked = self.links.iter().map(|uri| (Resource::URI, Some(uri.as_str())));
        target.into_iter().chain(named).chain(linked)
    }
}

impl Changed {
    pub(crate) fn is_none(&self) -> bool {
        *self == Self::default()
    }
}

impl Effect {
    pub(crate) fn up_to(self) -> impl Iterator<Item = Self> {
        [Self::Read, Self::Write, Self::Publish].into_iter().filter(move |other| *other <= self)
    }

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Publish => "publish",
        }
    }
}

impl Resource {
    /// The class of MCP's own resources.
    pub(crate) const URI: &str = "resource";
    /// The class under which receipts list prompts.
    pub(crate) const PROMPT: &str = "prompt";
    /// The classes under which an outside engine and an invalidation know the rest.
    pub(crate) const TOOL: &str = "tool";
    pub(crate) const UPSTREAM: &str = "upstream";

    pub(crate) fn new(class: &str, id: Option<String>) -> Self {
        Self {
            class: class.to_owned(),
            id,
            path: false,
            deep: false,
            moved: false,
            searched: Vec::new(),
            alias: None,
        }
    }

    /// Whether it only says how far the call reaches from a path that the question also has.
    pub(crate) fn is_reach(&self) -> bool {
        self.deep || self.moved || self.alias.is_some()
    }
}

/// `uri` as a URL parser would spell it, without needless escapes, if that differs.
pub(crate) fn normalized(uri: &str) -> Option<String> {
    let mut parts = uri.split('%');
    let mut plain = parts.next()?.to_owned();
    for part in parts {
        let escape = part
            .split_at_checked(2)
            .and_then(|(digits, rest)| Some((*hex::decode(digits).ok()?.first()?, rest)));
        match escape.filter(|(byte, _)| byte.is_ascii_alphanumeric() || b"-._".contains(byte)) {
            Some((byte, rest)) => plain.extend([byte.into()].into_iter().chain(rest.chars())),
            None => plain.extend(["%", part]),
        }
    }
    Some(url::Url::parse(&plain).map_or(plain, String::from)).filter(|normal| normal != uri)
}
