//! Where a call's messages go once they are released.

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, StatusCode};

use super::{delivery::Delivery, released::Released};
use crate::gateway::{fault::Fault, response::result_message};

/// The relay writes to a sink, and knows nothing else of the client.
///
/// A sink waits for its answer, then perhaps streams, and then is done. Each `id` is that of the
/// client's request, as JSON text.
pub(crate) trait Sink: Send + Sync {
    /// Whether it would take messages other than the answer.
    fn takes_events(&self) -> bool;

    fn is_streaming(&self) -> bool;

    /// Whatever is sent from then on is dropped.
    fn is_done(&self) -> bool;

    fn has_hung_up(&self) -> bool;

    /// Returns when the client hangs up, which happens once. The sink is done after that.
    fn hung_up(&mut self) -> BoxFuture<'_, ()>;

    /// Begins a stream if it takes events and has not begun, and then empties `headers` into it.
    fn stream(&mut self, headers: &mut HeaderMap);

    /// Waits until the client has taken the last event. Deciding only then keeps a slow reader
    /// from being shown what was allowed long ago.
    fn ready(&self) -> BoxFuture<'_, ()>;

    /// Call [`Self::ready`] first.
    fn send_event(&mut self, event_id: Option<&str>, message: Released);

    /// The same, for what is an event already.
    fn send_frame(&mut self, frame: Released);

    /// Sends a keep-alive, unless an event is still on its way.
    fn keep_alive(&mut self);

    /// Sends the last message. `head` matters only outside a stream, and `event_id` only in one.
    fn finish(&mut self, head: Head, event_id: Option<&str>, message: Released);

    fn fail(&mut self, id: Option<&str>, fault: &Fault);

    /// Ends without a last message.
    fn end(&mut self);

    /// A large message is written piece by piece. Nothing else may be sent before that has run.
    fn take_delivery(&mut self) -> Option<Box<Delivery>>;

    /// Finishes with a result of the gateway's own that needs no permission.
    fn answer_metadata(&mut self, id: Option<&str>, result: &serde_json::Value) {
        self.finish(StatusCode::OK.into(), None, Released::metadata(result_message(id, result)));
    }

    /// Finishes with no message.
    fn acknowledge(&mut self, head: Head) {
        self.finish(head, None, Released::metadata(Bytes::new()));
    }
}

/// The status and the added headers of an answer that is not streamed.
pub(crate) struct Head {
    pub(crate) status: StatusCode,
    pub(crate) headers: HeaderMap,
}

impl From<StatusCode> for Head {
    fn from(status: StatusCode) -> Self {
        Self { status, headers: HeaderMap::new() }
    }
}
