//! Puts a log's lines in order of time. A proxy writes a line when its request ends, with the time that it began.

use std::collections::{BTreeMap, VecDeque};

use tidegate::units::{Span, Time};

use super::entry::Entry;

pub struct Sorter {
    pub disorder: Span,
    /// Past this, lines leave before the disorder has run out.
    most_bytes: usize,
    bytes: usize,
    /// Whether any has had to.
    pub overflowed: bool,
    /// The lines that came in order, which most do.
    in_order: VecDeque<Entry>,
    /// The others, by time and line number.
    late: BTreeMap<(Time, u64), Entry>,
    /// The time of the last line, not the latest seen: one wrong date must not make all that follow late.
    last: Time,
}

impl Sorter {
    pub fn new(disorder: Span, most_bytes: usize) -> Self {
        Self {
            disorder,
            most_bytes,
            bytes: 0,
            overflowed: false,
            in_order: VecDeque::new(),
            late: BTreeMap::new(),
            last: Time::ZERO,
        }
    }

    pub fn push(&mut self, entry: Entry) {
        self.last = entry.time;
        self.bytes += entry.bytes();
        if self.in_order.back().is_none_or(|newest| newest.time <= entry.time) {
            self.in_order.push_back(entry);
        } else {
            self.late.insert((entry.time, entry.origin.1), entry);
        }
    }

    /// The earliest request, once no earlier one is to be expected.
    pub fn pop(&mut self, ended: bool) -> Option<Entry> {
        let in_order = self.in_order.front().map(|entry| (entry.time, entry.origin.1));
        let first = in_order.into_iter().chain(self.late.keys().next().copied()).min()?;
        if !ended && first.0 + self.disorder >= self.last {
            if self.bytes <= self.most_bytes {
                return None;
            }
            self.overflowed = true;
        }
        let entry = if Some(first) == in_order { self.in_order.pop_front()? } else { self.late.pop_first()?.1 };
        self.bytes -= entry.bytes();
        Some(entry)
    }
}
