//! `[limits]`: sizes, times and counts.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error};

use super::{
    Share, container, form,
    value::{self, DAY, MILLION},
};
use crate::fair::memory;

const LEAST_MEMORY: usize = 8 << 20;

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Limits {
    /// The largest request from a client. A larger one gets HTTP 413.
    #[serde(deserialize_with = "value::message_size")]
    #[schemars(with = "form::Size")]
    pub(crate) request_size: usize,
    /// The largest message from a server. A larger one fails its call.
    #[serde(deserialize_with = "value::message_size")]
    #[schemars(with = "form::Size")]
    pub(crate) message_size: usize,
    /// The memory for all messages in flight. Callers wait their turn, and then get HTTP 429. By
    /// default it is half of the container's limit, or 512 MiB without one.
    #[serde(deserialize_with = "memory")]
    #[schemars(with = "Option<form::Memory>")]
    memory: Option<usize>,
    /// The deepest nesting of JSON. It has a ceiling because the parser recurses.
    #[serde(deserialize_with = "value::count::<_, 512>")]
    #[schemars(with = "form::Count<512>")]
    pub(crate) nesting: usize,
    /// How long a client may take to send its headers, and how long an idle connection is kept.
    #[serde(deserialize_with = "value::duration")]
    #[schemars(with = "form::Time")]
    pub(crate) header_time: Duration,
    /// How long a client may take to send a body. A slower one gets HTTP 408.
    #[serde(deserialize_with = "value::duration")]
    #[schemars(with = "form::Time")]
    pub(crate) body_time: Duration,
    /// How long a client may read nothing of what it is sent. It is then cut off.
    #[serde(deserialize_with = "value::duration")]
    #[schemars(with = "form::Time")]
    pub(crate) write_time: Duration,
    /// The most open connections. One more takes the place of an idle one.
    #[serde(deserialize_with = "value::count::<_, MILLION>")]
    #[schemars(with = "form::Count<MILLION>")]
    pub(crate) connections: usize,
    /// The most connections of one caller. One more gets HTTP 429.
    #[serde(deserialize_with = "value::count::<_, MILLION>")]
    #[schemars(with = "form::Count<MILLION>")]
    pub(crate) connections_per_caller: usize,
    /// The most open streams of one caller. One more gets HTTP 429.
    #[serde(deserialize_with = "value::count::<_, MILLION>")]
    #[schemars(with = "form::Count<MILLION>")]
    pub(crate) streams_per_caller: usize,
    /// The most tasks of one caller at one upstream. One more gets HTTP 429.
    #[serde(deserialize_with = "value::count::<_, MILLION>")]
    #[schemars(with = "form::Count<MILLION>")]
    pub(crate) tasks_per_caller: usize,
    /// The longest that a task is kept, whatever TTL its server gives. An unfinished task is then
    /// cancelled.
    #[serde(deserialize_with = "value::duration")]
    #[schemars(with = "form::Time")]
    pub(crate) task_ttl: Duration,
    /// How long a session, a cursor or a `requestState` stays valid.
    #[serde(deserialize_with = "value::duration")]
    #[schemars(with = "form::Time")]
    pub(crate) session_time: Duration,
    /// How long running calls may take to finish at shutdown.
    #[serde(deserialize_with = "value::duration")]
    #[schemars(with = "form::Time")]
    pub(crate) drain_time: Duration,
    /// How much of one replica each tenant may use. By default there is no limit.
    pub(crate) tenant: Share,
    /// How much of one replica each principal may use. By default there is no limit.
    pub(crate) principal: Share,
}

impl Limits {
    pub(crate) const CONNECTIONS: usize = 16_384;

    /// Where nothing limits the process, the default has room for the largest messages.
    pub(crate) fn memory(&self) -> usize {
        let usual = memory::USUAL_BYTES.max(8 * self.message_size).max(16 * self.request_size);
        let of_container = || container::memory_limit().map(|limit| (limit / 2).max(LEAST_MEMORY));
        self.memory.or_else(of_container).unwrap_or(usual)
    }
}

fn memory<'de, D: Deserializer<'de>>(from: D) -> Result<Option<usize>, D::Error> {
    let size = value::size(from).ok().and_then(|size| usize::try_from(size).ok());
    let size = size.filter(|size| (LEAST_MEMORY..=1 << 40).contains(size));
    size.map(Some)
        .ok_or_else(|| D::Error::custom(r#"write a size from 8 MiB to 1 TiB, such as "512 MiB""#))
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            request_size: 16 << 20,
            message_size: 64 << 20,
            memory: None,
            nesting: 256,
            header_time: Duration::from_secs(30),
            body_time: Duration::from_secs(60),
            write_time: Duration::from_secs(60),
            connections: Self::CONNECTIONS,
            connections_per_caller: 256,
            streams_per_caller: 256,
            tasks_per_caller: 10_000,
            task_ttl: 30 * DAY,
            session_time: 7 * DAY,
            drain_time: Duration::from_secs(20),
            tenant: Share::default(),
            principal: Share::default(),
        }
    }
}
