//! `leasegate keys create`.

use clap::Args;
use http::Method;

use crate::cli::{
    Outcome,
    manage::warn,
    operator::Api,
    terminal::{cell, say, show, tell},
};

#[derive(Args, serde::Serialize)]
pub(in crate::cli) struct NewKey {
    /// The user or service that the key identifies
    #[arg(long)]
    principal: String,
    /// The principal's tenant
    #[arg(long)]
    tenant: Option<String>,
    /// The agent that acts for the principal
    #[arg(long)]
    agent: Option<String>,
    /// What the key is for, as a label that policy sees
    #[arg(long)]
    purpose: Option<String>,
    /// A group that policy sees; repeat it for more
    #[arg(long = "group", value_name = "GROUP")]
    groups: Vec<String>,
    /// A scope that policy sees; repeat it for more
    #[arg(long = "scope", value_name = "SCOPE")]
    scopes: Vec<String>,
    /// How long the key is valid, such as 12h or 90d [default: until revoked]
    #[arg(long = "expires", value_name = "TIME")]
    expires_in: Option<String>,
}

pub(super) async fn run(api: &Api, key: NewKey) -> Outcome {
    let made = api.call(Method::POST, "/v1/keys", &key).await?;
    // The key alone goes to standard output, so that a script can take it.
    tell(format_args!(
        "Created the key with id {}. Keep the key, because it is not shown again.",
        cell(&made, "/id")
    ));
    show(&made, || say(cell(&made, "/key")));
    warn(&made);
    if cell(&made, "/status") == "revoked" {
        tell(
            "warning: this key will be refused, because a revocation matches it; see \
                     `leasegate revocations list`",
        );
    }
    Ok(())
}
