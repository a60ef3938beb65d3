//! Tests that every [`Store`](crate::Store) must pass.
//!
//! [`store_conformance!`](crate::store_conformance) makes a named test of each case. The cases
//! use fresh keys, so they can run at once on one server. A case panics if it fails. A store
//! that [takes listeners](crate::Store::listen) must be given a server that tracks keys.
//!
//! ```
//! mod memory {
//!     // The second item is kept until the case ends, for example to own a server.
//!     subcache::store_conformance!(async { (subcache::MemoryStore::new(), ()) });
//! }
//! ```

mod reports;
mod suite;

pub use reports::Reports;
pub use suite::Suite;

/// Defines one `#[tokio::test]` for each case of the [suite](crate::store::conformance).
///
/// Takes a future of a store and of a value to keep until the case ends.
#[macro_export]
macro_rules! store_conformance {
    ($setup:expr) => {
        $crate::store_conformance!(
            $setup;
            any_bytes_round_trip,
            any_key_is_distinct,
            results_follow_the_order_of_the_request,
            reads_come_last_where_promised,
            delete_says_whether_the_key_was_there,
            swap_needs_the_expected_head,
            one_of_many_racing_swaps_wins,
            keep_creates_but_never_replaces,
            keep_never_shortens_a_life,
            increment_never_creates,
            racing_increments_are_distinct,
            keys_live_their_ttl_and_then_expire,
            long_ttls_are_not_cut,
            scanned_keys_can_be_deleted,
            a_dropped_call_leaves_no_reply_behind,
            a_change_is_reported_before_a_later_barrier,
            a_barrier_reads_as_any_request_does,
            every_live_listener_hears,
            the_protocol_revokes_and_clears
        );
    };
    ($setup:expr; $($case:ident),*) => {$(
        #[tokio::test]
        async fn $case() {
            let (store, _guard) = $setup.await;
            $crate::store::conformance::Suite::new(store).$case().await;
        }
    )*};
}
