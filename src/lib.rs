//! A reverse proxy for MCP servers that binds tasks to their owners, leases permissions and keeps
//! receipts.
//!
//! The product is the `leasegate` command. This library exists for that command and for the
//! fuzz targets, and has no interface for other programs.

mod admin;
mod app;
mod cli;
mod client;
mod clock;
mod config;
mod content;
mod enforce;
mod fair;
mod fleet;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gateway;
mod health;
mod identity;
mod lease;
mod mcp;
mod metrics;
mod oauth;
mod optional;
mod pem;
mod policy;
mod receipts;
mod results;
mod review;
mod secret;
mod signals;
mod sinks;
mod spreadsheet;
mod state;
mod store;
mod suggest;
mod target;
mod traces;
mod upstream;

const USER_AGENT: &str = concat!("leasegate/", env!("CARGO_PKG_VERSION"));

/// Runs the `leasegate` command with this process's arguments.
pub fn run() -> std::process::ExitCode {
    cli::run()
}

/// Property tests take the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
