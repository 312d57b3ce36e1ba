//! What operators see: stats, the log, the status page and alerts.

mod access;
mod alerts;
mod events;
mod recent;
mod reporter;
mod stats;
mod status;
mod tally;

pub use alerts::mail_address;
pub use events::{Failure, Inquiry};
pub use reporter::{Reporter, outcome_stat};
pub use stats::{EventStat, LimitStat, Meter, PolicyStat, Stats};
pub use status::Served;
