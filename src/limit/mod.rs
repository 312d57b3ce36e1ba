//! The kinds of limit, as pure functions of state, time and cost.

mod ban;
mod bids;
mod bucket;
mod concurrency;
mod cycle;
mod heaviest;
mod lease;
#[cfg(test)]
mod tests;
mod upstream;
mod usage;
mod wear;

pub use ban::Strikes;
pub use bids::{Bid, Bidder, Board, Load, PATIENCE, TURNS};
pub use bucket::{Level, Tokens};
pub use concurrency::{Hold, Holds, Share, holder, share};
pub use heaviest::{Heavy, LISTED, heaviest};
pub use lease::{Draw, LEASE_LIFE, Lease};
pub use upstream::{Gate, Phase};
pub use usage::{Cell, Stage, Thresholds, Window};
pub use wear::Wear;
