//! Merges concurrent calls into one request per server, within deadlines and queue limits.

mod batch;
mod endpoint;
mod queue;
mod receipt;
mod router;
mod session;
mod trust;
mod window;

pub(crate) use batch::Read;
pub(crate) use queue::Kind;
pub(crate) use receipt::Receipt;
pub(crate) use router::{Answer, Call, Transport, WINDOW, take_window};
pub(crate) use session::Session;
pub(crate) use trust::{Era, Grant};
