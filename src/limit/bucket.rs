//! A token bucket. The fleet's Lua script mirrors this arithmetic, and a test holds them together.

use super::Wear;
use crate::policy::{Bucket, Pace};
use crate::units::{Amount, Now, Span, Time, mul_div, mul_div_up};

/// An aligned bucket that is further ahead than this was charged by a wall clock that has since
/// been put right. It starts afresh, or its key would be refused until that date came.
const CLOCK_MENDED: Span = Span::secs(3_600);

/// What a key has spent, which means the same under any capacity or rate. The default is full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tokens {
    /// As of `at`. Past the capacity it is debt, or tokens that waiters have reserved.
    pub spent: Amount,
    /// Moves only by whole steps, so no remainder is lost, and never backwards. It is on the wall
    /// clock for an aligned bucket.
    pub at: Time,
    /// Changes each time the bucket is full. A charge from an earlier round has been refilled
    /// already, so refunding it would mint tokens.
    pub round: u32,
}

/// A bucket at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level {
    /// With every whole step up to that moment applied.
    pub tokens: Tokens,
    pub spent: Amount,
}

impl Tokens {
    pub fn level(self, bucket: &Bucket, now: Now) -> Level {
        self.level_inline(bucket, now)
    }

    #[inline(always)]
    pub fn level_inline(mut self, bucket: &Bucket, now: Now) -> Level {
        let is_aligned = bucket.pace == Pace::Aligned;
        if is_aligned && self.at - now.wall > bucket.step + CLOCK_MENDED {
            self = Self::default();
        }
        let (now, step) = (if is_aligned { now.wall } else { now.steady }.max(self.at), bucket.step.0.max(1));
        let on_grid = |time: Time| if is_aligned { Time(time.0 - time.0 % step) } else { time };
        let elapsed = (now - on_grid(self.at)).0;
        let (steps, rest) = (elapsed / step, elapsed % step);
        let stored = self.spent - Amount(mul_div(steps, bucket.gain.0, 1));
        let partial = if bucket.pace == Pace::Continuous { mul_div(rest, bucket.gain.0, step) } else { 0 };
        let spent = stored - Amount(partial);
        let tokens = match spent {
            Amount::ZERO => Self { spent, at: on_grid(now), round: now.0 as u32 },
            _ => Self { spent: stored, at: now - Span(rest), round: self.round },
        };
        Level { tokens, spent }
    }

    pub fn spent_at(self, bucket: &Bucket, now: Now) -> Amount {
        self.level(bucket, now).spent
    }

    pub fn ready_at(self, bucket: &Bucket, now: Now, cost: Amount) -> Time {
        self.level(bucket, now).ready_at(bucket, now, cost)
    }

    /// [`Level::take`], from the stored state and back to it.
    pub fn take(self, bucket: &Bucket, now: Now, cost: Amount) -> (Time, Option<Self>) {
        let (ready, after) = self.level(bucket, now).take(bucket, now, cost);
        (ready, after.map(|level| level.tokens))
    }

    /// Charges more than was estimated. That can run up a debt of one capacity at most.
    pub fn surcharge(self, bucket: &Bucket, now: Now, amount: Amount) -> Self {
        let Level { tokens, spent } = self.level(bucket, now);
        Self { spent: tokens.spent + amount.min(bucket.capacity + bucket.capacity - spent), ..tokens }
    }

    /// Gives back part of a charge that was made in `round`.
    pub fn refund(self, bucket: &Bucket, now: Now, amount: Amount, round: u32) -> Option<Self> {
        let Level { tokens, spent } = self.level(bucket, now);
        (spent > Amount::ZERO && tokens.round == round).then_some(Self { spent: tokens.spent - amount, ..tokens })
    }

    /// Whether a reservation made after the charge that left `charged` is still waiting. Its time
    /// was reckoned with that charge in place, so a refund would let a newcomer draw level with it.
    pub fn reserved_since(self, bucket: &Bucket, now: Now, charged: Self) -> bool {
        self.spent_at(bucket, now) > bucket.capacity.max(charged.spent_at(bucket, now))
    }

    pub fn wear(&self, slowest: &Bucket, now: Now) -> Wear {
        Wear::of(self.spent_at(slowest, now), slowest.capacity)
    }
}

impl Level {
    /// When nothing will be spent; `now` if that is so already.
    #[inline(always)]
    pub fn full_at(&self, bucket: &Bucket, now: Now) -> Time {
        if self.spent == Amount::ZERO { now.steady } else { self.refilled_to(bucket, now, Amount::ZERO) }
    }

    #[inline(never)]
    fn after_waiting(&self, bucket: &Bucket, now: Now, spent: Amount) -> Time {
        self.refilled_to(bucket, now, spent)
    }

    /// When no more than `spent` will be spent, if more is now.
    #[inline(always)]
    fn refilled_to(&self, bucket: &Bucket, now: Now, spent: Amount) -> Time {
        let (excess, gain, step) = ((self.tokens.spent - spent).0, bucket.gain.0, bucket.step.0);
        if bucket.pace == Pace::Continuous {
            return self.tokens.at + Span(mul_div_up(excess, step, gain));
        }
        let time = self.tokens.at + Span(mul_div(mul_div_up(excess, 1, gain), step, 1));
        if bucket.pace == Pace::Aligned { now.to_steady(time) } else { time }
    }

    /// When the tokens for `cost` will exist. Even a cost of zero needs a bucket that is not empty.
    #[inline(always)]
    pub fn ready_at(&self, bucket: &Bucket, now: Now, cost: Amount) -> Time {
        let most = bucket.capacity - cost.max(Amount::SMALLEST);
        if self.spent <= most { now.steady } else { self.after_waiting(bucket, now, most) }
    }

    /// Takes `cost`, or reserves it if it will exist within `max_wait`. Gives the time at which the
    /// tokens exist, with the new level if the request is admitted.
    #[inline(always)]
    pub fn take(&self, bucket: &Bucket, now: Now, cost: Amount) -> (Time, Option<Self>) {
        let ready = self.ready_at(bucket, now, cost);
        let tokens = Tokens { spent: self.tokens.spent + cost, ..self.tokens };
        let admitted = ready - now.steady <= bucket.max_wait && tokens.spent <= Amount::MAX_STORED;
        (ready, admitted.then_some(Self { tokens, spent: self.spent + cost }))
    }
}
