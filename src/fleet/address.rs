//! Where the other replicas reach this one.

use std::net::{IpAddr, SocketAddr};

use redis::ConnectionAddr;
use serde::{Deserialize, Serialize};
use tokio::net::{UdpSocket, lookup_host};

use crate::{config::Settings, pem, secret::sha256};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Address {
    /// It has no final slash.
    pub(crate) url: String,
    /// The SHA-256 of the replica's certificate, which seldom names the replica's own address.
    pub(super) certificate: Option<[u8; 32]>,
}

impl Address {
    pub(super) async fn of(settings: &Settings) -> Self {
        let chain = settings.tls.as_ref().and_then(|tls| pem::certificates(&tls.cert).ok());
        let certificate = chain.and_then(|chain| Some(sha256(chain.first()?)));
        if let Some(url) = &settings.peer_url {
            return Self { url: url.as_str().trim_end_matches('/').into(), certificate };
        }
        let mut address = settings.local_address();
        if settings.listen.ip().is_unspecified()
            && let Some(own) = towards_store(settings).await
        {
            address.set_ip(own);
        }
        let scheme = if settings.tls.is_some() { "https" } else { "http" };
        Self { url: format!("{scheme}://{address}"), certificate }
    }
}

/// This machine's address on the network that leads to Redis, which every replica is on.
async fn towards_store(settings: &Settings) -> Option<IpAddr> {
    let store = settings.store.as_ref()?;
    let named =
        if store.sentinels.is_empty() { &[store.redis.clone()][..] } else { &store.sentinels };
    for url in named {
        let (ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. }) =
            url.0.addr()
        else {
            continue;
        };
        for far in lookup_host((host.as_str(), *port)).await.into_iter().flatten() {
            // Connecting a UDP socket picks a route, and sends nothing.
            if let Ok(socket) = UdpSocket::bind(SocketAddr::new(settings.listen.ip(), 0)).await
                && socket.connect(far).await.is_ok()
                && let Ok(own) = socket.local_addr()
            {
                return Some(own.ip().to_canonical());
            }
        }
    }
    None
}
