//! How many requests one queue has on the wire, and how many may wait behind them.

use std::time::Duration;

/// Enough to keep a server on the same machine busy.
const SMALLEST: usize = 4;
const LARGEST: usize = 128;
/// The window has room for one request in each such part of the round trip. With more, requests
/// would only be smaller.
const SPACING: Duration = Duration::from_micros(150);

/// It grows while it is full, and shrinks when replies come close to being late.
pub(super) struct Window {
    pub(super) size: usize,
    /// With more requests than this waiting, the next would spend half of its time in the queue.
    pub(super) most_waiting: usize,
    /// The round trip when little is in flight.
    base: Option<Duration>,
    /// That of recent requests. `None` unless the last one was answered.
    usual: Option<Duration>,
}

impl Default for Window {
    fn default() -> Self {
        Self { size: SMALLEST, most_waiting: usize::MAX, base: None, usual: None }
    }
}

fn ratio(a: Duration, b: Duration) -> usize {
    (a.as_secs_f32() / b.as_secs_f32()) as usize
}

impl Window {
    /// Notes the reply to a request that was one of `in_flight` when it was sent.
    pub(super) fn answered(&mut self, took: Duration, in_flight: usize, timeout: Duration) {
        let base = match self.base {
            // Otherwise the window would feed on the delay that it causes.
            Some(base) if in_flight > SMALLEST => base.min(took),
            _ => took,
        };
        // A busy runtime delays replies as a queue on the way does, and needs the larger window.
        if took > base / 2 + timeout / 4 {
            self.size -= 1;
        // It may double again before a slow reply shows that it is too large.
        } else if in_flight * 2 > self.size && took < base / 2 + timeout / 8 {
            self.size += 1;
        }
        let usual = self.usual.map_or(took, |usual| (usual * 7 + took) / 8);
        self.size = self.size.min(ratio(usual, SPACING)).clamp(SMALLEST, LARGEST);
        self.most_waiting = ratio(timeout / 2 * self.size as u32, usual).max(1);
        (self.base, self.usual) = (Some(base), Some(usual));
    }

    pub(super) fn failed(&mut self) {
        (self.size, self.usual) = ((self.size / 2).max(SMALLEST), None);
    }

    /// A request with less time left would take a place on the wire, and most likely time out.
    pub(super) fn least_time(&self, timeout: Duration) -> Option<Duration> {
        self.usual.map(|usual| (usual * 2).min(timeout / 3))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Keeps it full on a link that takes `each` for a request, one after the other. Returns the
    /// slowest reply.
    fn keep_full(window: &mut Window, round_trip: Duration, each: Duration) -> Duration {
        let ([mut now, mut link_free, mut slowest], mut wire) =
            ([Duration::ZERO; 3], VecDeque::new());
        for _ in 0..2000 {
            while wire.len() < window.size {
                link_free = link_free.max(now) + each;
                wire.push_back((now, link_free + round_trip, wire.len() + 1));
            }
            let (sent, answered, in_flight) = wire.pop_front().expect("the window is not empty");
            (now, slowest) = (answered, slowest.max(answered - sent));
            window.answered(answered - sent, in_flight, SECOND);
        }
        slowest
    }

    #[test]
    fn it_follows_the_round_trip_up_and_down() {
        let mut window = Window::default();
        let sizes = [100, 20_100, 2200, 100_000, 100].map(|micros| {
            keep_full(&mut window, Duration::from_micros(micros), Duration::ZERO);
            window.size
        });
        assert_eq!(sizes, [4, 128, 14, 128, 4]);
    }

    #[test]
    fn on_a_narrow_link_replies_stay_within_the_timeout() {
        for each in [1, 20, 75, 100, 200].map(Duration::from_millis) {
            let slowest = keep_full(&mut Window::default(), SECOND / 50, each);
            assert!(slowest < SECOND * 7 / 8, "{slowest:?} at {each:?} each");
        }
    }
}
