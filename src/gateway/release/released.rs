//! The only thing that a sink takes, and the few ways to make one.

use std::marker::PhantomData;

use bytes::Bytes;

use crate::{
    gateway::fault::Fault,
    lease::{Authority, Execution, Proof, Refusal},
};

/// A message that may be written now. It is not `Send`, so a wait between its last look and its
/// write does not compile.
pub(crate) struct Released<T = Bytes> {
    message: T,
    proof: Option<Proof>,
    now: PhantomData<*const ()>,
}

/// Why the gate lets a message pass.
pub(crate) enum Grounds {
    Decided(Proof),
    /// All but the task's id, status and times was taken out.
    Metadata,
}

impl<T> Released<T> {
    /// Takes the last look. Returns `None` if a change has overtaken the decision.
    pub(crate) fn on(
        grounds: Grounds,
        authority: &Authority,
        execution: &Execution,
        message: T,
    ) -> Option<Self> {
        match grounds {
            Grounds::Metadata => Some(Self::new(message, None)),
            Grounds::Decided(proof) => {
                authority.still_holds(execution, &proof).then(|| Self::new(message, Some(proof)))
            }
        }
    }

    /// Turns what was looked at into its bytes.
    pub(crate) fn render(self, render: impl FnOnce(T) -> Bytes) -> Released {
        Released::new(render(self.message), self.proof)
    }

    fn new(message: T, proof: Option<Proof>) -> Self {
        Self { message, proof, now: PhantomData }
    }
}

impl Released {
    /// Takes the last look, after deciding again if a change has overtaken the decision.
    pub(crate) async fn upheld(
        grounds: Grounds,
        authority: &Authority,
        execution: &Execution,
        bytes: Bytes,
    ) -> Result<Self, Refusal> {
        let Grounds::Decided(mut proof) = grounds else { return Ok(Self::new(bytes, None)) };
        authority.uphold(execution, &mut proof).await?;
        Ok(Self::new(bytes, Some(proof)))
    }

    /// An answer of the gateway's own that needs no permission: a task's metadata, an
    /// acknowledgement or an empty result.
    pub(super) fn metadata(bytes: Bytes) -> Self {
        Self::new(bytes, None)
    }

    pub(super) fn fault(fault: &Fault, id: &str) -> Self {
        Self::new(fault.message(Some(id)), None)
    }

    /// An event without a message: a position, a retry time or a keep-alive.
    pub(crate) fn framing(frame: Bytes) -> Self {
        Self::new(frame, None)
    }

    pub(super) fn into_parts(self) -> (Bytes, Option<Proof>) {
        (self.message, self.proof)
    }
}
