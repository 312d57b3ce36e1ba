//! Looking at a key without a request, and resetting one.

use super::state::Engine;
use crate::classify::Claim;
use crate::limit::Phase;
use crate::limiter::{Action, Charge, Turn};
use crate::units::{Fingerprint, Now, Span, Time};

impl Engine {
    /// What the limit would make of a request now, and the key's standing. It charges nothing.
    pub fn inspect(&mut self, claim: Claim, now: Now) -> Charge {
        self.context.now = now;
        let mut charge = self.unpaid(claim);
        self.ask(charge.claim.limit, |limiter, context| limiter.standing(&mut charge, context));
        charge
    }

    /// Forgets what a key has spent, or brings its gate's reset forward to now. Says whether it did.
    pub fn reset(&mut self, limit: usize, key: Fingerprint, now: Now) -> bool {
        self.context.now = now;
        let Some(entry) = self.limits.get_mut(limit) else { return false };
        (!entry.fleet || self.context.send(&Claim::of_key(limit, key), entry.table, Action::Reset, Span::ZERO))
            && entry.limiter.reset(key, &mut self.context)
    }

    /// How a key's queue is being served, the time of its reset, and how many wait in it on all workers.
    pub fn queue(&self, limit: usize, key: Fingerprint, now: Time) -> Option<(Phase, Time, u64)> {
        let (phase, reset) = self.limits.get(limit)?.limiter.condition(key, now)?;
        Some((phase, reset, self.room.waiting_in(self.line(&Claim::of_key(limit, key)), now)))
    }

    /// The time of the reset, while the key is shut out by an enforced limit.
    pub fn closed_until(&self, claim: &Claim, now: Time) -> Option<Time> {
        let entry = self.limits.get(claim.limit).filter(|entry| entry.turn != Turn::Shadow)?;
        entry.limiter.condition(claim.key, now).map(|(_, reset)| reset).filter(|reset| *reset > now)
    }

    /// The requests that wait in the whole proxy, and their bytes.
    pub fn waiting(&self, now: Time) -> (u64, u64) {
        self.room.waiting(now)
    }
}
