//! The kinds of limit, as pure functions of state, time and cost.

mod bucket;
mod concurrency;
mod lease;
#[cfg(test)]
mod tests;
mod upstream;
mod usage;
mod wear;

pub use bucket::{Level, Tokens};
pub use concurrency::{Hold, Holds};
pub use lease::{Draw, LEASE_LIFE, Lease};
pub use upstream::{Gate, Phase};
pub use usage::{Cell, Stage, Thresholds, Window};
pub use wear::Wear;
