//! This worker's parts of counts that all workers share, and their renewal.

use std::collections::BTreeMap;

use crate::limit::{Hold, Holds};
use crate::store::{Reader, Record, Table, Writer};
use crate::units::{Fingerprint, Span, Time};

/// How long a part outlives a worker that has died.
pub const LAPSE: Span = Span::secs(15);
/// A part is renewed when it has less than this left, so a worker may stall for nearly as long.
const MARGIN: Span = Span::secs(10);
/// Keeps one round of renewals to about a millisecond.
const BATCH: usize = 256;

pub struct Counts {
    pub table: Table<Holds>,
    worker: u64,
    own: BTreeMap<Fingerprint, Hold>,
    next_renewal: Time,
}

impl Counts {
    pub fn new(table: Table<Holds>, worker: u64) -> Self {
        Self { table, worker, own: BTreeMap::new(), next_renewal: Time::NEVER }
    }

    /// That of all workers.
    pub fn total(&self, key: Fingerprint, now: Time) -> u64 {
        self.table.get(key).total(now)
    }

    /// This worker's part with `more` added.
    pub(super) fn proposed(&self, key: Fingerprint, more: u64, now: Time) -> Hold {
        let count = self.own.get(&key).map_or(0, |hold| hold.count).saturating_add(more);
        // Several keys can share an overflow slot, so a holder is a worker and a key.
        Hold { holder: self.worker ^ key.0, count, until: now + LAPSE }
    }

    /// Remembers a part that has been written.
    pub(super) fn confirm(&mut self, key: Fingerprint, hold: Hold, now: Time) {
        if hold.count == 0 {
            self.own.remove(&key);
        } else {
            self.own.insert(key, hold);
        }
        self.next_renewal = if self.own.is_empty() { Time::NEVER } else { self.next_renewal.min(now + Span::SECOND) };
    }

    /// Adds `more`, unless the total would pass `max`.
    pub fn acquire(&mut self, key: Fingerprint, more: u64, max: u64, now: Time) -> bool {
        let hold = self.proposed(key, more, now);
        let written = self.table.update(key, &|it| it.wear(now), &mut |holds, _| holds.within(hold, now, max));
        matches!(written, Ok(Some(_))).then(|| self.confirm(key, hold, now)).is_some()
    }

    /// Gives `less` back. If the write is lost, the next one or the lapse mends the count.
    pub fn release(&mut self, key: Fingerprint, less: u64, now: Time) {
        let mut hold = self.proposed(key, 0, now);
        hold.count = hold.count.saturating_sub(less);
        let _ = self.table.update_at(key, true, &|it| it.wear(now), &mut |holds, _| Some(holds.with(hold, now)));
        self.confirm(key, hold, now);
    }

    pub fn renew(&mut self, now: Time) {
        if now >= self.next_renewal {
            let ageing = self.own.iter().filter(|(_, hold)| hold.until < now + MARGIN);
            let batch: Vec<Fingerprint> = ageing.map(|(key, _)| *key).take(BATCH).collect();
            self.next_renewal = if batch.len() == BATCH { now } else { now + Span::SECOND };
            batch.into_iter().for_each(|key| self.release(key, 0, now));
        }
    }

    pub fn next_wake(&self) -> Time {
        self.next_renewal
    }
}

impl Record for Holds {
    const KIND: u8 = b'c';
    /// For each worker that holds a part.
    const MAX_BYTES: u64 = 24;

    fn read(input: &mut Reader<'_>) -> Option<Self> {
        input.rest(|input| Some(Hold { holder: input.u64()?, count: input.u64()?, until: input.time()? })).map(Self)
    }

    fn write(&self, out: &mut Writer<'_>) {
        self.0.iter().for_each(|hold| out.numbers([hold.holder, hold.count, hold.until.0]));
    }

    fn size(&self) -> usize {
        self.0.len() * Self::MAX_BYTES as usize
    }
}
