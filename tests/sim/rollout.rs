//! `enforce_percent` on one proxy.

use serde_json::{Value, json};
use tidegate::sim::Stage;

use crate::rig::{Rig, by_path, merged, only, slow_bucket, throttled};

const KEYS: usize = 400;

fn at(percent: f64, limit: Value) -> Value {
    merged(only(limit), json!({"enforce_percent": percent}))
}

/// The keys for which `is_held` holds.
fn keys(rig: &mut Rig, is_held: impl Fn(&mut Rig, &str) -> bool) -> Vec<usize> {
    (0..KEYS).filter(|key| is_held(rig, &format!("/{key}"))).collect()
}

fn is_refused(rig: &mut Rig, key: &str) -> bool {
    rig.passed(key, 2) < 2
}

#[test]
fn raising_the_share_only_adds_keys_and_they_keep_their_counts() {
    let (mut rig, mut before) = (Rig::new(&at(0.0, slow_bucket(1))), Vec::new());
    assert_eq!(keys(&mut rig, is_refused), before);
    for (percent, expected) in [(0.5, 0..8), (10.0, 22..59), (50.0, 170..231), (100.0, KEYS..KEYS + 1)] {
        rig.update(&at(percent, slow_bucket(1)));
        let enforced = keys(&mut rig, |rig, key| rig.passed(key, 1) == 0);
        assert!(expected.contains(&enforced.len()), "{} at {percent}%", enforced.len());
        assert!(before.iter().all(|key| enforced.contains(key)));
        before = enforced;
    }
}

#[test]
fn the_other_keys_get_no_headers_and_count_as_shadow() {
    let mut rig = Rig::new(&at(30.0, slow_bucket(1)));
    let told = keys(&mut rig, |rig, key| rig.get(key).headers.get("x-ratelimit-limit").is_some());
    assert_eq!(keys(&mut rig, |rig, key| rig.passed(key, 1) == 0), told);
    let counts = ["refused", "shadow_refused"].map(|it| rig.count(&format!("limit.a.{it}")) as usize);
    assert_eq!(counts, [told.len(), KEYS - told.len()]);
}

#[test]
fn gates_queues_delays_and_bans_hold_the_same_keys_and_no_other() {
    let mut rig = Rig::new(&at(30.0, slow_bucket(1)));
    let enforced = keys(&mut rig, is_refused);
    assert!((90..150).contains(&enforced.len()));
    let ban = json!({"after": 1, "within": "1m", "for": "1h"});
    for (limit, stage) in [
        (json!({"upstream": {"max_wait": "0s"}}), Stage::Replied),
        (json!({"upstream": {"max_wait": "1m"}}), Stage::Waiting),
        (json!({"concurrency": {"max": 1}}), Stage::Replied),
        (json!({"concurrency": {"max": 1, "max_wait": "1m"}}), Stage::Waiting),
        (json!({"bucket": {"capacity": 1, "every": "10s", "max_wait": "1m"}}), Stage::Waiting),
        (json!({"usage": {"limit": 1, "block_at": 1, "window": "1m"}, "ban": ban}), Stage::Replied),
    ] {
        let name = format!("l{}", rig.now().0);
        rig.update(&json!({"enforce_percent": 30, "limits": {name: by_path(limit.clone())}}));
        let held = keys(&mut rig, |rig, key| {
            let first = rig.open(key);
            if limit["upstream"].is_object() {
                rig.respond(first, &throttled(30));
            }
            let second = rig.open(key);
            let found = rig.stage(second);
            rig.hang_up(&[second, first]);
            assert!([stage, Stage::Sent].contains(&found), "{found:?} under {limit}");
            found == stage
        });
        assert_eq!(held, enforced, "{limit}");
        rig.advance(tidegate::units::Span::secs(1));
        assert_eq!(["waiting", "in_flight"].map(|gauge| rig.count(gauge)), [0; 2], "{limit}");
    }
}

#[test]
fn a_key_in_shadow_still_answers_to_a_limit_that_is_enforced() {
    let limits =
        json!({"a": by_path(merged(slow_bucket(1), json!({"enforce_percent": 50}))), "b": by_path(slow_bucket(3))});
    let mut rig = Rig::new(&json!({"limits": limits}));
    let passed = std::collections::BTreeSet::from_iter((0..40).map(|key| rig.passed(&format!("/{key}"), 5)));
    assert_eq!(Vec::from_iter(passed), [1, 3]);
}
