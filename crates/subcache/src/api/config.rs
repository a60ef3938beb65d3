//! Options from configuration. Each field has the name of the method that sets it.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use serde::de::{DeserializeOwned, Error, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::{ClientOptions, Options};

/// A bare number is refused, since it could be seconds or milliseconds.
struct Time(Duration);

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        source.deserialize_str(TimeVisitor)
    }
}

struct TimeVisitor;

impl Visitor<'_> for TimeVisitor {
    type Value = Time;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a duration with its unit, such as \"15m\"")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Time, E> {
        if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
            return Err(E::custom(format_args!("{text:?} is ambiguous: write `m` or `months`")));
        }
        let refusal = |cause| E::custom(format_args!("{text:?} is not a duration: {cause}"));
        humantime::parse_duration(text.trim()).map(Time).map_err(refusal)
    }
}

fn length(size: ByteSize) -> usize {
    size.0.try_into().unwrap_or(usize::MAX)
}

/// Calls the method of each field that is present.
macro_rules! apply {
    ($options:ident, $fields:ident: $($name:ident $convert:expr),* $(,)?) => {$(
        if let Some(value) = $fields.$name.map($convert) {
            $options = $options.$name(value);
        }
    )*};
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a client's options")]
struct ClientFields {
    timeout: Option<Time>,
    max_queued_bytes: Option<ByteSize>,
    local_memory: Option<ByteSize>,
    read_lease: Option<Time>,
    replace_server_list: Option<bool>,
}

impl<'de> Deserialize<'de> for ClientOptions {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let (fields, mut options) = (ClientFields::deserialize(source)?, Self::new());
        apply! { options, fields:
            timeout |time| time.0,
            max_queued_bytes length,
            local_memory |size| size.0,
            read_lease |time| time.0,
            replace_server_list |flag| flag,
        }
        Ok(options)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a plane's options")]
struct PlaneFields {
    ttl: Option<Time>,
    ttl_jitter: Option<f64>,
    refresh_ahead: Option<Time>,
    stale_if_error: Option<Time>,
    stale_while_revalidate: Option<Time>,
    load_timeout: Option<Time>,
    lease: Option<Time>,
    load_wait: Option<Time>,
    digest_keys: Option<bool>,
    max_value_bytes: Option<ByteSize>,
    schema: Option<u16>,
    near_cache: Option<NearFields>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "`max_staleness` and `max_bytes`")]
struct NearFields {
    max_staleness: Time,
    max_bytes: ByteSize,
}

/// The values are JSON unless [`codec`](Options::codec) is called afterwards.
impl<'de, V: Serialize + DeserializeOwned + Clone> Deserialize<'de> for Options<V> {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let (fields, mut options) = (PlaneFields::deserialize(source)?, Self::new());
        apply! { options, fields:
            ttl |time| time.0,
            ttl_jitter |fraction| fraction,
            refresh_ahead |time| time.0,
            stale_if_error |time| time.0,
            stale_while_revalidate |time| time.0,
            load_timeout |time| time.0,
            lease |time| time.0,
            load_wait |time| time.0,
            digest_keys |flag| flag,
            max_value_bytes length,
            schema |version| version,
        }
        if let Some(near) = fields.near_cache {
            options = options.near_cache(near.max_staleness.0, near.max_bytes.0);
        }
        options.settings.validate().map_err(D::Error::custom)?;
        Ok(options)
    }
}
