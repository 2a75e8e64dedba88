//! Who is asking, and which part of that owns a handle.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    clock::UnixMs,
    fair::Holder,
    lease::{Introspected, Member, Name, TextHash},
    secret::{Digest, Secret},
};

/// What a credential says. An absent claim equals only another absent one.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) issuer: String,
    pub(crate) principal: String,
    pub(crate) tenant: Option<String>,
    pub(crate) agent: Option<String>,
    pub(crate) purpose: Option<String>,
    pub(crate) session: Option<String>,
    pub(crate) groups: Vec<String>,
    /// Its issuer left the groups out of the token, as Entra does when there are many.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) groups_unknown: bool,
    pub(crate) scopes: Vec<String>,
    pub(crate) issued_at: Option<UnixMs>,
    pub(crate) expires_at: Option<UnixMs>,
    /// What else its issuer's events may call it. Policy does not see these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) aliases: Vec<Name>,
}

/// An identity with its keyed hashes, which are worked out once for each credential.
pub(crate) struct Caller {
    pub(crate) identity: Identity,
    /// What handles are bound to. A refreshed token has the same owner.
    pub(crate) owner: Digest,
    /// Covers all that policy sees of the caller.
    pub(crate) fingerprint: Digest,
    /// Its shares are counted for this.
    pub(crate) holder: Holder,
    /// Its access token, if that is to be exchanged or introspected.
    pub(crate) token: Option<Arc<str>>,
    pub(crate) introspected: Option<Arc<Introspected>>,
    /// Which of its key's texts it showed. A caller from a record has none.
    pub(crate) key_text: Option<TextHash>,
}

/// The optional parts of an owner. Issuer, principal, tenant, agent and purpose always count.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Bind {
    pub(crate) session: bool,
    /// A task works only in the MCP session that started it.
    pub(crate) connection: bool,
}

/// The names by which callers are revoked and found.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Field {
    Session,
    Principal,
    Agent,
    Tenant,
    Issuer,
}

/// The callers who match every name that is given. A name can have at most 1024 bytes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("minProperties" = 1))]
pub(crate) struct Subject {
    /// An issuer's URL, or `leasegate` for keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = Identity::MAX_NAME_BYTES))]
    pub(crate) issuer: Option<String>,
    /// A user or a service.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = Identity::MAX_NAME_BYTES))]
    pub(crate) principal: Option<String>,
    /// A tenant.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = Identity::MAX_NAME_BYTES))]
    pub(crate) tenant: Option<String>,
    /// An agent that acts for a principal.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = Identity::MAX_NAME_BYTES))]
    pub(crate) agent: Option<String>,
    /// A login session, or a key's id.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = Identity::MAX_NAME_BYTES))]
    pub(crate) session: Option<String>,
}

/// Who a limit of fair use is counted for.
#[derive(Clone, Copy)]
pub(crate) enum Party {
    Principal,
    /// All callers without a tenant count as one.
    Tenant,
}

impl Party {
    pub(crate) fn names(self, identity: &Identity) -> [Option<&str>; 3] {
        let tenant = identity.tenant.as_deref();
        match self {
            Self::Principal => [tenant, Some(&identity.issuer), Some(&identity.principal)],
            Self::Tenant => [tenant, None, None],
        }
    }
}

impl Identity {
    /// The issuer of the gateway's own keys.
    pub(crate) const KEY_ISSUER: &str = "leasegate";

    /// The longest name in a credential or a revocation.
    pub(crate) const MAX_NAME_BYTES: usize = 1024;

    pub(crate) fn names(&self) -> impl Iterator<Item = (Field, &str)> {
        Field::ALL.into_iter().filter_map(|field| Some((field, self.name(field)?)))
    }

    pub(crate) fn is_key(&self) -> bool {
        self.issuer == Self::KEY_ISSUER
    }

    pub(crate) fn has_expired(&self) -> bool {
        self.expires_at.is_some_and(|at| at <= crate::clock::now())
    }

    /// Returns a copy without the groups and scopes, which can be long.
    pub(crate) fn names_only(&self) -> Self {
        Self { groups: Vec::new(), scopes: Vec::new(), ..self.clone() }
    }

    fn name(&self, field: Field) -> Option<&str> {
        match field {
            Field::Session => self.session.as_deref(),
            Field::Principal => Some(&self.principal),
            Field::Agent => self.agent.as_deref(),
            Field::Tenant => self.tenant.as_deref(),
            Field::Issuer => Some(&self.issuer),
        }
    }

