//! The `Authorization` header (RFC 6750), and where it came from.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use http::{HeaderMap, header::AUTHORIZATION};

use crate::identity::Source;

pub(crate) fn bearer(header: &str) -> Option<&str> {
    let (scheme, token) = header.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// The token of the first such header.
pub(crate) fn first_token(headers: &HeaderMap) -> Option<&str> {
    bearer(headers.get(AUTHORIZATION)?.to_str().ok()?)
}

/// A balancer adds its client's address last. Anyone can claim one, so it only divides the turns
/// of the `peer` further.
pub(crate) fn source(peer: IpAddr, headers: &HeaderMap) -> Source {
    let last = headers.get_all("x-forwarded-for").iter().next_back();
    let named = last.and_then(|list| list.to_str().ok()?.rsplit(',').next()).map(str::trim);
    let address = |text: &str| text.parse().or(text.parse().map(|own: SocketAddr| own.ip())).ok();
    (Some(network(peer)), named.and_then(address).map(network))
}

/// One host often has a whole /64.
fn network(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(own) => Ipv6Addr::from_bits(own.to_bits() >> 64 << 64).into(),
        own => own,
    }
}
