//! How values become bytes.

#[cfg(feature = "compression")]
mod compressed;
#[cfg(feature = "encryption")]
mod encrypted;
mod formats;
mod json_check;

#[cfg(feature = "compression")]
pub use compressed::Compressed;
#[cfg(feature = "encryption")]
pub use encrypted::Encrypted;
#[cfg(feature = "postcard")]
pub use formats::Postcard;
pub use formats::{Codec, Json, Raw};
