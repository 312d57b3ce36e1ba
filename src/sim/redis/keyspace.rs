//! The simulated Redis's keys: rows of numbers and sorted sets, each with an expiry.

use std::collections::{BTreeMap, BTreeSet};

use super::lasting::Lasting;
use crate::units::{Span, Time};

/// No key lives longer.
pub const LONGEST: Span = Span(400_000_000_000_000);

#[derive(Clone, Default)]
pub struct Keyspace {
    now: Time,
    /// Each value comes with the last millisecond of its life.
    rows: BTreeMap<Vec<u8>, (Vec<u64>, u64)>,
    sets: BTreeMap<Vec<u8>, (SortedSet, u64)>,
    pub lasting: Lasting,
}

#[derive(Clone, Default)]
pub struct SortedSet {
    scores: BTreeMap<Vec<u8>, u64>,
    order: BTreeSet<(u64, Vec<u8>)>,
}

impl Keyspace {
    pub fn now(&self) -> Time {
        self.now
    }

    pub fn set_clock(&mut self, now: Time) {
        self.now = now;
        self.rows.retain(|_, (_, expiry)| *expiry >= now.0 / 1_000);
        self.lasting.replies.retain(|_, (_, last)| *last >= now.0);
        self.sets.retain(|_, (_, expiry)| *expiry >= now.0 / 1_000);
    }

    /// A key outlasts its use by a second.
    fn expiry(&self, life: Span) -> u64 {
        self.now.0 / 1_000 + life.min(LONGEST).0.div_ceil(1_000) + 1_000
    }

    pub fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.rows.keys().chain(self.sets.keys()).map(Vec::as_slice).chain(self.lasting.names())
    }

    /// Empty if the key is missing.
    pub fn load(&self, key: &[u8]) -> &[u64] {
        self.rows.get(key).map_or(&[], |(row, _)| row)
    }

    /// The first numbers of a row, with zero for those that it lacks.
    pub fn first<const N: usize>(&self, key: &[u8]) -> [u64; N] {
        std::array::from_fn(|index| self.load(key).get(index).copied().unwrap_or(0))
    }

    /// When a self-timed bucket is full, as the script works that out from its key's expiry.
    pub fn full_by(&self, key: &[u8]) -> Option<Time> {
        let left = self.rows.get(key)?.1 - self.now.0 / 1_000;
        Some(self.now + Span::millis(left) - Span::millis(998))
    }

    pub fn save(&mut self, key: &[u8], row: &[u64], life: Span) {
        self.rows.insert(key.into(), (row.into(), self.expiry(life)));
    }

    /// A sorted set to change, which will last for `life` at least.
    pub fn set(&mut self, key: &[u8], life: Span) -> &mut SortedSet {
        let wanted = self.expiry(life);
        let (set, expiry) = self.sets.entry(key.into()).or_default();
        *expiry = wanted.max(*expiry);
        set
    }

    /// A sorted set's scores and members in order, from the score `lowest` on.
    pub fn members(&self, key: &[u8], lowest: u64) -> impl Iterator<Item = &(u64, Vec<u8>)> {
        self.sets.get(key).into_iter().flat_map(move |(set, _)| set.order.range((lowest, Vec::new())..))
    }
}

impl SortedSet {
    pub fn add(&mut self, score: u64, member: &[u8]) {
        if let Some(old) = self.scores.insert(member.into(), score) {
            self.order.remove(&(old, member.into()));
        }
        self.order.insert((score, member.into()));
    }

    /// Keeps the last `most` of those whose score is `highest` or less.
    pub fn trim(&mut self, highest: u64, most: usize) {
        let above = self.order.split_off(&(highest.saturating_add(1), Vec::new()));
        let excess = self.order.len().saturating_sub(most);
        for (_, member) in above.into_iter().chain(std::iter::from_fn(|| self.order.pop_first()).take(excess)) {
            self.scores.remove(&member);
        }
    }
}
