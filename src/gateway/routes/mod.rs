//! The URLs that the gateway serves itself, beside the MCP endpoints.

mod commit;
mod consent;
mod events;
pub(crate) mod health;
pub(crate) mod metadata;
mod peer;
pub(crate) mod table;
