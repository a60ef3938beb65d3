//! How values become the segments of a key.

use std::borrow::Cow;
use std::fmt::{Display, Write};
use std::sync::Arc;

use keyspace_core::{Auth, Resource, Tenant};
use smallvec::SmallVec;

/// A value that names an entry: text, an integer, a `bool`, a `char`, a [`Tenant`], a `Uuid` with
/// the `uuid` feature, an `Option` or tuple of these, or a type of your own.
///
/// Each value is one segment, spelled as it prints, so `(7, "a")` is the key `["7", "a"]`.
/// An `Option` is `none`, or `some` and then its value.
///
/// ```
/// # use subcache::*;
/// struct Sku {
///     shop: u32,
///     code: String,
/// }
///
/// impl ToKey for Sku {
///     fn key_parts(&self) -> impl ToKey {
///         (self.shop, &self.code)
///     }
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), Error> {
/// # let client = Client::new(MemoryStore::new(), Keyspace::new("app", "")?);
/// # let prices = client.plane(Family::new("price")?, Options::new())?;
/// prices.set(Sku { shop: 7, code: "tea".into() }, &450).await?;
/// assert_eq!(prices.get(["7", "tea"]).await?, Some(450));
/// # Ok(()) }
/// ```
pub trait ToKey {
    /// The fields that tell this value from every other of its type.
    fn key_parts(&self) -> impl ToKey;

    // The rest take no `self`, so that they hide no method of the types that have them.

    #[doc(hidden)]
    fn push_segments(this: &Self, out: &mut Segments) {
        ToKey::push_segments(&this.key_parts(), out);
    }

    #[doc(hidden)]
    fn key_name(this: &Self) -> Name<'_> {
        Name::Segments(Box::new(Segments::of(this)))
    }

    #[doc(hidden)]
    fn into_key_name<'a>(this: Self) -> Name<'a>
    where
        Self: Sized + 'a,
    {
        Self::key_name(&this).into_owned()
    }
}

/// A key that is stored only as a digest, in any family, and that `Debug` does not show.
///
/// A key with a secret part has all of its segments digested. It names another entry than the bare
/// value does, so [type the plane](crate::SubCache::keyed) by it, and no call can forget it.
///
/// ```
/// # use subcache::*;
/// # #[tokio::main] async fn main() -> Result<(), Error> {
/// # let client = Client::new(MemoryStore::new(), Keyspace::new("app", "")?);
/// let resets = client.plane(Family::new("reset")?, Options::new())?;
/// resets.set(Secret("s3cr3t"), &7).await?;
/// assert!(!resets.explain(Secret("s3cr3t")).await?.key.contains("s3cr3t"));
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash, derive_more::Debug)]
#[debug("Secret(..)")]
pub struct Secret<T>(pub T);

/// What tells an entry from the others of its plane.
#[derive(Clone, derive_more::Debug)]
pub enum Name<'a> {
    Text(#[debug(skip)] Cow<'a, str>),
    Segments(Box<Segments>),
    Response(Box<(Resource, Auth)>),
}

impl Name<'_> {
    pub(super) fn into_owned(self) -> Name<'static> {
        match self {
            Self::Text(text) => Name::Text(text.into_owned().into()),
            Self::Segments(segments) => Name::Segments(segments),
            Self::Response(response) => Name::Response(response),
        }
    }
}

/// The segments of one type's values are never a prefix of each other, so tuples stay distinct.
#[derive(Clone, Default, derive_more::Debug)]
#[debug("Segments {{ .. }}")]
pub struct Segments {
    text: String,
    ends: SmallVec<[usize; 6]>,
    is_secret: bool,
}

impl Segments {
    pub(super) fn of(value: &(impl ToKey + ?Sized)) -> Self {
        let mut segments = Self::default();
        ToKey::push_segments(value, &mut segments);
        segments
    }

    pub(super) fn push(&mut self, segment: impl Display) {
        write!(self.text, "{segment}").expect("writing to a string cannot fail");
        self.ends.push(self.text.len());
    }

    pub(super) fn is_secret(&self) -> bool {
        self.is_secret
    }

    pub(super) fn list(&self) -> SmallVec<[&str; 6]> {
        let mut start = 0;
        self.ends.iter().map(|end| &self.text[std::mem::replace(&mut start, *end)..*end]).collect()
    }
}

impl<T: ToKey> ToKey for Secret<T> {
    fn key_parts(&self) -> impl ToKey {
        self
    }

    fn push_segments(this: &Self, out: &mut Segments) {
        out.is_secret = true;
        T::push_segments(&this.0, out);
    }
}

impl<T: ToKey + ?Sized> ToKey for &T {
    fn key_parts(&self) -> impl ToKey {
        *self
    }

    fn push_segments(this: &Self, out: &mut Segments) {
        T::push_segments(this, out);
    }

    #[inline]
    fn key_name(this: &Self) -> Name<'_> {
        T::key_name(this)
    }

    #[inline]
    fn into_key_name<'a>(this: Self) -> Name<'a>
    where
        Self: 'a,
    {
        T::key_name(this)
    }
}

impl<T: ToKey + ?Sized> ToKey for Box<T> {
    fn key_parts(&self) -> impl ToKey {
        &**self
    }
}

impl<T: ToKey + ?Sized> ToKey for Arc<T> {
    fn key_parts(&self) -> impl ToKey {
        &**self
    }
}

impl ToKey for Cow<'_, str> {
    fn key_parts(&self) -> impl ToKey {
        &**self
    }
}

impl ToKey for Tenant {
    fn key_parts(&self) -> impl ToKey {
        self.as_str()
    }
}

impl ToKey for str {
    fn key_parts(&self) -> impl ToKey {
        self
    }

    fn push_segments(this: &Self, out: &mut Segments) {
        out.push(this);
    }

    #[inline]
    fn key_name(this: &Self) -> Name<'_> {
        Name::Text(Cow::Borrowed(this))
    }
}

impl ToKey for String {
    fn key_parts(&self) -> impl ToKey {
        self.as_str()
    }

    #[inline]
    fn key_name(this: &Self) -> Name<'_> {
        Name::Text(Cow::Borrowed(this))
    }

    #[inline]
    fn into_key_name<'a>(this: Self) -> Name<'a>
    where
        Self: 'a,
    {
        Name::Text(Cow::Owned(this))
    }
}

impl<T: ToKey> ToKey for Option<T> {
    fn key_parts(&self) -> impl ToKey {
        self
    }

    fn push_segments(this: &Self, out: &mut Segments) {
        out.push(if this.is_some() { "some" } else { "none" });
        this.iter().for_each(|value| T::push_segments(value, out));
    }
}

macro_rules! as_printed {
    ($($source:ty),*) => {$(
        impl ToKey for $source {
            fn key_parts(&self) -> impl ToKey {
                *self
            }

            fn push_segments(this: &Self, out: &mut Segments) {
                out.push(this);
            }

            fn key_name(this: &Self) -> Name<'_> {
                Name::Text(this.to_string().into())
            }
        }
    )*};
}

as_printed!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, bool, char);
#[cfg(feature = "uuid")]
as_printed!(uuid::Uuid);

macro_rules! tuples {
    ($(($($part:ident $index:tt),+))*) => {$(
        impl<$($part: ToKey),+> ToKey for ($($part,)+) {
            fn key_parts(&self) -> impl ToKey {
                self
            }

            fn push_segments(this: &Self, out: &mut Segments) {
                $($part::push_segments(&this.$index, out);)+
            }
        }
    )*};
}

tuples! {
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}
