//! What operators see: stats, the log, the status page and alerts.

mod access;
mod alerts;
mod recent;
mod reporter;
mod stats;
mod status;
mod tally;

pub use alerts::mail_address;
pub use reporter::{Reporter, outcome_stat};
pub use stats::{LimitStat, Meter, PolicyStat, Stats};
