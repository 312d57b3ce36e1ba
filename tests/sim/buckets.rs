//! Token buckets: refills, two levels, shadow mode and config updates.

use serde_json::{Value, json};
use tidegate::sim::{Request, Response};
use tidegate::units::Span;

use crate::rig::{Rig, Seen, by_path, merged, only, slow_bucket};

fn two_levels(subscription: Value) -> Value {
    json!({"limits": {"vm": by_path(slow_bucket(12)), "subscription": subscription}})
}

#[test]
fn a_stepped_bucket_follows_the_six_minute_table() {
    let bucket = json!({"bucket": {"capacity": 12, "refill": 4, "every": "1m", "stepped": true}});
    let mut rig = Rig::new(&json!({"limits": {"a": bucket}, "usage_path": "/left"}));
    let tokens = |rig: &mut Rig| {
        let standing: Value = serde_json::from_slice(&rig.get("/left").reply.unwrap().body).unwrap();
        standing["limits"]["a"]["remaining"].as_u64().unwrap() as usize
    };
    let (mut at_start, mut refused, mut at_end) = (vec![], vec![], vec![]);
    for (minute, requests) in (0..).zip([0, 8, 0, 13, 5, 0]) {
        rig.run_to(minute * 60_000);
        at_start.push(tokens(&mut rig));
        refused.push(requests - rig.passed("/", requests));
        rig.run_to(minute * 60_000 + 59_999);
        at_end.push(tokens(&mut rig));
    }
    assert_eq!(at_start, [12, 12, 8, 12, 4, 4]);
    assert_eq!(refused, [0, 0, 0, 1, 1, 0]);
    assert_eq!(at_end, [12, 4, 8, 0, 0, 4]);
}

#[test]
fn a_daily_quota_comes_back_at_midnight_utc() {
    let mut rig = Rig::new(&only(json!({"bucket": {"capacity": 3, "every": "1d", "align": "utc"}})));
    rig.advance(Span::secs(23 * 3_600));
    assert_eq!(rig.passed("/", 5), 3);
    assert_eq!(rig.get("/").retry_after(), Some(3_600));
    rig.run_to(86_399_999);
    assert_eq!(rig.passed("/", 1), 0);
    rig.run_to(86_400_000);
    assert_eq!(rig.passed("/", 5), 3);
}

#[test]
fn a_refill_keeps_its_remainder_through_a_day_of_requests() {
    let mut rig = Rig::new(&only(json!({"bucket": {"capacity": 2, "refill": 7, "every": "11m"}})));
    let passed: usize = (0..=86_400 / 5).map(|turn| (rig.run_to(turn * 5_000), rig.passed("/", 1)).1).sum();
    assert_eq!(passed, 2 + 24 * 60 * 7 / 11);
}

#[test]
fn the_largest_and_the_smallest_amounts_are_counted_exactly() {
    let largest = json!({"bucket": {"capacity": 1e10, "refill": 0.00001, "every": "366d"}, "cost": 2.5e9});
    let smallest = json!({"bucket": {"capacity": 0.00004, "refill": 1e10, "every": "1ms"}, "cost": 0.00001});
    for limit in [largest, smallest] {
        assert_eq!(Rig::new(&only(limit)).passed("/", 9), 4);
    }
}

#[test]
fn a_refused_request_costs_the_other_limit_nothing() {
    let mut rig = Rig::new(&two_levels(slow_bucket(20)));
    assert_eq!((rig.passed("/a", 100), rig.passed("/b", 12)), (12, 8));
    rig.update(&two_levels(slow_bucket(99)));
    assert_eq!(rig.passed("/b", 12), 4);
}

#[test]
fn two_hundred_vms_get_exactly_their_subscriptions_share() {
    let mut rig = Rig::new(&two_levels(slow_bucket(1_500)));
    assert_eq!((0..200).map(|vm| rig.passed(&format!("/{vm}"), 12)).sum::<usize>(), 1_500);
    // A busy worker counts its admissions in batches.
    rig.advance(Span::millis(50));
    assert_eq!(
        ["vm.admitted", "vm.refused", "subscription.refused"].map(|it| rig.count(&format!("limit.{it}"))),
        [1_500, 0, 900]
    );
}

