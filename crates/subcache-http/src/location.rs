//! Which URL a request is for.

use http::header::HOST;
use http::uri::{Authority, Scheme};
use http::{Uri, request};
use percent_encoding::percent_decode_str;

pub(crate) struct Location<'a> {
    uri: &'a Uri,
    authority: Option<Authority>,
    /// The request names its host in more than one way, or in a malformed one. The service may
    /// read it differently, so its response must not be stored under our reading.
    pub(crate) is_ambiguous: bool,
}

impl<'a> Location<'a> {
    pub(crate) fn of_uri(uri: &'a Uri) -> Self {
        Self { uri, authority: uri.authority().cloned(), is_ambiguous: false }
    }

    pub(crate) fn of(request: &'a request::Parts) -> Self {
        let uri = &request.uri;
        // A request that a handler sends on to another server keeps its extensions.
        #[cfg(feature = "axum")]
        let uri = (request.extensions.get::<axum::extract::OriginalUri>())
            .filter(|whole| whole.authority() == uri.authority())
            .map_or(uri, |whole| &whole.0);
        let mut location = Self::of_uri(uri);
        for header in request.headers.get_all(HOST) {
            match Authority::try_from(header.as_bytes()) {
                Ok(host) if location.authority.is_none() => location.authority = Some(host),
                Ok(host) if location.authority.as_ref() == Some(&host) => {}
                _ => location.is_ambiguous = true,
            }
        }
        location.is_ambiguous |=
            location.authority.as_ref().is_some_and(|a| a.as_str().contains('@'));
        location
    }

    /// `scheme://host[:port]/path[?query]`, with the host in lower case.
    pub(crate) fn url(&self, default_scheme: &Scheme) -> String {
        let scheme = self.uri.scheme().unwrap_or(default_scheme).as_str();
        let authority = self.authority.as_ref().map_or("", Authority::as_str);
        let (mark, query) = self.uri.query().map_or(("", ""), |query| ("?", query));
        let mut url = [scheme, "://", authority, self.uri.path(), mark, query].concat();
        url[..scheme.len() + 3 + authority.len()].make_ascii_lowercase();
        url
    }

    /// What a write invalidates. Spellings that a router may take for one path are merged,
    /// because invalidating too much only costs hits.
    pub(crate) fn host_and_path(&self) -> String {
        let host = self.authority.as_ref().map_or("", Authority::host);
        let path = percent_decode_str(self.uri.path()).decode_utf8_lossy();
        let mut name = [host, path.trim_end_matches('/')].concat();
        name[..host.len()].make_ascii_lowercase();
        name
    }
}
