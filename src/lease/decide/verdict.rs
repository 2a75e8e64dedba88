//! The one pure function from facts to a verdict. A receipt holds the facts, so anyone can run it
//! again.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::lease::Flaw;

/// The point in a call at which a decision is made.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Checkpoint {
    /// Before a read. A valid lease answers it, or else a new decision.
    ProtectedRead,
    /// Before anything is changed. It always takes a new decision.
    SideEffect,
    /// Before a task's result, input request, error or final message is shown. It always takes a
    /// new decision.
    Disclosure,
    /// Before the gateway itself stores a result. It always takes a new decision.
    Keeping,
}

/// The outcome of a decision.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    Allow,
    Deny,
    /// No answer yet. Never an allow.
    Retry,
    Cancel,
    /// The work is done, but may not be shown now.
    Quarantine,
    /// A person must approve first.
    Pending,
}

/// What policy said.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "PolicyAnswer")]
pub(crate) enum Answer {
    Allow,
    Deny,
    /// It allows once a person has approved.
    Approval,
    /// It was not asked, or did not answer in time.
    None,
}

/// Everything that a verdict depends on. Receipts leave out what is false.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Facts {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) policy: Answer,
    /// What the outside engine said, if it was asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) engine: Option<Answer>,
    /// The policy's answer comes from a lease.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) leased: bool,
    /// The store confirmed the revocation log and the task's epoch, after policy answered.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) confirmed: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) flaw: Option<Flaw>,
    /// The caller was revoked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) revoked: bool,
    /// The cancellation epoch has moved.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) cancelled: bool,
    /// The task is past its TTL, its record is gone, or the execution behind a permit has ended.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) expired: bool,
    /// What would pass is the result of finished work.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) result: bool,
    /// The upstream is public, so policy was not asked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) public: bool,
    /// An operator has released this result to its owner, whatever policy says.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) declassified: bool,
    /// The upstream is in observe mode: what policy would refuse passes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) observed: bool,
}

impl Facts {
    pub(crate) fn verdict(&self) -> Verdict {
        let waived = |answer| match answer {
            Answer::Deny | Answer::Approval if self.observed => Answer::Allow,
            other => other,
        };
        Self { policy: waived(self.policy), engine: self.engine.map(waived), ..*self }.enforced()
    }

    /// The refusal that observe mode has spared it.
    pub(crate) fn would_be(&self) -> Option<Verdict> {
        let spared = self.observed && self.verdict() == Verdict::Allow;
        spared.then(|| self.enforced()).filter(|verdict| *verdict != Verdict::Allow)
    }

    fn enforced(&self) -> Verdict {
        let rests_on_lease = self.leased && self.checkpoint == Checkpoint::ProtectedRead;
        let decided = rests_on_lease || (self.confirmed && !self.leased);
        let answers = [self.policy, self.engine.unwrap_or(Answer::Allow)];
        match self.flaw {
            Some(Flaw::StoreDown | Flaw::Unclassified) => Verdict::Retry,
            Some(Flaw::Classified | Flaw::Misshapen) if self.result && !self.cancelled => {
                Verdict::Quarantine
            }
            Some(_) => Verdict::Deny,
            None if self.cancelled => Verdict::Cancel,
            None if self.expired => Verdict::Deny,
            None if self.declassified && self.confirmed && !self.revoked => Verdict::Allow,
            None if self.revoked || answers.contains(&Answer::Deny) => {
                if self.result {
                    Verdict::Quarantine
                } else {
                    Verdict::Deny
                }
            }
            None if answers == [Answer::Approval, Answer::Allow] && decided => {
                if self.result {
                    Verdict::Quarantine
                } else {
                    Verdict::Pending
                }
            }
            None if self.public || (answers == [Answer::Allow; 2] && decided) => Verdict::Allow,
            None => Verdict::Retry,
        }
    }
}

impl Checkpoint {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::ProtectedRead => "protected_read",
            Self::SideEffect => "side_effect",
            Self::Disclosure => "disclosure",
            Self::Keeping => "keeping",
        }
    }

    /// Whether policy must allow `disclose` too.
    pub(crate) fn discloses(self) -> bool {
        matches!(self, Self::Disclosure | Self::Keeping)
    }
}

impl Verdict {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
            Self::Retry => "retry",
            Self::Cancel => "cancel",
            Self::Quarantine => "quarantine",
            Self::Pending => "pending",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn every_case() -> Vec<Facts> {
        use Checkpoint::*;
        let mut cases = Vec::new();
        for checkpoint in [ProtectedRead, SideEffect, Disclosure, Keeping] {
            let answers = [Answer::Allow, Answer::Deny, Answer::Approval, Answer::None];
            let engines = || answers.map(Some).into_iter().chain([None]);
            for (policy, engine) in answers.into_iter().flat_map(|a| engines().map(move |e| (a, e)))
            {
                for flaw in
                    [None, Some(Flaw::UnknownHandle), Some(Flaw::StoreDown), Some(Flaw::Classified)]
                {
                    cases.extend((0..=255).map(|bits: u8| {
                        let [
                            leased,
                            confirmed,
                            revoked,
                            cancelled,
                            expired,
                            result,
                            public,
                            declassified,
                        ] = std::array::from_fn(|bit| bits >> bit & 1 == 1);
                        #[rustfmt::skip]
                        let facts = Facts { declassified, observed: false,
                            checkpoint, policy, engine, leased, confirmed, flaw,
                            revoked, cancelled, expired, result, public,
                        };
                        facts
                    }));
                }
            }
        }
        cases
    }

    #[test]
    fn nothing_is_allowed_against_the_contract() {
        let allowed: Vec<_> =
            every_case().into_iter().filter(|facts| facts.verdict() == Verdict::Allow).collect();
        for facts in &allowed {
            assert!(facts.flaw.is_none() && !facts.revoked && !facts.cancelled && !facts.expired);
            if facts.declassified && facts.confirmed {
                continue;
            }
            assert!(facts.public || facts.policy == Answer::Allow);
            assert!(facts.public || facts.engine.is_none_or(|answer| answer == Answer::Allow));
            if !facts.public && facts.checkpoint != Checkpoint::ProtectedRead {
                assert!(facts.confirmed && !facts.leased, "{facts:?}");
            }
        }
        assert!(allowed.iter().any(|f| !f.public && f.checkpoint == Checkpoint::Disclosure));
        assert!(allowed.iter().any(|f| !f.public && !f.confirmed));
    }

    #[test]
    fn observing_waives_policy_and_nothing_else() {
        let mut spared = 0;
        for enforced in every_case() {
            let facts = Facts { observed: true, ..enforced };
            let Some(would_be) = facts.would_be() else {
                assert_eq!(facts.verdict() == Verdict::Allow, enforced.verdict() == Verdict::Allow);
                continue;
            };
            spared += 1;
            assert_eq!(would_be, enforced.verdict());
            assert!(facts.flaw.is_none() && !facts.revoked && !facts.cancelled && !facts.expired);
            assert!(facts.public || facts.confirmed || facts.leased, "{facts:?}");
        }
        assert!(spared > 0);
    }

    #[test]
    fn facts_survive_a_receipt() {
        for facts in every_case() {
            let text = serde_json::to_string(&facts).unwrap();
            assert_eq!(serde_json::from_str::<Facts>(&text).unwrap(), facts);
        }
    }
}
