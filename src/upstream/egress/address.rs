//! Which addresses a name may lead to without the config's leave.

use std::{net::IpAddr, sync::LazyLock};

use ipnet::IpNet;

/// These networks come from IANA's registries of special-purpose addresses. IPv6 is public only
/// within 2000::/3.
const NOT_PUBLIC: &[&str] = &[
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "169.254.0.0/16",
    // Azure's host, which serves a machine its settings.
    "168.63.129.16/32",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.0.2.0/24",
    "192.88.99.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "198.51.100.0/24",
    "203.0.113.0/24",
    "224.0.0.0/3",
    "::/3",
    "2001::/23",
    "2001:db8::/32",
    "2002::/16",
    "3fff::/20",
    "4000::/2",
    "8000::/1",
];

/// An IPv6 address that only wraps an IPv4 one counts as that one.
pub(super) fn plain(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(own) if matches!(own.segments(), [0x64, 0xff9b, 0, 0, 0, 0, ..]) => {
            IpAddr::V4((own.to_bits() as u32).into())
        }
        _ => address.to_canonical(),
    }
}

pub(super) fn is_public(address: IpAddr) -> bool {
    static NETWORKS: LazyLock<Vec<IpNet>> =
        LazyLock::new(|| NOT_PUBLIC.iter().flat_map(|network| network.parse()).collect());
    !NETWORKS.iter().any(|network| network.contains(&plain(address)))
}
