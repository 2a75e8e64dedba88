//! The settings that a process is started under, and that cannot change while it runs.

use crate::config::{Isolation, Processes};

/// A process takes calls only while its shape is the upstream's.
#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::upstream) struct Shape {
    pub(super) isolation: Isolation,
    pub(super) has_sandbox: bool,
    pub(super) has_proxy: bool,
    pub(super) has_permits: bool,
    /// Counts the reloads that took a destination away. A wider list needs no new process.
    narrowings: u64,
}

impl Shape {
    pub(in crate::upstream) fn of(settings: &Processes) -> Self {
        Self {
            isolation: settings.isolation,
            has_sandbox: settings.sandbox,
            has_proxy: settings.egress.is_some(),
            has_permits: settings.permits,
            narrowings: 0,
        }
    }

    /// The shape that follows this one when a reload turns the settings `old` into `new`.
    pub(super) fn after(self, old: &Processes, new: &Processes) -> Self {
        let lists = old.egress.as_ref().zip(new.egress.as_ref());
        let is_narrower = lists.is_some_and(|(old, new)| !new.covers(old));
        Self { narrowings: self.narrowings + u64::from(is_narrower), ..Self::of(new) }
    }
}
