//! Putting on record that a credential was shown after it had expired or been revoked.
//!
//! Whoever has such a credential can repeat it without end. So only its first refusal is recorded at
//! once, and the others are counted for events that come ever more rarely.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    clock::{self, UnixMs},
    fair::Holder,
    lease::{Authority, Caller, Event, Field, Happening, Identity},
    secret::Digest,
};

/// Each pause before a count is recorded is six times the last, up to an hour.
const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// A principal's further credentials are counted together, under the principal's name alone.
const MAX_OF_PRINCIPAL: usize = 8;
/// This holds about 30,000 credentials. A tenant may have as many bytes as are still free, and its
/// further ones are counted together under the tenant's name alone.
const MAX_BYTES: usize = 16 << 20;
/// What a counter takes beside its names.
const COUNTER_BYTES: usize = 448;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Lapse {
    Expired,
    Revoked,
}

pub(crate) struct Refusals {
    authority: Arc<Authority>,
    counters: Mutex<Counters>,
}

#[derive(Default)]
struct Counters {
    all: HashMap<Kind, Counter>,
    bytes: usize,
    bytes_by_tenant: HashMap<Digest, usize>,
    count_by_principal: HashMap<Digest, usize>,
}

/// The refusals that one counter stands for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Kind {
    /// A digest of the credential, the principal or the tenant.
    whose: Digest,
    lapse: Lapse,
    is_key: bool,
}

struct Counter {
    holder: Holder,
    names: Vec<(Field, String)>,
    /// The attempts that are not on record yet, and the time of the first of them.
    attempts: u64,
    since: UnixMs,
    recorded_at: Instant,
    pause: Duration,
}

impl Refusals {
    pub(super) fn new(authority: Arc<Authority>) -> Arc<Self> {
        Arc::new(Self { authority, counters: Mutex::default() })
    }

    /// `caller` is that of a key in the store, or of a token that its issuer has vouched for.
    pub(crate) fn note(&self, caller: &Caller, lapse: Lapse) {
        if !self.authority.lacks_room(caller) {
            let event = self.counters.lock().count(caller, lapse, Instant::now());
            event.into_iter().for_each(|event| _ = self.authority.note(event));
        }
    }

    /// Records the counts as they become due. Never returns.
    pub(crate) async fn record_counts(self: Arc<Self>) {
        loop {
            sleep(FIRST_PAUSE / 2).await;
            self.record_due(Instant::now());
        }
    }

    /// Records every count, for a gateway that stops.
    pub(crate) fn close(&self) {
        self.record_due(Instant::now() + LONGEST_PAUSE);
    }

    fn record_due(&self, now: Instant) {
        self.counters.lock().record_due(now, |event| self.authority.note(event).is_some());
    }
}

impl Counters {
    /// Returns the event of a first refusal.
    fn count(&mut self, caller: &Caller, lapse: Lapse, now: Instant) -> Option<Event> {
        let Caller { identity, holder, fingerprint, .. } = caller;
        let kind = |whose| Kind { whose, lapse, is_key: identity.issuer == Identity::KEY_ISSUER };
        let of_tenant = self.bytes_by_tenant.get(&holder.tenant).copied().unwrap_or(0);
        let of_principal = self.count_by_principal.get(&holder.principal).copied().unwrap_or(0);
        let has_room = of_tenant + self.bytes < MAX_BYTES;
        let (whose, fields): (_, &[_]) = if self.all.contains_key(&kind(*fingerprint))
            || (has_room && of_principal < MAX_OF_PRINCIPAL)
        {
            (*fingerprint, &Field::ALL)
        } else if has_room || self.all.contains_key(&kind(holder.principal)) {
            (holder.principal, &[Field::Principal, Field::Tenant, Field::Issuer])
        } else if self.bytes < MAX_BYTES || self.all.contains_key(&kind(holder.tenant)) {
            (holder.tenant, &[Field::Tenant])
        } else {
            (Holder::GATEWAY.tenant, &[])
        };
        match self.all.entry(kind(whose)) {
            Entry::Occupied(known) => {
                known.into_mut().add();
                None
            }
            Entry::Vacant(place) => {
                let names = identity.names().filter(|(field, _)| fields.contains(field));
                let counter = place.insert(Counter {
                    holder: *holder,
                    names: names.map(|(field, name)| (field, name.to_owned())).collect(),
                    attempts: 0,
                    since: 0,
                    recorded_at: now,
                    pause: FIRST_PAUSE,
                });
                self.bytes += counter.bytes();
                *self.bytes_by_tenant.entry(holder.tenant).or_default() += counter.bytes();
                *self.count_by_principal.entry(holder.principal).or_default() += 1;
                Some(counter.event(kind(whose)))
            }
        }
    }

