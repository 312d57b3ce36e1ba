//! Ticks, and calls to Alertmanager and Redis. Calls start only from a tick. A stream's end would orphan a
//! call, and during a reply from Redis, Envoy would give it the connection that Redis has just closed.

use super::base::Worker;
use super::ports::{Call, Runtime};
use crate::engine::News;
use crate::units::{Now, Span};

const ALERT_TIMEOUT: Span = Span::secs(5);
/// The engine times a call to Redis out. Envoy only has to close its connection, this much later.
const REDIS_GRACE: Span = Span::secs(2);
/// Envoy nests the streams that one callback resumes, and a few thousand overflow its stack.
/// A small batch also lets other clients be served in between.
const RELEASE_BATCH: usize = 64;

impl<R: Runtime> Worker<R> {
    pub fn on_tick(&mut self) {
        let now = self.now();
        self.engine.maintain(now);
        self.send_alerts(now);
        self.call_redis(now);
        self.release_due(now);
        self.set_timer();
        self.conclude();
    }

    fn release_due(&mut self, now: Now) {
        for _ in 0..RELEASE_BATCH {
            let Some(id) = self.engine.pop_due(now.steady) else { break };
            self.revisit(id, now);
        }
    }

    /// `status` is `None` if the call failed.
    pub fn on_call_reply(&mut self, token: u32, status: Option<u16>, body: &[u8]) {
        let now = self.now();
        if self.alert_call.take_if(|own| *own == token).is_some() {
            self.reporter.alert_call_ended(status.is_some_and(|status| (200..300).contains(&status)), now.steady);
        } else if self.fleet_call.take_if(|own| *own == token).is_some() {
            let mut news = Vec::new();
            self.engine.fleet_call_ended(status, body, now, &mut news);
            self.spread(news, now);
            self.release_due(now);
        }
        self.conclude();
    }

    fn send_alerts(&mut self, now: Now) {
        let Some((body, alerts)) = self.reporter.flush(now).zip(self.policy.alerts.as_ref()) else { return };
        let (cluster, path, content_type) = (&alerts.cluster, "/api/v2/alerts", "application/json");
        self.alert_call = self.runtime.call(Call { cluster, path, content_type, body: &body, timeout: ALERT_TIMEOUT });
        if self.alert_call.is_none() {
            self.reporter.alert_call_ended(false, now.steady);
        }
    }

    fn call_redis(&mut self, now: Now) {
        let mut news = Vec::new();
        if let Some((body, fleet)) = self.engine.next_fleet_call(now, &mut news).zip(self.policy.fleet.as_ref()) {
            // The cluster's TCP upstream sends the body alone, as raw bytes.
            let (cluster, content_type) = (&fleet.cluster, "application/octet-stream");
            self.fleet_call = self.runtime.call(Call {
                cluster,
                path: "/",
                content_type,
                body: &body,
                timeout: fleet.timeout + REDIS_GRACE,
            });
            if self.fleet_call.is_none() {
                self.engine.fleet_call_ended(None, &[], now, &mut news);
            }
        }
        self.spread(news, now);
    }

    fn spread(&mut self, news: Vec<News>, now: Now) {
        for news in news {
            match news {
                News::GateClosed(claim) => self.reporter.list_gate(&claim, now.steady),
                News::Answered(id, answer) => match self.lives.get_mut(id) {
                    Some(life) => self.engine.deliver(&mut life.ticket, answer),
                    None => self.engine.forsake(answer.unwrap_or_default()),
                },
            }
        }
    }
}
