//! The checked numbers of the four kinds of limit.

use std::sync::Arc;

use super::error::{Checked, FieldPath};
use super::name::{NAME_RULE, is_name};
use super::source::header_name;
use super::spec::{self, Duration, Number};
use crate::units::{Amount, Span, mul_div};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Bucket(Bucket),
    Usage(Usage),
    Upstream(Upstream),
    Concurrency { max: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    Continuous,
    /// Whole steps, timed from the request that first took from the full bucket.
    Stepped,
    /// Whole steps, at multiples of `every` on the wall clock.
    Aligned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bucket {
    pub capacity: Amount,
    pub refill: Amount,
    pub every: Span,
    pub pace: Pace,
    pub max_wait: Span,
    /// The bucket gains exactly `gain` per `step`. A continuous rate is kept in lowest terms, so
    /// that a slot is brought almost up to date without rounding anything.
    pub gain: Amount,
    pub step: Span,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Usage {
    pub limit: Amount,
    pub warn_at: Amount,
    pub block_at: Amount,
    pub window: Span,
    pub max_delay: Span,
    /// A limit's overrides share it.
    pub pressure: Option<Arc<Pressure>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pressure {
    pub limit: Amount,
    pub total: Option<Amount>,
    pub header: Option<String>,
    pub hold: Span,
    pub pool: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Upstream {
    pub default_reset: Span,
    pub max_reset: Span,
    pub max_wait: Span,
    pub probe_timeout: Span,
    /// The time between two releases.
    pub release_gap: Span,
    /// The longest that a release goes on.
    pub release_time: Span,
    pub statuses: Vec<u16>,
    /// The upstream's budgets that close this gate. `None` for all.
    pub budgets: Option<Arc<[String]>>,
    pub except_budgets: Option<Arc<[String]>>,
}

impl Kind {
    /// The field's name in a policy.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Bucket(_) => "bucket",
            Self::Usage(_) => "usage",
            Self::Upstream(_) => "upstream",
            Self::Concurrency { .. } => "concurrency",
        }
    }

    /// Numbers under which a slot looks at least as spent as under either `self` or `other`.
    pub(super) fn strictest(self, other: &Self) -> Self {
        match (self, other) {
            (Self::Bucket(a), Self::Bucket(b)) => {
                let (capacity, refill) = (a.capacity.min(b.capacity), a.refill.min(b.refill));
                Self::Bucket(Bucket::new(capacity, refill, a.every.max(b.every), a.pace, a.max_wait))
            }
            (Self::Usage(a), Self::Usage(b)) => Self::Usage(Usage { limit: a.limit.min(b.limit), ..a }),
            (Self::Upstream(a), Self::Upstream(b)) => {
                Self::Upstream(Upstream { release_time: a.release_time.max(b.release_time), ..a })
            }
            (kind, _) => kind,
        }
    }
}

impl Bucket {
    pub fn new(capacity: Amount, refill: Amount, every: Span, pace: Pace, max_wait: Span) -> Self {
        let (gain, step) = if pace == Pace::Continuous {
            let (mut common, mut rest) = (refill.0, every.0);
            while rest != 0 {
                (common, rest) = (rest, common % rest);
            }
            (Amount(refill.0 / common.max(1)), Span(every.0 / common.max(1)))
        } else {
            // More than this in one step would release more waiters than the bucket holds.
            (refill.min(capacity), every)
        };
        Self { capacity, refill, every, pace, max_wait, gain, step }
    }

    /// Checks `own`, taking what it leaves out from `base`. The two are the same outside an override.
    pub(super) fn check(own: &spec::Bucket, base: &spec::Bucket, at: &FieldPath) -> Checked<Self> {
        let capacity = positive(at, "capacity", own.capacity.or(base.capacity))?;
        let refill = positive(at, "refill", own.refill.or(base.refill).or(Some(Number(capacity))))?;
        let every = at.needed("every", own.every.or(base.every))?.0;
        at.require("every", every >= Span::MILLISECOND, "must be at least 1ms")?;
        at.require("stepped", own.stepped.is_none() || own.stepped == base.stepped, FIXED)?;
        at.require("align", own.align.is_none() || own.align == base.align, FIXED)?;
        let pace = match (base.align, base.stepped) {
            (Some(_), Some(false)) => return Err(at.field("align").error("needs steps, but `stepped` is false")),
            (Some(_), _) => Pace::Aligned,
            (None, Some(true)) => Pace::Stepped,
            (None, _) => Pace::Continuous,
        };
        let max_wait = wait(at, "max_wait", own.max_wait.or(base.max_wait), Span::ZERO)?;
        Ok(Self::new(capacity, refill, every, pace, max_wait))
    }
}

impl Usage {
    pub(super) fn check(
        own: &spec::Usage,
        base: &spec::Usage,
        at: &FieldPath,
        overridden: Option<&Kind>,
    ) -> Checked<Self> {
        let is_override = overridden.is_some();
        let limit = positive(at, "limit", own.limit.or(base.limit))?;
        let window = at.needed("window", base.window)?.0;
        at.require("window", own.window.is_none_or(|own| own.0 == window), FIXED)?;
        at.require("window", window >= Span::millis(30), "must be at least 30ms")?;
        let usual_warning = Number(Amount(mul_div(limit.0, 4, 5).max(1)));
        let warn_at = positive(at, "warn_at", own.warn_at.or(base.warn_at).or(Some(usual_warning)))?;
        let block_at = own.block_at.or(base.block_at).map_or(limit + limit, |number| number.0);
        at.require("warn_at", warn_at <= limit, &format!("{warn_at} is above the limit of {limit}"))?;
        at.require("block_at", block_at >= limit, &format!("{block_at} is below the limit of {limit}"))?;
        let max_delay = wait(at, "max_delay", own.max_delay.or(base.max_delay), Span::secs(30))?;
        at.require("max_delay", max_delay >= Span::MILLISECOND, "must be at least 1ms")?;
        at.require("pressure", !is_override || own.pressure.is_none(), FIXED)?;
        let pressure = match (overridden, &base.pressure) {
            (Some(Kind::Usage(base)), _) => base.pressure.clone(),
            (_, Some(spec)) => Some(Arc::new(Pressure::check(spec, &at.field("pressure"))?)),
            (_, None) => None,
        };
        if !is_override && pressure.as_ref().is_some_and(|pressure| pressure.limit > limit) {
            return Err(at.field("pressure").field("limit").error("is above the usage limit"));
        }
        Ok(Self { limit, warn_at, block_at, window, max_delay, pressure })
    }
}

impl Pressure {
    fn check(spec: &spec::Pressure, at: &FieldPath) -> Checked<Self> {
        at.require("total", spec.total.is_some() || spec.header.is_some(), "is required unless there is a `header`")?;
        let header = spec.header.as_ref().map(|name| header_name(&name.0)).transpose();
        Ok(Self {
            limit: positive(at, "limit", Some(spec.limit))?,
            total: spec.total.map(|total| total.0),
            header: header.map_err(|cause| at.field("header").error(&cause))?,
            hold: spec.hold.map_or(Span::secs(30), |hold| hold.0),
            pool: spec.pool.as_ref().map(|pool| pool.0.clone()),
        })
    }
}

impl Default for Upstream {
    fn default() -> Self {
        Self {
            default_reset: Span::secs(15 * 60),
            max_reset: Span::DAY,
            max_wait: Span::secs(30),
            probe_timeout: Span::secs(10),
            release_gap: Span::millis(20),
            release_time: Span::secs(20),
            statuses: Vec::new(),
            budgets: None,
            except_budgets: None,
        }
    }
}

impl Upstream {
    pub(super) fn check(
        own: &spec::Upstream,
        base: &spec::Upstream,
        at: &FieldPath,
        per_key: u64,
        overridden: Option<&Kind>,
    ) -> Checked<Self> {
        let span = |field: &str, value: Option<Duration>, default: Span| {
            let value = value.map_or(default, |value| value.0);
            at.require(field, value >= Span::MILLISECOND, "must be at least 1ms").map(|()| value)
        };
        let usual = Self::default();
        let rate = own.release_rate.or(base.release_rate).or(Some(Number(Amount::whole(50))));
        let rate = positive(at, "release_rate", rate)?;
        let time_for = |requests: u64| Span(mul_div(Amount::whole(requests).0, Span::SECOND.0, rate.0));
        let inherited = if let Some(Kind::Upstream(base)) = overridden { Some(base) } else { None };
        Ok(Self {
            default_reset: span("default_reset", own.default_reset.or(base.default_reset), usual.default_reset)?,
            max_reset: span("max_reset", own.max_reset.or(base.max_reset), usual.max_reset)?,
            max_wait: wait(at, "max_wait", own.max_wait.or(base.max_wait), usual.max_wait)?,
            probe_timeout: span("probe_timeout", own.probe_timeout.or(base.probe_timeout), usual.probe_timeout)?,
            release_gap: time_for(1),
            release_time: time_for(per_key).min(Span::DAY),
            statuses: match (&own.statuses, overridden) {
                (None, Some(Kind::Upstream(base))) => base.statuses.clone(),
                (own, _) => statuses(at, own.as_ref())?,
            },
            budgets: budgets(at, "budgets", own.budgets.as_deref())?.or_else(|| inherited?.budgets.clone()),
            except_budgets: budgets(at, "except_budgets", own.except_budgets.as_deref())?
                .or_else(|| inherited?.except_budgets.clone()),
        })
    }
}

const FIXED: &str = "cannot be changed by an override";

fn positive(at: &FieldPath, field: &str, number: Option<Number>) -> Checked<Amount> {
    let amount = at.needed(field, number)?.0;
    at.require(field, amount > Amount::ZERO, "must be more than 0").map(|()| amount)
}

fn wait(at: &FieldPath, field: &str, value: Option<Duration>, default: Span) -> Checked<Span> {
    let value = value.map_or(default, |value| value.0);
    at.require(field, value <= Span::DAY, "must be 24h at most").map(|()| value)
}

/// Overrides that leave the list alone share it.
fn budgets(at: &FieldPath, field: &str, spec: Option<&[spec::Text]>) -> Checked<Option<Arc<[String]>>> {
    let Some(names) = spec else { return Ok(None) };
    at.require(field, (1..=64).contains(&names.len()), "must name from 1 to 64 budgets")?;
    at.require(field, names.iter().all(|name| is_name(&name.0)), NAME_RULE)?;
    Ok(Some(names.iter().map(|name| name.0.clone()).collect()))
}

/// Each comes once, so there are 500 at most.
pub(super) fn statuses(at: &FieldPath, spec: Option<&Vec<spec::Count>>) -> Checked<Vec<u16>> {
    let (mut statuses, mut seen) = (Vec::new(), [false; 500]);
    for count in spec.into_iter().flatten() {
        let status = u16::try_from(count.0).unwrap_or(0);
        let seen = status.checked_sub(100).and_then(|at| seen.get_mut(usize::from(at)));
        let seen = seen.ok_or_else(|| at.field("statuses").error("a status is from 100 to 599"))?;
        if !std::mem::replace(seen, true) {
            statuses.push(status);
        }
    }
    Ok(statuses)
}
