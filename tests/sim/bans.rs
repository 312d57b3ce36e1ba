//! Bans on one proxy.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tidegate::sim::{Random, Request, Response};
use tidegate::units::Span;

use crate::rig::{Rig, Seen, by_path, merged, only, slow_bucket};

/// One request every 10 s. Three refusals in a minute bring a ban of 15 minutes.
pub fn banning(more: Value) -> Value {
    let ban = json!({"after": 3, "within": "1m", "for": "15m"});
    merged(json!({"bucket": {"capacity": 1, "every": "10s"}, "ban": ban}), more)
}

fn waits<const N: usize>(rig: &mut Rig, target: &str) -> [Option<u64>; N] {
    [(); N].map(|()| rig.get(target).retry_after())
}

#[test]
fn enough_refusals_shut_one_key_out_and_knocking_does_not_extend_it() {
    let mut rig = Rig::new(&only(banning(json!({}))));
    assert_eq!(waits(&mut rig, "/"), [None, Some(10), Some(10), Some(900)]);
    assert_eq!(rig.passed("/other", 1), 1);
    for second in 1..900 {
        rig.run_to(second * 1_000);
        let knock = rig.get("/");
        assert_eq!((knock.status(), knock.retry_after(), knock.remaining()), (Some(429), Some(900 - second), 0));
        assert_eq!(knock.number("x-ratelimit-reset"), Some((rig.start + Span::secs(900)).seconds()));
    }
    rig.run_to(900_000);
    assert_eq!(rig.count("limit.a.banned"), 1);
    assert_eq!(waits(&mut rig, "/"), [None, Some(10), Some(10), Some(900)], "its count starts afresh");
}

#[test]
fn refusals_further_apart_than_the_window_bring_no_ban() {
    let mut rig = Rig::new(&only(banning(json!({}))));
    for round in 0..20 {
        rig.run_to(round * 32_000);
        assert_eq!(waits(&mut rig, "/"), [None, Some(10)]);
    }
}

#[test]
fn a_client_that_waits_as_told_is_admitted_whether_the_ban_or_the_limit_ends_last() {
    let limits = [
        json!({"bucket": {"capacity": 2, "every": "40s"}}),
        json!({"bucket": {"capacity": 2, "every": "1m", "align": "utc"}}),
        json!({"usage": {"limit": 2, "block_at": 2, "window": "40s"}}),
    ];
    for (seed, limit) in (0..30).zip(limits.iter().cycle()) {
        let random = Random::new(seed);
        let ban = json!({"after": 1 + random.below(3), "within": "1m", "for": format!("{}s", 1 + random.below(60))});
        let mut rig = Rig::new(&only(merged(limit.clone(), json!({"ban": ban}))));
        while rig.count("limit.a.banned") == 0 {
            rig.advance(Span::millis(random.below(3_000) as u64));
            rig.get("/");
        }
        let wait = rig.get("/").retry_after().unwrap();
        if seed % 2 == 0 {
            rig.advance(Span::secs(wait));
            assert_eq!(rig.get("/").status(), Some(200), "seed {seed}");
        } else {
            rig.advance(Span::secs(wait - 1));
            assert_eq!(rig.get("/").status(), Some(429), "seed {seed}");
        }
    }
}

#[test]
fn a_flood_of_keys_lifts_no_ban_and_bans_no_bystander() {
    let mut rig = Rig::new(&only(banning(json!({"max_keys": 8}))));
    rig.passed("/", 4);
    for key in 0..2_000 {
        rig.passed(&format!("/{key}"), 2 + 2 * (key / 1_000));
    }
    rig.run_to(100_000);
    assert_eq!(rig.get("/").retry_after(), Some(800));
    assert_eq!(rig.get("/bystander").status(), Some(200));
}

#[test]
fn a_ban_that_finds_no_room_is_not_announced() {
    let ban = json!({"after": 1, "within": "1m", "for": "15m"});
    let mut rig = Rig::new(&only(banning(json!({"max_keys": 2, "ban": ban}))));
    let told = Vec::from_iter((0..20).map(|key| {
        rig.advance(Span::secs(10));
        waits::<2>(&mut rig, &format!("/{key}"))[1] == Some(900)
    }));
    let announced = rig.count("limit.a.banned");
    let held = Vec::from_iter((0..20).map(|key| {
        rig.advance(Span::secs(10));
        rig.passed(&format!("/{key}"), 1) == 0
    }));
    assert_eq!((told, announced), (held, 4));
}

#[test]
fn a_banned_key_costs_other_limits_nothing_and_their_refusals_do_not_count() {
    let mut rig = Rig::new(&json!({"limits": {"a": by_path(banning(json!({}))), "all": slow_bucket(2)}}));
    assert_eq!(rig.passed("/", 4), 1);
    rig.run_to(20_000);
    assert_eq!([rig.passed("/", 9), rig.passed("/b", 1), rig.passed("/c", 9)], [0, 1, 0]);
    assert_eq!(rig.count("limit.a.banned"), 1);
}

#[test]
fn a_reset_lifts_a_ban_and_the_caller_can_see_both() {
    let status = json!({"token_sha256": hex::encode(Sha256::digest("token"))});
    let limits = json!({"a": banning(json!({"key": ["query:k"]}))});
    let mut rig = Rig::new(&json!({"limits": limits, "status": status, "usage_path": "/usage"}));
    let ask = |rig: &mut Rig, method, target: &str| {
        let id = rig.submit(&Request::new(method, target).header("authorization", "Bearer token"));
        serde_json::from_slice::<Value>(&rig.finish(id, &Response::new(500)).reply.unwrap().body).unwrap()
    };
    rig.passed("/?k=1", 4);
    rig.run_to(60_000);
    assert_eq!(ask(&mut rig, "GET", "/usage?k=1")["limits"]["a"]["remaining"], 0);
    assert_eq!(ask(&mut rig, "POST", "/.tidegate/reset?limit=a&query:k=1"), json!({"reset": true, "found": true}));
    assert_eq!(ask(&mut rig, "GET", "/usage?k=1")["limits"]["a"]["remaining"], 1);
    assert_eq!(waits(&mut rig, "/?k=1"), [None, Some(10), Some(10), Some(900)]);
}

#[test]
fn a_ban_in_shadow_is_only_counted() {
    let mut rig = Rig::new(&only(banning(json!({"mode": "shadow"}))));
    assert_eq!(waits(&mut rig, "/"), [None; 4]);
    rig.run_to(60_000);
    assert_eq!(rig.passed("/", 1), 1);
    assert_eq!(["banned", "shadow_refused", "refused"].map(|it| rig.count(&format!("limit.a.{it}"))), [1, 4, 0]);
}

#[test]
fn a_ban_outlives_an_update_and_its_workers_but_not_the_field() {
    let mut rig = Rig::new(&only(banning(json!({}))));
    rig.passed("/", 4);
    rig.update(&only(banning(json!({"ban": {"after": 9, "within": "1s", "for": "1s"}}))));
    (0..4).for_each(|worker| rig.kill(worker).unwrap());
    rig.run_to(100_000);
    assert_eq!(rig.get("/").retry_after(), Some(800));
    rig.update(&only(json!({"bucket": {"capacity": 1, "every": "10s"}})));
    assert_eq!(rig.passed("/", 1), 1);
}
