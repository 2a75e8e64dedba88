//! `egress`, `egress_always` and `egress_private`: where a program may connect.

use std::{fmt, net::IpAddr};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::Deserialize;
use url::Host;

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Egress {
    /// While an execution runs.
    pub(crate) for_work: Vec<HostRule>,
    pub(crate) always: Vec<HostRule>,
    /// The private addresses that a listed name may resolve to.
    pub(crate) private: Vec<Network>,
}

/// `HOST:PORT` or `*.DOMAIN:PORT`. Without a port it stands for 443 and 80.
#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", example = &"api.example.com:443")]
pub(crate) struct HostRule {
    host: Host,
    subdomains: bool,
    port: Option<u16>,
}

#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", example = &"10.1.0.0/16")]
pub(crate) struct Network(pub(crate) IpNet);

/// The one spelling of a host: lower case, without a final dot, and an address as an address.
pub(crate) fn host_of(text: &str) -> Option<Host> {
    let is_name = |name: &str| {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        name.split('.').all(|label| !label.is_empty() && label.bytes().all(allowed))
    };
    let host = Host::parse(text.strip_suffix('.').unwrap_or(text)).ok();
    host.filter(|host| !matches!(host, Host::Domain(name) if !is_name(name)))
}

impl Egress {
    /// Whether it has every entry of `other`, each for at least as long.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        other.for_work.iter().all(|rule| self.for_work.contains(rule) || self.always.contains(rule))
            && other.always.iter().all(|rule| self.always.contains(rule))
            && other.private.iter().all(|network| self.private.contains(network))
    }
}

impl HostRule {
    pub(crate) fn matches(&self, host: &Host, port: u16) -> bool {
        let fits = match (host, &self.host) {
            (Host::Domain(name), Host::Domain(domain)) if self.subdomains => {
                name.strip_suffix(domain).is_some_and(|front| front.ends_with('.'))
            }
            _ => *host == self.host,
        };
        fits && self.port.map_or(matches!(port, 80 | 443), |own| own == port)
    }
}

impl TryFrom<String> for HostRule {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        const FORM: &str = r#"write a destination as "api.example.com:443" or "*.example.com:443", without a scheme or a path"#;
        super::value::no_template(&text)?;
        let (host, port) = match text.trim().rsplit_once(':').filter(|(_, p)| !p.ends_with(']')) {
            Some((host, port)) => (host, Some(port.parse().ok().filter(|p| *p > 0).ok_or(FORM)?)),
            None => (text.trim(), None),
        };
        let domain = host.strip_prefix("*.");
        let host = host_of(domain.unwrap_or(host));
        let host = host.filter(|host| domain.is_none() || matches!(host, Host::Domain(_)));
        Ok(Self { host: host.ok_or(FORM)?, subdomains: domain.is_some(), port })
    }
}

impl fmt::Display for HostRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let port = self.port.map(|port| format!(":{port}")).unwrap_or_default();
        write!(f, "{}{}{port}", if self.subdomains { "*." } else { "" }, self.host)
    }
}

impl TryFrom<String> for Network {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        let network = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
        network.map(Self).ok_or(r#"write an address or a network, such as "10.1.0.0/16""#)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_matches_each_spelling_of_its_destination_and_no_other() {
        for (rule, host, port, expected) in [
            ("API.Example.com:443", "api.example.COM.", 443, true),
            ("api.example.com:443", "api.example.com", 80, false),
            ("api.example.com", "api.example.com", 80, true),
            ("api.example.com", "api.example.com", 22, false),
            ("example.com", "api.example.com", 443, false),
            ("*.example.com", "a.b.example.com", 443, true),
            ("*.example.com", "example.com", 443, false),
            ("*.example.com", "badexample.com", 443, false),
            ("b\u{fc}cher.example", "xn--bcher-kva.example", 443, true),
            ("127.0.0.1:8", "0x7f.1", 8, true),
            ("[::1]", "[0::1]", 443, true),
        ] {
            let parsed = HostRule::try_from(rule.to_owned()).unwrap();
            assert_eq!(parsed.matches(&host_of(host).unwrap(), port), expected, "{rule} {host}");
        }
        for bad in ["", "*", "*:443", "a.*.com", "https://a.com", "a.com/x", "a.com:0", "*.1.2.3.4"]
        {
            assert!(HostRule::try_from(bad.to_owned()).is_err(), "{bad}");
        }
    }
}
