//! Whom a config serves, and at which upstreams. A reload can take either away from a running call.

use super::core::Core;
use crate::{
    config::Issuer,
    lease::{Caller, Execution, Identity},
    upstream::Upstreams,
};

pub(crate) struct Roster {
    /// Each reload raises it by one.
    pub(crate) generation: u64,
    issuers: Vec<Issuer>,
    upstreams: Upstreams,
}

impl Roster {
    pub(crate) fn new(core: &Core, generation: u64) -> Self {
        let (issuers, upstreams) = (core.settings.issuers.clone(), core.upstreams.clone());
        Self { generation, issuers, upstreams }
    }

    /// Whether the config has the call's issuer, its upstream, and a destination for it there.
    pub(crate) fn serves(&self, call: &Execution) -> bool {
        self.serves_caller(call.caller(), &call.request.question.access.upstream, call.public)
    }

    pub(crate) fn serves_caller(&self, caller: &Caller, upstream: &str, as_public: bool) -> bool {
        let issuer = &caller.identity.issuer;
        let is_known = caller.is_anonymous()
            || issuer == Identity::KEY_ISSUER
            || Issuer::named(&self.issuers, issuer).is_some();
        let has_destination = self.upstreams.get(upstream).is_some_and(|upstream| {
            upstream.destination(&caller.identity).is_some()
                && (upstream.settings.public || !as_public)
        });
        is_known && has_destination
    }
}
