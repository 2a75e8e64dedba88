//! `leasegate check`. It opens no store, so it is safe beside a running gateway.

use std::{path::Path, sync::Arc};

use super::{
    Outcome,
    arguments::Check,
    survey,
    terminal::{say, tell},
};
use crate::{
    app::cautions,
    config::Settings,
    gateway::{Screens, listener},
    pem,
    policy::{Authzen, Compiled},
    sinks,
    store::Redis,
    upstream::{self, Vault},
};

pub(super) async fn check(config: &Path, arguments: Check) -> Outcome {
    let settings = Settings::load(config)?;
    settings.tls.as_ref().map(listener::tls).transpose()?;
    let mut authorities = settings.issuers.iter().filter_map(|issuer| issuer.ca.as_ref());
    authorities.try_for_each(|file| pem::certificates(file).map(drop))?;
    let servers = upstream::all(&settings, &Arc::new(Vault::without_users()), &Default::default())?;
    if !arguments.offline {
        if let Some(problem) = cautions::missing_programs(&settings).next() {
            return Err(problem.into());
        }
        servers.values().try_for_each(|server| server.try_sandbox())?;
    }
    Authzen::new(&settings)?;
    Screens::new(&settings)?;
    sinks::Prepared::new(&settings)?;
    settings.store.iter().try_for_each(Redis::check)?;
    let files = settings.policy.files.as_ref();
    let policy = Compiled::load(&settings, files)?;
    policy.warnings.iter().for_each(|warning| tell(format_args!("warning: {warning}")));
    cautions::of(&settings).iter().for_each(|caution| tell(format_args!("warning: {caution}")));
    if files.is_some() && policy.len() == 0 {
        tell("warning: the policy folder has no policy in a .cedar file, so everything is denied");
    }
    let policies = files.map_or(0, |_| policy.len());
    let (upstreams, issuers) = (settings.upstreams.len(), settings.issuers.len());
    say(format_args!(
        "{} is valid. Upstreams: {upstreams}. Issuers: {issuers}. Policies: {policies}.",
        config.display()
    ));
    if settings.policy.authzen.is_some() {
        say("The outside policy engine must also allow each call. Neither the engine nor any \
             issuer was contacted; `leasegate doctor` tries them.");
    }
    for issuer in settings.issuers.iter().filter(|issuer| issuer.is_multi_tenant()) {
        say(format_args!(
            "Clients cannot log in at {}, so give them their directory's URL, /t/TENANT/NAME/mcp; \
             `leasegate connect CLIENT --tenant TENANT` prints it.",
            issuer.url
        ));
    }
    if settings.store.is_some() {
        say("Redis was not contacted.");
    }
    if arguments.offline {
        Ok(())
    } else {
        survey::report(&settings, &servers, &arguments.visitor).await
    }
}
