//! Wall-clock time, for what is stored or compared with a token. Leases use monotonic time.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use uuid::Uuid;

/// Milliseconds since the Unix epoch.
pub(crate) type UnixMs = u64;

pub(crate) const DAY_MS: UnixMs = 86_400_000;
/// The last moment that RFC 3339 can express.
const YEAR_9999: UnixMs = 253_402_300_799_999;

#[cfg(test)]
tokio::task_local! {
    /// The wall clock of one simulated replica.
    pub(crate) static SIMULATED: std::sync::Arc<dyn Fn() -> UnixMs + Send + Sync>;
}

pub(crate) fn now() -> UnixMs {
    #[cfg(test)]
    if let Ok(now) = SIMULATED.try_with(|clock| clock()) {
        return now;
    }
    millis(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
}

pub(crate) fn after(duration: Duration) -> UnixMs {
    now().saturating_add(millis(duration))
}

pub(crate) fn until(time: UnixMs) -> Duration {
    Duration::from_millis(time.saturating_sub(now()))
}

pub(crate) fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)
}

pub(crate) fn rfc3339(time: UnixMs) -> String {
    let time = UNIX_EPOCH + Duration::from_millis(time.min(YEAR_9999));
    humantime::format_rfc3339_millis(time).to_string()
}

/// An RFC 3339 time, at any offset.
pub(crate) fn parse(text: &str) -> Option<UnixMs> {
    Some(text.parse::<jiff::Timestamp>().ok()?.as_millisecond().max(0).unsigned_abs())
}

/// A fresh id. Ids sort by their time of creation, so lists of them need no other order.
pub(crate) fn new_id() -> Uuid {
    uuid::Builder::from_unix_timestamp_millis(now(), &rand::random()).into_uuid()
}

/// When [`new_id`] made `id`.
pub(crate) fn time_of(id: Uuid) -> UnixMs {
    let (seconds, nanos) = id.get_timestamp().map_or((0, 0), |time| time.to_unix());
    millis(Duration::new(seconds, nanos))
}
