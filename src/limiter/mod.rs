//! A file for each way of limiting. Each owns its table, and answers the questions of [`Limiter`].

mod action;
mod all;
mod ban;
mod bucket;
mod charge;
mod context;
mod counts;
mod errand;
mod fair;
mod gate;
mod leased;
mod numbers;
mod pool;
mod questions;
mod slots;
mod top;
mod usage;

pub use action::{Action, Taken};
pub use all::{limiters, worst_case_bytes};
pub use ban::{Bans, shut_out};
pub use charge::{Charge, Outcome, Stake, Standing};
pub use context::Context;
pub use counts::{Counts, LAPSE, MARGIN};
pub use errand::{Errand, Job, ask_for_each_lease_once};
pub use questions::{Limiter, Passage, Plan, Queue, Remote, Turn};
pub use top::Top;
