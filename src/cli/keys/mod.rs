//! `leasegate keys`.

mod create;

use clap::Subcommand;
use http::Method;
use serde_json::Value;

use super::{
    Outcome, examples,
    manage::{list, report, with_reason},
    operator::Api,
};

#[derive(Subcommand)]
pub(super) enum Keys {
    /// Create a key and print it. The key is shown only this once
    #[command(after_help = examples::KEYS_CREATE)]
    Create(create::NewKey),
    /// List every key, without its secret
    List,
    /// Revoke a key permanently, and stop its running work
    Revoke {
        /// The key's id from `leasegate keys list`, not the key itself
        id: String,
        /// Your reason, which is recorded in the receipt
        #[arg(long)]
        reason: Option<String>,
    },
}

pub(super) async fn run(api: &Api, command: Keys) -> Outcome {
    match command {
        Keys::Create(key) => create::run(api, key).await?,
        Keys::List => {
            let columns = "id status principal tenant agent purpose groups expires_at";
            let none = "No keys. `leasegate keys create --principal NAME` makes one.";
            list(api, "keys", Value::Null, columns, none).await?;
        }
        Keys::Revoke { id, reason } => {
            // It may be the key itself, which must not be repeated.
            let id: uuid::Uuid =
                id.parse().map_err(|_| "give the key's id, from `leasegate keys list`")?;
            let revoked = api
                .call(Method::DELETE, &with_reason(format!("/v1/keys/{id}"), reason), &())
                .await?;
            report(&revoked, "/stopped", &format!("Key {id} is revoked."));
        }
    }
    Ok(())
}
