//! Writing server-sent events and stdio lines. `sse_core` reads the former.

use bytes::{BufMut, Bytes};

/// Keeps a quiet stream open through load balancers.
pub(crate) const KEEP_ALIVE: Bytes = Bytes::from_static(b": keep-alive\n\n");

pub(crate) const END: &[u8] = b"\n\n";

/// One event. Without a message it only gives the client an id to resume from.
pub(crate) fn event(id: Option<&str>, message: &[u8]) -> Bytes {
    let mut frame = Vec::with_capacity(message.len() + id.map_or(0, str::len) + 32);
    put_start(&mut frame, id, !message.is_empty());
    put_in_line(&mut frame, message);
    frame.put_slice(END);
    frame.into()
}

/// Appends what comes before an event's message.
pub(crate) fn put_start(frame: &mut Vec<u8>, id: Option<&str>, has_message: bool) {
    if has_message {
        frame.put_slice(b"event: message\n");
    }
    if let Some(id) = id {
        frame.put_slice(b"id: ");
        frame.put_slice(id.as_bytes());
        frame.put_u8(b'\n');
    }
    frame.put_slice(b"data: ");
}

pub(crate) fn retry(milliseconds: u32) -> Bytes {
    format!("retry: {milliseconds}\n\n").into()
}

/// Appends all or part of `message`. In valid JSON a raw line break is only ever white space.
pub(crate) fn put_in_line(to: &mut Vec<u8>, message: &[u8]) {
    let start = to.len();
    to.put_slice(message);
    for at in memchr::memchr2_iter(b'\r', b'\n', message) {
        if let Some(byte) = to.get_mut(start + at) {
            *byte = b' ';
        }
    }
}
