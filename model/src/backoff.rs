//! Pauses between the attempts at something that keeps failing.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

/// Each pause is twice the last, up to a limit.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    pauses: u32,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, pauses: 0 }
    }

    /// The pause that follows so many earlier ones, for a caller that counts them and needs no spreading.
    pub fn pause_after(&self, pauses: u32) -> Duration {
        self.longest.min(self.first.saturating_mul(2u32.saturating_pow(pauses)))
    }

    /// The next pause. It is up to a quarter shorter by chance, so that a cluster's nodes spread their attempts.
    pub fn next_pause(&mut self) -> Duration {
        let pause = self.pause_after(self.pauses);
        self.pauses = self.pauses.saturating_add(1);
        pause - pause / 1024 * u32::from(RandomState::new().hash_one(()) as u8)
    }

    pub fn reset(&mut self) {
        self.pauses = 0;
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

    #[test]
    fn no_number_of_failures_overflows() {
        let backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        assert_eq!([0, 2, 64, u32::MAX].map(|pauses| backoff.pause_after(pauses).as_secs()), [1, 4, 5, 5]);
    }
}
