//! Counters for Prometheus. Their labels are fixed words and the config's names, so they are
//! bounded, and name nobody.

use std::{fmt, sync::Arc};

use prometheus_client::{
    encoding::{EncodeLabelValue, LabelValueEncoder},
    metrics::{counter::Counter, family::Family, histogram::Histogram},
    registry::Registry,
};

use crate::lease::{Event, Happening, Late, Receipt};

const SECONDS: [f64; 10] = [0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0, 600.0];

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Label {
    Fixed(&'static str),
    Own(Arc<str>),
}

pub(crate) type Labels<const N: usize> = [(&'static str, Label); N];

pub(crate) struct Metrics {
    pub(crate) upstream_failures: Family<Labels<1>, Counter>,
    /// Standing streams are left out.
    pub(crate) call_durations: Family<Labels<1>, Histogram>,
    decisions: Family<Labels<3>, Counter>,
    would_refuse: Family<Labels<1>, Counter>,
    events: Family<Labels<1>, Counter>,
    went_on: Family<Labels<2>, Counter>,
    pub(crate) authentication_failures: Counter,
    over_share: Counter,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let (upstream_failures, decisions, would_refuse, events, went_on, authentication_failures) =
            Default::default();
        let call_durations = Family::new_with_constructor((|| Histogram::new(SECONDS)) as _);
        Self {
            upstream_failures,
            call_durations,
            decisions,
            would_refuse,
            events,
            went_on,
            authentication_failures,
            over_share: Counter::default(),
        }
    }

    /// Such a refusal leaves no receipt. It is logged ever more rarely.
    pub(crate) fn note_call_over_share(&self) {
        let count = self.over_share.inc() + 1;
        if count.is_power_of_two() {
            tracing::warn!(
                "a caller is over its share of the receipts, so its call was refused ({count} so \
                 far); `leasegate whoami` names its tenant, and `leasegate receipts usage` shows \
                 who has been calling"
            );
        }
    }

    pub(crate) fn count(&self, receipt: &Receipt) {
        match receipt {
            Receipt::Decision(decision) => {
                let (facts, name) = (decision.facts, &decision.question.access.upstream);
                let checkpoint = ("checkpoint", Label::Fixed(facts.checkpoint.as_str()));
                let verdict = ("verdict", Label::Fixed(facts.verdict().as_str()));
                self.decisions.get_or_create(&[upstream(name), checkpoint, verdict]).inc();
                if facts.would_be().is_some() {
                    self.would_refuse.get_or_create(&[upstream(name)]).inc();
                }
            }
            Receipt::Event(Event { what, upstream: name, .. }) => {
                self.events.get_or_create(&[("event", Label::Own(what.name().into()))]).inc();
                if let (Happening::WentOn { with }, Some(name)) = (what, name) {
                    let with = match with {
                        Late::Result => "result",
                        Late::Commit => "commit",
                        Late::Connection => "connection",
                        Late::NestedCall => "nested_call",
                    };
                    self.went_on
                        .get_or_create(&[upstream(name), ("with", Label::Fixed(with))])
                        .inc();
                }
            }
            Receipt::Summary { .. } | Receipt::Outcomes(_) => {}
        }
    }

    pub(crate) fn register(&self, registry: &mut Registry) {
        registry.register("decisions", "Decisions, by their verdict", self.decisions.clone());
        let help = "What policy would have refused, and observe mode let pass";
        registry.register("would_refuse", help, self.would_refuse.clone());
        registry.register("events", "What went on record without a decision", self.events.clone());
        let help = "Executions whose server went on after their cancel";
        registry.register("went_on_after_cancel", help, self.went_on.clone());
        registry.register(
            "upstream_failures",
            "Calls that their server failed",
            self.upstream_failures.clone(),
        );
        let help = "From a call's arrival to its end";
        registry.register("call_duration_seconds", help, self.call_durations.clone());
        let help = "Calls that were refused, without a receipt, for their share of the receipts";
        registry.register("calls_over_receipt_share", help, self.over_share.clone());
        let help = "Credentials that were refused, on either port";
        registry.register("authentication_failures", help, self.authentication_failures.clone());
    }
}

pub(crate) fn upstream(name: &Arc<str>) -> (&'static str, Label) {
    ("upstream", Label::Own(name.clone()))
}

impl EncodeLabelValue for Label {
    fn encode(&self, encoder: &mut LabelValueEncoder<'_>) -> fmt::Result {
        let text = match self {
            Self::Fixed(text) => *text,
            Self::Own(text) => text,
        };
        text.encode(encoder)
    }
}
