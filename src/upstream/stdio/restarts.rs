//! Whether a session has lost what its tool calls left in a process, and has been told so.

use crate::clock::{self, UnixMs};

#[derive(Default)]
pub(super) struct Restarts {
    /// The process that has answered a tool call, by its generation.
    served: Option<u64>,
    untold: bool,
    told_at: UnixMs,
}

/// `running` is the generation of the session's process, if it has one.
impl Restarts {
    /// Returns the state for the session that takes this one's place.
    pub(super) fn hand_over(&self) -> Self {
        Self { served: None, untold: self.untold || self.served.is_some(), ..*self }
    }

    /// The process `by` has answered a tool call. Returns whether a loss is yet to be told.
    pub(super) fn answered(&mut self, by: u64, running: Option<u64>) -> bool {
        if self.served != Some(by) {
            self.look(running);
        }
        self.served = Some(by);
        self.untold
    }

    /// Whether a side effect that was asked for `at` that time may rely on what is lost. Its
    /// refusal tells of the loss, but not to the calls that were already on their way.
    pub(super) fn bars(&mut self, at: UnixMs, running: Option<u64>) -> bool {
        self.look(running);
        self.tell() || at < self.told_at
    }

    /// A process of an earlier gateway had its state.
    pub(super) fn lose(&mut self) {
        self.untold = true;
    }

    fn look(&mut self, running: Option<u64>) {
        self.untold |= self.served.take_if(|served| Some(*served) != running).is_some();
    }

    pub(super) fn tell(&mut self) -> bool {
        if self.untold {
            self.told_at = clock::now();
        }
        std::mem::take(&mut self.untold)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_loss_is_told_once_and_bars_what_was_asked_before_that() {
        let mut restarts = Restarts::default();
        assert!(!restarts.bars(0, None) && !restarts.answered(1, Some(1)));
        assert!(!restarts.bars(0, Some(1)));
        assert!(restarts.answered(2, Some(2)) && restarts.answered(2, Some(2)));
        assert!(restarts.tell() && !restarts.answered(2, Some(2)));
        assert!(restarts.bars(0, Some(2)) && !restarts.bars(UnixMs::MAX, Some(2)));
        assert!(restarts.hand_over().bars(UnixMs::MAX, None));
        assert!(restarts.bars(UnixMs::MAX, None) && !restarts.bars(UnixMs::MAX, None));
    }
}