#[test]
fn a_drained_key_is_refused_without_a_write_or_a_timer() {
    let usage = json!({"usage": {"limit": 12, "block_at": 12, "window": "1h"}});
    for policy in [two_levels(slow_bucket(20)), only(usage)] {
        let (mut rig, memory) = Rig::with_memory(&policy);
        assert_eq!(rig.passed("/", 12), 12);
        let writes = memory.writes();
        assert_eq!((0..100).map(|_| (rig.advance(Span::SECOND), rig.passed("/", 1)).1).sum::<usize>(), 0);
        assert_eq!((memory.writes(), rig.next_timer()), (writes, None));
    }
}

#[test]
fn a_shadow_limit_counts_what_the_others_admit_and_does_nothing() {
    let shadow = json!({"mode": "shadow", "bucket": {"capacity": 2, "every": "2m", "max_wait": "3m"}});
    let mut rig = Rig::new(&two_levels(shadow));
    let exchanges = Vec::from_iter((0..20).map(|_| rig.get("/")));
    assert_eq!(exchanges.iter().filter(|it| it.delay() == Some(Span::ZERO)).count(), 12);
    assert!(exchanges.iter().all(|it| it.headers.text("x-ratelimit-resource") == Some("vm")));
    assert_eq!((exchanges[11].retry_after(), exchanges[11].state.text("outcome")), (None, Some("shadow_refused")));
    let counts =
        ["admitted", "shadow_delayed", "shadow_refused"].map(|it| rig.count(&format!("limit.subscription.{it}")));
    assert_eq!(counts, [2, 3, 7]);
}

#[test]
fn raising_a_limit_by_an_update_lets_exactly_the_difference_through() {
    let hourly = |capacity: u32| only(json!({"bucket": {"capacity": capacity, "every": "1h"}}));
    let mut rig = Rig::new(&hourly(10));
    assert_eq!(rig.passed("/", 50), 10);
    rig.update(&hourly(20));
    assert_eq!(rig.passed("/", 50), 10);
    rig.update(&hourly(5));
    assert_eq!(rig.passed("/", 50), 0);
}

#[test]
fn state_survives_new_limits_and_reordered_rules_but_not_a_new_key() {
    let (first, second) =
        (json!({"match": [{"path": "/x"}], "limits": []}), json!({"limits": ["m"], "continue": true}));
    let mut rig = Rig::new(&json!({"limits": {"m": slow_bucket(1)}, "rules": [first, second]}));
    assert_eq!(rig.passed("/", 2), 1);
    rig.update(
        &json!({"limits": {"a": slow_bucket(9), "m": slow_bucket(1)}, "rules": [second, first, {"limits": ["a"]}]}),
    );
    assert_eq!(rig.passed("/", 2), 0);
    rig.update(&json!({"limits": {"m": by_path(slow_bucket(1))}}));
    assert_eq!(rig.passed("/", 2), 1);
}

#[test]
fn an_override_draws_on_the_same_state() {
    let overrides = json!([{"match": [{"query:plan": "gold"}], "bucket": {"capacity": 5}}]);
    let mut rig = Rig::new(&only(merged(slow_bucket(2), json!({"overrides": overrides}))));
    assert_eq!((rig.passed("/", 9), rig.passed("/?plan=gold", 9), rig.passed("/", 9)), (2, 3, 0));
}

#[test]
fn an_internal_redirect_takes_one_token_and_a_client_cannot_pass_for_one() {
    let claimed = Request::new("GET", "/").header("x-envoy-original-url", "http://a.test/");
    let real = claimed.clone().property("filter_state.num_internal_redirects", "1");
    for (second, left) in [(real, 3), (claimed, 2)] {
        let mut rig = Rig::new(&only(slow_bucket(5)));
        let first = rig.send(0, &Request::new("GET", "/"));
        rig.hang_up(&[first]);
        rig.send(0, &second);
        assert_eq!(rig.get("/").remaining(), left);
    }
}

#[test]
fn a_reset_in_seconds_counts_from_the_response_whatever_else_the_policy_does() {
    let limit = json!({"bucket": {"capacity": 1, "every": "1m"}});
    let gated = json!({"limits": {"a": limit, "gate": {"upstream": {}}}});
    for more in [json!({}), json!({"filter_state": "all"}), gated] {
        let mut rig = Rig::new(&merged(json!({"dialects": ["envoy"], "limits": {"a": limit}}), more));
        let id = rig.open("/");
        rig.advance(Span::secs(20));
        assert_eq!(rig.finish(id, &Response::new(200)).number("x-ratelimit-reset"), Some(40));
    }
}