    /// Its aliases of that kind or, without any, the part of the caller that corresponds to it.
    pub(crate) fn goes_by(&self, member: Member) -> impl Iterator<Item = &str> {
        let aliases = self.aliases.iter().filter(move |name| name.0 == member);
        let own = match member {
            _ if aliases.clone().next().is_some() => &[],
            Member::Session => self.session.as_slice(),
            Member::User => std::slice::from_ref(&self.principal),
            Member::Application => self.agent.as_slice(),
            Member::Group => &self.groups,
            Member::Tenant => self.tenant.as_slice(),
            _ => &[],
        };
        aliases.map(|name| &name.1).chain(own).map(String::as_str)
    }

    pub(in crate::lease) fn has(&self, Name(member, name): &Name) -> bool {
        self.goes_by(*member).any(|own| own == name)
    }
}

impl Caller {
    pub(crate) fn new(identity: Identity, bind: Bind, secret: &Secret) -> Self {
        let hasher = |kind, session: Option<&str>| {
            let mut hasher = secret.hasher(kind);
            hasher.part(&identity.issuer).part(&identity.principal);
            for claim in [&identity.tenant, &identity.agent, &identity.purpose] {
                hasher.optional(claim.as_deref());
            }
            hasher.optional(session);
            hasher
        };
        let session = identity.session.as_deref();
        let owner = hasher("owner", if bind.session { session } else { None }).finish();
        let mut fingerprint = hasher("caller", session);
        for list in [&identity.groups, &identity.scopes] {
            for item in list {
                fingerprint.part(item);
            }
            fingerprint.optional(None);
        }
        if identity.groups_unknown {
            fingerprint.part("groups unknown");
        }
        let tenant = identity.tenant.as_deref();
        let holder = Holder::new(&identity.issuer, tenant, &identity.principal, secret);
        let fingerprint = fingerprint.finish();
        Self {
            owner,
            fingerprint,
            holder,
            identity,
            token: None,
            introspected: None,
            key_text: None,
        }
    }

    /// Its leases are its token's alone, since the issuer may withdraw that one and no other.
    pub(crate) fn introspected(self, introspected: Arc<Introspected>, secret: &Secret) -> Self {
        let token = introspected.token.clone();
        let fingerprint = secret.digest("token", &[&self.fingerprint.0, token.as_bytes()]);
        Self { fingerprint, token: Some(token), introspected: Some(introspected), ..self }
    }

    /// About how much memory it takes.
    pub(crate) fn bytes(&self) -> usize {
        let identity = &self.identity;
        let lists = [&identity.groups, &identity.scopes].into_iter().flatten().map(String::as_str);
        let others = [identity.purpose.as_deref(), self.token.as_deref()].into_iter().flatten();
        let aliases = identity.aliases.iter().map(|name| &*name.1);
        let texts =
            identity.names().map(|(_, name)| name).chain(lists).chain(aliases).chain(others);
        // A list may have room for twice its items, and the allocator rounds each text up.
        let text_bytes = |text: &str| 2 * size_of::<String>() + text.len().next_multiple_of(16);
        let introspected = if self.introspected.is_some() { 2 } else { 1 };
        introspected * (size_of::<Self>() + texts.map(text_bytes).sum::<usize>())
    }

    /// Its issuer's last word was that the token is revoked.
    pub(crate) fn is_withdrawn(&self) -> bool {
        self.introspected.as_ref().is_some_and(|token| token.is_revoked())
    }

    /// Only a public upstream serves a caller without a credential.
    pub(crate) fn is_anonymous(&self) -> bool {
        self.identity.issuer.is_empty()
    }
}

impl Field {
    /// Narrowest first, which is the best order to pick an index in.
    pub(crate) const ALL: [Self; 5] =
        [Self::Session, Self::Principal, Self::Agent, Self::Tenant, Self::Issuer];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Session => "session",
            Self::Principal => "principal",
            Self::Agent => "agent",
            Self::Tenant => "tenant",
            Self::Issuer => "issuer",
        }
    }

    /// The keyed hash that stands for `name` in indexes and receipts.
    pub(crate) fn digest(self, name: &str, secret: &Secret) -> Digest {
        secret.digest(self.as_str(), &[name.as_bytes()])
    }
}

impl Subject {
    pub(crate) fn of_key(id: uuid::Uuid) -> Self {
        let issuer = Some(Identity::KEY_ISSUER.to_owned());
        Self { issuer, session: Some(id.to_string()), ..Self::default() }
    }

    /// The names that are given, narrowest first.
    pub(crate) fn names(&self) -> impl Iterator<Item = (Field, &str)> {
        let names = [&self.session, &self.principal, &self.agent, &self.tenant, &self.issuer];
        Field::ALL
            .into_iter()
            .zip(names)
            .filter_map(|(field, name)| Some((field, name.as_deref()?)))
    }

    pub(crate) fn matches(&self, identity: &Identity) -> bool {
        self.names().all(|(field, name)| identity.name(field) == Some(name))
    }
}
