//! Carries limiters' errands to the fleet's client, and its answers back to them and to the requests that wait.

use super::state::Engine;
use super::ticket::{Progress, Ticket};
use crate::classify::Claim;
use crate::fleet::{Client, Health, Login, Report};
use crate::limiter::{Action, Charge, Job, Outcome, ask_for_each_lease_once};
use crate::policy::Policy;
use crate::units::{Now, StreamId, Time};

/// Something that came of a call, for the worker to act on.
pub enum News {
    /// The charges that a stream asked for, or `None` if the store did not decide them.
    Answered(StreamId, Option<Vec<Charge>>),
    /// Another proxy has closed this gate.
    GateClosed(Claim),
}

impl Engine {
    /// Joins the fleet that the policy names.
    pub fn join_fleet(&mut self, policy: &Policy, login: Login, now: Time) {
        let Some(settings) = &policy.fleet else { return };
        // Any limit can be reset from another proxy's status page.
        let listens = self.limits.iter().any(|it| it.limiter.listens() || (it.fleet && policy.status.is_some()));
        let tables = self.limits.iter().fold(self.room.tables(), |sum, entry| sum.wrapping_add(entry.table));
        let client = Client::new(&self.store, (&policy.namespace, settings), login, (tables, listens), now);
        self.context.fleet = Some(Box::new(client));
    }

    pub fn fleet_health(&mut self, now: Time) -> Option<&Health> {
        Some(self.context.fleet.as_mut()?.health(now))
    }

    /// The bytes of a call to the store, if one is due. It takes the place of any call that has timed
    /// out. To be called once in each tick.
    pub fn next_fleet_call(&mut self, now: Now, news: &mut Vec<News>) -> Option<Vec<u8>> {
        self.context.now = now;
        let failed = self.context.fleet.as_mut()?.give_up(now.steady);
        self.take_in(failed, news);
        let (mut jobs, poll) = self.context.fleet.as_mut()?.next_batch(now.steady)?;
        ask_for_each_lease_once(&mut jobs);
        let mut operations = Vec::new();
        jobs.retain_mut(|job| {
            let mut left = job.errands.len();
            job.errands.retain(|errand| {
                left -= 1;
                let mut action = self.ask(errand.claim.limit, |it, context| it.prepare(errand, context)).flatten();
                if let Some(Action::Take { joined, .. }) = &mut action {
                    *joined = left > 0;
                }
                operations.extend(action.map(|action| action.on(errand.table, errand.claim.key)));
                action.is_some()
            });
            !job.errands.is_empty()
        });
        self.context.fleet.as_mut()?.call(jobs, &operations, poll, now.steady)
    }

    /// `status` is `None` if the call failed.
    pub fn fleet_call_ended(&mut self, status: Option<u16>, body: &[u8], now: Now, news: &mut Vec<News>) {
        self.context.now = now;
        if let Some(report) = self.context.fleet.as_mut().map(|fleet| fleet.call_ended(status, body, now.steady)) {
            self.take_in(report, news);
        }
    }

    fn take_in(&mut self, Report { jobs, answer }: Report<Job>, news: &mut Vec<News>) {
        let Some(answer) = answer else {
            for job in jobs {
                news.extend(job.stream.map(|stream| News::Answered(stream, None)));
                if let Some(fleet) = self.context.fleet.as_mut().filter(|_| job.is_repeatable()) {
                    fleet.push(job, self.context.now.steady);
                }
            }
            return;
        };
        let mut rows = answer.results.iter();
        for Job { stream, errands } in jobs {
            let mut charges = Vec::new();
            for (errand, row) in errands.into_iter().zip(&mut rows) {
                let limit = errand.claim.limit;
                charges.extend(self.ask(limit, |it, context| it.answered(errand, row, answer.now, context)).flatten());
            }
            news.extend(stream.map(|stream| News::Answered(stream, Some(charges))));
        }
        for change in &answer.changes {
            let Some(limit) = self.limits.iter().position(|entry| entry.limiter.owns(change.table)) else { continue };
            if self.ask(limit, |limiter, context| limiter.heard(change, answer.now, context)) == Some(true) {
                news.push(News::GateClosed(Claim::of_key(limit, change.key)));
            }
        }
    }

    /// Hands a stream the answer that it waits for, and makes it due.
    pub fn deliver(&mut self, ticket: &mut Ticket, answer: Option<Vec<Charge>>) {
        ticket.progress = Progress::Unpaid;
        for charge in ticket.charges.iter_mut().filter(|charge| !charge.is_paid()) {
            let Some(answer) = &answer else {
                charge.fell_back = self.limits.get(charge.claim.limit).is_some_and(|entry| entry.fleet);
                continue;
            };
            if let Some(answered) = answer.iter().find(|it| it.claim.limit == charge.claim.limit) {
                charge.clone_from(answered);
                if charge.outcome == Outcome::Refused {
                    ticket.progress = Progress::Refused;
                }
            }
        }
        self.room.wake(&ticket.visitor);
    }

    /// Gives back what the store charged for a stream that has gone.
    pub fn forsake(&mut self, answer: Vec<Charge>) {
        answer.into_iter().for_each(|mut charge| self.give_back(&mut charge));
    }
}
