//! [`#[memoize]`](memoize), which caches an async function's results in a `subcache` plane.

mod arguments;
mod expand;

use proc_macro::TokenStream;
use syn::{ItemFn, parse_macro_input};

/// Caches an `async fn` that returns a `Result`, through `SubCache::fetch`.
///
/// The key is the function's name and then its arguments, which must be `ToKey`. It has neither
/// `self` nor the type that the function belongs to, so each type of a generic `impl` needs its own
/// plane. The error type must be `From<subcache::Error>`, and errors are not cached.
///
/// | Argument | Meaning |
/// |---|---|
/// | The first | The plane: any expression of `self`, the function's arguments or statics. |
/// | `skip(a, b)` | Arguments that do not affect the result, such as a database handle. A method must list `self`. |
/// | `subject = …` | A subject to tag the entry with. It can be repeated. |
///
/// It also defines `invalidate_<name>`, which removes one call's entry. That takes the same
/// arguments, less any skipped ones that the plane's expression does not use.
///
/// ```
/// use subcache::{Client, Error, Family, Keyspace, MemoryStore, Options, PerTenant};
/// use subcache_macros::memoize;
///
/// struct App {
///     quotas: PerTenant<u32>,
/// }
///
/// impl App {
///     #[memoize(self.quotas.tenant(tenant)?, skip(self, database))]
///     async fn quota(&self, database: &[u32], tenant: &str, user: usize) -> Result<u32, Error> {
///         Ok(database[user])
///     }
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), Error> {
/// let client = Client::new(MemoryStore::new(), Keyspace::new("app", "")?);
/// let app = App { quotas: client.per_tenant(Family::new("quota")?, Options::new())? };
/// assert_eq!(app.quota(&[10], "acme", 0).await?, 10);
/// assert_eq!(app.quota(&[20], "acme", 0).await?, 10);
///
/// app.invalidate_quota("acme", 0).await?;
/// assert_eq!(app.quota(&[20], "acme", 0).await?, 20);
/// # Ok(()) }
/// ```
///
/// An argument is left out of the key only by name:
///
/// ```compile_fail,E0277
/// # use subcache::{Error, SubCache};
/// #[subcache_macros::memoize(plane, skip(plane))]
/// async fn quota(plane: &SubCache<u32>, database: &[u32], user: usize) -> Result<u32, Error> {
///     Ok(database[user])
/// }
/// ```
///
/// So is `self`, whose fields would otherwise tell callers apart unseen:
///
/// ```compile_fail
/// # use subcache::{Error, SubCache};
/// # struct Api { tenant: usize, plane: SubCache<usize> }
/// impl Api {
///     #[subcache_macros::memoize(self.plane)]
///     async fn quota(&self, user: usize) -> Result<usize, Error> {
///         Ok(self.tenant + user)
///     }
/// }
/// ```
///
/// A type parameter cannot be part of the key, so it is refused:
///
/// ```compile_fail
/// # use subcache::{Error, SubCache};
/// #[subcache_macros::memoize(plane, skip(plane))]
/// async fn size<T>(plane: &SubCache<usize>) -> Result<usize, Error> {
///     Ok(size_of::<T>())
/// }
/// ```
///
/// ```compile_fail
/// # use subcache::{Error, SubCache, ToKey};
/// #[subcache_macros::memoize(plane, skip(plane))]
/// async fn size(plane: &SubCache<usize>, of: impl ToKey) -> Result<usize, Error> {
///     Ok(size_of_val(&of))
/// }
/// ```
#[proc_macro_attribute]
pub fn memoize(arguments: TokenStream, function: TokenStream) -> TokenStream {
    let arguments = parse_macro_input!(arguments as arguments::Arguments);
    let function = parse_macro_input!(function as ItemFn);
    expand::memoize(&arguments, function).unwrap_or_else(syn::Error::into_compile_error).into()
}
