//! What every request needs, whichever upstream it is for.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;

use super::{core::Core, roster::Roster, screens::Screens};
use crate::{
    config::{Approvals, Issuer, Limits, Settings},
    enforce::Enforcer,
    lease::{Authority, Execution, Resource},
    receipts::Journal,
    traces::Tracer,
    upstream::Vault,
};

/// A routed request holds these and its own upstream. It does not hold the [`Core`], so a stream
/// that outlives a reload does not keep the whole of the old config alive.
pub(crate) struct Services {
    pub(crate) authority: Arc<Authority>,
    pub(crate) enforcer: Arc<Enforcer>,
    pub(crate) vault: Arc<Vault>,
    pub(crate) journal: Arc<Journal>,
    pub(crate) tracer: Option<Arc<Tracer>>,
    pub(crate) screens: Arc<Screens>,
    pub(crate) settings: SharedSettings,
    /// These services belong to the roster of this generation.
    generation: u64,
    latest: Arc<ArcSwap<Roster>>,
}

/// The settings that apply to a request at any upstream.
pub(crate) struct SharedSettings {
    pub(crate) limits: Limits,
    pub(crate) approvals: Approvals,
    pub(crate) issuers: Vec<Issuer>,
    pub(crate) base_url: String,
    pub(crate) has_engine: bool,
    pub(crate) remember_reads: Duration,
    /// A read can be of any of these classes.
    pub(crate) classes: Vec<String>,
}

impl Services {
    pub(crate) fn new(core: &Core, generation: u64, latest: Arc<ArcSwap<Roster>>) -> Self {
        Self {
            authority: core.authority.clone(),
            enforcer: core.enforcer.clone(),
            vault: core.vault.clone(),
            journal: core.journal.clone(),
            tracer: core.tracer.clone(),
            screens: core.screens.clone(),
            settings: SharedSettings::new(&core.settings),
            generation,
            latest,
        }
    }

    /// Whether a reload that came while the request was read no longer serves it.
    pub(crate) fn has_dropped(&self, call: &Execution) -> bool {
        let latest = self.latest.load();
        latest.generation != self.generation && !latest.serves(call)
    }
}

impl SharedSettings {
    fn new(settings: &Settings) -> Self {
        let rules = settings.upstreams.values().flat_map(|upstream| upstream.rules());
        let named = rules.flat_map(|(_, rule)| &rule.resources).map(|rule| rule.class.as_str());
        Self {
            limits: settings.limits,
            approvals: settings.approvals.clone(),
            issuers: settings.issuers.clone(),
            base_url: settings.base_url(),
            has_engine: settings.policy.authzen.is_some(),
            remember_reads: settings.content.remember_reads,
            classes: named.chain([Resource::PROMPT, Resource::URI]).map(Into::into).collect(),
        }
    }
}
