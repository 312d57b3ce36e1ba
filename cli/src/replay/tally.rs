//! Counts what became of each request: in all, over time, and for the keys that were limited.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::rc::Rc;

use serde::Serialize;
use tidegate::classify::{self, Classifier};
use tidegate::engine::{Charge, Outcome, Ticket, Verdict};
use tidegate::policy::{Kind, Limit, Policy, Source};
use tidegate::sim::{Exchange, Property, Request, Stage};
use tidegate::units::{Amount, Fingerprint, Secret, Span, Time};
use tidegate::wire::Measurement;

use super::sizing::{Demand, Sizing};
use crate::log::{Columns, Entry, Target};

/// Past this many limited keys for one limit, the half that was hit least is forgotten.
const MAX_KEYS: usize = 50_000;
const MAX_BARS: usize = 180;
/// A header or a parameter with one of these in its name is taken to hold a credential.
const SECRET_WORDS: [&str; 7] = ["auth", "cookie", "key", "pass", "secret", "session", "token"];

/// The first six after `requests` add up to it.
#[derive(Default, Serialize)]
pub struct Totals {
    pub requests: u64,
    /// Without a delay.
    pub admitted: u64,
    pub delayed: u64,
    pub refused: u64,
    pub denied: u64,
    pub bad_request: u64,
    /// By the status page or `usage_path`.
    pub answered: u64,
    /// These went upstream, so they also count as admitted or delayed.
    pub warned: u64,
    pub shadow_delayed: u64,
    pub shadow_refused: u64,
    pub shadow_denied: u64,
}

/// Admitted, delayed and refused.
pub type Bar = [u64; 3];

/// Counts over time, in bars that widen as the log goes on.
pub struct Timeline {
    pub width: Span,
    pub start: Time,
    pub bars: Vec<Bar>,
}

impl Timeline {
    fn new(start: Time) -> Self {
        Self { width: Span::SECOND, start: Time(start.0 - start.0 % Span::SECOND.0), bars: Vec::new() }
    }

    /// Makes room for `time`, and gives its bar.
    pub fn reach(&mut self, time: Time) -> &mut Bar {
        while (time - self.start).0 >= self.width.0 * MAX_BARS as u64 {
            // Each width is a multiple of the last, and a round number.
            let factor = match self.width.seconds() {
                1 | 60 => 5,
                5 | 300 | 7_200 => 3,
                _ => 2,
            };
            let sum = |bars: &[Bar]| std::array::from_fn(|kind| bars.iter().map(|bar| bar[kind]).sum());
            self.bars = self.bars.chunks(factor).map(sum).collect();
            self.width.0 *= factor as u64;
        }
        let offset = (time - self.start).0;
        while offset >= self.width.0 * self.bars.len() as u64 {
            self.bars.push(Bar::default());
        }
        // Nearly always the last, which spares a division.
        let last = self.bars.len() - 1;
        &mut self.bars[if offset >= self.width.0 * last as u64 { last } else { (offset / self.width.0) as usize }]
    }
}

pub struct Hit {
    pub refused: u64,
    pub delayed: u64,
    /// The first request that was limited, and when.
    pub first: Entry,
    pub last: Time,
}

pub struct OfLimit {
    pub timeline: Timeline,
    pub hits: HashMap<Fingerprint, Hit>,
    /// Whether keys were forgotten, so that counts by key may be too low.
    pub is_lossy: bool,
}

pub struct Tally<'a> {
    policy: &'a Policy,
    columns: &'a Columns,
    pub totals: Totals,
    /// The requests that came later in the log than the disorder allowed.
    pub late: u64,
    pub longest_delay: Span,
    pub period: (Time, Time),
    pub timeline: Timeline,
    pub limits: Vec<OfLimit>,
    pub sizing: Sizing,
}

impl<'a> Tally<'a> {
    pub fn new(policy: &'a Policy, columns: &'a Columns, start: Time) -> Self {
        let of_limit = |_| OfLimit { timeline: Timeline::new(start), hits: HashMap::new(), is_lossy: false };
        Self {
            policy,
            columns,
            totals: Totals::default(),
            late: 0,
            longest_delay: Span::ZERO,
            period: (start, start),
            timeline: Timeline::new(start),
            limits: policy.limits.iter().map(of_limit).collect(),
            sizing: Sizing::default(),
        }
    }

    /// Takes each request when it arrives, and a waiter again when it leaves.
    pub fn add(&mut self, exchange: &Exchange, entry: &Entry) {
        let (policy, columns, time) = (self.policy, self.columns, exchange.arrived);
        let charges = exchange.decision.iter().flat_map(|(ticket, _)| &ticket.charges);
        let demands =
            charges.filter_map(|charge| demand(&policy.limits[charge.claim.limit], charge, time, entry, columns));
        self.sizing.add(exchange.id, (exchange.stage != Stage::Waiting).then_some(demands));
        if exchange.stage == Stage::Waiting {
            return;
        }
        let (totals, delay) = (&mut self.totals, exchange.delay().unwrap_or_default());
        let (count, kind) = match exchange.reply.as_ref().map(|reply| reply.details) {
            None if delay == Span::ZERO => (&mut totals.admitted, Some(0)),
            None => (&mut totals.delayed, Some(1)),
            Some(_) if exchange.decision.is_some() => (&mut totals.refused, Some(2)),
            Some("tidegate_denied") => (&mut totals.denied, None),
            Some("tidegate_bad_request") => (&mut totals.bad_request, None),
            Some(_) => (&mut totals.answered, None),
        };
        *count += 1;
        totals.requests += 1;
        totals.shadow_denied += u64::from(policy.shadow && exchange.rules.iter().any(|rule| policy.rules[*rule].deny));
        kind.into_iter().for_each(|kind| self.timeline.reach(time)[kind] += 1);
        self.period.1 = self.period.1.max(time);
        self.longest_delay = self.longest_delay.max(delay);
        if let Some((ticket, verdict)) = &exchange.decision {
            self.add_charges(ticket, *verdict, time, entry);
        }
    }

