//! Opening a port, and closing it without losing a connection that it has already taken.

use std::{io, net::SocketAddr, time::Duration};

use tokio::net::{TcpListener, TcpSocket};

const BACKLOG: u32 = 4096;
/// A handshake with a balancer that has begun is over by then.
pub(super) const HANDSHAKE_TIME: Duration = Duration::from_millis(20);

pub(crate) fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // The kernel then holds little for a slow reader, and tells of its progress in small steps.
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&socket).set_tcp_notsent_lowat(256 << 10);
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Closing a port resets each connection that waits to be accepted, whose request may be on its
/// way, and a balancer cannot send that again. So the port first ignores new connections. Their
/// second try is refused, which is safe to take elsewhere.
#[cfg(target_os = "linux")]
pub(super) fn ignore_new_connections(socket: &TcpListener) {
    use socket2::{SockFilter, SockRef};
    const LOAD_BYTE: u16 = 0x30;
    const AND: u16 = 0x54;
    const SKIP_UNLESS_EQUAL: u16 = 0x15;
    const KEEP_BYTES: u16 = 0x06;
    const FLAGS_AT: u32 = 13;
    const SYN: u32 = 0x02;
    const ACK: u32 = 0x10;
    _ = SockRef::from(socket).attach_filter(&[
        SockFilter::new(LOAD_BYTE, 0, 0, FLAGS_AT),
        SockFilter::new(AND, 0, 0, SYN | ACK),
        SockFilter::new(SKIP_UNLESS_EQUAL, 0, 1, SYN),
        SockFilter::new(KEEP_BYTES, 0, 0, 0),
        SockFilter::new(KEEP_BYTES, 0, 0, u32::MAX),
    ]);
}

#[cfg(not(target_os = "linux"))]
pub(super) fn ignore_new_connections(_: &TcpListener) {}
