//! Pauses between the attempts at something that keeps failing.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

/// Each pause is twice the last, up to a limit.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, next: first }
    }

    /// Up to a quarter shorter by chance, so that the nodes of a cluster spread their attempts.
    pub fn next_pause(&mut self) -> Duration {
        let pause = self.next;
        self.next = self.longest.min(pause * 2);
        pause - pause / 1024 * u32::from(RandomState::new().hash_one(()) as u8)
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_limit_and_start_over_after_a_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        for _ in 0..2 {
            for whole in [1, 2, 4, 5, 5].map(Duration::from_secs) {
                assert!((whole * 3 / 4..=whole).contains(&backoff.next_pause()), "{whole:?}");
            }
            backoff.reset();
        }
    }
}
