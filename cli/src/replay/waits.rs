//! How long requests waited for a limit's slots.

use std::collections::BTreeMap;

use serde::Serialize;
use tidegate::units::Span;

/// How many waited each number of milliseconds. Those are rounded up to three digits, which bounds their number.
#[derive(Default)]
pub struct Waits(BTreeMap<u64, u64>);

/// In seconds, over all that got a slot, with or without a wait.
#[derive(Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p99: f64,
    pub max: f64,
}

pub fn seconds(span: Span) -> f64 {
    span.0 as f64 / 1e6
}

impl Waits {
    pub fn add(&mut self, wait: Span) {
        let millis = wait.0.div_ceil(Span::MILLISECOND.0);
        let step = 10_u64.pow(millis.max(100).ilog10() - 2);
        *self.0.entry(millis.next_multiple_of(step)).or_default() += 1;
    }

    pub fn percentiles(&self) -> Option<Percentiles> {
        let at = |percent: u64| {
            let mut ahead = (self.0.values().sum::<u64>() * percent).div_ceil(100);
            let found = self.0.iter().find(|(_, count)| {
                ahead = ahead.saturating_sub(**count);
                ahead == 0
            });
            found.map(|(millis, _)| seconds(Span::millis(*millis)))
        };
        Some(Percentiles { p50: at(50)?, p99: at(99)?, max: at(100)? })
    }
}
