//! The loads under way in this process, so that one caller per key talks to the store.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use crate::record::{Seal, Shape};
use crate::store::Bytes;

#[derive(Default)]
pub(crate) struct Flights {
    seats: Mutex<HashMap<Arc<str>, Seat>>,
    /// Ticks as each load begins, to order loads against calls.
    loads: AtomicU64,
    refreshing: Arc<Mutex<HashSet<Seal>>>,
}

/// The right to refresh an entry, which one caller in the process has at a time.
pub(super) struct Refresh(Arc<Mutex<HashSet<Seal>>>, Seal);

impl Drop for Refresh {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}

/// One key's place in a flight.
#[derive(Clone)]
pub(super) struct Seat {
    flight: Arc<SetOnce<Option<Landing>>>,
    index: usize,
}

struct Landing {
    began: u64,
    shape: Shape,
    payloads: Vec<Option<Bytes>>,
}

impl Seat {
    pub(super) async fn landed(&self) {
        self.flight.wait().await;
    }

    /// The loaded value, unless its load began before the caller did: an invalidation may have
    /// come in between.
    pub(super) fn payload(&self, caller_began: u64, shape: Shape) -> Option<&Bytes> {
        let landing = self.flight.get()?.as_ref()?;
        let is_usable = landing.began > caller_began && landing.shape == shape;
        landing.payloads[self.index].as_ref().filter(|_| is_usable)
    }
}

/// The right to load some keys. Dropping it, also in a panic, releases those who wait.
pub(super) struct Claim<'a> {
    flights: &'a Flights,
    flight: Arc<SetOnce<Option<Landing>>>,
    keys: Vec<Option<Arc<str>>>,
    landing: Option<Landing>,
}

impl Flights {
    #[inline]
    pub(super) fn now(&self) -> u64 {
        self.loads.load(SeqCst)
    }

    pub(super) fn begin_refresh(&self, entry: Seal) -> Option<Refresh> {
        let is_first = self.refreshing.lock().insert(entry);
        is_first.then(|| Refresh(self.refreshing.clone(), entry))
    }

    pub(super) fn begin_load(&self) -> u64 {
        self.loads.fetch_add(1, SeqCst) + 1
    }

    /// Claims all of the keys or, if any is taken, none, so that batches cannot deadlock.
    ///
    /// A key's flight is overtaken if it is the one in `awaited`, or if `is_impatient`.
    pub(super) fn claim(
        &self,
        keys: &[Option<&str>],
        awaited: &[Option<Seat>],
        is_impatient: bool,
    ) -> Result<Claim<'_>, Vec<Option<Seat>>> {
        let owned: Vec<_> = keys.iter().map(|key| key.map(Arc::<str>::from)).collect();
        let mut seats = self.seats.lock();
        let blocker = |(index, key): (usize, &Option<&str>)| {
            let seat = seats.get((*key)?)?;
            let earlier = awaited.get(index).and_then(Option::as_ref);
            let is_overdue = earlier.is_some_and(|e| Arc::ptr_eq(&e.flight, &seat.flight));
            (!is_overdue).then_some(seat)
        };
        if !is_impatient && keys.iter().enumerate().any(|key| blocker(key).is_some()) {
            return Err(keys.iter().enumerate().map(|key| blocker(key).cloned()).collect());
        }
        let flight = Arc::new(SetOnce::new());
        for (index, key) in owned.iter().enumerate() {
            if let Some(key) = key {
                seats.insert(key.clone(), Seat { flight: flight.clone(), index });
            }
        }
        Ok(Claim { flights: self, flight, keys: owned, landing: None })
    }
}

impl Claim<'_> {
    pub(super) fn land(mut self, began: u64, shape: Shape, payloads: Vec<Option<Bytes>>) {
        self.landing = Some(Landing { began, shape, payloads });
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut seats = self.flights.seats.lock();
        for key in self.keys.iter().flatten() {
            if seats.get(key).is_some_and(|seat| Arc::ptr_eq(&seat.flight, &self.flight)) {
                seats.remove(key);
            }
        }
        drop(seats);
        // Only the claim sets it, and only here.
        let _ = self.flight.set(self.landing.take());
    }
}
