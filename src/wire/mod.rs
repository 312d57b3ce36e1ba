//! What goes over the wire: verdicts as headers and replies, and responses as holds and costs.

mod cost;
mod headers;
mod ietf;
mod refusal;
mod reply;
mod shown;
mod signals;
mod standing;
#[cfg(test)]
mod tests;

pub use cost::Measurement;
pub use headers::{counts_from_now, write_headers};
pub use refusal::{refusal, rejection};
pub use reply::Reply;
pub use shown::{HeaderMap, enforced, timestamp};
pub use signals::hold;
pub use standing::{message, standing_reply};
