//! What operators see: stats, the log, the status page and alerts.

mod access;
mod alerts;
mod events;
mod keys;
mod recent;
mod reporter;
mod shares;
mod stats;
mod status;
mod tally;

pub use alerts::mail_address;
pub use events::{Failure, Inquiry};
pub use keys::Question;
pub use reporter::{Reporter, outcome_stat};
pub use stats::{EventStat, LimitStat, Meter, PolicyStat, Stats};
pub use status::Served;
