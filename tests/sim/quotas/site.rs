//! One proxy or a fleet of three, which take requests in turn, so that one test holds for both.

use serde_json::{Value, json};
use tidegate::sim::{Exchange, Request, Response};
use tidegate::units::{Span, Time};

use crate::fleet::rig::{Fleet, PROXIES, shared, with_status};
use crate::rig::{Rig, load, merged, only};

pub enum Site {
    Alone(Rig),
    Fleet(Box<Fleet>, usize),
}

/// A number that is read from the query.
pub fn read(name: &str, default: u64, max: u64) -> Value {
    json!({"from": format!("query:{name}"), "default": default, "max": max})
}

/// A monthly quota from `quota` in the query, and a cycle from `start`.
pub fn monthly() -> Value {
    let bucket = json!({"capacity": read("quota", 3, 100_000), "every": "1mo", "align": {"from": "query:start"}});
    json!({"bucket": bucket, "cost": {"header": "x-cost"}, "show_key": true})
}

/// A policy with a status page and a `usage_path`, whose one limit is called `a` and is keyed by `org` in the query.
pub fn policy(limit: &Value) -> Value {
    let limit = merged(json!({"key": ["query:org"]}), limit.clone());
    with_status(merged(only(limit), json!({"usage_path": "/usage"})))
}

pub fn fleet_of(policy: &Value, settings: Value, seed: u64) -> Site {
    Site::Fleet(Fleet::new(load(&shared(policy.clone(), settings)), seed).into(), 0)
}

pub fn sites(limit: &Value) -> impl Iterator<Item = Site> + use<> {
    let policy = policy(limit);
    (0..3).map(move |seed| if seed == 0 { Site::Alone(Rig::new(&policy)) } else { fleet_of(&policy, json!({}), seed) })
}

impl Site {
    pub fn fleet(&mut self) -> &mut Fleet {
        let Self::Fleet(fleet, _) = self else { panic!("no fleet") };
        fleet
    }

    pub fn now(&self) -> Time {
        match self {
            Self::Alone(rig) => rig.now(),
            Self::Fleet(fleet, _) => fleet.now,
        }
    }

    pub fn run(&mut self, millis: u64) {
        match self {
            Self::Alone(rig) => rig.advance(Span::millis(millis)),
            Self::Fleet(fleet, _) => fleet.run(millis),
        }
    }

    /// Lets all that is under way end, and goes on to an RFC 3339 time. The store's clock is up to 100 s ahead.
    pub fn skip_to(&mut self, time: &str) {
        self.run(1_500);
        let time = Time(time.parse::<jiff::Timestamp>().unwrap().as_microsecond().cast_unsigned());
        match self {
            Self::Alone(rig) => rig.set_clock(time),
            Self::Fleet(fleet, _) => fleet.set_clock(time),
        }
    }

    pub fn send(&mut self, request: &Request, response: &Response) -> Exchange {
        match self {
            Self::Alone(rig) => {
                let id = rig.submit(request);
                rig.finish(id, response)
            }
            Self::Fleet(fleet, turn) => {
                *turn += 1;
                let stream = fleet.submit(*turn % 3, request);
                fleet.finish(stream, response)
            }
        }
    }

    pub fn get(&mut self, query: &str) -> Exchange {
        self.send(&Request::new("GET", format!("/?{query}")), &Response::new(200))
    }

    /// One request that the upstream says has this cost.
    pub fn spend(&mut self, query: &str, cost: u64) {
        let exchange = self.send(&Request::new("GET", format!("/?{query}")), &crate::rig::costing(cost));
        assert_eq!(exchange.status(), Some(200), "{query}");
    }

    pub fn passed(&mut self, query: &str, count: usize) -> usize {
        (0..count).filter(|_| self.get(query).sent.is_some()).count()
    }

    /// The status and the JSON of a reply that the filter makes itself.
    pub fn reply(&mut self, method: &str, target: &str) -> (u16, Value) {
        let request = Request::new(method, target).header("authorization", "Bearer token").address("192.0.2.9");
        let reply = self.send(&request, &Response::new(500)).reply.unwrap();
        (reply.status, serde_json::from_slice(&reply.body).unwrap())
    }

    pub fn operate(&mut self, method: &str, route: &str, query: &str) -> Value {
        let (status, body) = self.reply(method, &format!("/.tidegate/{route}?limit=a&{query}"));
        assert_eq!(status, 200, "{body}");
        body
    }

    pub fn key(&mut self, query: &str) -> Value {
        self.operate("GET", "key", query)
    }

    /// Each key of the top list, with its use.
    pub fn top(&mut self) -> Vec<(String, u64)> {
        let entry = |it: &Value| (it["key"].as_str().unwrap().into(), it["used"].as_f64().unwrap().round() as u64);
        self.operate("GET", "top", "")["keys"].as_array().unwrap().iter().map(entry).collect()
    }

    /// A stat of the limit, over all proxies.
    pub fn count(&mut self, stat: &str) -> u64 {
        self.run(1_100);
        let name = format!("limit.a.{stat}");
        match self {
            Self::Alone(rig) => rig.count(&name),
            Self::Fleet(fleet, _) => PROXIES.iter().map(|proxy| fleet.count(*proxy, &name)).sum(),
        }
    }
}

/// These fields of a JSON object.
pub fn fields<const N: usize>(object: &Value, names: [&str; N]) -> Value {
    names.iter().map(|name| object[name].clone()).collect()
}

pub fn unix(time: &str) -> i64 {
    time.parse::<jiff::Timestamp>().unwrap().as_second()
}
