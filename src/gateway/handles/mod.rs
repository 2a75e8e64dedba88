//! The ids that a server hands out and takes back. Each works only for its owner.

pub(crate) mod encrypted;
pub(crate) mod session;
pub(crate) mod tool;