    /// A count stays until `record` has taken it. A counter is forgotten after an idle hour.
    fn record_due(&mut self, now: Instant, mut record: impl FnMut(Event) -> bool) {
        self.all.retain(|kind, counter| {
            let waited = now.saturating_duration_since(counter.recorded_at);
            if counter.attempts == 0 && waited >= LONGEST_PAUSE {
                self.bytes -= counter.bytes();
                subtract(&mut self.bytes_by_tenant, counter.holder.tenant, counter.bytes());
                subtract(&mut self.count_by_principal, counter.holder.principal, 1);
                return false;
            }
            if counter.attempts > 0 && waited >= counter.pause && record(counter.event(*kind)) {
                (counter.attempts, counter.recorded_at) = (0, now);
                counter.pause = LONGEST_PAUSE.min(6 * counter.pause);
            }
            true
        });
    }
}

impl Counter {
    fn add(&mut self) {
        if self.attempts == 0 {
            self.since = clock::now();
        }
        self.attempts += 1;
    }

    /// Without any attempts counted, it is the event of the first.
    fn event(&self, kind: Kind) -> Event {
        let names = self.names.iter().map(|(field, name)| (*field, name.as_str()));
        Event::new(Happening::CredentialRefused, clock::new_id(), None, names).with_details(json!({
            "why": kind.lapse,
            "credential": if kind.is_key { "key" } else { "token" },
            "attempts": self.attempts.max(1),
            "since": (self.attempts > 0).then(|| clock::rfc3339(self.since)),
        }))
    }

    fn bytes(&self) -> usize {
        COUNTER_BYTES + self.names.iter().map(|(_, name)| name.len()).sum::<usize>()
    }
}

fn subtract(sums: &mut HashMap<Digest, usize>, whose: Digest, amount: usize) {
    let left = sums.remove(&whose).unwrap_or(0).saturating_sub(amount);
    sums.extend((left > 0).then_some((whose, left)));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{lease::Bind, secret::Secret};

    fn caller(secret: &Secret, tenant: &str, principal: &str, session: usize) -> Caller {
        let identity = Identity {
            issuer: "https://id.example".into(),
            principal: principal.into(),
            tenant: Some(tenant.into()),
            session: Some(format!("{session:01000}")),
            ..Identity::default()
        };
        Caller::new(identity, Bind { session: true, connection: false }, secret)
    }

    fn attempts(events: &[Event]) -> u64 {
        events.iter().map(|event| json!(event.details)["attempts"].as_u64().unwrap()).sum()
    }

    #[test]
    fn a_day_of_attempts_with_many_credentials_is_counted_in_few_events() {
        let (secret, began) = (Secret::new("secret").unwrap(), Instant::now());
        let callers = Vec::from_iter((0..100).map(|login| caller(&secret, "acme", "eve", login)));
        let (mut counters, mut events) = (Counters::default(), Vec::new());
        let record = |counters: &mut Counters, events: &mut Vec<_>, seconds| {
            counters.record_due(began + Duration::from_secs(seconds), |event| {
                events.push(event);
                true
            });
        };
        for (step, caller) in (0..8640).zip(callers.iter().cycle()) {
            let now = began + Duration::from_secs(10 * step);
            events.extend(counters.count(caller, Lapse::Expired, now));
            record(&mut counters, &mut events, 10 * step);
        }
        // A count that could not be recorded is not lost.
        counters.record_due(began + Duration::from_secs(100_000), |_| false);
        record(&mut counters, &mut events, 100_000);
        assert_eq!(attempts(&events), 8640);
        assert!(events.len() <= (MAX_OF_PRINCIPAL + 1) * (24 + 5), "{}", events.len());
        record(&mut counters, &mut events, 200_000);
        assert!(counters.all.is_empty() && counters.count_by_principal.is_empty());
        assert_eq!((counters.bytes, counters.bytes_by_tenant.len()), (0, 0));
    }

    #[test]
    fn a_tenant_with_very_many_leaves_room_for_another() {
        let (secret, now) = (Secret::new("secret").unwrap(), Instant::now());
        let mut counters = Counters::default();
        let mut refuse = |tenant, principal: &str| {
            counters.count(&caller(&secret, tenant, principal, 0), Lapse::Revoked, now)
        };
        let loud = Vec::from_iter((0..7000).filter_map(|user| refuse("acme", &user.to_string())));
        assert_eq!(loud.last().unwrap().names, [(Field::Tenant, "acme".into())]);
        assert_eq!(refuse("globex", "bob").unwrap().names.len(), 4);
        assert!(loud.len() < 6000 && counters.bytes < MAX_BYTES / 2 + 4096);
    }
}
