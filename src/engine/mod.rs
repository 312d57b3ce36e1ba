//! The one admission path: gates, plan all, commit all or undo, wait, settle. It names no kind of limit.

mod admit;
mod operate;
mod relay;
mod settle;
mod state;
mod ticket;

pub use operate::Purpose;
pub use relay::News;
pub use state::Engine;
pub use ticket::{Refusal, Ticket, Verdict};

pub use crate::limiter::{Charge, LAPSE, Outcome, Stake, Standing, worst_case_bytes};
pub use crate::units::StreamId;
