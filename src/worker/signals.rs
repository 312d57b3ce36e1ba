//! What a response says of the upstream itself: that it throttles us, or is overloaded.

use super::base::Worker;
use super::ports::{Runtime, Stream};
use crate::classify::attribute::Attribute;
use crate::classify::{Attributes, header};
use crate::engine::{Charge, Stake};
use crate::policy::{Limit, Upstream};
use crate::units::Now;
use crate::wire;

impl<R: Runtime> Worker<R> {
    #[inline(always)]
    pub(super) fn read_signals(
        &mut self,
        stream: &R::Stream,
        limit: &Limit,
        charge: &mut Charge,
        contact: Option<&str>,
        now: Now,
    ) {
        if let Some(upstream) = limit.numbers(charge.claim.variant).upstream() {
            self.read_throttle(stream, (limit, upstream), charge, contact, now);
        } else if let Some(pressure) = limit.kind.pressure()
            && pressure.header.as_ref().is_some_and(|name| stream.response_header(name).is_some())
        {
            self.engine.signal(charge, Some(pressure.hold), now);
        }
    }

    #[inline(never)]
    fn read_throttle(
        &mut self,
        stream: &R::Stream,
        (limit, upstream): (&Limit, &Upstream),
        charge: &mut Charge,
        contact: Option<&str>,
        now: Now,
    ) {
        let mut hold = None;
        stream.read_response_headers(&mut |headers| {
            hold =
                status(header(headers, ":status")).and_then(|status| wire::hold(status, headers, upstream, now.wall));
        });
        // Replies that Envoy or another filter made say nothing of the upstream.
        let from_upstream = || stream.attribute(Attribute::CodeDetails) == Some("via_upstream".into());
        if (hold.is_some() || charge.stake == Stake::Probe)
            && from_upstream()
            && let Some(reset) = self.engine.signal(charge, hold, now)
        {
            self.reporter.gate_closed(limit, &charge.claim, reset, contact, now);
        }
    }
}

pub(super) fn status(text: Option<&[u8]>) -> Option<u16> {
    str::from_utf8(text?).ok()?.parse().ok()
}
