//! What the rest of the filter may ask of a limit without knowing its kind.

use super::kind::{Kind, Pressure, Upstream};
use crate::units::Span;

impl Kind {
    /// The time that its quota is stated for.
    pub fn period(&self) -> Option<Span> {
        match self {
            Self::Bucket(bucket) => Some(bucket.every),
            Self::Usage(usage) => Some(usage.window),
            _ => None,
        }
    }

    /// How to read an upstream's throttle, if that is what it goes by.
    pub fn upstream(&self) -> Option<&Upstream> {
        if let Self::Upstream(upstream) = self { Some(upstream) } else { None }
    }

    pub fn pressure(&self) -> Option<&Pressure> {
        if let Self::Usage(usage) = self { usage.pressure.as_deref() } else { None }
    }

    /// Whether it can send a request to the waiting room.
    pub fn can_delay(&self) -> bool {
        match self {
            Self::Bucket(bucket) => bucket.max_wait > Span::ZERO,
            Self::Usage(usage) => usage.block_at > usage.limit || usage.pressure.is_some(),
            Self::Upstream(_) => true,
            Self::Concurrency { .. } => false,
        }
    }
}
