//! A limit's numbers, under each of its overrides.

use crate::classify::Claim;
use crate::policy::{Kind, Limit};

pub(super) struct Numbers<T> {
    own: T,
    overrides: Vec<Option<T>>,
    /// A slot does not say which override wrote it, so it is freed only by these.
    pub strictest: T,
}

impl<T> Numbers<T> {
    /// `None` if the limit is not of the kind that `pick` takes.
    pub fn new(limit: &Limit, pick: fn(&Kind) -> Option<T>) -> Option<Self> {
        let overrides = limit.overrides.iter().map(|entry| entry.kind.as_ref().and_then(pick)).collect();
        Some(Self { own: pick(&limit.kind)?, overrides, strictest: pick(&limit.strictest)? })
    }

    #[inline(always)]
    pub fn of(&self, claim: &Claim) -> &T {
        claim.variant.and_then(|index| self.overrides.get(index)?.as_ref()).unwrap_or(&self.own)
    }
}
