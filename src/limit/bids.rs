//! Who is next for a key's slots, among the waiters of all workers.
//!
//! A worker keeps its own queues, and shows the others only the few waiters that could be next. A bid says
//! whose it is and not how good, so it stays true while slots come and go.

use super::concurrency::{Holds, Share};
use super::wear::Wear;
use crate::units::{Amount, Fingerprint, Span, Time, mul_div};

/// A worker that has not answered its bell in this time is passed over, so a dead one holds no slot free.
pub const PATIENCE: Span = Span::millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bid {
    /// Zero stands for whichever of the worker's shares with nothing in flight has waited longest.
    pub share: Share,
    pub weight: Amount,
    /// The waiter's own `max`.
    pub max: u64,
    pub since: Time,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bidder {
    pub worker: u64,
    /// Several keys can be in one overflow slot.
    pub key: Fingerprint,
    pub bell: u32,
    pub until: Time,
    /// When its bell was rung, if it has not answered yet.
    pub rung: Time,
    pub bids: Vec<Bid>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Board(pub Vec<Bidder>);

/// The requests in flight for a key.
pub struct Load {
    pub total: u64,
    /// Sorted.
    pub shares: Vec<(Share, u64)>,
}

impl Load {
    pub fn new(holds: &Holds, now: Time) -> Self {
        Self { total: holds.total(now), shares: holds.by_share(now) }
    }

    pub fn of(&self, share: Share) -> u64 {
        let place = self.shares.binary_search_by_key(&share, |(own, _)| *own).ok().filter(|_| share != 0);
        place.and_then(|place| self.shares.get(place)).map_or(0, |(_, count)| *count)
    }

    /// The least is the best: the fewest in flight for its weight, and then the oldest.
    pub fn rank(&self, bid: &Bid) -> (u64, Time) {
        (mul_div(self.of(bid.share), Amount::MAX.0 / 1_000, bid.weight.0), bid.since)
    }
}

impl Board {
    /// The bidder with the best bid that there is a slot for, and that bid's place among its own.
    pub fn best(&mut self, key: Fingerprint, load: &Load, now: Time) -> Option<(&mut Bidder, usize)> {
        let answers = |it: &&mut Bidder| it.key == key && (it.rung == Time::ZERO || now < it.rung + PATIENCE);
        let best = |bidder: &Bidder| {
            let fitting = bidder.bids.iter().enumerate().filter(|(_, bid)| load.total < bid.max);
            fitting.map(|(place, bid)| (load.rank(bid), place)).min()
        };
        let ranked = self.0.iter_mut().filter(answers).filter_map(|bidder| Some((best(bidder)?, bidder)));
        ranked.min_by_key(|((rank, _), bidder)| (*rank, bidder.worker)).map(|((_, place), bidder)| (bidder, place))
    }

    pub fn wear(&self, now: Time) -> Wear {
        if self.0.iter().any(|bidder| bidder.until > now) { Wear::Heavy } else { Wear::Recovered }
    }
}
