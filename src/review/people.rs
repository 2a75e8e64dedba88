//! Who can call the gateway: live keys, the holders of tokens, and users whom only policy names.

use std::collections::{BTreeSet, HashSet};

use uuid::Uuid;

use crate::{
    clock::{self, UnixMs},
    config::Issuer,
    gateway::Core,
    identity::TokenHolder,
    lease::{Identity, Member, StoreError},
    policy::Analysis,
};

/// Past this many, a note only counts the credentials that it is about.
const MAX_NOTES: usize = 20;

/// One credential. Someone with two keys is two of these.
pub(crate) struct Person {
    pub(crate) identity: Identity,
    pub(crate) credential: Credential,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Credential {
    Key(Uuid),
    /// The newest token, and when it was last seen.
    Token(UnixMs),
    /// Policy names this user of an issuer, who has shown no token.
    Unseen,
}

/// Whom a question is about.
#[derive(Default)]
pub(crate) struct Whom {
    pub(crate) principal: Option<String>,
    pub(crate) tenant: Option<String>,
    pub(crate) issuer: Option<String>,
    pub(crate) group: Option<String>,
    pub(crate) key: Option<Uuid>,
}

pub(crate) struct People {
    /// In the order of their positions.
    pub(crate) all: Vec<Person>,
    /// Why someone who was asked about is not among them.
    pub(crate) notes: Vec<String>,
    pub(crate) gaps: Vec<String>,
}

impl People {
    pub(crate) async fn gather(
        core: &Core,
        policies: &[&Analysis],
        whom: &Whom,
    ) -> Result<Self, StoreError> {
        let (identities, issuers) = (&core.identities, &core.settings.issuers);
        let (keys, (holders, unreadable)) =
            tokio::try_join!(identities.keys.list(), identities.holders.list())?;
        let mut gaps = Vec::new();
        if !issuers.is_empty() && whom.key.is_none() {
            gaps.push(unseen_gap(&holders, whom.tenant.as_ref()));
        }
        if unreadable > 0 {
            gaps.push("Some records of token holders cannot be decrypted with this secret.".into());
        }

        let unseen = unseen(policies, issuers, &holders);
        let keys = keys.into_iter().map(|key| (key.identity, Credential::Key(key.id)));
        let holders = holders.into_iter().map(|own| (own.identity, Credential::Token(own.seen_at)));
        let everyone =
            keys.chain(holders).chain(unseen.into_iter().map(|own| (own, Credential::Unseen)));
        let mut all = Vec::from_iter(
            everyone
                .map(|(identity, credential)| Person { identity, credential })
                .filter(|person| whom.takes(person, policies)),
        );
        all.sort_by_cached_key(Person::position);

        let (is_about_one, mut notes) =
            (whom.principal.is_some() || whom.key.is_some(), Vec::new());
        if all.is_empty() {
            notes.push(
                "No key and no known token holder matches. Names are compared exactly.".into(),
            );
        }
        all.retain(|person| {
            let end = person.end(core);
            notes.extend(end.filter(|_| is_about_one).map(|end| person.note(end)));
            end.is_none()
        });
        if notes.len() > MAX_NOTES {
            notes = vec![format!("{} credentials of this principal have ended.", notes.len())];
        }
        Ok(Self { all, notes, gaps })
    }
}

fn unseen_gap(holders: &[TokenHolder], tenant: Option<&String>) -> String {
    let own =
        holders.iter().filter(|own| tenant.is_none() || own.identity.tenant.as_ref() == tenant);
    let oldest = own.map(|own| own.first_seen_at).min();
    let since = oldest.map_or("no token is on record".into(), |time| {
        format!("the record begins at {}", clock::rfc3339(time))
    });
    format!(
        "An issuer's users are listed only if they have called in the last 90 days or policy names \
         them; {since}."
    )
}

fn unseen(policies: &[&Analysis], issuers: &[Issuer], holders: &[TokenHolder]) -> Vec<Identity> {
    let names = holders.iter().map(|own| (&*own.identity.issuer, &*own.identity.principal));
    let (seen, mut found) = (HashSet::<_>::from_iter(names), Vec::new());
    for user in BTreeSet::from_iter(policies.iter().flat_map(|policy| policy.named("User"))) {
        if let Some(names) = user.split_once('#').filter(|names| !seen.contains(names))
            && let Some(issuer) = Issuer::named(issuers, names.0)
        {
            let mut identity = Identity {
                issuer: names.0.into(),
                principal: names.1.into(),
                ..Identity::default()
            };
            let filed =
                BTreeSet::from_iter(policies.iter().flat_map(|own| own.tenants_of(&identity)));
            let only = filed.first().filter(|_| filed.len() == 1);
            identity.tenant = issuer.tenant.as_ref().or(only).cloned();
            found.push(identity);
        }
    }
    found
}

impl Whom {
    fn takes(&self, Person { identity, credential }: &Person, policies: &[&Analysis]) -> bool {
        let is_member =
            |group: &String| policies.iter().any(|own| own.is_in_group(identity, group));
        self.principal.as_ref().is_none_or(|name| *name == identity.principal)
            && (self.tenant.is_none() || self.tenant == identity.tenant)
            && self.issuer.as_ref().is_none_or(|name| *name == identity.issuer)
            && self.key.is_none_or(|id| *credential == Credential::Key(id))
            && self.group.as_ref().is_none_or(is_member)
    }
}

impl Person {
    /// Its place in a list, which no other credential has.
    pub(crate) fn position(&self) -> [String; 6] {
        let Identity { tenant, principal, issuer, agent, purpose, .. } = self.identity.names_only();
        let key =
            if let Credential::Key(id) = self.credential { id.to_string() } else { "".into() };
        let [tenant, agent, purpose] = [tenant, agent, purpose].map(Option::unwrap_or_default);
        [tenant, principal, issuer, agent, purpose, key]
    }

    /// Why it can do nothing.
    fn end(&self, core: &Core) -> Option<&'static str> {
        let (identity, revocations) = (&self.identity, &core.authority.revocations);
        if let Credential::Key(_) = self.credential {
            let revoked = revocations.standing(identity).revoked.then_some("is revoked");
            return revoked.or(identity.has_expired().then_some("has expired"));
        }
        // Whoever has only lost a login or a token can get another.
        let mut next = Identity { session: None, issued_at: Some(UnixMs::MAX), ..identity.clone() };
        next.aliases.retain(|name| name.0 != Member::Session);
        let issuer = Issuer::named(&core.settings.issuers, &identity.issuer);
        let is_trusted = issuer.is_some_and(|own| {
            self.credential == Credential::Unseen || own.speaks_for(identity.tenant.as_deref())
        });
        let revoked = revocations.standing(&next).revoked.then_some("are revoked");
        revoked.or((!is_trusted).then_some("are no longer accepted"))
    }

    fn note(&self, end: &str) -> String {
        match self.credential {
            Credential::Key(id) => format!("The key {id} {end}."),
            _ => format!("This principal's tokens from {} {end}.", self.identity.issuer),
        }
    }
}
