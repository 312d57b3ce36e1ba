//! Fleet mode: three proxies and a store in memory, on one simulated clock.

mod bans;
mod buckets;
mod leases;
mod outages;
pub mod rig;
mod sharing;
