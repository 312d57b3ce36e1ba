//! Bans and `enforce_percent` across a fleet.

use serde_json::{Value, json};

use super::rig::{Fate, Fleet, PROXIES, fleets, one, shared, with_status};
use crate::bans::banning;
use crate::rig::{Seen, merged, only, slow_bucket};

fn waits(fleet: &mut Fleet) -> [u64; 3] {
    PROXIES.map(|proxy| fleet.get(proxy, "/").retry_after().unwrap_or(0))
}

#[track_caller]
fn assert_banned_for(fleet: &mut Fleet, seconds: u64) {
    let waits = waits(fleet);
    assert!(waits.iter().all(|wait| wait.abs_diff(seconds) <= 1), "{waits:?}, not {seconds}");
}

fn limits() -> [Value; 2] {
    let ban = &banning(json!({}))["ban"];
    [banning(json!({})), json!({"usage": {"limit": 1, "block_at": 1, "window": "10s"}, "ban": ban})]
}

#[test]
fn refusals_add_up_over_proxies_and_the_ban_holds_on_all_until_it_ends() {
    for mut fleet in limits().iter().flat_map(|limit| fleets(&one(limit.clone())).take(2)) {
        fleet.get(0, "/");
        for proxy in PROXIES {
            fleet.run(1_000);
            assert!(fleet.get(proxy, "/").retry_after().is_some_and(|wait| wait <= 10));
        }
        for left in (1..=9).rev() {
            fleet.run(if left == 9 { 90_000 } else { 100_000 });
            assert_banned_for(&mut fleet, left * 100 - 90);
        }
        fleet.run(11_000);
        assert_eq!([fleet.passed(1, "/", 1), fleet.passed(2, "/other", 1)], [1, 1]);
        assert_eq!(PROXIES.map(|proxy| fleet.count(proxy, "limit.a.banned")).iter().sum::<u64>(), 1);
    }
}

#[test]
fn knocking_on_every_proxy_does_not_extend_a_ban_or_count_toward_the_next() {
    let ban = json!({"after": 5, "within": "10m", "for": "20s"});
    for mut fleet in fleets(&one(banning(json!({"ban": ban})))) {
        fleet.stream(&PROXIES, "/", 380, 50);
        fleet.run(2_000);
        assert_eq!(fleet.passed(0, "/", 1), 1);
        for proxy in [1, 2, 0, 1] {
            let wait = fleet.get(proxy, "/").retry_after();
            assert!(wait.is_some_and(|wait| wait <= 10), "{wait:?} on proxy {proxy}");
            fleet.run(1_000);
        }
    }
}

#[test]
fn a_new_proxy_learns_of_a_ban_whatever_flood_came_after_it() {
    for mut fleet in fleets(&one(banning(json!({"max_keys": 8})))).take(2) {
        fleet.passed(0, "/", 4);
        fleet.run(1_000);
        (0..600).for_each(|key| drop(fleet.burst([1, 1, 0], &format!("/{key}"), &tidegate::sim::Response::new(200))));
        fleet.run(20_000);
        let left = fleet.get(0, "/").retry_after().unwrap();
        fleet.replace(2);
        fleet.run(1_000);
        assert!(left > 800);
        assert_banned_for(&mut fleet, left - 1);
    }
}

#[test]
fn a_reset_on_one_proxy_lifts_the_ban_on_all_and_forgets_refusals() {
    for mut fleet in fleets(&with_status(one(banning(json!({}))))) {
        for refusals in [3, 2, 2] {
            assert_eq!(fleet.passed(0, "/", 1 + refusals), 1);
            fleet.run(1_000);
            assert_eq!(fleet.count(0, "limit.a.banned"), 1);
            assert_eq!(fleet.operate(1, "POST", "reset?limit=a&path=/")["found"], true);
            fleet.run(1_000);
        }
        fleet.replace(2);
        fleet.run(3_000);
        assert_eq!(fleet.passed(2, "/", 1), 1);
    }
}

#[test]
fn a_ban_holds_through_an_outage_in_every_mode() {
    for mode in ["local", "allow", "deny"] {
        for mut fleet in fleets(&shared(only(banning(json!({}))), json!({"on_failure": mode}))).take(2) {
            fleet.passed(0, "/", 4);
            fleet.run(1_000);
            fleet.fates = vec![Fate::Outage];
            fleet.redis.flush();
            fleet.run(29_000);
            assert_banned_for(&mut fleet, 870);
            fleet.fates = vec![Fate::Answered];
            fleet.run(30_000);
            assert_banned_for(&mut fleet, 840);
        }
    }
}

#[test]
fn a_ban_from_an_outage_spreads_afterwards_with_what_is_left_of_it() {
    let limit = banning(json!({"bucket": {"capacity": 3, "every": "10s"}}));
    for mut fleet in fleets(&shared(only(limit), json!({"on_failure": "local"}))) {
        fleet.fates = vec![Fate::Outage];
        assert_eq!(fleet.passed(0, "/", 4), 1);
        fleet.run(30_000);
        fleet.fates = vec![Fate::Answered];
        fleet.run(30_000);
        assert_banned_for(&mut fleet, 840);
    }
}

#[test]
fn refusals_for_want_of_the_store_ban_nobody() {
    for mut fleet in limits().iter().flat_map(|limit| fleets(&one(limit.clone()))) {
        fleet.fates = vec![Fate::Outage, Fate::LostRequest];
        fleet.run(3_000);
        assert_eq!(PROXIES.map(|proxy| fleet.passed(proxy, "/", 10)), [0; 3]);
        fleet.fates = vec![Fate::Answered];
        fleet.run(15_000);
        assert_eq!(fleet.passed(0, "/", 1), 1);
    }
}

#[test]
fn a_ban_in_shadow_refuses_nothing_and_a_local_one_stays_on_its_proxy() {
    for mut fleet in fleets(&one(banning(json!({"mode": "shadow"})))) {
        assert!(fleet.stream(&PROXIES, "/", 6, 500).iter().all(|it| it.sent.is_some()));
        assert!(PROXIES.into_iter().any(|proxy| fleet.count(proxy, "limit.a.banned") == 1));
    }
    for mut fleet in fleets(&one(banning(json!({"scope": "local"})))) {
        fleet.passed(0, "/", 4);
        fleet.run(20_000);
        assert_eq!(waits(&mut fleet), [880, 0, 0]);
    }
}

#[test]
fn a_key_is_on_the_same_side_of_a_rollout_on_every_proxy_old_or_new() {
    for scope in ["fleet", "local"] {
        let mut sides = Vec::new();
        for mut fleet in fleets(&one(merged(slow_bucket(1), json!({"enforce_percent": 40, "scope": scope})))).take(2) {
            for proxy in [0, 1, 2] {
                fleet.replace(proxy);
                fleet.run(2_500);
                sides.push(Vec::from_iter((0..100).filter(|key| fleet.passed(proxy, &format!("/{key}"), 2) < 2)));
            }
        }
        assert!((25..56).contains(&sides[0].len()) && sides.iter().all(|side| *side == sides[0]), "{sides:?}");
    }
}
