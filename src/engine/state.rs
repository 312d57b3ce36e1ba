//! One worker's engine. All that workers have in common is in the store.

use std::rc::Rc;

use super::ticket::{Progress, Ticket};
use crate::classify::Claim;
use crate::limiter::{self, Charge, Context, Errand, Limiter, Turn};
use crate::policy::Policy;
use crate::room::{Line, Room, Visitor};
use crate::store::{Slot, Store};
use crate::units::{Amount, Now, StreamId, Time};

pub struct Engine {
    /// One for each of the policy's limits.
    pub(super) limits: Vec<Entry>,
    pub(super) room: Room,
    pub(super) context: Context,
    pub(super) store: Rc<Store>,
    /// The rank and index of each charge that has a page to write, in rising order. Empty between requests.
    pub(super) plans: Vec<(usize, usize)>,
    /// What only the fleet's store can decide. Empty between requests.
    pub(super) asks: Vec<Errand>,
    pub(super) has_queues: bool,
    pub(super) has_shadows: bool,
}

pub(super) struct Entry {
    pub limiter: Box<dyn Limiter>,
    /// The page of the limit's latest plan.
    pub slot: Slot,
    pub turn: Turn,
    /// Higher ranks are written first. The limit with the most key parts leads, so what many clients
    /// share is charged last and is never undone.
    pub rank: usize,
    pub estimate: Amount,
    pub table: u64,
    pub fleet: bool,
}

impl Engine {
    /// `worker` is a random number that tells this engine from every other.
    pub fn new(policy: &Policy, store: &Rc<Store>, worker: u64) -> Self {
        let mut limits = Vec::new();
        for (limiter, limit) in limiter::limiters(policy, store, worker).into_iter().zip(&policy.limits) {
            limits.push(Entry {
                turn: if limit.shadow { Turn::Shadow } else { limiter.turn() },
                rank: limit.key.len() << 16 | limits.len(),
                estimate: limit.cost.estimate,
                table: limit.table_id(&policy.namespace),
                fleet: limit.fleet,
                slot: Slot::default(),
                limiter,
            });
        }
        Self {
            room: Room::new(policy.waiting, store, worker),
            context: Context::new(policy),
            store: store.clone(),
            plans: Vec::new(),
            asks: Vec::new(),
            has_queues: limits.iter().any(|entry| entry.turn == Turn::Before),
            has_shadows: limits.iter().any(|entry| entry.turn == Turn::Shadow),
            limits,
        }
    }

    /// Makes `ticket`, which may have served an earlier stream, that of a new request. Takes the claims.
    #[inline(always)]
    pub fn issue(&self, ticket: &mut Ticket, visitor: Visitor, claims: &mut Vec<Claim>) {
        // Popping needs no call, as `clear` and `drain` would.
        while ticket.charges.pop().is_some() {}
        claims.reverse();
        while let Some(claim) = claims.pop() {
            ticket.charges.push(self.unpaid(claim));
        }
        (ticket.visitor, ticket.held, ticket.progress) = (visitor, None, Progress::Unpaid);
    }

    #[inline(always)]
    pub(super) fn unpaid(&self, claim: Claim) -> Charge {
        let cost = self.limits.get(claim.limit).map_or(Amount::ONE, |entry| entry.estimate.times(claim.weight));
        Charge::new(claim, cost)
    }

    /// Puts a question to a limit's limiter.
    #[inline(always)]
    pub(super) fn ask<T>(
        &mut self,
        limit: usize,
        question: impl FnOnce(&mut dyn Limiter, &mut Context) -> T,
    ) -> Option<T> {
        Some(question(&mut *self.limits.get_mut(limit)?.limiter, &mut self.context))
    }

    pub(super) fn turn(&self, charge: &Charge) -> Option<Turn> {
        self.limits.get(charge.claim.limit).map(|entry| entry.turn)
    }

    pub(super) fn line(&self, claim: &Claim) -> Line {
        Line::new(self.limits.get(claim.limit).map_or(0, |entry| entry.table), claim.key)
    }

    /// The next waiting stream whose time has come.
    pub fn pop_due(&mut self, now: Time) -> Option<StreamId> {
        self.room.pop_due(now)
    }

    /// Does the work that belongs to no request.
    pub fn maintain(&mut self, now: Now) {
        self.context.now = now;
        self.room.maintain(now.steady);
        if self.context.wake <= now.steady {
            self.context.wake = Time::NEVER;
            self.limits.iter_mut().for_each(|entry| entry.limiter.maintain(&mut self.context));
        }
    }

    /// When there will next be a stream due, or something to maintain.
    #[inline(always)]
    pub fn next_wake(&self) -> Time {
        let fleet = self.context.fleet.as_ref().map_or(Time::NEVER, |fleet| fleet.next_wake());
        self.room.next_wake().min(self.context.wake).min(fleet)
    }
}
