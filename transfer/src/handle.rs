//! The caller's handle on a transfer.

use crate::batch::Spares;
use farside_fabric_ctx::{Shared, Ticket, Watched};
use farside_verbs_core::{Error, ErrorKind, RemoteState, Result};
use std::{
    fmt, iter,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

pub type Outcome = Watched<Option<Result<u64>>>;

/// A transfer that was submitted. It goes on, and holds its memory, whether or not this handle is kept.
///
/// It is also a [`Future`], on any executor.
#[must_use = "the transfer goes on without its handle, but nobody will learn whether it failed"]
pub struct Transfer(State);

enum State {
    Ended(Result<u64>),
    Submitted { context: Arc<Shared>, ticket: Option<Ticket>, outcome: Arc<Outcome>, spares: Arc<Spares> },
}

impl Transfer {
    #[inline]
    pub(crate) fn ended(result: Result<u64>) -> Self {
        Self(State::Ended(result))
    }

    pub(crate) fn new(
        context: Arc<Shared>,
        ticket: Option<Ticket>,
        outcome: Arc<Outcome>,
        spares: Arc<Spares>,
    ) -> Self {
        Self(State::Submitted { context, ticket, outcome, spares })
    }

    /// Waits for the end, helping to move the data meanwhile. `Ok` means that it is all delivered.
    #[inline]
    pub fn wait(&self) -> Result<()> {
        self.value(None).map(drop)
    }

    /// As [`Transfer::wait`], but gives [`ErrorKind::Timeout`] after `timeout`. The transfer then goes on.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        self.value(Some(timeout)).map(drop)
    }

    /// Waits for up to `timeout`, and returns an atomic's old value; for any other transfer, 0.
    #[inline]
    pub fn value(&self, timeout: Option<Duration>) -> Result<u64> {
        if let State::Ended(Ok(value)) = self.0 { Ok(value) } else { self.await_value(timeout) }
    }

    fn await_value(&self, timeout: Option<Duration>) -> Result<u64> {
        self.outcome(timeout).unwrap_or_else(|| {
            let text = format!(
                "the transfer is still running after {:?}; wait again, or cancel it",
                timeout.unwrap_or_default()
            );
            Err(Error::new(ErrorKind::Timeout, text).with_remote(RemoteState::Unknown))
        })
    }

    fn outcome(&self, timeout: Option<Duration>) -> Option<Result<u64>> {
        match &self.0 {
            State::Ended(result) => Some(result.clone()),
            State::Submitted { context, .. } if context.check_ours().is_err() => context.check_ours().err().map(Err),
            State::Submitted { context, outcome, .. } => {
                outcome.wait(iter::once(context), timeout, |slot| slot.clone())
            }
        }
    }

    /// Whether it has ended: done, failed or cancelled. [`Transfer::wait`] then says which, at once.
    pub fn done(&self) -> bool {
        self.outcome(Some(Duration::ZERO)).is_some()
    }

    /// Stops the transfer, and returns once nothing touches its local memory, even if the peer is frozen.
    ///
    /// [`Transfer::wait`] then gives [`ErrorKind::Cancelled`], unless the transfer had ended already.
    pub fn cancel(&self) {
        if let State::Submitted { context, ticket: Some(ticket), .. } = &self.0
            && context.check_ours().is_ok()
        {
            context.with(|context| {
                context.cancel(*ticket, Error::new(ErrorKind::Cancelled, "the transfer was cancelled"))
            });
            self.outcome(None);
        }
    }

    /// The outcome, as [`Transfer::value`] gives it; or else `waker` is woken at the end, from any thread.
    pub fn poll_value(&self, waker: &Waker) -> Poll<Result<u64>> {
        match &self.0 {
            State::Ended(result) => Poll::Ready(result.clone()),
            State::Submitted { context, outcome, .. } => {
                context.check_ours()?;
                outcome.poll(iter::once(context), waker, |slot| slot.clone())
            }
        }
    }
}

impl Future for Transfer {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_value(task.waker()).map_ok(drop)
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("outcome", &self.outcome(Some(Duration::ZERO))).finish()
    }
}

impl Drop for Transfer {
    #[inline]
    fn drop(&mut self) {
        if let State::Submitted { context, outcome, spares, .. } = &self.0
            && context.check_ours().is_ok()
            && outcome.with(|slot| slot.is_some())
        {
            let _ = spares.outcomes.push(outcome.clone());
        }
    }
}
