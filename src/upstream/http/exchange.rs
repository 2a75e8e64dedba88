//! Reading a server's response, as one JSON body or as events.

use std::{
    future::poll_fn,
    sync::{Arc, LazyLock},
    task::Poll,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Response, StatusCode};
use http_body_util::BodyExt;
use regex::bytes::Regex;

use super::{Body, CUT, Server, cookies::Session, dispatch::Dispatch, events::Events};
use crate::{
    client,
    fair::{Holder, Intake, memory::budget, turns},
    mcp::{Kind, Malformed, Message, RequestId, code, headers},
    upstream::{Failure, Head, Incoming, MessageKind},
};

type Delivery = BoxFuture<'static, Result<Response<Body>, Failure>>;

pub(crate) struct Exchange {
    state: State,
    server: Arc<Server>,
    dispatch: Arc<Dispatch>,
    kind: MessageKind,
    holder: Holder,
    in_session: bool,
    /// The response's `Retry-After`, in seconds.
    retry_after: Option<u32>,
}

enum State {
    Sending(Delivery),
    /// A message that is known to be short has no intake.
    Json {
        body: Body,
        text: Vec<u8>,
        intake: Option<Box<Intake>>,
        status: StatusCode,
    },
    Events(Box<Events>),
    Done,
}

/// Which request a message answers.
enum Whose {
    Own,
    Foreign,
    /// It is no answer, or names none.
    Unknown,
}

impl Exchange {
    pub(super) fn new(
        server: Arc<Server>,
        response: Delivery,
        dispatch: Arc<Dispatch>,
        kind: MessageKind,
        holder: Holder,
        in_session: bool,
    ) -> Self {
        Self {
            state: State::Sending(response),
            server,
            dispatch,
            kind,
            holder,
            in_session,
            retry_after: None,
        }
    }

    pub(in crate::upstream) async fn next(&mut self) -> Result<Incoming, Failure> {
        match &mut self.state {
            State::Sending(response) => {
                let step = poll_fn(|context| match response.as_mut().poll(context) {
                    Poll::Ready(response) => Poll::Ready(Ok(response)),
                    Poll::Pending => {
                        self.dispatch.resume().map_or(Poll::Pending, |wait| Poll::Ready(Err(wait)))
                    }
                });
                match step.await {
                    Ok(response) => self.begin(response?).map(Incoming::Head),
                    Err(wait) => Ok(Incoming::Waited(wait)),
                }
            }
            State::Json { body, text, intake, status } => {
                // Some proxies reset the connection after a refusal, whose status says enough.
                let is_refusal = matches!(status.as_u16(), 401 | 407);
                let cut = |failure| if is_refusal { Ok(None) } else { Err(failure) };
                loop {
                    if let Some(intake) = intake.as_mut().filter(|_| turns::is_long(text.len())) {
                        Box::pin(intake.make_room(text.len()))
                            .await
                            .or(Err(Failure::OverBudget))?;
                        turns::step_aside().await;
                    }
                    let Some(chunk) = read(body).await.or_else(cut)? else { break };
                    if text.len() + chunk.len() > self.server.limits.message_size {
                        return Err(Failure::TooLarge);
                    }
                    intake.iter().for_each(|intake| intake.reserve(text));
                    text.extend_from_slice(&chunk);
                }
                let (text, status) = (std::mem::take(text), *status);
                let is_blank = text.trim_ascii().is_empty();
                let no_session = matches!(status.as_u16(), 400 | 401) && says_no_session(&text);
                let mut message = Message::mend(text, self.server.limits.nesting);
                if let Some(intake) = intake {
                    message = message.map(|message| message.counted(intake));
                }
                let incoming = if is_blank && status.is_success() {
                    Ok(Incoming::End)
                } else {
                    self.whole(message, status, no_session).and_then(|own| self.check(own, status))
                };
                self.state = State::Done;
                incoming
            }
            State::Events(events) => {
                // A resumed stream's answer has an earlier request's id, which the relay knows.
                if self.kind == MessageKind::Listen {
                    return events.next(None, &self.server.limits).await;
                }
                loop {
                    let incoming = events.next(self.kind.id(), &self.server.limits).await?;
                    match (Whose::of(&incoming, self.kind, StatusCode::OK), &incoming) {
                        (Whose::Own, _) if !events.is_astray => self.dispatch.was_answered(),
                        (Whose::Own, _) => {}
                        (Whose::Foreign, _) => {
                            events.is_astray = true;
                            self.server.note_foreign_answer();
                            continue;
                        }
                        (Whose::Unknown, Incoming::End)
                            if events.was_unreadable && !self.dispatch.is_answered() =>
                        {
                            return Err(Failure::UNREADABLE);
                        }
                        (Whose::Unknown, _) if !events.is_astray => {}
                        (Whose::Unknown, Incoming::End) => return Err(Failure::FOREIGN),
                        (Whose::Unknown, _) => continue,
                    }
                    return Ok(incoming);
                }
            }
            State::Done => Ok(Incoming::End),
        }
    }

