use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec::{Codec, Json};
use crate::clock::{Clock, SystemClock};
use crate::entries::Expiry;
use crate::error::{Error, Result};
use crate::fences::FenceSettings;
use crate::load::Timing;
use crate::local::NearOptions;

/// Waits are cut to this, which keeps arithmetic on instants from overflowing.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

/// Settings of a [`Client`](crate::Client).
#[derive(Clone, Debug)]
pub struct ClientOptions {
    pub(super) timeout: Duration,
    pub(super) max_queued_bytes: usize,
    pub(super) local_memory: u64,
    pub(super) fences: FenceSettings,
}

impl ClientOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            timeout: Duration::from_secs(1),
            max_queued_bytes: 256 << 20,
            local_memory: 64 << 20,
            fences: FenceSettings {
                clock: Arc::new(SystemClock),
                may_replace_list: true,
                random_seed: None,
                trust: Duration::from_secs(1),
                read_lease: Duration::ZERO,
            },
        }
    }

    /// The deadline of each request to the store, queueing and connecting included. Default: 1 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(LONGEST_WAIT), ..self }
    }

    /// How much may wait in each of a server's queues (reads, writes, leases, invalidations)
    /// before calls fail as [`Overloaded`](crate::ErrorKind::Overloaded). Default: 256 MiB.
    pub fn max_queued_bytes(self, max_queued_bytes: usize) -> Self {
        Self { max_queued_bytes, ..self }
    }

    /// About how much memory holds copies of entries and fences, on servers that track keys. Reads
    /// from copies are as strict as any other. Zero turns them off. Default: 64 MiB.
    pub fn local_memory(self, bytes: u64) -> Self {
        Self { local_memory: bytes, ..self }
    }

    /// Serves local copies with no round trip for `term` after each one, cut to 100 ms. In return,
    /// every `set` and invalidation in the keyspace, by any client, takes that much longer, so none
    /// is missed. Writers of version 0.1 do not wait. Default: none.
    pub fn read_lease(mut self, term: Duration) -> Self {
        self.fences.read_lease = term;
        self
    }

    /// The clock behind deadlines and epochs.
    pub fn clock(mut self, clock: impl Clock) -> Self {
        self.fences.clock = Arc::new(clock);
        self
    }

    /// Whether a client that finds its keyspace in use with another list of memcached servers
    /// takes it over, which clears it. If not, its calls fail. Default: yes; turn it off in tools,
    /// where a wrong list is a mistake.
    pub fn replace_server_list(mut self, may_replace_list: bool) -> Self {
        self.fences.may_replace_list = may_replace_list;
        self
    }

    /// Speeds a simulation up. Every client of a store must trust a primary for the same time.
    #[doc(hidden)]
    pub fn trust_period(mut self, trust: Duration) -> Self {
        self.fences.trust = trust;
        self
    }

    /// Makes a simulation repeatable. Two clients of one store must never share a seed.
    #[doc(hidden)]
    pub fn random_seed(mut self, seed: u64) -> Self {
        self.fences.random_seed = Some(seed);
        self
    }
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// Settings of a plane that holds values of type `V`.
///
/// ```
/// # use std::time::Duration;
/// let options = subcache::Options::<Vec<String>>::new()
///     .ttl(Duration::from_secs(300))
///     .ttl_jitter(0.1)
///     .stale_if_error(Duration::from_secs(60));
/// ```
#[derive(derive_more::Debug)]
#[debug("Options({settings:?})")]
pub struct Options<V> {
    pub(super) settings: Settings,
    pub(super) codec: Box<dyn Codec<V>>,
    pub(super) near: Option<NearOptions<V>>,
}

/// The options that do not depend on the type of the values.
#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) expiry: Expiry,
    pub(super) timing: Timing,
    pub(super) digest_keys: Option<bool>,
    pub(super) max_value_bytes: usize,
    pub(super) schema: u16,
}

impl<V: Serialize + DeserializeOwned> Options<V> {
    /// JSON values that never expire.
    pub fn new() -> Self {
        Self::with_codec(Json)
    }
}

