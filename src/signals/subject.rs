//! Whom an event is about (RFC 9493, and the complex subjects of Shared Signals), in each dialect.

use serde_json::Value;

use super::Refused;
use crate::lease::{Identity, Member, Name};

/// The most identifiers of one member.
const MAX_ALIASES: usize = 16;

const UNKNOWN: Refused =
    Refused::request("the subject is in no format that identifies a caller here");
const FOREIGN: Refused = Refused::Invalid(
    "access_denied",
    "the subject belongs to another issuer; if its `iss` stands for this issuer, list it in \
     `subject_issuers`",
);

const OTHER_TENANT: Refused = Refused::request(
    "the subject is a tenant that the config does not name; name the claim that has it in `claims`",
);

/// The members of a complex subject, narrowest first.
const MEMBERS: [(&str, Member); 7] = [
    ("session", Member::Session),
    ("user", Member::User),
    ("device", Member::Device),
    ("application", Member::Application),
    ("group", Member::Group),
    ("org_unit", Member::OrgUnit),
    ("tenant", Member::Tenant),
];

pub(crate) struct Subjects<'a> {
    /// What a subject may call the issuer whose callers it names.
    pub(crate) issuers: &'a [String],
    /// The members that the transmitter forbids leaving out.
    pub(crate) critical: &'a [String],
    /// Every tenant that the config names, if this issuer's callers have theirs from there. The
    /// transmitter may have a name of its own for it.
    pub(crate) fixed_tenants: Option<&'a [String]>,
}

pub(super) fn member_named(name: &str) -> Option<Member> {
    MEMBERS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, member)| *member)
}

impl Subjects<'_> {
    /// Returns the names of each member of the subject. `kinds` is what a simple subject's bare id
    /// may stand for.
    pub(super) fn read(
        &self,
        subject: &Value,
        kinds: &[Member],
    ) -> Result<Vec<Vec<Name>>, Refused> {
        // Okta's complex subject has no `format`.
        if format(subject).is_some_and(|format| format != "complex") {
            let names = self.names(subject, kinds, true)?;
            return if self.is_own_name_for_tenant(&names) {
                Err(OTHER_TENANT)
            } else {
                Ok(vec![names])
            };
        }
        let (mut members, mut partial) = (Vec::new(), false);
        let given = subject.as_object().ok_or(UNKNOWN)?.iter();
        for (key, value) in given.filter(|(key, _)| !["format", "subject_type"].contains(&&***key))
        {
            let names =
                member_named(key).ok_or(UNKNOWN).and_then(|m| self.names(value, &[m], true));
            match names {
                // Keycloak's word for every session of the user.
                Ok(names) if names == [Name(Member::Session, "ALL".into())] => partial = true,
                Ok(names) => members.push(names),
                Err(refused) if refused == FOREIGN || self.critical.contains(key) => {
                    return Err(refused);
                }
                Err(_) => partial = true,
            }
        }
        let personal = members.iter().flatten().any(Name::is_personal);
        // What is left out must not widen one person's event to a whole tenant.
        if members.is_empty() || (partial && !personal) {
            return Err(UNKNOWN);
        }
        members.retain(|names| !self.is_own_name_for_tenant(names));
        if members.is_empty() {
            return Err(OTHER_TENANT);
        }
        members.sort_by_key(|names| names.first().map(|name| name.0));
        Ok(members)
    }

    fn is_own_name_for_tenant(&self, names: &[Name]) -> bool {
        let unknown = |known: &[String], Name(member, name): &Name| {
            *member == Member::Tenant && !known.contains(name)
        };
        self.fixed_tenants.is_some_and(|known| names.iter().all(|name| unknown(known, name)))
    }

    fn names(
        &self,
        subject: &Value,
        kinds: &[Member],
        outermost: bool,
    ) -> Result<Vec<Name>, Refused> {
        let text = |key| {
            let text = subject.get(key).and_then(Value::as_str);
            text.filter(|text| (1..=Identity::MAX_NAME_BYTES).contains(&text.len())).ok_or(UNKNOWN)
        };
        let any_kind =
            |id: &str| -> Vec<_> { kinds.iter().map(|kind| Name(*kind, id.to_owned())).collect() };
        let email = |address: &str| Name(Member::Email, address.to_lowercase());
        let own_issuer = || {
            let named = text("iss")?.trim_end_matches('/');
            self.issuers
                .iter()
                .any(|own| own.trim_end_matches('/') == named)
                .then_some(())
                .ok_or(FOREIGN)
        };
        Ok(match &*format(subject).ok_or(UNKNOWN)? {
            // A device's or a tenant's id may be someone else's to give.
            "iss_sub" if !kinds.contains(&Member::User) => any_kind(text("sub")?),
            "iss_sub" => own_issuer().and(text("sub")).map(any_kind)?,
            "opaque" => any_kind(text("id")?),
            "did" => any_kind(text("url")?),
            "uri" => any_kind(text("uri")?),
            "email" => vec![email(text("email")?)],
            "phone_number" => vec![Name(Member::Phone, text("phone_number")?.to_owned())],
            "account" => {
                let uri = text("uri")?;
                any_kind(uri).into_iter().chain(uri.strip_prefix("acct:").map(email)).collect()
            }
            "jwt_id" => vec![Name(Member::Token, own_issuer().and(text("jti"))?.to_owned())],
            "aliases" if outermost => {
                let aliases = subject.get("identifiers").and_then(Value::as_array);
                let aliases = aliases.filter(|all| all.len() <= MAX_ALIASES).ok_or(UNKNOWN)?;
                let read: Vec<_> =
                    aliases.iter().map(|one| self.names(one, kinds, false)).collect();
                let refused = if read.contains(&Err(FOREIGN)) { FOREIGN } else { UNKNOWN };
                let names: Vec<_> = read.into_iter().flatten().flatten().collect();
                Some(names).filter(|names| !names.is_empty()).ok_or(refused)?
            }
            _ => return Err(UNKNOWN),
        })
    }
}

/// Google writes `subject_type`, and `iss-sub`.
fn format(subject: &Value) -> Option<String> {
    let format = subject.get("format").or_else(|| subject.get("subject_type"))?;
    Some(format.as_str().unwrap_or_default().replace('-', "_"))
}
