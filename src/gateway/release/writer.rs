//! The sink that is a client's HTTP response: one JSON answer, or a stream of events.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use tokio::sync::{mpsc, oneshot};

use super::{
    delivery::{self, Delivery, LARGE_BYTES},
    released::Released,
    sink::{Head, Sink},
};
use crate::{
    fair::turns,
    gateway::{
        fault::Fault,
        limits::admission::Admission,
        response::{self, Body, FRAMES, Piece},
    },
    mcp::{events, headers},
};

pub(crate) struct ResponseWriter {
    state: State,
    takes_events: bool,
    delivery: Option<Box<Delivery>>,
    /// The request counts against its caller for as long as the writer lives.
    admission: Arc<Admission>,
}

enum State {
    Waiting(oneshot::Sender<Response<Body>>),
    Streaming(mpsc::Sender<Piece>),
    Done,
}

struct Counted(Bytes, #[expect(dead_code, reason = "held for its drop")] Arc<Admission>);

impl ResponseWriter {
    pub(crate) fn new(
        admission: Arc<Admission>,
        takes_events: bool,
    ) -> (Self, oneshot::Receiver<Response<Body>>) {
        let (head, response) = oneshot::channel();
        (Self { state: State::Waiting(head), takes_events, delivery: None, admission }, response)
    }

    fn begin(&mut self, mut response: Response<Body>, headers: HeaderMap) {
        if let State::Waiting(head) = std::mem::replace(&mut self.state, State::Done) {
            response.headers_mut().extend(headers);
            _ = head.send(response);
        }
    }

    fn put(&mut self, frame: Bytes) {
        if let State::Streaming(frames) = &self.state {
            _ = frames.try_send(Piece { bytes: self.counted(frame), is_last: true });
        }
    }

    /// A long message counts against its caller's memory and streams until it has been read.
    fn counted(&self, bytes: Bytes) -> Bytes {
        if !turns::is_long(bytes.len()) {
            return bytes;
        }
        let bytes = delivery::charge(self.admission.holder, bytes.len()).attach(bytes);
        Bytes::from_owner(Counted(bytes, self.admission.clone()))
    }
}

impl Sink for ResponseWriter {
    fn takes_events(&self) -> bool {
        self.takes_events
    }

    fn is_streaming(&self) -> bool {
        matches!(self.state, State::Streaming(_))
    }

    fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    fn has_hung_up(&self) -> bool {
        match &self.state {
            State::Waiting(head) => head.is_closed(),
            State::Streaming(frames) => frames.is_closed(),
            State::Done => true,
        }
    }

    fn hung_up(&mut self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            match &mut self.state {
                State::Waiting(head) => head.closed().await,
                State::Streaming(frames) => frames.closed().await,
                State::Done => std::future::pending().await,
            }
            self.state = State::Done;
        })
    }

    fn stream(&mut self, headers: &mut HeaderMap) {
        if self.takes_events && matches!(self.state, State::Waiting(_)) {
            let (frames, pieces) = mpsc::channel(FRAMES);
            let body = Body::Pieces { pieces, left: None, is_torn: false };
            let mut response = response::new(StatusCode::OK, Some(headers::EVENT_STREAM), body);
            // This tells nginx in front not to buffer.
            response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
            self.begin(response, std::mem::take(headers));
            self.state = State::Streaming(frames);
        }
    }

    fn ready(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            if let State::Streaming(frames) = &self.state {
                _ = frames.reserve_many(FRAMES).await;
            }
        })
    }

    fn send_event(&mut self, event_id: Option<&str>, message: Released) {
        match (message.into_parts(), &self.state) {
            ((message, Some(proof)), State::Streaming(frames)) if message.len() > LARGE_BYTES => {
                let (mut start, message) = (Vec::new(), self.counted(message));
                events::put_start(&mut start, event_id, true);
                self.delivery = Some(Delivery::new(message, Some(start), proof, frames.clone()));
            }
            ((message, _), _) => self.put(events::event(event_id, &message)),
        }
    }

    fn send_frame(&mut self, frame: Released) {
        self.put(frame.into_parts().0);
    }

    fn keep_alive(&mut self) {
        if matches!(&self.state, State::Streaming(frames) if frames.capacity() == FRAMES) {
            self.send_frame(Released::framing(events::KEEP_ALIVE));
        }
    }

    fn finish(
        &mut self,
        Head { status, headers }: Head,
        event_id: Option<&str>,
        message: Released,
    ) {
        if self.is_streaming() {
            self.send_event(event_id, message);
            return self.end();
        }
        match message.into_parts() {
            (message, Some(proof)) if message.len() > LARGE_BYTES => {
                let (sender, pieces) = mpsc::channel(FRAMES);
                let body = Body::Pieces { pieces, left: Some(message.len() as u64), is_torn: true };
                self.begin(response::new(status, Some(headers::JSON), body), headers);
                self.delivery = Some(Delivery::new(self.counted(message), None, proof, sender));
            }
            (message, _) => self.begin(response::json(status, self.counted(message)), headers),
        }
    }

    fn fail(&mut self, id: Option<&str>, fault: &Fault) {
        if !self.is_streaming() {
            self.begin(fault.response(id), HeaderMap::new());
        } else if let Some(id) = id {
            // A client whose stream just ends would wait for its own timeout.
            self.send_event(None, Released::fault(fault, id));
        }
        self.end();
    }

    fn end(&mut self) {
        self.state = State::Done;
    }

    fn take_delivery(&mut self) -> Option<Box<Delivery>> {
        self.delivery.take()
    }
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
