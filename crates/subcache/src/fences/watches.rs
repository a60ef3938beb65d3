//! The keys that copies in this process rest on, and how news of a change reaches them.
//!
//! A watch exists before its key is read. So a report that overtakes the reply finds it, and the
//! reply's ticket is then out of date.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::clock::Timestamp;
use crate::format::Stamp;
use crate::store::Listener;
use crate::transport::Session;

const STRIPES: usize = 64;

/// A key's hash. Keys that share one only cost each other hits, since their stamps differ.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct WatchId(pub(crate) u64);

type Stripe = Mutex<HashMap<WatchId, Weak<Watch>>>;

/// What a key held when it was read.
#[derive(Clone, Copy)]
pub(crate) struct Observation {
    pub(crate) stamp: Stamp,
    /// `None` if only this client's own changes will withdraw it.
    pub(crate) session: Option<Session>,
    /// The era's salt. A server that has gone back shows stamps that were withdrawn.
    pub(crate) era: u64,
    pub(crate) time: Timestamp,
}

impl Observation {
    /// Its stamp, session and era in one number, which is not 0.
    #[inline]
    pub(crate) fn digest(&self) -> u64 {
        (self.stamp.0 ^ self.session.map_or(self.era, |session| session.0.get())).max(1)
    }
}

/// Taken before a read: the number of withdrawals so far.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Ticket(u64);

pub(crate) struct Watch {
    /// That of the observation, or 0.
    digest: AtomicU64,
    state: Mutex<(Ticket, Option<Observation>)>,
    pub(crate) id: WatchId,
    stripe: Arc<Stripe>,
}

impl Watch {
    /// With its place in the list.
    pub(crate) const BYTES: usize = size_of::<Self>() + 48;

    #[inline]
    pub(crate) fn shows(&self, digest: u64) -> bool {
        self.digest.load(SeqCst) == digest
    }

    #[inline]
    pub(crate) fn state(&self) -> (Ticket, Option<Observation>) {
        *self.state.lock()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut stripe = self.stripe.lock();
        // Another may have taken its place already.
        if stripe.get(&self.id).is_some_and(|listed| listed.strong_count() == 0) {
            stripe.remove(&self.id);
        }
    }
}

/// Every watch that something holds.
pub(crate) struct Watches {
    seed: u64,
    stripes: OnceLock<[Arc<Stripe>; STRIPES]>,
    version: AtomicU64,
    on_withdrawal: OnceLock<Box<dyn Fn(WatchId) + Send + Sync>>,
}

impl Watches {
    pub(super) fn new(seed: u64) -> Arc<Self> {
        let (stripes, version, on_withdrawal) = Default::default();
        Arc::new(Self { seed, stripes, version, on_withdrawal })
    }

    /// Only for tidying up: a copy may still be added after the call that concerns it.
    pub(crate) fn on_withdrawal(&self, tidy: impl Fn(WatchId) + Send + Sync + 'static) {
        self.on_withdrawal.get_or_init(|| Box::new(tidy));
    }

    #[inline]
    pub(crate) fn id(&self, key: impl AsRef<[u8]>) -> WatchId {
        WatchId(xxh3_64_with_seed(key.as_ref(), self.seed))
    }

    /// It grows after any watch has stopped showing what it did.
    #[inline]
    pub(crate) fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    pub(crate) fn watch(&self, id: WatchId) -> Arc<Watch> {
        let stripes = self.stripes.get_or_init(|| std::array::from_fn(|_| Arc::default()));
        let stripe = &stripes[id.0 as usize % STRIPES];
        let mut list = stripe.lock();
        let listed = list.entry(id).or_default();
        listed.upgrade().unwrap_or_else(|| {
            let (digest, state, stripe) = (0.into(), Mutex::default(), stripe.clone());
            let watch = Arc::new(Watch { digest, state, id, stripe });
            *listed = Arc::downgrade(&watch);
            watch
        })
    }

    /// Notes what a read found, unless the key has been withdrawn since its ticket was taken.
    pub(crate) fn observe(&self, watch: &Watch, ticket: Ticket, found: Observation) -> bool {
        let mut state = watch.state.lock();
        if state.0 == ticket {
            state.1 = Some(found);
            self.show(watch, found.digest());
        }
        state.0 == ticket
    }

    /// Needs the watch's lock, so that whoever has it next finds the version grown.
    fn show(&self, watch: &Watch, digest: u64) {
        if !watch.shows(digest) && watch.digest.swap(digest, SeqCst) != 0 {
            self.version.fetch_add(1, SeqCst);
        }
    }

    fn withdraw(&self, watch: &Watch) {
        let mut state = watch.state.lock();
        *state = (Ticket(state.0.0 + 1), None);
        self.show(watch, 0);
        drop(state);
        self.on_withdrawal.get().inspect(|tidy| tidy(watch.id));
    }

    fn withdraw_id(&self, id: WatchId) {
        let Some(stripes) = self.stripes.get() else { return };
        let watch = stripes[id.0 as usize % STRIPES].lock().get(&id).and_then(Weak::upgrade);
        watch.inspect(|watch| self.withdraw(watch));
    }

    /// To be held while this client changes a key.
    pub(crate) fn change(&self, key: &str) -> Change<'_> {
        Change(self, self.id(key))
    }
}

impl Listener for Watches {
    fn changed(&self, key: &[u8]) {
        self.withdraw_id(self.id(key));
    }

    fn flushed(&self) {
        for stripe in self.stripes.get().into_iter().flatten() {
            // Dropping a watch takes the lock.
            let watches: Vec<_> = stripe.lock().values().filter_map(Weak::upgrade).collect();
            watches.iter().for_each(|watch| self.withdraw(watch));
        }
    }
}

/// Withdraws a key when dropped, which covers failure and cancellation too.
pub(crate) struct Change<'a>(&'a Watches, WatchId);

impl Drop for Change<'_> {
    fn drop(&mut self) {
        self.0.withdraw_id(self.1);
    }
}
