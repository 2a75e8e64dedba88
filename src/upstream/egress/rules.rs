//! Where the processes of one upstream may connect. A reload changes this for open connections too.

use std::net::IpAddr;

use url::{Host, Url};

use super::address::{is_public, plain};
use crate::config::{Egress, HostRule};

pub(super) struct Rules {
    pub(super) egress: Egress,
    /// Always open to a worker with a permit, wherever its name resolves to.
    gateway: Option<(Host, u16)>,
}

/// Where an open connection leads, and on what grounds.
pub(super) struct Target {
    pub(super) host: Host,
    pub(super) port: u16,
    pub(super) address: IpAddr,
    /// It was decided for running work, and ends with that work.
    pub(super) for_work: bool,
}

impl Rules {
    pub(super) fn new(egress: Egress, gateway: Option<&str>) -> Self {
        let url = gateway.and_then(|url| Url::parse(url).ok());
        let gateway =
            url.and_then(|url| Some((url.host()?.to_owned(), url.port_or_known_default()?)));
        Self { egress, gateway }
    }

    pub(super) fn is_gateway(&self, host: &Host, port: u16) -> bool {
        self.gateway.as_ref().is_some_and(|own| own.0 == *host && own.1 == port)
    }

    /// Whether a listed name may lead to `address`.
    pub(super) fn may_resolve_to(&self, address: IpAddr) -> bool {
        is_public(address) || self.egress.private.iter().any(|own| own.0.contains(&plain(address)))
    }

    pub(super) fn allow(&self, Target { host, port, address, for_work }: &Target) -> bool {
        let lists = |rules: &[HostRule]| rules.iter().any(|rule| rule.matches(host, *port));
        let is_listed = lists(&self.egress.always) || (*for_work && lists(&self.egress.for_work));
        self.is_gateway(host, *port)
            || (is_listed && (!matches!(host, Host::Domain(_)) || self.may_resolve_to(*address)))
    }
}
