//! Epochs: wall-clock marks for judging entries that other software wrote.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::dispatch::Kind;
use crate::plane::Plane;
use crate::store::{Action, Bytes, Outcome, head};
use crate::{Error, ErrorKind, SubCache};

/// A try fails only if someone else's succeeded.
const TOUCH_TRIES: usize = 1000;

/// A mark is 20 digits of nanoseconds since 1970, so that a stray number is not taken for one.
fn parse_mark(value: &[u8]) -> Option<SystemTime> {
    let digits = std::str::from_utf8(value).ok().filter(|digits| digits.len() == 20)?;
    Some(UNIX_EPOCH + Duration::from_nanos(digits.parse().ok()?))
}

fn format_mark(time: SystemTime) -> Result<Bytes, Error> {
    let nanos = u64::try_from(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos())
        .map_err(|_| Error::invalid("an epoch cannot be later than the year 2554"))?;
    Ok(format!("{nanos:020}").into())
}

impl Plane {
    fn epoch_key(&self) -> String {
        self.client.keyspace.epoch_key(&self.family)
    }

    async fn raise_epoch(&self, floor: SystemTime) -> Result<SystemTime, Error> {
        let (key, dispatcher) = (self.epoch_key(), &self.client.dispatcher);
        for _ in 0..TOUCH_TRIES {
            let found = dispatcher.read_one(&key).await?;
            let mark = match found.as_deref().and_then(parse_mark) {
                Some(mark) if mark >= floor => return Ok(mark),
                Some(_) => floor,
                // The lost mark may have been as late as the present.
                None => floor.max(self.client.clock.now()),
            };
            let expected = Bytes::copy_from_slice(head(found.as_deref()));
            let swap = Action::Swap { expected, value: Some(format_mark(mark)?), ttl: None };
            if dispatcher.write_one(Kind::Invalidation, swap.on(&key)).await? == Outcome::Applied {
                return Ok(mark);
            }
        }
        Err(Error::new(ErrorKind::Overloaded, "the epoch is moving too fast to be touched"))
    }

    async fn read_foreign(&self, key: &str, given: Duration) -> Result<Option<Bytes>, Error> {
        // Taken first, so that a slow reply makes the entry look older, never newer.
        let asked = self.client.clock.now();
        let peek = self.client.dispatcher.write_one(Kind::Read, Action::Peek.on(key));
        let Outcome::Expiring(value, left) = peek.await? else { return Ok(None) };
        let Some(written) = given.checked_sub(left).and_then(|age| asked.checked_sub(age)) else {
            return Ok(None);
        };
        Ok((written >= self.raise_epoch(UNIX_EPOCH).await?).then_some(value))
    }
}

impl<V> SubCache<V> {
    /// The family's mark, if it has one.
    pub async fn epoch(&self) -> Result<Option<SystemTime>, Error> {
        let (plane, key) = (self.plane(), self.plane().epoch_key());
        let mark = plane.observe("epoch", plane.client.dispatcher.read_one(&key)).await?;
        Ok(mark.as_deref().and_then(parse_mark))
    }

    /// Moves the family's mark forward to `time`, or to the present for `None`, and returns it.
    ///
    /// The mark never moves back, and a missing one starts no earlier than the present.
    pub async fn touch_epoch(
        &self,
        time: impl Into<Option<SystemTime>>,
    ) -> Result<SystemTime, Error> {
        let plane = self.plane();
        let time = time.into().unwrap_or_else(|| plane.client.clock.now());
        plane.observe("touch_epoch", plane.raise_epoch(time)).await
    }

    /// Whether something was written at or after the mark. An unknown time is not fresh.
    pub async fn fresh_since_epoch(
        &self,
        written: impl Into<Option<SystemTime>>,
    ) -> Result<bool, Error> {
        let Some(written) = written.into() else { return Ok(false) };
        Ok(written >= self.plane().observe("epoch", self.plane().raise_epoch(UNIX_EPOCH)).await?)
    }

    /// Reads an entry that other software wrote under the whole key `key` with `given_ttl`.
    ///
    /// Its write time is derived from the TTL that it has left, and must be
    /// [fresh](Self::fresh_since_epoch). No expiry, or more left than was given, is a miss.
    pub async fn get_foreign(
        &self,
        key: &str,
        given_ttl: Duration,
    ) -> Result<Option<Bytes>, Error> {
        if key.len() > keyspace_core::MAX_KEY_BYTES {
            return Err(
                keyspace_core::Error::KeyTooLong(keyspace_core::Field::Key, key.len()).into()
            );
        }
        self.plane().observe("get_foreign", self.plane().read_foreign(key, given_ttl)).await
    }
}
