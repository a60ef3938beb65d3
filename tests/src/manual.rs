//! Compiles the examples in the README and the docs.

#[doc = include_str!("../../README.md")]
mod readme {}

#[doc = include_str!("../../docs/codecs.md")]
mod codecs {}

#[doc = include_str!("../../docs/configuration.md")]
mod configuration {}

#[doc = include_str!("../../docs/dependencies.md")]
mod dependencies {}

#[doc = include_str!("../../docs/expiry.md")]
mod expiry {}

#[doc = include_str!("../../docs/holds.md")]
mod holds {}

#[doc = include_str!("../../docs/http.md")]
mod http {}

#[doc = include_str!("../../docs/loading.md")]
mod loading {}

#[doc = include_str!("../../docs/local-copies.md")]
mod local_copies {}

#[doc = include_str!("../../docs/observability.md")]
mod observability {}

#[doc = include_str!("../../docs/outages.md")]
mod outages {}

#[doc = include_str!("../../docs/planes.md")]
mod planes {}

#[doc = include_str!("../../docs/redis.md")]
mod redis {}

#[doc = include_str!("../../docs/services.md")]
mod services {}

#[doc = include_str!("../../docs/sessions.md")]
mod sessions {}
