//! What a handler is given besides its event: clients and time.

use std::time::Duration;

use jiff::Timestamp;
use lakegate_aws::Aws;
use lakegate_connector::destination::DestinationFactory;
use tokio::time::Instant;

/// The clients and the clock of one Lambda invocation or CLI command.
#[derive(Clone, Copy)]
pub struct Invocation<'a> {
    pub aws: &'a Aws,
    /// Opens destinations other than S3.
    pub(crate) destinations: Option<&'a dyn DestinationFactory>,
    began: (Timestamp, Instant),
    budget: Duration,
}

impl<'a> Invocation<'a> {
    /// One that begins at `now` and is killed after `budget`.
    pub fn new(aws: &'a Aws, now: Timestamp, budget: Duration) -> Self {
        Self { aws, destinations: None, began: (now, Instant::now()), budget }
    }

    /// The same invocation, able to write to the destinations of `factory`.
    #[must_use]
    pub fn with_destinations(self, factory: &'a dyn DestinationFactory) -> Self {
        Self { destinations: Some(factory), ..self }
    }

    /// The current time, by a monotonic clock from the invocation's start.
    pub fn now(&self) -> Timestamp {
        self.began.0 + self.began.1.elapsed()
    }

    /// When it can no longer be running.
    pub fn get_expiry(&self) -> Timestamp {
        self.began.0 + self.budget
    }

    /// When to stop working, leaving `margin` (at most a fifth of the budget) to clean up.
    pub fn get_deadline(&self, margin: Duration) -> Instant {
        self.began.1 + self.budget - margin.min(self.budget / 5)
    }

    /// Whether so much time is spent that another long piece of work should not be begun.
    pub fn is_half_spent(&self) -> bool {
        self.began.1.elapsed() > self.budget / 2
    }
}
