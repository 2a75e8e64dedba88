//! A request's body, which is read within a size and a time.

use std::time::Duration;

use bytes::Bytes;
use http_body::Body;
use http_body_util::{BodyExt, LengthLimitError, Limited, combinators::BoxBody};
use tokio::{
    runtime::Handle,
    time::{Instant, timeout, timeout_at},
};

use crate::{
    client::BoxError,
    fair::{Intake, memory, turns},
};

/// The rest of a refused body is read for this long. A client that is cut off sees no answer.
const LINGER: Duration = Duration::from_secs(2);

/// It is empty once there is nothing left to read.
pub(crate) struct RequestBody(Option<BoxBody<Bytes, BoxError>>);

#[derive(Debug, PartialEq)]
pub(crate) enum Unread {
    TooLarge,
    TooSlow,
    BrokenOff,
    OverBudget,
    NoRoom,
}

impl RequestBody {
    pub(crate) fn new<B>(body: B) -> Self
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + Sync + 'static,
    {
        Self((!body.is_end_stream()).then(|| body.map_err(Into::into).boxed()))
    }

    pub(crate) async fn read(&mut self, most: usize, time: Duration) -> Result<Vec<u8>, Unread> {
        let Some(body) = &mut self.0 else { return Ok(Vec::new()) };
        if body.size_hint().lower() > most as u64 {
            return Err(Unread::TooLarge);
        }
        let (mut body, mut bytes) = (Limited::new(body, most), Vec::new());
        // `collect` would keep each chunk apart, at many times the size of a tiny one.
        let whole = async {
            while let Some(frame) = body.frame().await {
                bytes.extend_from_slice(&frame?.into_data().unwrap_or_default());
            }
            Ok::<_, BoxError>(())
        };
        match timeout(time, whole).await {
            Ok(Ok(())) => self.0 = None,
            Ok(Err(error)) if error.is::<LengthLimitError>() => return Err(Unread::TooLarge),
            Ok(Err(_)) => return Err(Unread::BrokenOff),
            Err(_) => return Err(Unread::TooSlow),
        }
        Ok(bytes)
    }

    /// Its length, if it states one.
    pub(crate) fn declared(&self) -> Option<usize> {
        let exact = self.0.as_ref().map_or(Some(0), |body| body.size_hint().exact());
        exact.map(|length| length.try_into().unwrap_or(usize::MAX))
    }

    pub(crate) fn take(&mut self) -> Self {
        Self(self.0.take())
    }

    /// Reads a body that may be long. The wait for memory is not the client's time.
    pub(crate) async fn read_into(
        mut self,
        intake: &mut Intake,
        most: usize,
        time: Duration,
    ) -> Result<Vec<u8>, Unread> {
        if self.declared().is_some_and(|length| length > most) {
            return Err(Unread::TooLarge);
        }
        let (mut bytes, mut deadline) = (Vec::new(), Instant::now() + time);
        while let Some(body) = &mut self.0 {
            if turns::is_long(bytes.len()) {
                let began = Instant::now();
                let room = timeout(memory::WAIT.min(time), intake.make_room(bytes.len())).await;
                room.or(Err(Unread::NoRoom))?.or(Err(Unread::OverBudget))?;
                turns::step_aside().await;
                deadline += began.elapsed();
            }
            let Some(frame) = timeout_at(deadline, body.frame()).await.or(Err(Unread::TooSlow))?
            else {
                self.0 = None;
                break;
            };
            let chunk = frame.or(Err(Unread::BrokenOff))?.into_data().unwrap_or_default();
            if bytes.len() + chunk.len() > most {
                return Err(Unread::TooLarge);
            }
            intake.reserve(&mut bytes);
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }
}

impl Drop for RequestBody {
    fn drop(&mut self) {
        if let Some(mut body) = self.0.take()
            && let Ok(runtime) = Handle::try_current()
        {
            let rest = async move { while let Some(Ok(_)) = body.frame().await {} };
            runtime.spawn(timeout(LINGER, rest));
        }
    }
}
