//! The parts that one config makes.

use std::sync::Arc;

use super::screens::Screens;
use crate::{
    config::Settings,
    enforce::Enforcer,
    fleet::Peers,
    identity::Identities,
    lease::Authority,
    receipts::Journal,
    signals::Receivers,
    sinks::Sinks,
    traces::Tracer,
    upstream::{Upstreams, Vault},
};

/// The gateway, its admin port and the commands share these. `app/` builds them, and builds a new
/// set at each reload.
pub(crate) struct Core {
    pub(crate) settings: Settings,
    pub(crate) authority: Arc<Authority>,
    pub(crate) identities: Arc<Identities>,
    pub(crate) upstreams: Upstreams,
    pub(crate) vault: Arc<Vault>,
    pub(crate) enforcer: Arc<Enforcer>,
    pub(crate) signals: Receivers,
    pub(crate) screens: Arc<Screens>,
    pub(crate) journal: Arc<Journal>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) sinks: Arc<Sinks>,
    pub(crate) tracer: Option<Arc<Tracer>>,
}
