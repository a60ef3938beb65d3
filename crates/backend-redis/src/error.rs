//! The server's and the driver's errors, as the store's.

use redis::{RedisError, ServerError};
use subcache::{Error, ErrorKind};

pub(crate) fn unavailable(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, message.into())
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message.into())
}

pub(crate) fn unexpected_reply() -> Error {
    unavailable("Redis sent a reply of an unexpected shape")
}

/// An "unknown command" reply quotes the arguments, which may be values or a password.
fn without_arguments(text: &str) -> &str {
    text.split(", with args").next().unwrap_or_default()
}

pub(crate) fn from_driver(address: &str, error: RedisError) -> Error {
    let context = format!("cannot use Redis at {address}");
    let text = error.to_string();
    if error.kind() == redis::ErrorKind::Parse {
        unavailable(format!("{context}: its reply is not in the Redis protocol"))
    } else if without_arguments(&text) == text {
        Error::caused_by(ErrorKind::Unavailable, context, error)
    } else {
        unavailable(format!("{context}: {}", without_arguments(&text)))
    }
}

pub(crate) fn from_server(error: &ServerError) -> Error {
    let kind = match error.code() {
        "READONLY" | "LOADING" | "MASTERDOWN" | "CLUSTERDOWN" | "BUSY" | "NOAUTH" | "MOVED"
        | "ASK" | "TRYAGAIN" => ErrorKind::Unavailable,
        _ => ErrorKind::Refused,
    };
    let details = without_arguments(error.details().unwrap_or_default());
    Error::new(kind, format!("Redis answered {} {details}", error.code()))
}
