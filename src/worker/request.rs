//! A request's way from its headers to the upstream, or to a reply of ours.

use super::state::wants_state;
use super::{Flow, Host, Stream, Worker};
use crate::classify::attribute::Attribute;
use crate::classify::{Claim, Classifier, Headers, Rejection, Request};
use crate::engine::{Charge, Outcome, StreamId, Ticket, Verdict};
use crate::policy::{Kind, Limit, Policy};
use crate::report::{PolicyStat, mail_address};
use crate::units::Now;
use crate::wire::{self, Reply};

/// What a body of unknown length counts for in the waiting room.
const UNKNOWN_LENGTH: u64 = 1 << 20;

impl<H: Host> Worker<H> {
    #[inline(always)]
    pub fn on_request(&mut self, id: StreamId, headers: Headers<'_>, has_body: bool) -> Flow {
        let (host, policy, classifier) = (self.host.clone(), self.policy.clone(), self.classifier.clone());
        let request = Request::new(&policy, headers, &*host);
        classifier.classify_into(&request, &mut self.classified);
        let flow = self.handle(id, &policy, &classifier, &request, has_body);
        request.discard();
        flow
    }

    #[inline(always)]
    fn handle<'a>(
        &mut self,
        id: StreamId,
        policy: &'a Policy,
        classifier: &'a Classifier,
        request: &Request<'a>,
        has_body: bool,
    ) -> Flow {
        let is_ordinary = self.classified.rejection.is_none() && policy.status.is_none() && policy.usage_path.is_none();
        if !is_ordinary && self.answer_unjudged(policy, classifier, request) {
            self.unanswered = None;
            return Flow::Stop;
        }
        self.host.matched(&self.classified.rules);
        self.reporter.classified(&self.classified);
        // An upstream that echoes headers would otherwise let a client name its own cost.
        for name in self.trusted_headers.iter().filter(|name| request.header(name).is_some()) {
            self.host.remove_request_header(name);
        }
        let (rule, shadow_denied) = (self.classified.rules.last().copied(), self.classified.shadow_denied);
        let earlier = if self.unanswered.is_some() { self.redirected(request) } else { None };
        if self.classified.claims.is_empty() && earlier.is_none() {
            if wants_state(policy, !shadow_denied) {
                self.record_unjudged(None, rule, shadow_denied);
            }
            return Flow::Continue;
        }
        let now = self.clock.now(&*self.host);
        let mut stream = self.spares.take(rule, shadow_denied);
        self.engine.issue(&mut stream.ticket, id, &mut self.classified.claims, now);
        if earlier.is_some()
            || wants_state(policy, !shadow_denied)
            || !self.engine.admit_at_once(&*self.host, &mut stream.ticket, now)
        {
            return self.judge(stream, earlier, policy, request, has_body);
        }
        self.host.decided(&stream.ticket, Verdict::Go);
        let wakes_sooner = self.reporter.admitted(&stream.ticket);
        stream.sent = true;
        self.streams.insert(id, stream);
        if wakes_sooner || self.store.has_notes() {
            self.conclude();
        }
        Flow::Continue
    }

    /// Answers a request for one of our own paths, or one that is turned away unjudged. Says whether it did.
    #[inline(never)]
    fn answer_unjudged<'a>(&mut self, policy: &Policy, classifier: &'a Classifier, request: &Request<'a>) -> bool {
        let asks_standing = policy.usage_path.as_ref().is_some_and(|path| path.matches(request.path()));
        let reply = if let Some((status, route)) =
            policy.status.as_ref().and_then(|it| Some((it, it.route(request.path())?)))
        {
            let now = self.now();
            self.reporter.serve(status, route, request, &mut self.engine, now)
        } else if asks_standing && self.classified.rejection != Some(Rejection::Denied) {
            self.standing(policy, classifier, request)
        } else if let Some(rejection) = &self.classified.rejection {
            let rule = self.classified.rules.last().copied();
            self.host.matched(&self.classified.rules);
            self.reporter.classified(&self.classified);
            self.record_unjudged(Some(rejection), rule, false);
            wire::rejection(policy, rejection, rule, is_grpc(request))
        } else {
            return false;
        };
        self.host.reply(&reply);
        self.conclude();
        true
    }

    #[inline(never)]
    fn judge<'a>(
        &mut self,
        mut stream: Box<Stream>,
        earlier: Option<Box<Stream>>,
        policy: &'a Policy,
        request: &Request<'a>,
        has_body: bool,
    ) -> Flow {
        earlier.into_iter().for_each(|earlier| stream.ticket.inherit(earlier.ticket));
        stream.ticket.body_bytes = if has_body { body_bytes(request) } else { 0 };
        let now = stream.ticket.decided;
        let verdict = self.engine.advance(&mut stream.ticket, now);
        // Headers cannot be read later, so this is the time to keep what may be needed of them.
        stream.grpc = verdict != Verdict::Go && is_grpc(request);
        stream.contact = contact(policy, request, &stream.ticket, verdict);
        let flow = self.act(stream, verdict);
        self.conclude();
        flow
    }

    /// The stream that this request continues, if it is an internal redirect.
    #[cold]
    fn redirected(&mut self, request: &Request<'_>) -> Option<Box<Stream>> {
        self.unanswered.take().filter(|_| {
            request.header("x-envoy-original-url").is_some() && self.host.attribute(Attribute::Redirects).is_some()
        })
    }

    fn standing<'a>(&mut self, policy: &Policy, classifier: &'a Classifier, request: &Request<'a>) -> Reply {
        let now = self.now();
        let inspect = |claim: Claim| {
            let limit = policy.limits.get(claim.limit)?;
            Some((limit, self.engine.inspect(limit, claim, now)))
        };
        wire::standing_reply(&classifier.carried(request).into_iter().filter_map(inspect).collect::<Vec<_>>(), now)
    }

    /// Asks again about a stream that is waiting.
    pub(super) fn revisit(&mut self, id: StreamId, now: Now) {
        if self.streams.get_mut(id).is_none_or(|stream| stream.sent) {
            return;
        }
        let Some(mut stream) = self.streams.remove(id) else { return };
        // A failed selection leaves another stream in effect, which must not be touched.
        if !self.host.select(id) {
            return self.wind_up(stream);
        }
        let verdict = self.engine.advance(&mut stream.ticket, now);
        if self.act(stream, verdict) == Flow::Continue {
            self.host.resume();
        }
    }

    /// Carries a verdict out, and keeps the stream unless it is over.
    fn act(&mut self, mut stream: Box<Stream>, verdict: Verdict) -> Flow {
        self.update_gauges(&mut stream);
        if verdict == Verdict::Wait {
            self.host.held(&stream.ticket);
            self.reporter.held(&stream.ticket, stream.contact.as_deref());
        } else {
            self.host.decided(&stream.ticket, verdict);
            self.reporter.decided(&stream.ticket, verdict, stream.contact.as_deref());
            self.record_verdict(&stream, verdict);
        }
        if let Verdict::Refuse(_) = verdict {
            // The reply comes back through `on_response`, which will find no stream and add nothing.
            self.host.reply(&wire::refusal(&self.policy, &stream.ticket, stream.grpc));
            return Flow::Stop;
        }
        stream.sent = verdict == Verdict::Go;
        self.streams.insert(stream.ticket.id, stream);
        if verdict == Verdict::Go { Flow::Continue } else { Flow::Stop }
    }

    pub(super) fn update_gauges(&self, stream: &mut Stream) {
        let current = (stream.ticket.is_seated(), stream.ticket.charges.iter().any(|charge| charge.is_in_flight()));
        let (waiting, in_flight) = std::mem::replace(&mut stream.gauged, current);
        self.reporter.stats.add(PolicyStat::Waiting, i64::from(current.0) - i64::from(waiting));
        self.reporter.stats.add(PolicyStat::InFlight, i64::from(current.1) - i64::from(in_flight));
    }
}

fn is_grpc(request: &Request<'_>) -> bool {
    request.header("content-type").is_some_and(|value| value.starts_with(b"application/grpc"))
}

fn body_bytes(request: &Request<'_>) -> u64 {
    let length = request.header("content-length").and_then(|text| str::from_utf8(text).ok()?.parse().ok());
    length.unwrap_or(UNKNOWN_LENGTH)
}

/// The user's mail address, if the request may come to raise an alert.
fn contact<'a>(policy: &'a Policy, request: &Request<'a>, ticket: &Ticket, verdict: Verdict) -> Option<Box<str>> {
    let sources = &policy.alerts.as_ref()?.contact;
    let eventful = |(limit, charge): (&Limit, &Charge)| {
        charge.outcome >= Outcome::Delayed || matches!(limit.kind, Kind::Upstream(_))
    };
    if verdict == Verdict::Go && !wire::enforced(policy, ticket).any(eventful) {
        return None;
    }
    sources.iter().find_map(|source| mail_address(request.values(source, None).first()?))
}
