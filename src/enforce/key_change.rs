//! What the rotation or update of a key means for its running work.

use super::running::watches_under;
use crate::lease::{Authority, Key, KeyChange};

/// Has the key's work decided again, and its standing streams look at their end again.
pub(super) fn act_on(authority: &Authority, change: &KeyChange) {
    let keys = Vec::from_iter(Key::of_subject(&change.subject()));
    for owner in authority.executions.owners(&keys) {
        for stream in authority.executions.of_owner(owner, |call| call.standing) {
            stream.move_end();
        }
    }
    authority.watches.urge(watches_under(authority, &keys));
}