    pub(in crate::upstream) fn waits_for_room(&self) -> bool {
        match &self.state {
            State::Json { intake, .. } => intake.as_ref().is_some_and(|own| own.is_waiting()),
            State::Events(events) => events.intake.is_waiting(),
            State::Sending(_) | State::Done => false,
        }
    }

    pub(in crate::upstream) fn recall(&mut self) -> bool {
        let unsent = matches!(self.state, State::Sending(_)) && self.dispatch.recall();
        if unsent {
            self.state = State::Done;
        }
        unsent
    }

    /// Only an answer with the request's id shows that the connection is in step.
    fn check(&self, incoming: Incoming, status: StatusCode) -> Result<Incoming, Failure> {
        match Whose::of(&incoming, self.kind, status) {
            Whose::Own => self.dispatch.was_answered(),
            Whose::Unknown => {}
            Whose::Foreign => {
                self.server.note_foreign_answer();
                return Err(Failure::FOREIGN);
            }
        }
        Ok(incoming)
    }

    fn begin(&mut self, response: Response<Body>) -> Result<Head, Failure> {
        let (mut head, body) = response.into_parts();
        let status = head.status;
        match status {
            // A web framework's own page: there is no route for GET, and the session is fine.
            StatusCode::NOT_FOUND
                if self.kind == MessageKind::Listen
                    && !headers::has_type(&head.headers, headers::JSON) => {}
            // Its body may be the call's own error.
            StatusCode::NOT_FOUND
                if self.kind.id().is_some() && headers::has_type(&head.headers, headers::JSON) => {}
            StatusCode::NOT_FOUND | StatusCode::GONE if self.in_session => {
                return Err(Failure::Gone);
            }
            _ if status.is_redirection() => return Err(Failure::Status(status)),
            _ => {}
        }
        let streams = matches!(status.as_u16(), 200 | 201)
            && headers::has_type(&head.headers, headers::EVENT_STREAM);
        let wants_no_answer =
            matches!(self.kind, MessageKind::Notice | MessageKind::WorkNotice | MessageKind::Close);
        let is_empty = http_body::Body::size_hint(&body).exact() == Some(0);
        if wants_no_answer && (status == StatusCode::ACCEPTED || (status.is_success() && is_empty))
        {
            self.dispatch.was_answered();
        }
        let (holder, limits) = (self.holder, &self.server.limits);
        self.state = if streams {
            State::Events(Events::new(body, holder, limits))
        } else {
            let size = http_body::Body::size_hint(&body);
            if size.lower() > limits.message_size as u64 {
                return Err(Failure::TooLarge);
            }
            let declared = size.exact().map(|length| length as usize);
            let short = declared.filter(|length| !turns::is_long(*length));
            // A long one gets its memory as its bytes come.
            let intake = || Intake::new(&budget().answers, holder, declared, limits.message_size);
            let intake = short.is_none().then(|| intake().into());
            State::Json { body, text: Vec::with_capacity(short.unwrap_or(0)), intake, status }
        };
        let mut server = None;
        if matches!(self.kind, MessageKind::Initialize(_)) {
            let id = head.headers.get(headers::SESSION).and_then(|id| id.to_str().ok());
            server = head.extensions.remove().map(|Session(own)| own).or(id.map(str::to_owned));
        }
        if !status.is_success() {
            self.retry_after = client::retry_after(&head.headers).map(|time| time.as_secs() as u32);
        }
        Ok(Head {
            status,
            server,
            streams,
            names_charset: streams && headers::names_charset(&head.headers),
            retry_after: self.retry_after,
            credential: head.extensions.remove(),
        })
    }

