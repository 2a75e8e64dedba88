//! A step that must act after the steps below it lends them the call, and always gets it back.

use tokio::sync::OwnedMutexGuard;

use super::state::Call;
use crate::gateway::release::sink::Sink;

/// A call with its sink.
pub(crate) struct Active {
    pub(crate) call: Call,
    pub(crate) sink: Box<dyn Sink>,
}

/// Whoever holds it has the call to itself. Nobody ever waits for the lock behind it.
pub(crate) type Loan = OwnedMutexGuard<Active>;

impl Active {
    pub(crate) fn parts(&mut self) -> (&mut Call, &mut dyn Sink) {
        (&mut self.call, &mut *self.sink)
    }
}

/// The call comes back once `borrower` is over, whether that finished, failed or timed out.
pub(crate) async fn lend<F: Future>(
    loan: Loan,
    borrower: impl FnOnce(Loan) -> F,
) -> (Loan, F::Output) {
    let lock = Loan::mutex(&loan).clone();
    let output = borrower(loan).await;
    (lock.lock_owned().await, output)
}