impl<V: Serialize + DeserializeOwned> Default for Options<V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<V> Options<V> {
    /// Values in another format, which never expire.
    pub fn with_codec(codec: impl Codec<V>) -> Self {
        let settings = Settings {
            expiry: Expiry::default(),
            timing: Timing {
                lease: Duration::from_secs(3),
                timeout: Duration::from_secs(25),
                wait: None,
            },
            digest_keys: None,
            max_value_bytes: 16 << 20,
            schema: 0,
        };
        Self { settings, codec: Box::new(codec), near: None }
    }

    /// These options with another codec, as for ones that came from configuration.
    pub fn codec(self, codec: impl Codec<V>) -> Self {
        Self { codec: Box::new(codec), ..self }
    }

    /// The TTL of entries. A key or a loader can ask for less, but not for more.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.settings.expiry.ttl = Some(ttl);
        self
    }

    /// Whether every key is stored as a digest, as a [`Secret`](crate::Secret) always is. On for
    /// the `idn` family and off for others by default. A family's planes must agree.
    pub fn digest_keys(mut self, digest: bool) -> Self {
        self.settings.digest_keys = Some(digest);
        self
    }

    /// The largest encoded value. Default: 16 MiB.
    pub fn max_value_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_value_bytes = bytes;
        self
    }

    /// The version of the values' type. Entries of any other version are misses. Default: 0.
    pub fn schema(mut self, version: u16) -> Self {
        self.settings.schema = version;
        self
    }

    /// Shortens each TTL by a random share of up to `fraction`, which is at least 0 and below 1.
    pub fn ttl_jitter(mut self, fraction: f64) -> Self {
        self.settings.expiry.jitter = fraction;
        self
    }

    /// Has one caller reload an entry that is within `window`, and within half its TTL, of
    /// expiry. Everyone else keeps hitting it meanwhile.
    pub fn refresh_ahead(mut self, window: Duration) -> Self {
        self.settings.expiry.refresh_ahead = window;
        self
    }

    /// When the loader fails, serves a value that expired up to `grace` ago, provided that the
    /// store confirms that it was not invalidated.
    pub fn stale_if_error(mut self, grace: Duration) -> Self {
        self.settings.expiry.stale_if_error = grace;
        self
    }

    /// Serves a value that expired up to `window` ago, and was not invalidated, while one caller
    /// reloads it. A plain `get` never returns one.
    pub fn stale_while_revalidate(mut self, window: Duration) -> Self {
        self.settings.expiry.stale_while_revalidate = window;
        self
    }

    /// How long a load keeps its key from other callers. After that its value is still returned,
    /// but not stored, and a background refresh is cancelled. Default: 25 s.
    pub fn load_timeout(mut self, timeout: Duration) -> Self {
        self.settings.timing.timeout = timeout.min(LONGEST_WAIT);
        self
    }

    /// How long a dead process can hold up the loading of a key. Default: 3 s.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.timing.lease = lease.min(LONGEST_WAIT);
        self
    }

    /// How long a caller waits for another's load before one more is started. It waits at most
    /// twice. Default: for as long as that load keeps its key.
    pub fn load_wait(mut self, wait: Duration) -> Self {
        self.settings.timing.wait = Some(wait);
        self
    }

    /// Keeps about `max_bytes` of values, by their encoded size, decoded in this process.
    ///
    /// Changes made through the same [`Client`](crate::Client) show at once, and others within
    /// `max_staleness`, or as soon as a server that tracks keys reports them. With a bound of zero,
    /// reads stay strict and only skip decoding. Each hit clones the value, so prefer an `Arc`.
    pub fn near_cache(self, max_staleness: Duration, max_bytes: u64) -> Self
    where
        V: Clone,
    {
        let bound = max_staleness.min(LONGEST_WAIT);
        Self { near: Some(NearOptions { bound, bytes: max_bytes, clone: V::clone }), ..self }
    }
}

impl Settings {
    pub(super) fn validate(&self) -> Result<()> {
        if !(0.0..1.0).contains(&self.expiry.jitter) {
            return Err(Error::invalid("the TTL jitter must be at least 0 and below 1"));
        }
        if self.timing.lease < Duration::from_millis(10) {
            return Err(Error::invalid("the lease must last at least 10 ms"));
        }
        Ok(())
    }
}
