//! One worker's queues for a limit's slots, and its part in finding who is next on any worker.
//!
//! Whoever frees a slot, takes one, or joins or leaves a queue brings its worker's bids up to date. If a slot is
//! free it rings the bell of the worker with the best bid, which does the same. So a free slot always has a worker on
//! its way to it, and a look every second finds those that a dead worker's lapse has freed.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::context::Context;
use super::counts::{Counts, LAPSE, MARGIN};
use crate::limit::{Bid, Bidder, Board, Holds, Load, PATIENCE, Share};
use crate::store::{Chime, MAX_ATTEMPTS, MAX_RECORD, Reader, Record, Store, Table, Writer};
use crate::units::{Fingerprint, Span, StreamId, Time, sort};

/// The most bids of each sort that a worker shows. It shows its best, and more as they are served.
const BIDS: usize = 64;
/// The most keys in one look. It keeps that to a few milliseconds.
const BATCH: usize = 256;

/// A waiter's key, share, time of joining and stream.
pub(super) type Place = (Fingerprint, Share, Time, StreamId);
type Queues = BTreeMap<Place, Bid>;

pub(super) struct Fair {
    store: Rc<Store>,
    board: Table<Board>,
    worker: u64,
    waiters: Queues,
    /// The first of each share, filed under the share zero so that they are in order of age.
    heads: Queues,
    largest_max: u64,
    /// The keys for which another worker's bell has been rung, and when to see whether it answered.
    watched: (Vec<Fingerprint>, Time),
    /// The key with which the next look begins, and when.
    look: (Fingerprint, Time),
}

fn queue(queues: &Queues, key: Fingerprint, share: Share) -> impl Iterator<Item = (&Place, &Bid)> {
    queues.range((key, share, Time::ZERO, 0)..=(key, share, Time::NEVER, StreamId::MAX))
}

impl Fair {
    /// `board` has the id of the limit's own table.
    pub fn new(store: &Rc<Store>, board: Table<Board>, worker: u64) -> Self {
        let (waiters, heads) = Default::default();
        let (watched, look) = ((Vec::new(), Time::NEVER), (Fingerprint(0), Time::NEVER));
        Self { store: store.clone(), board, worker, waiters, heads, largest_max: 0, watched, look }
    }

    pub fn join(&mut self, place: Place, bid: Bid, context: &mut Context) {
        self.largest_max = self.largest_max.max(bid.max);
        self.change(place, Some(bid));
        self.look.1 = self.look.1.min(context.now.steady + Span::SECOND);
        context.wake_by(self.look.1);
    }

    pub fn leave(&mut self, place: Place) {
        self.change(place, None);
    }

    fn change(&mut self, place @ (key, share, ..): Place, bid: Option<Bid>) {
        let head = |waiters: &Queues| queue(waiters, key, share).next().map(|(it, bid)| ((key, 0, it.2, it.3), *bid));
        let before = head(&self.waiters);
        match bid {
            Some(bid) => self.waiters.insert(place, bid),
            None => self.waiters.remove(&place),
        };
        before.and_then(|(place, _)| self.heads.remove(&place));
        head(&self.waiters).and_then(|(place, bid)| self.heads.insert(place, bid));
    }

    /// Sees to it that whoever is next hears of it. Only a bell or a tick may resume a stream.
    pub fn pass_on(&mut self, key: Fingerprint, counts: &Counts, holds: Option<Holds>, context: &mut Context) {
        if self.next(key, counts, holds, context).is_some() {
            self.ring_self(key);
        }
    }

    pub fn ring_self(&self, key: Fingerprint) {
        self.store.ring(self.store.bell(), Chime { worker: self.worker, table: self.board.id(), key });
    }

