//! What operators see of a sink, in the admin API and in the metrics.

use prometheus_client::{
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Position;
use crate::{
    clock,
    config::{Sink, SinkFormat},
    metrics::{Label, Labels},
    receipts::Head,
};

/// One sink at one replica.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct SinkStatus {
    /// The sink's `name` in the config, or the one that was made for it.
    name: String,
    /// The replica whose receipts it sends.
    replica: String,
    /// The sink's `url`, without the path and query of an HTTP URL.
    destination: String,
    format: SinkFormat,
    /// Whether its records have names.
    reveal: bool,
    status: SinkState,
    /// How many lines of the chain are not known to be delivered.
    lag_lines: u64,
    /// The age of the oldest record that is not known to be delivered, or zero.
    lag_seconds: u64,
    /// When records were last delivered.
    #[schemars(extend("format" = "date-time"))]
    last_delivery_at: Option<String>,
    /// Since when every delivery has failed.
    #[schemars(extend("format" = "date-time"))]
    failing_since: Option<String>,
    /// Why the last one failed.
    failure: Option<String>,
    /// How many lines were removed or damaged before the sink got them, or dropped by its receiver.
    lost_lines: u64,
    /// How many records were delivered only in part, because they were too long or were refused.
    cut_records: u64,
}

/// Whether the last delivery succeeded or failed, or the gateway does not run.
#[derive(PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum SinkState {
    Ok,
    Failing,
    Stopped,
}

impl SinkStatus {
    pub(super) fn new(
        sink: &Sink,
        replica: &str,
        position: Position,
        head: Head,
        is_running: bool,
    ) -> Self {
        let (lost_lines, now) = (position.lost_lines(), clock::now());
        let (failing_since, failure) = position.failure.unzip();
        Self {
            name: sink.name().into(),
            replica: replica.into(),
            destination: sink.url.to_string(),
            format: sink.format,
            reveal: sink.reveal,
            status: match (is_running, &failure) {
                (false, _) => SinkState::Stopped,
                (true, Some(_)) => SinkState::Failing,
                (true, None) => SinkState::Ok,
            },
            lag_lines: head.last_line().saturating_sub(position.seq.max(head.last_removed())),
            lag_seconds: now.saturating_sub(position.waiting_since.unwrap_or(now)) / 1000,
            last_delivery_at: position.delivered_at.map(clock::rfc3339),
            failing_since: failing_since.map(clock::rfc3339),
            failure,
            lost_lines,
            cut_records: position.cut,
        }
    }
}

pub(crate) fn register(sinks: &[SinkStatus], registry: &mut Registry) {
    let mut gauge = |name, help, value: fn(&SinkStatus) -> u64| {
        let family = Family::<Labels<1>, Gauge>::default();
        for sink in sinks {
            let labels = [("sink", Label::Own(sink.name.as_str().into()))];
            family.get_or_create(&labels).set(value(sink).try_into().unwrap_or(i64::MAX));
        }
        registry.register(name, help, family);
    };
    gauge("sink_failing", "Whether its last delivery failed", |own| own.failure.is_some().into());
    gauge("sink_lag_lines", "Lines that it has yet to deliver", |own| own.lag_lines);
    gauge("sink_lag_seconds", "The age of the oldest of them", |own| own.lag_seconds);
    gauge("sink_lost_lines", "Lines that it can never deliver", |own| own.lost_lines);
    gauge("sink_cut_records", "Records that it delivered in part", |own| own.cut_records);
}
