//! The status page, its JSON and its reset button.

use serde_json::{Map, Value, json};

use super::access;
use super::events::{Inquiry, Problem};
use super::recent::Sighting;
use super::reporter::Reporter;
use super::stats::{EventStat, LimitStat, PolicyStat};
use crate::classify::Request;
use crate::engine::Engine;
use crate::events::{Answer, Order, Queue, Seal};
use crate::limit::Phase;
use crate::policy::{Limit, Status};
use crate::units::{Fingerprint, Now, Span, StreamId};
use crate::wire::{Reply, timestamp};

const DETAILS: &str = "tidegate_status";
/// One document, so that it needs no other request and no other login.
const PAGE: &str = concat!(
    include_str!("page/head.html"),
    "<style>\n",
    include_str!("page/style.css"),
    "</style>\n",
    include_str!("page/body.html"),
    "<script>\n",
    include_str!("page/tables.js"),
    include_str!("page/calls.js"),
    include_str!("page/events.js"),
    include_str!("page/status.js"),
    "</script>\n</html>\n",
);
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// What a request for the status page comes to.
pub enum Served {
    /// With an order to pass on to the store for events, if there is one.
    Now(Reply, Option<Order>),
    /// [`Reporter::answer_inquiry`] makes the reply, when the store has answered.
    Later(Order, Inquiry),
}

/// An operator's reset reaches other proxies within this long, and only then may they deliver.
const RESET_SPREADS: Span = Span::millis(500);

fn page(reply: Reply) -> Reply {
    reply
        .with("cache-control", "no-store")
        .with("x-content-type-options", "nosniff")
        .with("content-security-policy", CONTENT_POLICY)
}

fn problem((status, message): Problem) -> Reply {
    Reply::problem(status, DETAILS, message)
}

