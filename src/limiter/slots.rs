//! A bound on the requests that a key has in flight.

use super::charge::{Charge, Stake, Standing};
use super::context::Context;
use super::counts::Counts;
use super::numbers::Numbers;
use super::questions::{Limiter, Plan};
use crate::limit::Holds;
use crate::store::{Slot, Table};
use crate::units::{Amount, Fingerprint, Span, Time};

pub(super) struct Slots {
    counts: Counts,
    max: Numbers<u64>,
}

impl Limiter for Slots {
    fn plan(&mut self, charge: &mut Charge, slot: &mut Slot, context: &mut Context) -> Plan {
        let now = context.now.steady;
        let mut before = Holds::default();
        self.counts.table.read_into(charge.claim.key, &mut before, slot);
        let after = self.judge(charge, &before, now);
        self.stand(charge, after.as_ref().unwrap_or(&before), now);
        let Some(after) = after else {
            self.counts.table.note_refusal(slot);
            return Plan::Done;
        };
        self.counts.table.stage(slot, &after, &|it| it.wear(now));
        Plan::Write
    }

    fn commit(&mut self, charge: &mut Charge, slot: &Slot, context: &mut Context) -> bool {
        let (key, now) = (charge.claim.key, context.now.steady);
        if !self.counts.table.commit(slot) {
            return false;
        }
        self.counts.confirm(key, self.counts.proposed(key, 1, now), now);
        context.wake_by(self.counts.next_wake());
        charge.stake = Stake::InFlight;
        true
    }

    fn give_back(&mut self, charge: &mut Charge, context: &mut Context) {
        self.counts.release(charge.claim.key, 1, context.now.steady);
    }

    fn standing(&mut self, charge: &mut Charge, context: &mut Context) {
        let holds = self.counts.table.get(charge.claim.key);
        self.judge(charge, &holds, context.now.steady);
        self.stand(charge, &holds, context.now.steady);
    }

    /// Requests in flight are a fact, and a dead worker's lapse by themselves.
    fn reset(&mut self, _: Fingerprint, _: &mut Context) -> bool {
        false
    }

    fn maintain(&mut self, context: &mut Context) {
        self.counts.renew(context.now.steady);
        context.wake_by(self.counts.next_wake());
    }
}

impl Slots {
    pub fn new(table: Table<Holds>, max: Numbers<u64>, worker: u64) -> Self {
        Self { counts: Counts::new(table, worker), max }
    }

    /// The record with this request in it, unless it is refused.
    fn judge(&self, charge: &mut Charge, holds: &Holds, now: Time) -> Option<Holds> {
        let after = holds.within(self.counts.proposed(charge.claim.key, 1, now), now, *self.max.of(&charge.claim));
        if after.is_none() {
            charge.refuse(now + Span::SECOND);
        }
        after
    }

    fn stand(&self, charge: &mut Charge, holds: &Holds, now: Time) {
        let (max, soon) = (*self.max.of(&charge.claim), now + Span::SECOND);
        let free = max.saturating_sub(holds.total(now));
        let next_at = if free > 0 { now } else { soon };
        charge.standing =
            Some(Standing { quota: Amount::whole(max), remaining: Amount::whole(free), recovered_at: soon, next_at });
    }
}
