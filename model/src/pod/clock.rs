//! The time during one step.

use std::time::Instant;

/// Remembers the first deadline that it was asked about and that has not come. So the code that waits for
/// something is also what asks to be woken for it.
pub struct Clock {
    pub now: Instant,
    first_deadline: Option<Instant>,
}

impl Clock {
    pub fn at(now: Instant) -> Self {
        Self { now, first_deadline: None }
    }

    pub fn is_due(&mut self, deadline: Instant) -> bool {
        if deadline > self.now && self.first_deadline.is_none_or(|first| deadline < first) {
            self.first_deadline = Some(deadline);
        }
        deadline <= self.now
    }

    pub fn first_deadline(&self) -> Option<Instant> {
        self.first_deadline
    }
}