    /// As the proxy's stats do, this counts a refusal only under the limits that refused.
    fn add_charges(&mut self, ticket: &Ticket, verdict: Verdict, time: Time, entry: &Entry) {
        let (mut enforced, mut shadow) = (Outcome::Admitted, Outcome::Admitted);
        for charge in &ticket.charges {
            let (limit, counts) = (&self.policy.limits[charge.claim.limit], &mut self.limits[charge.claim.limit]);
            if verdict != Verdict::Go && (limit.shadow || charge.outcome != Outcome::Refused) {
                continue;
            }
            let worst = if limit.shadow { &mut shadow } else { &mut enforced };
            *worst = charge.outcome.max(*worst);
            let kind =
                usize::from(charge.outcome >= Outcome::Delayed) + usize::from(charge.outcome == Outcome::Refused);
            counts.timeline.reach(time)[kind] += 1;
            if kind > 0 {
                counts.hit(charge, time, entry);
            }
        }
        self.totals.warned += u64::from(enforced == Outcome::Warned);
        self.totals.shadow_delayed += u64::from(shadow == Outcome::Delayed);
        self.totals.shadow_refused += u64::from(shadow == Outcome::Refused);
    }
}

impl OfLimit {
    fn hit(&mut self, charge: &Charge, time: Time, entry: &Entry) {
        if self.hits.len() >= MAX_KEYS && !self.hits.contains_key(&charge.claim.key) {
            let kept: Vec<Fingerprint> = self.hardest(MAX_KEYS / 2).into_iter().map(|(key, _)| key).collect();
            self.hits = kept.into_iter().filter_map(|key| self.hits.remove_entry(&key)).collect();
            self.is_lossy = true;
        }
        let new = || Hit { refused: 0, delayed: 0, first: entry.clone(), last: time };
        let hit = self.hits.entry(charge.claim.key).or_insert_with(new);
        *if charge.outcome == Outcome::Refused { &mut hit.refused } else { &mut hit.delayed } += 1;
        hit.last = hit.last.max(time);
    }

    pub fn hardest(&self, count: usize) -> Vec<(Fingerprint, &Hit)> {
        let mut hits: Vec<_> = self.hits.iter().map(|(key, hit)| (*key, hit)).collect();
        hits.sort_unstable_by_key(|(_, hit)| (Reverse((hit.refused + hit.delayed, hit.refused)), hit.first.origin));
        hits.truncate(count);
        hits
    }
}

/// A measured cost counts from the request's arrival here, where the proxy learns of it at the end.
fn demand(limit: &Limit, charge: &Charge, time: Time, entry: &Entry, columns: &Columns) -> Option<Demand> {
    let (claim, estimate) = (&charge.claim, charge.cost);
    let Kind::Bucket(numbers) = *limit.numbers(claim.variant) else { return None };
    let measured = || {
        let value = |wanted: Target| Amount::parse(entry.values(columns).find(|(target, _)| **target == wanted)?.1);
        let attribute = |name: &str| value(Target::ResponseAttribute(Property::dotted(name)));
        let measurement = Measurement {
            answered: entry.status != 0,
            status: Some(entry.status).filter(|status| *status != 0),
            header: limit.cost.header.clone().and_then(|name| value(Target::ResponseHeader(name))),
            property: limit.cost.property.as_deref().and_then(attribute),
            upstream_time: Some(entry.upstream_time),
            bytes: ["request.size", "response.size"]
                .into_iter()
                .filter_map(attribute)
                .map(Amount::floor)
                .reduce(|a, b| a + b),
        };
        Some(measurement.total(&limit.cost)?.times(claim.weight))
    };
    let cost = limit.cost.is_measured().then(measured).flatten().unwrap_or(estimate);
    Some(Demand { bucket: (claim.limit, claim.variant), numbers, key: claim.key, time, estimate, cost })
}

/// Spells out keys, which would cost too much to do for every request.
pub struct Namer {
    policy: Rc<Policy>,
    classifier: Classifier,
}

impl Namer {
    pub fn new(policy: &Policy, show_secrets: bool) -> Self {
        let is_secret = |source: &Source| match source {
            Source::Header(name) | Source::Query(name) if name != ":authority" => {
                SECRET_WORDS.iter().any(|word| name.to_lowercase().contains(word))
            }
            other => matches!(other, Source::Cookie(_)),
        };
        let mut policy = policy.clone();
        for limit in &mut policy.limits {
            limit.show_key |= show_secrets || !limit.key.iter().flatten().any(is_secret);
        }
        let policy = Rc::new(policy);
        Self { classifier: Classifier::new(policy.clone(), Secret::PUBLIC), policy }
    }

    /// The key that `entry` has under a limit, or its fingerprint if it may be a credential.
    pub fn name(&self, limit: usize, entry: &Entry, columns: &Columns) -> String {
        let mut request = Request::default();
        entry.write_request(columns, &mut request);
        let headers: Vec<_> = request.headers.iter().collect();
        let classified = self.classifier.classify(&classify::Request::new(&self.policy, &headers, &request.attributes));
        classified.claims.iter().find(|claim| claim.limit == limit).map(|claim| claim.key_text()).unwrap_or_default()
    }
}
