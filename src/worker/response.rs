//! A stream's way back: the upstream's signals, measured costs, our headers, and the end.

use super::state::wants_state;
use super::{Host, Stream, Worker};
use crate::classify::attribute::{self, Attribute};
use crate::classify::header;
use crate::engine::{Charge, StreamId};
use crate::policy::{Kind, Limit, Policy, Upstream};
use crate::report::PolicyStat;
use crate::units::{Amount, Now, Time};
use crate::wire::{self, HeaderMap, Measurement};

struct ResponseHeaders<'a, H>(&'a H);

impl<H: Host> HeaderMap for ResponseHeaders<'_, H> {
    #[inline(always)]
    fn get(&self, name: &str) -> Option<Vec<u8>> {
        self.0.response_header(name)
    }

    #[inline(always)]
    fn set(&mut self, name: &'static str, value: &[u8]) {
        self.0.set_response_header(name, Some(value));
    }

    fn remove(&mut self, name: &str) {
        self.0.set_response_header(name, None);
    }
}

fn status(text: Option<&[u8]>) -> Option<u16> {
    str::from_utf8(text?).ok()?.parse().ok()
}

/// What there is to learn from a response, least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reads {
    Nothing,
    CostHeaders,
    More,
}

impl Reads {
    pub fn of(limit: &Limit) -> Self {
        match &limit.kind {
            Kind::Upstream(_) => Self::More,
            Kind::Usage(usage) if usage.pressure.as_ref().is_some_and(|it| it.header.is_some()) => Self::More,
            _ if limit.cost.runs_to_the_end() || !limit.cost.statuses.is_empty() => Self::More,
            _ if limit.cost.header.is_some() => Self::CostHeaders,
            _ => Self::Nothing,
        }
    }
}

impl<H: Host> Worker<H> {
    #[inline(always)]
    pub fn on_response(&mut self, id: StreamId) {
        let Some(stream) = self.streams.get_mut(id) else {
            if !self.cost_headers.is_empty() {
                self.respond(id);
            }
            return;
        };
        let (host, settles) = (&*self.host, self.reads == Reads::CostHeaders);
        let logs_cost = settles && wants_state(&self.policy, !stream.shadow_denied);
        if self.reads == Reads::More || logs_cost || !stream.sent || !stream.ticket.is_plain() {
            return self.respond(id);
        }
        // With no cost to settle, the clock is not read: relative times are then as of the verdict, and err on the long side.
        let mut now = stream.ticket.decided;
        let mut has_loose_ends = false;
        if settles {
            now = self.clock.now(host);
            for charge in stream.ticket.charges.iter_mut().filter(|charge| charge.is_paid()) {
                if let Some(limit) = self.policy.limits.get(charge.claim.limit)
                    && let Some(cost) = header_cost(host, limit).map(|cost| cost.times(charge.claim.weight))
                    && self.engine.settle_at_once(host, limit, charge, cost, now).is_none()
                {
                    self.engine.settle(limit, charge, cost, now);
                    has_loose_ends = true;
                }
            }
        }
        stream.answered = true;
        wire::write_headers_in_line(&self.policy, &stream.ticket, now, &mut ResponseHeaders(host));
        for name in &self.cost_headers {
            host.set_response_header(name, None);
        }
        if has_loose_ends {
            self.conclude();
        }
    }

    #[inline(never)]
    fn respond(&mut self, id: StreamId) {
        match self.streams.remove(id) {
            Some(mut stream) if stream.sent => {
                self.read_response(&mut stream);
                self.streams.insert(id, stream);
            }
            // Envoy has answered a waiter itself, as it does on a timeout. It must not go upstream now.
            Some(stream) => self.wind_up(stream),
            None => {}
        }
        self.cost_headers.iter().for_each(|name| self.host.set_response_header(name, None));
        self.conclude();
    }

    fn read_response(&mut self, stream: &mut Stream) {
        let (policy, now) = (self.policy.clone(), self.now());
        stream.answered = true;
        let upstream_time = Some(now.steady - stream.ticket.decided.steady);
        let mut provisional = Vec::new();
        for (index, charge) in stream.ticket.charges.iter_mut().enumerate() {
            let Some(limit) = policy.limits.get(charge.claim.limit) else { continue };
            if let Kind::Upstream(upstream) = limit.numbers(charge.claim.variant) {
                self.read_signal(limit, upstream, charge, stream.contact.as_deref(), now);
            }
            self.read_pressure(limit, charge, now);
            if !(limit.cost.is_measured() && charge.is_paid()) {
                continue;
            }
            let mut measurement = Measurement { answered: true, upstream_time, ..Measurement::default() };
            measurement.header = header_cost(&*self.host, limit);
            if !limit.cost.statuses.is_empty() {
                measurement.status = status(self.host.response_header(":status").as_deref());
            }
            if limit.cost.runs_to_the_end() && !measurement.is_free(&limit.cost) {
                measurement.property = self.property(limit);
                provisional.extend(weighted(limit, charge, &measurement).map(|cost| (index, cost)));
                stream.measuring.push((index, measurement));
            } else if let Some(cost) = weighted(limit, charge, &measurement) {
                self.engine.settle(limit, charge, cost, now);
            }
        }
        // Headers and access logs are written before the end, so they show the cost so far.
        swap_costs(stream, &mut provisional);
        wire::write_headers(&policy, &stream.ticket, now, &mut ResponseHeaders(&*self.host));
        if self.reads != Reads::Nothing {
            self.record_cost(stream);
        }
        swap_costs(stream, &mut provisional);
    }

