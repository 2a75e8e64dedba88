//! Implementations of [`crate::lease::Store`].

mod backup;
mod charges;
mod checked_file;
mod embedded;
mod redis;
mod tables;
mod witness;

pub(crate) use self::{
    backup::Backup,
    embedded::{Embedded, OpenError},
    redis::{Redis, Role},
};

const OTHER_SECRET: &str = "the data was written with a different `secret`; set that secret again, \
                            or list it first in `old_secrets`";

/// The room that callers share, where the disk or Redis's `maxmemory` does not set a lower limit.
const MAX_ROOM: u64 = 4 << 30;

/// An entry of the revocation log, as stores pass it to each other.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
struct Logged {
    number: u64,
    expires_at: Option<crate::clock::UnixMs>,
    entry: String,
}

#[cfg(test)]
mod tests;
