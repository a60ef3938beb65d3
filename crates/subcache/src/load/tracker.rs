//! Records what a loader reads from the cache, so that its value dies with any of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::time::Instant;

use crate::clock::Timestamp;
use crate::entries::{Lookup, Target};
use crate::fences::{FenceId, Fences};
use crate::format::record::{Entry, slot_stamp};
use crate::format::{Dependencies, Expected, KeyHash, Stamp};
use crate::stats::{Miss, NotStored};

/// The most keys that one entry can depend on through its loader's reads: the entries that it
/// read, at any depth, and their fences.
pub const MAX_DEPENDENCIES: usize = 32_768;
const MOST_KEY_BYTES: usize = 16 << 20;

tokio::task_local! {
    static CURRENT: Option<Arc<Tracker>>;
}

/// Counts the future's reads as the current loader's, even in a task of its own.
///
/// Call it in the loader, and await the task before the loader returns.
///
/// ```
/// # use subcache::*;
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let client = Client::new(MemoryStore::new(), Keyspace::new("app", "")?);
/// # let roles: SubCache<u8> = client.plane(Family::ROLE, Options::new())?;
/// # let pages = client.plane(Family::new("page")?, Options::new())?;
/// # roles.set("ada", &1).await?;
/// let inner = roles.clone();
/// let render = || tokio::spawn(tracked(async move { inner.get("ada").await.unwrap_or(None) }));
/// assert_eq!(pages.get_or_load("home", render).await?, Some(1));
///
/// roles.invalidate("ada").await?;
/// assert_eq!(pages.get("home").await?, None::<Option<u8>>);
/// # Ok(()) }
/// ```
pub fn tracked<F: IntoFuture>(future: F) -> impl Future<Output = F::Output> {
    CURRENT.scope(Tracker::current(), future.into_future())
}

/// Keeps the future's reads from becoming dependencies of the current loader's value.
pub fn untracked<F: IntoFuture>(future: F) -> impl Future<Output = F::Output> {
    // Its calls must still know which loads are waiting for them.
    let discarding = Tracker::current().map(|outer| {
        Tracker::new(outer.fences.clone(), (Some(outer.clone()), outer.fill), std::iter::empty())
    });
    CURRENT.scope(discarding, future.into_future())
}

/// One run of a loader.
pub(crate) struct Tracker {
    fences: Arc<Fences>,
    parent: Option<Arc<Tracker>>,
    began: Instant,
    pub(super) depth: usize,
    /// Names its fill among those that wait for each other.
    pub(super) fill: u64,
    /// The keys that it is loading, sorted.
    own: SmallVec<[KeyHash; 1]>,
    reads: Mutex<Reads>,
}

#[derive(Clone)]
pub(super) struct Reads {
    /// A miss gives way to whatever the loader then finds or puts there.
    keys: BTreeMap<String, (Expected, IsMiss)>,
    key_bytes: usize,
    pub(super) deadline: Timestamp,
    /// Tags that an inner load of the same key named.
    pub(super) tags: Vec<FenceId<'static>>,
    /// Why the value cannot be stored.
    pub(super) fault: Option<NotStored>,
}

type IsMiss = bool;

impl Default for Reads {
    fn default() -> Self {
        let (keys, key_bytes, tags, fault) = Default::default();
        Self { keys, key_bytes, deadline: Timestamp::NEVER, tags, fault }
    }
}

impl Reads {
    fn add(&mut self, key: String, expected: Expected, is_miss: IsMiss) {
        let is_full = self.keys.len() >= MAX_DEPENDENCIES || self.key_bytes >= MOST_KEY_BYTES;
        match self.keys.get_mut(&key) {
            _ if self.fault.is_some() => {}
            Some(earlier @ (_, true)) => *earlier = (expected, is_miss),
            Some((earlier, _)) if earlier.stamp() == expected.stamp() => {}
            Some(_) => self.fault = Some(NotStored::Invalidated),
            None if is_full => self.fault = Some(NotStored::TooManyDependencies),
            None => {
                self.key_bytes += key.len();
                self.keys.insert(key, (expected, is_miss));
            }
        }
    }

    pub(super) fn inherit(&mut self, fences: &Fences, from: Dependencies<'_>) {
        self.deadline = self.deadline.min(from.deadline);
        from.iter(fences.keyspace.root_prefix())
            .for_each(|(key, expected)| self.add(key, expected, false));
    }

    /// Drops the dependency on a slot, if that is on what the slot `holds`.
    pub(super) fn forget(&mut self, key: &str, holds: &[u8]) {
        if self.keys.remove(key).is_some_and(|(found, _)| found.stamp() != slot_stamp(holds)) {
            self.fault.get_or_insert(NotStored::Invalidated);
        }
    }

    /// The list for a record, which is empty if nothing was read.
    pub(super) fn encode(&self, fences: &Fences) -> Vec<u8> {
        let root = fences.keyspace.root_prefix().len();
        let names = self.keys.iter().map(|(key, (expected, _))| (&key[root..], *expected));
        if self.keys.is_empty() { Vec::new() } else { Dependencies::encode(self.deadline, names) }
    }
}