impl Reporter {
    /// Answers a request for `route`, which is what follows the status path.
    #[cold]
    #[inline(never)]
    pub fn serve(
        &mut self,
        status: &Status,
        route: &[u8],
        (stream, request): (StreamId, &Request<'_>),
        engine: &mut Engine,
        now: Now,
    ) -> Served {
        let reply = match (route, request.header(":method").unwrap_or_default()) {
            _ if !access::has_token(request, &status.token_sha256) => {
                problem((401, "A token is required.")).with("www-authenticate", "Basic realm=\"status\"")
            }
            (b"", b"GET" | b"HEAD") => Reply::new(200, DETAILS, "text/html; charset=utf-8", PAGE.into()),
            _ if access::is_cross_site(request) => problem((403, "Requests from other sites are not allowed.")),
            (b"status.json", b"GET" | b"HEAD") => Reply::json(200, DETAILS, &self.status(engine, now)),
            (b"reset", b"POST") => match self.reset(request, engine, now) {
                Ok(wake) => return Served::Now(page(Reply::json(200, DETAILS, &json!({"reset": true}))), wake),
                Err(cause) => problem(cause),
            },
            (b"events", b"GET" | b"HEAD") | (b"events/retry" | b"events/drop", b"POST") => {
                match self.inquire(stream, route, request) {
                    Ok((order, inquiry)) => return Served::Later(order, inquiry),
                    Err(cause) => problem(cause),
                }
            }
            (b"reset" | b"events/retry" | b"events/drop", _) => problem((405, "Use POST.")).with("allow", "POST"),
            (b"" | b"status.json" | b"events", _) => problem((405, "Use GET.")).with("allow", "GET, HEAD"),
            _ => problem((404, "There is no such page.")),
        };
        Served::Now(page(reply), None)
    }

    pub fn answer_inquiry(&self, inquiry: Inquiry, answer: Answer, seal: Option<&Seal>, now: Now) -> Reply {
        page(self.event_list(inquiry, answer, seal, now).map_or_else(problem, |body| Reply::json(200, DETAILS, &body)))
    }

    /// Gives the order that wakes the key's events, if its limit keeps any.
    fn reset(&self, request: &Request<'_>, engine: &mut Engine, now: Now) -> Result<Option<Order>, Problem> {
        let parameter = |name| String::from_utf8(request.query(name).first()?.to_vec()).ok();
        let (index, limit) = parameter("limit")
            .and_then(|name| self.policy.limit_named(&name))
            .ok_or((404, "There is no such `limit`."))?;
        let id = parameter("id")
            .filter(|id| id.len() == 16)
            .and_then(|id| u64::from_str_radix(&id, 16).ok())
            .filter(|id| *id != 0);
        let key = Fingerprint(id.ok_or((400, "`id` must be the 16 hex digits that status.json gives."))?);
        if !engine.reset(index, key, now) {
            return Err((409, "This key cannot be reset."));
        }
        log::warn!(
            "tidegate: reset from the status page: namespace={} limit={} key={}",
            self.policy.namespace,
            limit.name,
            key.short()
        );
        Ok(limit.defer.as_ref().map(|_| Order::wake(&Queue { limit: limit.name.clone(), key }, RESET_SPREADS)))
    }

    fn status(&mut self, engine: &mut Engine, now: Now) -> Value {
        self.tally.flush(&self.stats);
        self.limited.merge();
        let (waiting, waiting_bytes) = engine.waiting(now.steady);
        let mut totals = Map::new();
        for stat in PolicyStat::ALL {
            totals.insert(stat.name().into(), self.stats.total(*stat).into());
        }
        let limits: Value =
            self.policy.limits.iter().enumerate().map(|(index, limit)| self.limit(index, limit)).collect();
        let recent: Value = self.limited.list().iter().filter_map(|seen| self.recent(seen, now)).collect();
        let gates: Value = self.gates.list().iter().filter_map(|seen| self.gate(seen, engine, now)).collect();
        let fleet = self.policy.fleet.as_ref().zip(engine.fleet_health(now.steady)).map(|(fleet, health)| {
            let (state, error) = if health.is_down() { ("down", Some(&health.error)) } else { ("up", None) };
            json!({"state": state, "error": error, "on_failure": fleet.on_failure.word()})
        });
        json!({
            "namespace": self.policy.namespace,
            "fleet": fleet,
            "now": timestamp(now.wall),
            "waiting": {"requests": waiting, "bytes": waiting_bytes, "max_requests": self.policy.waiting.requests},
            "totals": Value::Object(totals),
            "limits": limits,
            "recent": recent,
            "gates": gates,
        })
    }

    fn limit(&self, index: usize, limit: &Limit) -> Value {
        let mut fields = Map::new();
        let mode = if limit.shadow { "shadow" } else { "enforce" };
        for (name, text) in
            [("name", limit.name.as_str()), ("label", &limit.label), ("kind", limit.kind.name()), ("mode", mode)]
        {
            fields.insert(name.into(), text.into());
        }
        for stat in LimitStat::ALL {
            fields.insert(stat.name().into(), self.stats.limit_total(index, *stat).into());
        }
        for stat in EventStat::ALL.iter().filter(|_| limit.defer.is_some()) {
            fields.insert(stat.name().into(), self.stats.event_total(&limit.name, *stat).into());
        }
        fields.into()
    }

    /// The sighting's limit, if this policy still has it, and how its key may be shown today.
    fn locate(&self, seen: &Sighting) -> Option<(usize, &Limit, String)> {
        let index = self.tables.iter().position(|table| *table == seen.table)?;
        let limit = self.policy.limits.get(index)?;
        Some((index, limit, if limit.show_key { seen.text.clone() } else { seen.key.short() }))
    }

    fn recent(&self, seen: &Sighting, now: Now) -> Option<Value> {
        let (_, limit, key) = self.locate(seen)?;
        Some(json!({
            "limit": limit.name,
            "key": key,
            "id": format!("{:016x}", seen.key.0),
            "outcome": seen.what.name(),
            "count": seen.count,
            "last_at": timestamp(now.to_wall(seen.last)),
        }))
    }

    fn gate(&self, seen: &Sighting, engine: &Engine, now: Now) -> Option<Value> {
        let (index, limit, key) = self.locate(seen)?;
        let (phase, reset, waiting) = engine.queue(index, seen.key, now.steady)?;
        let state = match phase {
            Phase::Closed => "closed",
            Phase::Probing => "probing",
            Phase::Releasing => "releasing",
            Phase::Unprobed | Phase::Open => "open",
        };
        Some(json!({
            "limit": limit.name,
            "label": limit.label,
            "key": key,
            "id": format!("{:016x}", seen.key.0),
            "active": reset > now.steady,
            "state": state,
            "reset_at": timestamp(now.to_wall(reset.max(seen.last))),
            "deferred": waiting,
            "closings": seen.count,
        }))
    }
}