    #[inline(never)]
    fn read_signal(
        &mut self,
        limit: &Limit,
        upstream: &Upstream,
        charge: &mut Charge,
        contact: Option<&str>,
        now: Now,
    ) {
        let mut hold = None;
        self.host.read_response_headers(&mut |headers| {
            hold =
                status(header(headers, ":status")).and_then(|status| wire::hold(status, headers, upstream, now.wall));
        });
        // Replies that Envoy or another filter made say nothing of the upstream.
        let from_upstream = || self.host.attribute(Attribute::CodeDetails) == Some("via_upstream".into());
        if (hold.is_some() || charge.is_probe())
            && from_upstream()
            && let Some(reset) = self.engine.upstream_answered(limit, charge, hold, now)
        {
            self.reporter.gate_closed(limit, &charge.claim, reset, contact, now);
        }
    }

    fn read_pressure(&mut self, limit: &Limit, charge: &Charge, now: Now) {
        if let Kind::Usage(usage) = &limit.kind
            && let Some(pressure) = &usage.pressure
            && pressure.header.as_ref().is_some_and(|name| self.host.response_header(name).is_some())
        {
            self.engine.report_overload(charge, pressure.hold, now);
        }
    }

    fn property(&self, limit: &Limit) -> Option<Amount> {
        attribute::property(&*self.host, limit.cost.property.as_ref()?)?.amount()
    }

    /// Trailers can be read only now.
    pub fn on_trailers(&mut self, id: StreamId) {
        if let Some(mut stream) = self.streams.remove(id) {
            for (index, measurement) in &mut stream.measuring {
                let limit =
                    stream.ticket.charges.get(*index).and_then(|charge| self.policy.limits.get(charge.claim.limit));
                measurement.property = limit.and_then(|limit| self.property(limit)).or(measurement.property);
            }
            self.streams.insert(id, stream);
        }
    }

    /// Must be called for every stream, however it ended.
    #[inline(always)]
    pub fn on_done(&mut self, id: StreamId) {
        self.unanswered = None;
        let Some(stream) = self.streams.remove(id) else { return };
        let holds_something = |charge: &Charge| charge.is_in_flight() || charge.is_probe();
        if !stream.answered || !stream.measuring.is_empty() || stream.ticket.charges.iter().any(holds_something) {
            self.wind_up(stream);
            self.conclude();
        } else {
            self.spares.keep(stream);
        }
    }

    /// Settles and frees what a stream still holds.
    #[inline(never)]
    pub(super) fn wind_up(&mut self, mut stream: Box<Stream>) {
        let (policy, now) = (self.policy.clone(), self.now());
        if stream.sent {
            self.settle_at_end(&policy, &mut stream, now);
        } else {
            self.reporter.stats.add(PolicyStat::Abandoned, 1);
        }
        self.engine.finish(&mut stream.ticket, stream.sent, now);
        self.update_gauges(&mut stream);
        if !stream.sent && self.next_wake() == Time::NEVER {
            self.set_timer();
        } else if stream.sent && !stream.answered {
            self.unanswered = Some(stream);
        }
    }

    fn settle_at_end(&mut self, policy: &Policy, stream: &mut Stream, now: Now) {
        if !stream.answered {
            stream.measuring.extend((0..stream.ticket.charges.len()).map(|index| (index, Measurement::default())));
        }
        for (index, mut measurement) in std::mem::take(&mut stream.measuring) {
            let Some(charge) = stream.ticket.charges.get_mut(index).filter(|charge| charge.is_paid()) else { continue };
            let Some(limit) = policy.limits.get(charge.claim.limit) else { continue };
            measurement.upstream_time = Some(now.steady - stream.ticket.decided.steady);
            measurement.property = self.property(limit).or(measurement.property);
            if limit.cost.per_mib.is_some() {
                let size = |which| str::from_utf8(&self.host.attribute(which)?.text()?).ok()?.parse::<u64>().ok();
                measurement.bytes = [size(Attribute::RequestSize), size(Attribute::ResponseSize)]
                    .into_iter()
                    .flatten()
                    .reduce(u64::saturating_add);
            }
            if let Some(cost) = weighted(limit, charge, &measurement) {
                self.engine.settle(limit, charge, cost, now);
            }
        }
    }
}

#[inline(always)]
fn header_cost(host: &impl Host, limit: &Limit) -> Option<Amount> {
    let text = host.response_header(limit.cost.header.as_ref()?)?;
    let cost = Amount::parse(&text);
    host.discard(text);
    cost
}

fn weighted(limit: &Limit, charge: &Charge, measurement: &Measurement) -> Option<Amount> {
    measurement.total(&limit.cost).map(|cost| cost.times(charge.claim.weight))
}

fn swap_costs(stream: &mut Stream, costs: &mut [(usize, Amount)]) {
    for (index, cost) in costs {
        stream.ticket.charges.get_mut(*index).into_iter().for_each(|charge| std::mem::swap(&mut charge.cost, cost));
    }
}
