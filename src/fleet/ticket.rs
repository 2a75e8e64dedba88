//! What admits one call from another replica. It is checked before the call's body is read.

use std::collections::HashMap;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    clock::{self, UnixMs},
    secret::{Cipher, CryptoError},
};

const VERSION: u32 = 1;
const CONTEXT: &[u8] = b"peer ticket";
/// Two replicas that serve have clocks within a minute of each other.
const VALID_MS: UnixMs = 120_000;
/// These take about 2 MiB, and allow some 200 calls a second.
const MAX_USED: usize = 50_000;

#[derive(Serialize, Deserialize)]
pub(super) struct Ticket {
    v: u32,
    /// The process that is called.
    instance: String,
    id: Uuid,
    issued_at: UnixMs,
}

/// The tickets that one process has taken, for as long as they would be valid.
pub(super) struct Admission {
    pub(super) instance: String,
    used: Mutex<HashMap<Uuid, UnixMs>>,
}

impl Ticket {
    pub(super) fn new(instance: &str) -> Self {
        Self { v: VERSION, instance: instance.into(), id: clock::new_id(), issued_at: clock::now() }
    }

    pub(super) fn encrypt(&self, cipher: &Cipher) -> Result<String, CryptoError> {
        cipher.encrypt(CONTEXT, self)
    }

    /// A call's body and its answer each open only with their own ticket.
    pub(super) fn context(&self, part: &str) -> Vec<u8> {
        format!("peer {part} {}", self.id).into_bytes()
    }
}

impl Admission {
    pub(super) fn new() -> Self {
        Self { instance: crate::secret::random_token(), used: Mutex::default() }
    }

    /// Takes each ticket once.
    pub(super) fn admit(&self, cipher: &Cipher, text: &str, now: UnixMs) -> Option<Ticket> {
        let ticket: Ticket = cipher.decrypt(CONTEXT, text)?;
        let is_valid = |issued_at: UnixMs| issued_at.abs_diff(now) <= VALID_MS;
        if ticket.v != VERSION || ticket.instance != self.instance || !is_valid(ticket.issued_at) {
            return None;
        }
        let mut used = self.used.lock();
        if used.len() == used.capacity() || used.len() >= MAX_USED {
            used.retain(|_, issued_at| is_valid(*issued_at));
        }
        let is_new = used.len() < MAX_USED && used.insert(ticket.id, ticket.issued_at).is_none();
        is_new.then_some(ticket)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_admits_once_at_its_own_process_in_its_time_under_its_key() {
        let [ours, theirs] = [1, 2].map(|byte| Cipher::new(&[byte; 32]).unwrap());
        let (admission, now) = (Admission::new(), clock::now());
        let issue = |instance: &str, cipher| Ticket::new(instance).encrypt(cipher).unwrap();
        let good = issue(&admission.instance, &ours);
        for (text, at) in [
            (issue(&admission.instance, &theirs), now),
            (issue(&Admission::new().instance, &ours), now),
            (good.clone(), now + 2 * VALID_MS),
            (good.clone(), now - 2 * VALID_MS),
        ] {
            assert!(admission.admit(&ours, &text, at).is_none());
        }
        assert!(admission.admit(&ours, &good, now).is_some());
        assert!(admission.admit(&ours, &good, now).is_none());
    }
}