    /// The waiter that may take a slot now, if it is this worker's. If it is another's, that one's bell is rung.
    pub fn next(
        &mut self,
        key: Fingerprint,
        counts: &Counts,
        holds: Option<Holds>,
        context: &mut Context,
    ) -> Option<StreamId> {
        let now = context.now.steady;
        let mut holds = self.announce(key, counts, holds.unwrap_or_else(|| counts.table.get(key)), now);
        for _ in 0..MAX_ATTEMPTS {
            let load = Load::new(&holds, now);
            let (next, has_changed) = self.bid(key, &load, context);
            if next.is_some() || !has_changed {
                return next;
            }
            // Whoever has freed a slot meanwhile did not see these bids.
            holds = counts.table.get(key);
            if holds.total(now) >= load.total {
                break;
            }
        }
        None
    }

    /// Shows beside the key's slots whether this worker has waiters, so that a request which finds none reads no more.
    fn announce(&self, key: Fingerprint, counts: &Counts, holds: Holds, now: Time) -> Holds {
        let (holder, waits) = (!(self.worker ^ key.0), queue(&self.heads, key, 0).next().is_some());
        let until = match holds.until(holder) {
            until if waits && until < now + MARGIN => now + LAPSE,
            until if !waits && until > now => Time::ZERO,
            _ => return holds,
        };
        let change = &mut |holds: Holds, _| Some(holds.awaited(holder, until, now));
        counts.table.update_at(key, true, &|it| it.wear(now), change).ok().flatten().unwrap_or(holds)
    }

    /// This worker's waiters that could be next. The work follows the requests in flight, not those that wait.
    fn candidates(&self, key: Fingerprint, load: &Load) -> Vec<(Bid, StreamId)> {
        let mut found: Vec<(Bid, StreamId)> = Vec::new();
        for (place, bid) in queue(&self.heads, key, 0).filter(|(_, bid)| load.of(bid.share) == 0).take(BIDS) {
            // A younger one matters only if it can take a slot that those before it cannot.
            if found.last().is_none_or(|(last, _)| last.max < bid.max) {
                found.push((Bid { share: 0, ..*bid }, place.3));
            }
            if bid.max == self.largest_max {
                break;
            }
        }
        let head = |share| queue(&self.waiters, key, share).next().map(|(place, bid)| (*bid, place.3));
        let busy = load.shares.iter().filter(|(share, count)| *share != 0 && *count > 0);
        let mut busy: Vec<_> = busy.filter_map(|(share, _)| head(*share)).collect();
        if busy.len() > BIDS {
            let mut ranks: Vec<_> = busy.iter().map(|(bid, _)| load.rank(bid)).collect();
            sort(&mut ranks);
            busy.retain(|(bid, _)| Some(&load.rank(bid)) <= ranks.get(BIDS - 1));
        }
        found.extend(busy.into_iter().take(BIDS));
        found
    }

    /// Shows this worker's bids, and acts on the best of all. Says too whether the board was written.
    fn bid(&mut self, key: Fingerprint, load: &Load, context: &mut Context) -> (Option<StreamId>, bool) {
        let (now, worker, candidates) = (context.now.steady, self.worker, self.candidates(key, load));
        let bids: Vec<Bid> = candidates.iter().map(|(bid, _)| *bid).collect();
        let (mut next, mut other) = (None, None);
        let written = self.board.update(key, &|it| it.wear(now), &mut |mut board, _| {
            let is_own = |it: &Bidder| (it.worker, it.key) == (worker, key);
            let is_shown = |it: &Bidder| it.bids == bids && it.rung == Time::ZERO && it.until >= now + MARGIN;
            let mut has_changed = !board.0.iter().find(|it| is_own(it)).map_or(bids.is_empty(), is_shown);
            board.0.retain(|it| it.until > now && !is_own(it));
            if !bids.is_empty() {
                let (bell, until) = (self.store.bell(), now + LAPSE);
                board.0.push(Bidder { worker, key, bell, until, rung: Time::ZERO, bids: bids.clone() });
            }
            (next, other) = (None, None);
            match board.best(key, load, now) {
                Some((bidder, place)) if bidder.worker == worker => next = candidates.get(place).map(|(_, it)| *it),
                Some((bidder, _)) => {
                    let is_new = bidder.rung == Time::ZERO;
                    other = Some((bidder.worker, is_new.then_some(bidder.bell)));
                    (bidder.rung, has_changed) = (if is_new { now } else { bidder.rung }, has_changed || is_new);
                }
                None => {}
            }
            // A board that is too large for its slot is not shown. This worker then goes by the others' bids alone.
            (has_changed && board.size() <= MAX_RECORD).then_some(board)
        });
        if let Some((worker, bell)) = other {
            bell.into_iter().for_each(|bell| self.store.ring(bell, Chime { worker, table: self.board.id(), key }));
            if self.watched.0.last() != Some(&key) {
                self.watched.0.push(key);
            }
            self.watched.1 = self.watched.1.min(now + PATIENCE);
            context.wake_by(self.watched.1);
        }
        (next, matches!(written, Ok(Some(_))))
    }

