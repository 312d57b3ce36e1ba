//! What a worker keeps of a request that has limits, from its headers until it ends or is refused.

use crate::engine::Ticket;
use crate::units::Span;
use crate::wire::Measurement;

#[derive(Default)]
pub(super) struct Life {
    pub ticket: Ticket,
    pub phase: Phase,
    /// The last rule that matched, if a shadow rule would have denied the request.
    pub shadow_denied: Option<usize>,
    pub contact: Option<Box<str>>,
    /// How long the upstream worked on the legs that Envoy has redirected.
    pub earlier_legs: Span,
    pub gauged: Gauged,
}

#[derive(Default)]
pub(super) enum Phase {
    /// Request headers cannot be read later, so this keeps what a refusal needs of them.
    Waiting { grpc: bool },
    #[default]
    Sent,
    /// With the charges, by index, that are settled when the response ends.
    Answered { measuring: Vec<(usize, Measurement)> },
}

/// The gauges that count the request.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Gauged {
    pub waiting: bool,
    pub in_flight: bool,
}