impl Tracker {
    pub(super) fn new(
        fences: Arc<Fences>,
        (parent, fill): (Option<Arc<Self>>, u64),
        own: impl Iterator<Item = KeyHash>,
    ) -> Arc<Self> {
        let (mut own, depth) =
            (own.collect::<SmallVec<_>>(), parent.as_ref().map_or(0, |p| p.depth + 1));
        own.sort_unstable();
        Arc::new(Self {
            fences,
            parent,
            began: Instant::now(),
            depth,
            fill,
            own,
            reads: Mutex::default(),
        })
    }

    /// That of the loader in which this task is running.
    #[inline]
    pub(crate) fn current() -> Option<Arc<Self>> {
        CURRENT.try_with(Clone::clone).ok().flatten()
    }

    pub(super) fn call<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope(Some(self.clone()), work)
    }

    pub(super) fn scope<F: Future>(self: Arc<Self>, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(Some(self), work)
    }

    pub(super) fn owns_only(&self, key: KeyHash) -> bool {
        *self.own == [key]
    }

    fn owns(&self, key: KeyHash) -> bool {
        self.own.binary_search(&key).is_ok()
    }

    /// Whether this loader, or one that is waiting for it, is loading the key.
    pub(super) fn is_within_load_of(&self, key: KeyHash) -> bool {
        std::iter::successors(Some(self), |tracker| tracker.parent.as_deref()).any(|t| t.owns(key))
    }

    pub(super) fn finish(&self) -> Reads {
        std::mem::take(&mut *self.reads.lock())
    }

    /// The loader has been given something that cannot vouch for itself.
    pub(crate) fn spoil(&self, reason: NotStored) {
        self.reads.lock().fault.get_or_insert(reason);
    }

    fn record(&self, through: &Fences, record: impl FnOnce(&mut Reads)) {
        match std::ptr::eq(through, &*self.fences) {
            true => record(&mut self.reads.lock()),
            false => self.spoil(NotStored::OtherClient),
        }
    }

    /// Takes a valid entry's record.
    pub(crate) fn hit(&self, fences: &Fences, target: &Target, record: &[u8]) {
        self.hit_copy(fences, target, record, record.len());
    }

    /// The same for a record of `len` bytes whose payload has been cut off.
    pub(crate) fn hit_copy(&self, fences: &Fences, target: &Target, record: &[u8], len: usize) {
        let Some(entry) = Entry::parse_unchecked(record, target.scopes) else {
            return self.spoil(NotStored::InnerNotStored);
        };
        self.record(fences, |reads| {
            reads.add(target.entry().into(), Expected::slot(slot_stamp(record), len), false);
            for (scope, fence) in target.fences().take(target.scopes).enumerate() {
                reads.add(fence.key().into(), Expected::Fence(entry.scope_stamp(scope)), false);
            }
            for (name, stamp) in entry.tags {
                let fence = FenceId::named(&fences.keyspace, name);
                reads.add(fence.key().into(), Expected::Fence(stamp), false);
            }
            reads.deadline = reads.deadline.min(entry.header.deadline);
            entry.dependencies.inspect(|inner| reads.inherit(fences, *inner));
        });
    }

    /// The outcome of a read whose value the loader is given, if it has one.
    pub(crate) fn read(&self, fences: &Fences, target: &Target, lookup: &Lookup) {
        match lookup.status.miss {
            Some(Miss::Settling) => self.spoil(NotStored::InnerNotStored),
            None => self.hit(fences, target, lookup.slot(target).content),
            // The lease covers it, whichever client asks.
            Some(_) if self.owns_only(target.hash) => {}
            Some(_) => self.record(fences, |reads| {
                reads.add(
                    target.entry().into(),
                    Expected::slot(slot_stamp(lookup.bytes()), lookup.bytes().len()),
                    true,
                );
            }),
        }
    }

    /// A `set` of a key that the loader has read stands in for that read.
    pub(crate) fn wrote(&self, fences: &Fences, target: &Target, record: Option<&[u8]>) {
        if self.reads.lock().keys.contains_key(target.entry()) {
            self.hit(fences, target, record.unwrap_or_default());
        }
    }

    /// The loader has read a subject's counter, unless that failed.
    pub(crate) async fn subject(&self, fences: &Fences, id: &FenceId<'_>, stamp: Option<Stamp>) {
        let Some(stamp) = stamp else { return self.spoil(NotStored::InnerNotStored) };
        self.record(fences, |reads| reads.add(id.key().into(), Expected::Fence(stamp), false));
        // No entry vouches for this stamp, so nobody has looked for a hold since it was read.
        if !matches!(
            fences.holds.look(&fences.holds.of([id.key()]), Some(self.began)).await,
            Ok(None)
        ) {
            self.spoil(NotStored::Held);
        }
    }

    /// Takes over what an inner loader read, whose result has no entry to stand for it.
    pub(super) fn absorb(&self, fences: &Fences, inner: Reads) {
        inner.fault.inspect(|reason| self.spoil(*reason));
        if !inner.keys.is_empty() {
            self.record(fences, |reads| {
                inner
                    .keys
                    .into_iter()
                    .for_each(|(key, (expected, is_miss))| reads.add(key, expected, is_miss));
            });
        }
        let mut reads = self.reads.lock();
        reads.deadline = reads.deadline.min(inner.deadline);
        reads.tags.extend(inner.tags);
    }
}