    pub fn maintain(&mut self, counts: &Counts, context: &mut Context) {
        let (now, mut keys) = (context.now.steady, Vec::new());
        if self.watched.1 <= now {
            (keys, _) = std::mem::replace(&mut self.watched, (Vec::new(), Time::NEVER));
        }
        if self.look.1 <= now {
            let from = |key: u64| self.heads.range((Fingerprint(key), 0, Time::ZERO, 0)..).next().map(|(it, _)| it.0);
            let mut awaited = std::iter::successors(from(self.look.0.0), |key| from(key.0.checked_add(1)?));
            keys.extend(awaited.by_ref().take(BATCH));
            let later = if self.heads.is_empty() { Time::NEVER } else { now + Span::SECOND };
            self.look = awaited.next().map_or((Fingerprint(0), later), |key| (key, now));
        }
        sort(&mut keys);
        keys.dedup();
        for key in keys {
            let next = self.next(key, counts, None, context);
            context.due.extend(next);
        }
        context.wake_by(self.watched.1.min(self.look.1));
    }
}

const BIDDER_BYTES: usize = 6 * 8;
const BID_BYTES: usize = 4 * 8;

/// The most bytes of one key's board.
pub(super) fn board_bytes(workers: u64, shares: u64) -> u64 {
    (workers * (BIDDER_BYTES as u64 + BID_BYTES as u64 * (1 + shares.min(BIDS as u64)))).min(MAX_RECORD as u64)
}

impl Record for Board {
    const KIND: u8 = b'q';
    const SLOTS: u64 = 8;
    /// For each worker with waiters, and one bid.
    const MAX_BYTES: u64 = (BIDDER_BYTES + BID_BYTES) as u64;

    fn read(input: &mut Reader<'_>) -> Option<Self> {
        let bidder = |input: &mut Reader<'_>| {
            let (worker, key, bell) = (input.u64()?, Fingerprint(input.u64()?), input.u64()? as u32);
            let (until, rung, mut bids) = (input.time()?, input.time()?, Vec::new());
            for _ in 0..input.u64()? {
                let (share, weight) = (input.u64()? as Share, input.amount()?);
                bids.push(Bid { share, weight, max: input.u64()?, since: input.time()? });
            }
            Some(Bidder { worker, key, bell, until, rung, bids })
        };
        input.rest(bidder).map(Self)
    }

    fn write(&self, out: &mut Writer<'_>) {
        for Bidder { worker, key, bell, until, rung, bids } in &self.0 {
            out.numbers([*worker, key.0, (*bell).into(), until.0, rung.0, bids.len() as u64]);
            bids.iter().for_each(|bid| out.numbers([bid.share.into(), bid.weight.0, bid.max, bid.since.0]));
        }
    }

    fn size(&self) -> usize {
        self.0.iter().map(|bidder| BIDDER_BYTES + BID_BYTES * bidder.bids.len()).sum()
    }
}
