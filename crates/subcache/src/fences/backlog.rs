//! The invalidations that have not landed yet.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::SystemTime;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::id::FenceId;

const MOST_ITEMS: usize = 100_000;
const MOST_KEY_BYTES: usize = 32 << 20;

/// Something to invalidate, by its key.
#[derive(Clone)]
pub(crate) struct Invalidation {
    pub(super) key: Arc<str>,
    pub(super) of: Covered,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Covered {
    Key,
    Fence,
    /// What was written before this time.
    Epoch(SystemTime),
}

impl Invalidation {
    pub(crate) fn key(key: &str) -> Self {
        Self { key: key.into(), of: Covered::Key }
    }

    pub(crate) fn fence(fence: &FenceId<'_>) -> Self {
        Self { key: fence.key().into(), of: Covered::Fence }
    }

    pub(super) fn as_fence(&self) -> Option<FenceId<'_>> {
        (self.of == Covered::Fence).then(|| FenceId::from_key(&self.key))
    }
}

#[derive(Default)]
pub(crate) struct Backlog {
    len: AtomicUsize,
    state: Mutex<State>,
    pub(super) is_draining: AtomicBool,
}

#[derive(Default)]
struct State {
    /// Each has the number of its last push, since a retry cannot stand in for a later request.
    items: HashMap<Arc<str>, (Covered, u64)>,
    order: VecDeque<Arc<str>>,
    key_bytes: usize,
    pushes: u64,
    landed: u64,
    dropped: u64,
}

impl Backlog {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len.load(SeqCst)
    }

    pub(super) fn has_been_used(&self) -> bool {
        self.state.lock().pushes > 0
    }

    /// How many found it full.
    pub(crate) fn dropped(&self) -> u64 {
        self.state.lock().dropped
    }

    /// Says whether there was room for all of them.
    pub(super) fn push(&self, items: &[Invalidation]) -> bool {
        let state = &mut *self.state.lock();
        let (len, dropped) = (state.items.len(), state.dropped);
        for Invalidation { key, of } in items {
            state.pushes += 1;
            if let Some(queued) = state.items.get_mut(key) {
                *queued = (queued.0.max(*of), state.pushes);
            } else if state.items.len() < MOST_ITEMS && state.key_bytes < MOST_KEY_BYTES {
                state.items.insert(key.clone(), (*of, state.pushes));
                state.order.push_back(key.clone());
                state.key_bytes += key.len();
            } else {
                state.dropped += 1;
            }
        }
        self.len.store(state.items.len(), SeqCst);
        crate::stats::record_backlog((state.items.len() - len) as f64, state.dropped - dropped);
        state.dropped == dropped
    }

    /// The next few that are worth a try, which then go to the back.
    pub(super) fn next(
        &self,
        most: usize,
        is_worth: impl Fn(&str) -> bool,
    ) -> (Vec<Invalidation>, Vec<u64>) {
        let (state, mut next) = (&mut *self.state.lock(), (Vec::new(), Vec::new()));
        for _ in 0..state.order.len() {
            let Some(key) = state.order.front().filter(|_| next.0.len() < most) else { break };
            if let Some((of, push)) = state.items.get(key).filter(|_| is_worth(key)) {
                next.0.push(Invalidation { key: key.clone(), of: *of });
                next.1.push(*push);
            }
            state.order.rotate_left(1);
        }
        next
    }

    pub(super) fn remove<'a>(&self, landed: impl Iterator<Item = (&'a Invalidation, u64)>) {
        let state = &mut *self.state.lock();
        let len = state.items.len();
        for (item, push) in landed {
            if state.items.get(&item.key).is_some_and(|(_, last)| *last == push) {
                state.items.remove(&item.key);
                state.key_bytes -= item.key.len();
                state.landed += 1;
            }
        }
        // Those that were just tried are near the back.
        let (mut unfound, mut kept) = (len - state.items.len(), Vec::new());
        while unfound > 0
            && let Some(key) = state.order.pop_back()
        {
            if state.items.contains_key(&key) { kept.push(key) } else { unfound -= 1 }
        }
        state.order.extend(kept.into_iter().rev());
        self.len.store(state.items.len(), SeqCst);
        crate::stats::record_backlog(state.items.len() as f64 - len as f64, 0);
    }

    /// To be taken before a read. `None` if nothing is waiting.
    #[inline]
    pub(crate) fn mark(&self) -> Option<u64> {
        (self.len() > 0).then(|| self.state.lock().landed)
    }

    /// Whether a read of these keys must miss: one of them is waiting, or may have been when the
    /// read began.
    pub(crate) fn hides(&self, mark: u64, keys: impl IntoIterator<Item: AsRef<str>>) -> bool {
        let state = self.state.lock();
        state.landed != mark || keys.into_iter().any(|key| state.items.contains_key(key.as_ref()))
    }

    /// The time that an epoch is waiting to be raised to.
    pub(super) fn epoch(&self, key: &str) -> Option<SystemTime> {
        let (of, _) = self.mark().and_then(|_| self.state.lock().items.get(key).copied())?;
        if let Covered::Epoch(time) = of { Some(time) } else { None }
    }
}
