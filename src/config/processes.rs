//! How an upstream runs its program.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Egress;

#[derive(Clone, PartialEq)]
pub(crate) struct Processes {
    pub(crate) max: usize,
    pub(crate) max_per_tenant: Option<usize>,
    pub(crate) idle_time: Duration,
    pub(crate) show_stderr: bool,
    /// A new process cannot take over a session.
    pub(crate) stateful: bool,
    /// A caller may rely on what earlier tool calls left in a process.
    pub(crate) tells_of_restarts: bool,
    /// Among the processes that were started alike, only one at a time is sent a side effect.
    pub(crate) serial_writes: bool,
    pub(crate) isolation: Isolation,
    /// Unused processes that wait for each place's next calls.
    pub(crate) warm: usize,
    /// Without these rules, the program is given no proxy.
    pub(crate) egress: Option<Egress>,
    pub(crate) sandbox: bool,
    /// The program must reach the gateway.
    pub(crate) permits: bool,
}

/// What has a process of its own.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Isolation {
    /// Each session, or each owner where the protocol has no sessions.
    #[default]
    Session,
    /// Each tool call, so that a cancel can kill its process.
    Call,
}

impl Processes {
    pub(super) fn check(&self, public: bool) -> Result<(), &'static str> {
        let per_call = self.isolation == Isolation::Call;
        let for_work = self.egress.as_ref().is_some_and(|egress| !egress.for_work.is_empty());
        Err(if per_call && self.stateful {
            r#"with `isolation = "call"` no process sees two calls; remove it, or `stateful`"#
        } else if per_call && self.max.min(self.max_per_tenant.unwrap_or(2)) < 2 {
            r#"`isolation = "call"` takes a process for the session and one for each call; allow 2 or more"#
        } else if !per_call && self.warm > 0 {
            r#"`warm_processes` goes with `isolation = "call"`"#
        } else if public && (per_call || for_work) {
            "a public upstream has no fences, so it takes no `isolation` or `egress`; remove \
                 `public`, or list its hosts in `egress_always`"
        } else {
            return Ok(());
        })
    }
}