    fn whole(
        &self,
        message: Result<Message, Malformed>,
        status: StatusCode,
        says_no_session: bool,
    ) -> Result<Incoming, Failure> {
        let is_not_found = status == StatusCode::NOT_FOUND && self.kind != MessageKind::Listen;
        let may_be_gone = self.in_session && (says_no_session || is_not_found);
        match message {
            message
                if may_be_gone && !message.as_ref().is_ok_and(|own| self.is_about_call(own)) =>
            {
                Err(Failure::Gone)
            }
            // An error that names the call is the tool's own, and says nothing of the credential.
            message
                if matches!(status.as_u16(), 401 | 403)
                    && !message.as_ref().is_ok_and(|own| self.is_own_error(own)) =>
            {
                Err(Failure::Unauthorized)
            }
            Ok(message) if status.is_success() || message.kind == Kind::Answer => {
                Ok(Incoming::Message(message, None))
            }
            // Some servers write a word such as "Accepted".
            Err(_) if status == StatusCode::ACCEPTED => Ok(Incoming::End),
            Err(problem) if status.is_success() => Err(Failure::unreadable(problem)),
            _ => Err(Failure::of_status(status, self.retry_after)),
        }
    }

    /// A transport's error has no id, or a general code.
    fn is_about_call(&self, error: &Message) -> bool {
        self.is_own_error(error)
            && matches!(error.error_code(), Some(code::METHOD_NOT_FOUND | code::INVALID_PARAMS))
    }

    fn is_own_error(&self, message: &Message) -> bool {
        message.error_code().is_some()
            && self.kind.id().zip(message.id()).is_some_and(|(own, id)| own.is(id))
    }
}

impl Whose {
    fn of(incoming: &Incoming, kind: MessageKind, status: StatusCode) -> Self {
        let id = match incoming {
            Incoming::Message(answer, _) if answer.kind == Kind::Answer => answer.id(),
            _ => None,
        };
        let Some(id) = id.filter(|id| !id.is_null()) else { return Self::Unknown };
        if kind.id().is_some_and(|own| own.is(id)) {
            Self::Own
        } else if !status.is_success() && !RequestId::has_form(id) {
            // Some servers make up an id for a request that they could not read.
            Self::Unknown
        } else {
            Self::Foreign
        }
    }
}

pub(super) async fn read(body: &mut Body) -> Result<Option<Bytes>, Failure> {
    let frame = body.frame().await.transpose().map_err(|_| CUT)?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

/// The spec asks for 404, but the Python and TypeScript SDKs have said so with 400, and rmcp with 401.
/// A tool's "browser session not found" is another matter.
fn says_no_session(body: &[u8]) -> bool {
    static LOST: LazyLock<Option<Regex>> = LazyLock::new(|| {
        const SESSION: &str = r"(mcp[ -])?session([ _-]?id)?\b";
        let before = format!("(no valid|invalid|unknown|expired|missing|no such) {SESSION}");
        let after = format!(
            r#"(^|[":] ?){SESSION}.{{0,80}}(not found|not exist|invalid|expired|terminated)"#
        );
        Regex::new(&format!("(?i-u)server not initialized|{before}|{after}")).ok()
    });
    LOST.as_ref().is_some_and(|lost| lost.is_match(body.get(..1024).unwrap_or(body)))
}
