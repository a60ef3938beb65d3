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
        if took > base + timeout / 4 {
            self.size -= 1;
        } else if in_flight * 2 > self.size {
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
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Its size once it has been kept full on a link that takes this long for each request.
    fn settled(window: &mut Window, round_trip: Duration, each: Duration) -> usize {
        for _ in 0..2000 {
            window.answered(round_trip.max(each * window.size as u32), window.size, SECOND);
        }
        window.size
    }

    #[test]
    fn it_follows_the_round_trip_up_and_down() {
        let mut window = Window::default();
        let sizes = [100, 20_100, 2200, 100_000, 100]
            .map(|micros| settled(&mut window, Duration::from_micros(micros), Duration::ZERO));
        assert_eq!(sizes, [4, 128, 14, 128, 4]);
    }

    #[test]
    fn on_a_narrow_link_replies_stay_well_within_the_timeout() {
        let size = settled(&mut Window::default(), SECOND / 50, SECOND / 50);
        assert!(size <= 20, "{size}");
    }
}
