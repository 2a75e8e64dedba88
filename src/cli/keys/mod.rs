//! `leasegate keys`.

mod change;
mod consent;
mod create;
mod import;
mod list;
mod which;

use clap::Subcommand;

use self::which::Which;
use super::{Outcome, examples, operator::Api};

const LIST: &str = "\
Examples:
  leasegate keys list --group writers
  leasegate keys list --status active --unused-for 30d";

const ROTATE: &str = "\
Example:
  leasegate keys rotate alice --overlap 1h";

const UPDATE: &str = "\
Examples:
  leasegate keys update alice --all --remove-group writers --add-group readers
  leasegate keys update alice --expires 90d";

#[derive(Subcommand)]
pub(super) enum Keys {
    /// Create a key and print it. The key is shown only this once
    #[command(after_help = examples::KEYS_CREATE)]
    Create(create::NewKey),
    /// Create a key for each row of a CSV file, all or none
    Import(import::Import),
    /// List keys with their last use, and without their secrets
    #[command(after_help = LIST)]
    List(list::KeyFilter),
    /// Show one key, without its secret
    Show(Which),
    /// Give a key a new secret and print it. Its sessions and running work go on
    #[command(after_help = ROTATE)]
    Rotate(change::Rotate),
    /// Change a key's groups, scopes or end, with effect at once
    #[command(after_help = UPDATE)]
    Update(change::Update),
    /// Revoke a key permanently, and stop its running work
    Revoke(change::Revoke),
}

pub(super) async fn run(api: &Api, command: Keys) -> Outcome {
    match command {
        Keys::Create(key) => create::run(api, key).await,
        Keys::Import(file) => import::run(api, file).await,
        Keys::List(filter) => list::list(api, filter).await,
        Keys::Show(which) => list::show(api, which).await,
        Keys::Rotate(rotation) => change::rotate(api, rotation).await,
        Keys::Update(update) => change::update(api, update).await,
        Keys::Revoke(revocation) => change::revoke(api, revocation).await,
    }
}
