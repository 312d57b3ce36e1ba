//! Real workers in a simulated proxy, at the full scale of the time-bound rules. One binary keeps builds short.

#![cfg(not(target_arch = "wasm32"))]

mod buckets;
mod clocks;
mod concurrency;
mod cost;
mod fleet;
mod gates;
mod keys;
mod mixed;
mod models;
mod parsers;
mod races;
mod reporting;
mod rig;
mod short_cuts;
mod usage;
mod waiting;
