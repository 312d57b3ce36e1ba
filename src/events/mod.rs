//! Deferred events: requests that are sealed, kept in the fleet's store, and delivered later. It does no I/O.
//!
//! An event leaves the store only after a proxy has seen it delivered, or has reported it.

mod client;
mod courier;
mod desk;
mod orders;
mod parcel;
pub(crate) mod remainder;
#[cfg(test)]
mod tests;

pub use client::{Answer, Client, News};
pub use courier::{Courier, Fate, Fetched};
pub use desk::{Desk, Held};
pub use orders::{Entry, EventId, Listing, Order, Queue, SCRIPT, Totals};
pub use parcel::{Draft, Parcel, Seal};
