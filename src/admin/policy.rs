//! The texts of the policy that is in force.

use crate::{
    config::FileError,
    gateway::Core,
    policy::{Archive, Sources},
    state::StateDir,
};

/// The files may hold an edit that the gateway has refused, so the set comes from its archive. A
/// command that serves the API itself has no set in force, and the files are its next. This blocks.
pub(super) fn sources(Core { settings, authority, .. }: &Core) -> Result<Sources, FileError> {
    let Some(hash) = authority.policy_hash() else {
        return Sources::of(settings, settings.policy.files.as_ref());
    };
    let receipts = StateDir(settings).receipts();
    let archived = Archive::new(&receipts, authority.secret.clone()).find(hash);
    archived.ok_or_else(|| {
        FileError::new(
            &receipts,
            "the policy in force is missing from its archive; reload to write it again",
        )
    })
}
