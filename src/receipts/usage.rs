//! What a segment uses: how many of its bytes are whose, and which policy sets it names.
//!
//! It is kept in a file beside the segment, and worked out from the lines again if that is missing.

use std::{
    collections::{HashMap, HashSet},
    fs,
    io::{self, Write},
};

use serde::{Deserialize, Serialize};

use super::{format::Subjects, segment::Segment};
use crate::{
    lease::{Field, Identity},
    secret::{Digest, Secret},
    state,
};

const VERSION: u32 = 1;
/// Only the heaviest can be over a share, so the lighter half is forgotten at this many.
const MAX_COUNTED: usize = 7000;
/// A file leaves out those who have less than this part of the segment.
const LEAST_PART: u64 = 1000;
const NO_TENANT: Digest = Digest([0; 16]);
const STRANGERS: Digest = Digest([0xff; 16]);

/// Whom a line is counted for. It is made of the hashes that the line shows.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Account {
    pub(super) tenant: Digest,
    pub(super) principal: Digest,
}

/// What one or more lines in a row use.
#[derive(Clone, Copy)]
pub(super) struct Charge {
    pub(super) account: Option<Account>,
    pub(super) policy: Option<Digest>,
    pub(super) bytes: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Usage {
    v: u32,
    /// All sizes are those of the lines, before any compression.
    pub(super) bytes: u64,
    pub(super) tenants: Counts,
    pub(super) principals: Counts,
    pub(super) policies: HashSet<Digest>,
}

/// The bytes of each tenant, or of each principal.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Counts(HashMap<Digest, u64>);

/// What a line of any type says of its use.
#[derive(Default, Deserialize)]
struct Uses {
    #[serde(default)]
    subjects: Subjects,
    policy: Option<Digest>,
}

impl Account {
    /// Returns `None` for a line that is about no one caller.
    pub(super) fn of(subjects: &Subjects, secret: &Secret) -> Option<Self> {
        let (issuer, principal) = (subjects.get(&Field::Issuer)?, subjects.get(&Field::Principal)?);
        let tenant = subjects.get(&Field::Tenant).copied();
        let is_stranger = tenant.is_none() && *issuer == Field::Issuer.digest("", secret);
        Some(Self::new(if is_stranger { Some(STRANGERS) } else { tenant }, *issuer, *principal))
    }

    pub(super) fn of_caller(caller: &Identity, secret: &Secret) -> Self {
        let tenant = caller.tenant.as_ref().map(|name| Field::Tenant.digest(name, secret));
        let tenant = tenant.or(caller.issuer.is_empty().then_some(STRANGERS));
        let issuer = Field::Issuer.digest(&caller.issuer, secret);
        Self::new(tenant, issuer, Field::Principal.digest(&caller.principal, secret))
    }

    fn new(tenant: Option<Digest>, issuer: Digest, principal: Digest) -> Self {
        let tenant = tenant.unwrap_or(NO_TENANT);
        // The three are unrelated keyed hashes, so no caller can make two of these equal.
        let [a, b, c] = [tenant, issuer, principal].map(|own| u128::from_be_bytes(own.0));
        Self { tenant, principal: Digest((a ^ b ^ c).to_be_bytes()) }
    }
}

impl Usage {
    /// Reads the file beside `segment`, or else its lines.
    pub(super) fn of(segment: &Segment, secret: &Secret) -> io::Result<Self> {
        if let Some(saved) = Self::saved(segment) {
            return Ok(saved);
        }
        let mut usage = Self::default();
        segment.read(|_, line| {
            let Uses { subjects, policy } = serde_json::from_slice(line).unwrap_or_default();
            let account = Account::of(&subjects, secret);
            usage.add(Charge { account, policy, bytes: line.len() as u64 + 1 });
        })?;
        usage.save(segment);
        Ok(usage)
    }

    pub(super) fn saved(segment: &Segment) -> Option<Self> {
        let saved: Self = serde_json::from_slice(&fs::read(segment.usage_path()).ok()?).ok()?;
        (saved.v == VERSION).then_some(saved)
    }

    pub(super) fn add(&mut self, Charge { account, policy, bytes }: Charge) {
        self.bytes += bytes;
        self.policies.extend(policy);
        if let Some(Account { tenant, principal }) = account {
            self.tenants.add(tenant, bytes);
            self.principals.add(principal, bytes);
        }
    }

    /// Keeps only what the file has. A file that is lost or cut short is made again, so this neither
    /// syncs nor fails.
    pub(super) fn save(&mut self, segment: &Segment) {
        for counts in [&mut self.tenants, &mut self.principals] {
            counts.0.retain(|_, bytes| *bytes >= self.bytes / LEAST_PART);
        }
        self.v = VERSION;
        let file =
            state::private().write(true).create(true).truncate(true).open(segment.usage_path());
        _ = file.and_then(|mut file| file.write_all(&serde_json::to_vec(self)?));
    }
}

impl Counts {
    pub(super) fn get(&self, whose: Digest) -> u64 {
        self.0.get(&whose).copied().unwrap_or(0)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Digest, u64)> {
        self.0.iter().map(|(whose, bytes)| (*whose, *bytes))
    }

    pub(super) fn add(&mut self, whose: Digest, bytes: u64) {
        let count = self.0.entry(whose).or_default();
        *count = count.saturating_add(bytes);
        if self.0.len() >= MAX_COUNTED {
            let mut all = Vec::from_iter(self.iter());
            all.select_nth_unstable_by_key(MAX_COUNTED / 2, |(_, bytes)| *bytes);
            self.0 = all.into_iter().skip(MAX_COUNTED / 2).collect();
        }
    }

    pub(super) fn subtract(&mut self, whose: Digest, bytes: u64) {
        match self.get(whose).saturating_sub(bytes) {
            0 => self.0.remove(&whose),
            left => self.0.insert(whose, left),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_heaviest_are_counted_among_any_number_of_light_ones() {
        let (mut counts, heavy) = (Counts::default(), Digest([9; 16]));
        for number in 0..50_000u128 {
            counts.add(Digest(number.to_be_bytes()), 1);
            counts.add(heavy, 2);
        }
        assert_eq!(counts.get(heavy), 100_000);
        assert!(counts.0.len() < MAX_COUNTED);
    }
}
