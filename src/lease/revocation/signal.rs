//! What an issuer or an operator says has changed, and whom that is about.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    clock::UnixMs,
    lease::{Field, Identity, Key, Resource, Subject},
};

/// One entry of the revocation log. The names of its fields are a stored format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Signal {
    /// Each repeat of an event has the same id.
    pub(crate) id: Uuid,
    pub(crate) impact: Impact,
    pub(crate) about: About,
    /// When it happened, by its sender's clock.
    pub(crate) at: UnixMs,
    /// When the signal stops mattering, or `None` if it never does.
    pub(crate) until: Option<UnixMs>,
    /// Narrows a recheck to the questions that touch it.
    pub(crate) resource: Option<Resource>,
    /// An outside engine's answer from an earlier revision of its data does not count.
    pub(crate) min_revision: Option<u64>,
}

/// What a security event does to the callers that it names.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Impact {
    /// Ends the leases, so that policy is asked again.
    Recheck,
    /// Refuses the tokens that were issued up to its time.
    End,
    /// Refuses the tokens that were issued up to its time, and every token of the session that it
    /// names.
    EndSession,
    /// Refuses every token, until a later `Enable`.
    Disable,
    Enable,
    /// Refuses every token.
    Purge,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct About {
    /// Must match in full.
    pub(crate) subject: Subject,
    /// The members of an event's subject, each as the names that it may go by.
    pub(crate) members: Vec<Vec<Name>>,
}

/// What an event can call a caller.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Name(pub(crate) Member, pub(crate) String);

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Member {
    Token,
    Session,
    User,
    Email,
    Phone,
    Device,
    Application,
    Group,
    OrgUnit,
    Tenant,
}

impl Signal {
    /// A token that does not say when it was issued may be as old as any.
    pub(super) fn came_after(&self, identity: &Identity) -> bool {
        identity.issued_at.is_none_or(|issued| issued <= self.at)
    }

    /// Whether `self` says all that `earlier` does, so that `earlier` need not be looked at.
    pub(super) fn supersedes(&self, earlier: &Self) -> bool {
        (self.impact, &self.about, &self.resource)
            == (earlier.impact, &earlier.about, &earlier.resource)
            && match self.impact {
                Impact::Recheck => self.min_revision >= earlier.min_revision,
                Impact::End | Impact::EndSession => self.at >= earlier.at,
                Impact::Disable | Impact::Enable | Impact::Purge => false,
            }
    }

    /// Whatever it is about has one of these.
    pub(crate) fn keys(&self) -> Vec<Key> {
        if let Some(resource) = &self.resource {
            return Key::reaching(resource);
        }
        let anchors: Vec<_> = self.about.anchors().collect();
        // A caller may be in hundreds of groups, so those have no keys.
        if anchors.is_empty() || anchors.iter().any(|name| name.0 == Member::Group) {
            Key::of_subject(&self.about.subject).into_iter().collect()
        } else {
            anchors.iter().map(|Name(member, name)| Key::member(*member, name)).collect()
        }
    }
}

impl About {
    /// A member that the credential has no claim for is left out, and the others must all match.
    /// That never widens a user, session or device to a whole tenant, group or application.
    pub(crate) fn matches(&self, identity: &Identity) -> bool {
        let personal = self.members.iter().flatten().any(Name::is_personal);
        let mut anchored = self.members.is_empty();
        for names in &self.members {
            // A caller without groups is in none.
            let comparable =
                |name: &Name| name.0 == Member::Group || identity.goes_by(name.0).next().is_some();
            match names.iter().find(|name| identity.has(name)) {
                Some(name) => anchored |= name.is_personal() || !personal,
                None if names.iter().any(comparable) => return false,
                None => {}
            }
        }
        anchored && self.subject.matches(identity)
    }

    /// The names of which a caller must have one to match.
    pub(crate) fn anchors(&self) -> impl Iterator<Item = &Name> {
        let personal = self.members.iter().flatten().any(Name::is_personal);
        self.members.iter().flatten().filter(move |name| name.is_personal() || !personal)
    }

    pub(super) fn names_session_of(&self, identity: &Identity) -> bool {
        self.members.iter().flatten().any(|name| name.0 == Member::Session && identity.has(name))
    }

    /// Whether both are about the same account, given a caller that both match. Enabling a user
    /// does not enable their tenant or group.
    pub(super) fn is_same_account(&self, other: &Self) -> bool {
        let is_user = |name: &Name| matches!(name.0, Member::User | Member::Email | Member::Phone);
        self == other
            || [self, other].iter().all(|about| about.members.iter().flatten().any(is_user))
    }

    /// Returns its names as receipts and operators know them.
    pub(crate) fn names(&self) -> impl Iterator<Item = (Field, &str)> {
        let members = self.members.iter().flatten().filter_map(|Name(member, name)| {
            let field = match member {
                Member::Session => Field::Session,
                Member::User | Member::Email | Member::Phone => Field::Principal,
                Member::Application => Field::Agent,
                Member::Tenant => Field::Tenant,
                Member::Token | Member::Device | Member::Group | Member::OrgUnit => return None,
            };
            Some((field, name.as_str()))
        });
        self.subject.names().chain(members)
    }
}

impl Member {
    pub(crate) const ALL: [Self; 10] = [
        Self::Token,
        Self::Session,
        Self::User,
        Self::Email,
        Self::Phone,
        Self::Device,
        Self::Application,
        Self::Group,
        Self::OrgUnit,
        Self::Tenant,
    ];
}

impl Name {
    /// It names one person, or something of theirs.
    pub(crate) fn is_personal(&self) -> bool {
        self.0 <= Member::Device
    }
}
