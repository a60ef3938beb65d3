//! HTTP's rules for what may be stored and reused (RFC 9111).

use std::time::{Duration, SystemTime};

use headers::{Date, ETag, Expires, HeaderMapExt, IfModifiedSince, IfNoneMatch, LastModified};
use http::header::{self, AsHeaderName, HeaderMap, HeaderName};
use http::{StatusCode, request, response};
use subcache::Auth;

/// Cacheable by default and not errors, less 206, which is only part of a response.
const REUSABLE: [u16; 6] = [200, 203, 204, 300, 301, 308];

/// The items of every line of a list header. One that is not text is `*`, which never matches.
pub(crate) fn list(headers: &HeaderMap, name: impl AsHeaderName) -> impl Iterator<Item = &str> {
    let lines = headers.get_all(name).into_iter().map(|line| line.to_str().unwrap_or("*"));
    lines.flat_map(|line| line.split(',')).map(str::trim).filter(|item| !item.is_empty())
}

/// `Cache-Control`, read in the strictest way. The `headers` crate would overlook `No-Store` and
/// `private="field"`.
#[derive(Default)]
pub(crate) struct Directives {
    no_store: bool,
    no_cache: bool,
    private: bool,
    pub(crate) only_if_cached: bool,
    max_age: Option<Duration>,
    s_maxage: Option<Duration>,
    min_fresh: Duration,
}

impl Directives {
    pub(crate) fn of(headers: &HeaderMap) -> Self {
        let mut all = Self::default();
        for item in list(headers, header::CACHE_CONTROL).chain(list(headers, header::PRAGMA)) {
            let (name, value) = item.split_once('=').unwrap_or((item, ""));
            let seconds = Duration::from_secs(value.trim().trim_matches('"').parse().unwrap_or(0));
            let least =
                |earlier: Option<Duration>| Some(earlier.map_or(seconds, |e| e.min(seconds)));
            match name.trim().to_ascii_lowercase().as_str() {
                "no-store" | "*" => all.no_store = true,
                "no-cache" => all.no_cache = true,
                "private" => all.private = true,
                "only-if-cached" => all.only_if_cached = true,
                "max-age" => all.max_age = least(all.max_age),
                "s-maxage" => all.s_maxage = least(all.s_maxage),
                "min-fresh" => all.min_fresh = seconds,
                _ => {}
            }
        }
        all
    }

    /// Whether a request wants nothing from a cache.
    pub(crate) fn refuses_cache(&self) -> bool {
        self.no_store || self.no_cache || self.max_age == Some(Duration::ZERO)
    }

    /// Whether a request accepts a response of this age, with this much life left.
    pub(crate) fn accepts(&self, age: Duration, left: Duration) -> bool {
        self.max_age.is_none_or(|max_age| age <= max_age) && left >= self.min_fresh
    }
}

/// Whether a `GET` or `HEAD` asks for the whole resource, and for nothing that the key omits.
pub(crate) fn is_plain_read(request: &request::Parts, auth: Auth) -> bool {
    request.headers.iter().all(|(name, value)| match *name {
        header::RANGE
        | header::UPGRADE
        | header::IF_MATCH
        | header::IF_UNMODIFIED_SINCE
        | header::TRANSFER_ENCODING => false,
        header::CONTENT_LENGTH => value == "0",
        header::AUTHORIZATION => auth != Auth::Anonymous,
        _ => true,
    })
}

/// How old a response was on arrival.
pub(crate) fn age(headers: &HeaderMap) -> Duration {
    let stated = list(headers, header::AGE).find_map(|age| age.parse().ok());
    let apparent =
        headers.typed_get::<Date>().and_then(|date| SystemTime::from(date).elapsed().ok());
    Duration::from_secs(stated.max(apparent.map(|age| age.as_secs())).unwrap_or(0))
}

/// How long a response may be reused for `auth`, up to `longest`. `None` if not at all.
pub(crate) fn lifetime(
    response: &response::Parts,
    auth: Auth,
    longest: Duration,
) -> Option<Duration> {
    let (headers, directives) = (&response.headers, Directives::of(&response.headers));
    let is_storable = REUSABLE.contains(&response.status.as_u16())
        && !directives.no_store
        && !directives.no_cache
        // A session's variant is served to that session alone.
        && (!directives.private || matches!(auth, Auth::Session(_)))
        && !headers.contains_key(header::SET_COOKIE)
        && list(headers, header::VARY).all(|name| name != "*" && HeaderName::try_from(name).is_ok());
    let until_expiry = || {
        let date = headers.typed_get::<Date>().map_or_else(SystemTime::now, Into::into);
        let expires = headers.typed_get::<Expires>().map_or(date, Into::into);
        expires.duration_since(date).unwrap_or_default()
    };
    let stated = (directives.s_maxage.or(directives.max_age))
        .or_else(|| headers.contains_key(header::EXPIRES).then(until_expiry));
    let left = stated.map_or(longest, |stated| stated.saturating_sub(age(headers)).min(longest));
    Some(left).filter(|left| is_storable && !left.is_zero())
}

/// The headers that belong to the response, not to the connection that brought it.
pub(crate) fn end_to_end(headers: &HeaderMap) -> HeaderMap {
    let always = "age connection keep-alive proxy-authenticate proxy-authentication-info \
                  proxy-connection te trailer transfer-encoding upgrade";
    let mut kept = headers.clone();
    for name in always.split(' ').chain(list(headers, header::CONNECTION)) {
        kept.remove(name);
    }
    kept
}

/// A request's validators.
pub(crate) enum Condition {
    NoneMatch(Option<IfNoneMatch>),
    ModifiedSince(Option<IfModifiedSince>),
}

impl Condition {
    pub(crate) fn of(request: &HeaderMap) -> Self {
        match request.contains_key(header::IF_NONE_MATCH) {
            true => Self::NoneMatch(request.typed_get()),
            false => Self::ModifiedSince(request.typed_get()),
        }
    }

    /// Whether the caller already has this response.
    pub(crate) fn is_held(&self, status: StatusCode, response: &HeaderMap) -> bool {
        status.is_success()
            && match self {
                Self::NoneMatch(Some(tags)) => {
                    *tags == IfNoneMatch::any()
                        || response
                            .typed_get::<ETag>()
                            .is_some_and(|tag| !tags.precondition_passes(&tag))
                }
                Self::ModifiedSince(Some(since)) => response
                    .typed_get::<LastModified>()
                    .is_some_and(|at| !since.is_modified(at.into())),
                Self::NoneMatch(None) | Self::ModifiedSince(None) => false,
            }
    }
}
