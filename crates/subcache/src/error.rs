use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;
pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What went wrong, as far as a caller can act on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A name, key, value, URL or option is not acceptable. Trying again cannot help.
    InvalidInput,
    /// The store could not be reached. The call may or may not have taken effect.
    Unavailable,
    /// The store did not answer in time. The call may or may not have taken effect.
    Timeout,
    /// Too many calls are queued, so this one was not sent.
    Overloaded,
    /// The store declined: it is full, the value is too large for it, or permission is missing.
    Refused,
    /// A server answered, but it is not known to be the primary, or its replicas did not follow.
    /// An invalidation was applied there, but could still be lost.
    Unconfirmed,
    /// The store or this build does not offer the operation.
    Unsupported,
    /// Other callers' loads of the same key have just failed, so no loader was run.
    SourceFailing,
}

/// A failed call. Its text names the cause and holds no token, value or password.
///
/// Its [`source`](std::error::Error::source) is the first cause that the text does not already
/// tell, so a report of the whole chain says nothing twice.
#[derive(Clone, derive_more::Debug, derive_more::Display)]
#[display("{}", _0.message)]
#[debug("{:?}: {}", _0.kind, _0.message)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    message: Cow<'static, str>,
    source: Option<BoxError>,
    will_retry: bool,
}

impl Error {
    /// An error with no underlying cause.
    pub fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self(Arc::new(Details { kind, message: message.into(), source: None, will_retry: false }))
    }

    /// An error that reads "`context`: `source`" and keeps its source.
    pub fn caused_by(
        kind: ErrorKind,
        context: impl fmt::Display,
        source: impl Into<BoxError>,
    ) -> Self {
        let source = source.into();
        let message = format!("{context}: {source}").into();
        Self(Arc::new(Details { kind, message, source: Some(source), will_retry: false }))
    }

    pub(crate) fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The error that this one was made from, if any.
    pub fn get_ref(&self) -> Option<&(dyn std::error::Error + Send + Sync + 'static)> {
        self.0.source.as_deref()
    }

    /// Whether this is the failure of an invalidation that its client will go on trying.
    pub fn will_retry(&self) -> bool {
        self.0.will_retry
    }

    /// This failure of an invalidation, with what happens next.
    pub(crate) fn with_retry(self, will_retry: bool) -> Self {
        let message = match will_retry {
            true => format!("{self}; the invalidation will be retried"),
            false => format!("{self}; the backlog is full, so there will be no retry"),
        };
        let (kind, source) = (self.kind(), Some(self.into()));
        Self(Arc::new(Details { kind, message: message.into(), source, will_retry }))
    }

    /// Of two failures of one invalidation, the one that leaves less hope that it happened.
    pub(crate) fn worse(self, other: Self) -> Self {
        let rank = |error: &Self| (error.kind() != ErrorKind::Unconfirmed, !error.is_outage());
        if rank(&other) > rank(&self) { other } else { self }
    }

    pub(crate) fn is_outage(&self) -> bool {
        matches!(self.kind(), ErrorKind::Unavailable | ErrorKind::Timeout)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        let first = self.get_ref()?.source();
        std::iter::successors(first, |&cause| cause.source())
            .find(|cause| !self.0.message.contains(&cause.to_string()))
    }
}

impl From<keyspace_core::Error> for Error {
    fn from(error: keyspace_core::Error) -> Self {
        Self::invalid(error.to_string())
    }
}

/// Why a load gave no value. Trouble with the store is never a reason.
#[derive(Debug, derive_more::Display)]
#[non_exhaustive]
pub enum LoadError<E> {
    /// The loader failed.
    Loader(E),
    /// The key was refused, or a batch loader returned the wrong number of values.
    Invalid(Error),
    /// The loader was not run, because other callers' loads of the same key keep failing. Each of
    /// those had its own error.
    Shared(Error),
}

impl<E> LoadError<E> {
    /// Folds every case into the loader's error type.
    pub fn flatten(self) -> E
    where
        E: From<Error>,
    {
        match self {
            Self::Loader(error) => error,
            Self::Invalid(error) | Self::Shared(error) => error.into(),
        }
    }
}

impl<E: std::error::Error> std::error::Error for LoadError<E> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Loader(error) => error.source(),
            Self::Invalid(error) | Self::Shared(error) => error.source(),
        }
    }
}

/// Why a [commit under a hold](crate::Hold::commit) gave no result.
#[derive(derive_more::Debug, derive_more::Display)]
pub enum CommitError<F, E> {
    /// The hold could not be placed, so the commit was not run.
    #[display("the commit was not run: {error}")]
    NotHeld {
        /// Why.
        error: Error,
        /// The commit, for a caller who would rather run it without a hold.
        #[debug(skip)]
        commit: F,
    },
    /// The commit failed.
    #[display("{_0}")]
    Failed(E),
}

impl<F, E> CommitError<F, E> {
    /// Folds both cases into the commit's error type.
    pub fn flatten(self) -> E
    where
        E: From<Error>,
    {
        match self {
            Self::NotHeld { error, .. } => error.into(),
            Self::Failed(error) => error,
        }
    }
}

impl<F, E: std::error::Error> std::error::Error for CommitError<F, E> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::NotHeld { error, .. } => error.source(),
            Self::Failed(error) => error.source(),
        }
    }
}
