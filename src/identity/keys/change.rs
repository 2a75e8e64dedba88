//! Rotating and updating a key, and putting that on record.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::{Key, Keys, new_text};
use crate::{
    clock,
    lease::{
        Authority, Event, Happening, KeyChange, KeyEdit, KeyHistory, KeyStep, KeyTerms, KeyUpdate,
        StoreError,
    },
};

/// A write that failed may have landed. It is looked for this long, so that it gets its receipt.
const DOUBT_TIME: Duration = Duration::from_secs(24 * 3600);
const PAUSE: Duration = Duration::from_secs(1);

impl Keys {
    /// Returns the key's new text, which cannot be had again, and the key's history up to then.
    pub(crate) async fn rotate(
        &self,
        key: &Key,
        overlap: Duration,
        reason: Option<String>,
    ) -> Result<(String, KeyHistory), StoreError> {
        let (text, hash) = new_text();
        let edit = KeyEdit::Rotate { text: hash, overlap_ms: clock::millis(overlap) };
        Ok((text, self.change(key, edit, reason).await?.after.1))
    }

    pub(crate) async fn update(
        &self,
        key: &Key,
        update: KeyUpdate,
        reason: Option<String>,
    ) -> Result<(), StoreError> {
        self.change(key, KeyEdit::Update(update), reason).await.map(drop)
    }

    async fn change(
        &self,
        key: &Key,
        edit: KeyEdit,
        reason: Option<String>,
    ) -> Result<KeyStep, StoreError> {
        let what = match edit {
            KeyEdit::Rotate { .. } => Happening::KeyRotated,
            KeyEdit::Update(_) => Happening::KeyUpdated,
        };
        let change = KeyChange::new(key.id, key.name.clone(), KeyTerms::of(&key.identity), edit);
        // A start looks for the event's id in the log, to tell whether the store has lost it.
        let event = Event::new(what, key.id, None, key.identity.names());
        let event = Event { id: change.id, reason, ..event };
        let authority = &self.authority;
        let logged = authority.revocations.log_key_change(&change).await;
        if let Some(step) = authority.revocations.keys().step(&change) {
            authority.note(event.with_details(details(&change, &step)));
            return Ok(step);
        }
        tokio::spawn(timeout(DOUBT_TIME, record_if_logged(authority.clone(), change, event)));
        Err(logged.err().unwrap_or_else(|| StoreError("it has lost the change".into())))
    }
}

async fn record_if_logged(authority: Arc<Authority>, change: KeyChange, event: Event) {
    let step = loop {
        match authority.revocations.keys().step(&change) {
            Some(step) => break step,
            None => sleep(PAUSE).await,
        }
    };
    authority.note(event.with_details(details(&change, &step)));
}

fn details(change: &KeyChange, KeyStep { before, after }: &KeyStep) -> Value {
    let time = |time: Option<_>| time.map(clock::rfc3339);
    match change.edit {
        KeyEdit::Update(_) => {
            let [before, after] = [before, after].map(|(terms, _)| {
                let KeyTerms { groups, scopes, expires_at } = terms;
                json!({ "groups": groups, "scopes": scopes, "expires_at": time(*expires_at) })
            });
            json!({ "before": before, "after": after })
        }
        KeyEdit::Rotate { overlap_ms, .. } => {
            let [before, after] = [before, after].map(|(_, history)| {
                let previous = time(history.previous_end.map(|end| end.at));
                json!({ "rotated_at": time(history.rotated_at), "previous_expires_at": previous })
            });
            let overlap = humantime::format_duration(Duration::from_millis(overlap_ms));
            json!({ "overlap": overlap.to_string(), "before": before, "after": after })
        }
    }
}
