//! The real binary, over HTTP, between real MCP clients and servers. `scripts/setup` installs them.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::indexing_slicing, clippy::panic)]
#![allow(unreachable_pub)]

mod backup;
mod baseline;
mod checks;
mod clients;
mod commands;
mod compose;
mod conformance;
mod consent;
mod credentials;
mod durability;
mod engine;
mod failover;
mod fair_use;
mod faults;
mod identity;
mod introspection;
mod login;
mod outages;
mod policy;
mod protocol;
mod quirks;
mod races;
mod reload;
mod replicas;
mod requests;
mod revocation;
mod rotation;
mod signals;
mod stdio;
mod streams;
mod support;
mod tasks;
mod tenants;
mod watchdog;
