//! Credentials on their way in, and what a client is told when it needs another.

pub(crate) mod bearer;
pub(crate) mod challenge;
pub(crate) mod consent_link;
pub(crate) mod nesting;
pub(crate) mod worker;
