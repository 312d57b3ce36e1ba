//! Numbers that each request gives.

use serde_json::json;
use tidegate::sim::{Random, Request, Response};

use super::site::{Site, fields, monthly, policy, read, sites, unix};
use crate::rig::{Rig, Seen, merged};

#[test]
fn a_capacity_is_read_held_to_its_max_and_else_the_default() {
    for mut site in sites(&json!({"bucket": {"capacity": read("n", 2, 6), "every": "300d"}})) {
        let sound = [("n=4", 4), ("n=4.9", 4), ("n=%204", 4), ("n=4&n=4", 4), ("n=7", 6), ("n=1e30", 6), ("", 2)];
        for (org, (query, passed)) in sound.into_iter().enumerate() {
            assert_eq!(site.passed(&format!("org={org}&{query}"), 9), passed, "{query}");
        }
        assert_eq!(site.count("bad_number"), 0);
        let long = format!("n={}", "1".repeat(65));
        let unreadable = ["n=many", "n=-4", "n=NaN", "n=inf", "n=4&n=5", "n=%FF", "n=0x4", "n=4,000", &long];
        for (org, query) in unreadable.into_iter().enumerate() {
            assert_eq!(site.passed(&format!("org=x{org}&{query}"), 9), 2, "{query}");
        }
        assert_eq!(site.count("bad_number"), 9 * 9);
    }
}

#[test]
fn a_number_comes_from_the_first_source_that_is_present_whatever_its_type() {
    let capacity = json!({"from": "jwt:quota | property:metadata.filter_metadata.authz.quota", "default": 1});
    for mut site in sites(&json!({"bucket": {"capacity": capacity, "every": "300d"}})) {
        let plain = |org: &str| Request::new("GET", format!("/?org={org}"));
        let stored = |org| plain(org).property("metadata.filter_metadata.authz.quota", "7");
        let claimed = stored("c").claim("jwt_payload", "quota", "100000000");
        for (request, quota) in [(plain("a"), 1), (stored("b"), 7), (claimed, 100_000_000)] {
            assert_eq!(site.send(&request, &Response::new(200)).remaining(), quota - 1);
        }
    }
}

#[test]
fn a_refill_is_read_and_one_that_is_left_out_follows_the_capacity() {
    let whole = json!({"capacity": read("n", 2, 9), "every": "1d", "align": "utc"});
    for (bucket, refilled) in [(whole.clone(), 8), (merged(whole, json!({"refill": read("r", 1, 5)})), 3)] {
        for mut site in sites(&json!({"bucket": bucket})) {
            assert_eq!(site.passed("org=a&n=8&r=3", 12), 8);
            site.skip_to("2030-01-02T00:00:00Z");
            assert_eq!(site.passed("org=a&n=8&r=3", 12), refilled);
        }
    }
}

#[test]
fn a_usage_limit_is_read_and_its_warning_and_block_follow_it() {
    let usage = json!({"limit": read("n", 10, 1_000), "window": "1h"});
    for mut site in sites(&json!({"usage": usage, "cost": {"estimate": 0, "header": "x-cost"}})) {
        site.spend("org=a&n=100", 90);
        site.run(1_000);
        let states = [200, 100, 90, 46, 45].map(|n| site.key(&format!("query:org=a&query:n={n}"))["state"].take());
        assert_eq!(states, ["ok", "warned", "delayed", "delayed", "blocked"]);
        assert_eq!(["n=200", "n=45", ""].map(|n| site.passed(&format!("org=a&{n}"), 3)), [3, 0, 0]);
    }
}

#[test]
fn a_concurrency_max_is_read() {
    let mut rig = Rig::new(&policy(&json!({"concurrency": {"max": read("n", 1, 4)}})));
    for (org, (query, sent)) in [("n=3", 3), ("n=9", 4), ("", 1), ("n=0", 0)].into_iter().enumerate() {
        let ids = rig.open_many(&format!("/?org={org}&{query}"), 6);
        assert_eq!(rig.tally(&ids), [sent, 0, 6 - sent], "{query}");
    }
}

#[test]
fn an_estimate_is_read_and_is_charged_as_the_capacity_at_most() {
    for mut site in sites(&merged(monthly(), json!({"cost": {"estimate": read("e", 2, 50)}}))) {
        let left = ["e=7", "", "e=900"].map(|estimate| site.get(&format!("org=a&quota=70&{estimate}")).remaining());
        assert_eq!(left, [63, 61, 11]);
        assert_eq!(site.passed("org=b&quota=10&e=40", 3), 1);
        assert_eq!(site.key("query:org=b")["used"], 10);
    }
}

#[test]
fn zero_refuses_everything_and_keeps_what_was_spent() {
    let suspended = json!([{"match": [{"query:off": "1"}], "bucket": {"capacity": 0}}]);
    for (limit, zero) in [
        (monthly(), "quota=0"),
        (json!({"bucket": {"capacity": read("quota", 3, 9), "every": "30d", "max_wait": "1m"}}), "quota=0"),
        (json!({"bucket": {"capacity": 3, "every": "30d"}, "overrides": suspended}), "off=1"),
        (json!({"usage": {"limit": read("quota", 3, 9), "block_at": 3, "window": "1d"}}), "quota=0"),
    ] {
        for mut site in sites(&limit) {
            assert_eq!(site.passed(&format!("org=new&{zero}"), 3), 0, "{limit}");
            assert_eq!(site.passed("org=a", 2), 2);
            site.run(1_000);
            let refused = site.get(&format!("org=a&{zero}"));
            assert_eq!((refused.status(), refused.remaining()), (Some(429), 0), "{limit}");
            let reset = site.key(&format!("query:org=a&query:{zero}"))["reset"].as_i64().unwrap();
            assert!(refused.retry_after() > Some(3_600) && reset <= unix("2030-02-01T00:00:00Z"), "{limit}");
            assert_eq!(site.get("org=a").remaining(), 0, "{limit}");
        }
    }
}

#[test]
fn an_override_wins_over_a_read_number_and_may_read_its_own() {
    let overrides = json!([
        {"match": [{"query:org": "fixed"}], "bucket": {"capacity": 5}},
        {"match": [{"query:org": "other"}], "bucket": {"capacity": read("seats", 1, 9)}},
        {"match": [{"query:org": "yearly"}], "bucket": {"every": "12mo"}},
        {"match": [{"query:org": "free"}], "unlimited": true},
    ]);
    for mut site in sites(&merged(monthly(), json!({"overrides": overrides}))) {
        for (time, passed) in [("01-02", [5, 7, 2, 9, 2]), ("02-02", [5, 7, 0, 9, 2])] {
            site.skip_to(&format!("2030-{time}T00:00:00Z"));
            let orgs = ["fixed", "other", "yearly", "free", "plain"];
            assert_eq!(orgs.map(|org| site.passed(&format!("org={org}&quota=2&seats=7"), 9)), passed);
        }
    }
}

#[test]
fn an_upgrade_counts_at_once_and_a_downgrade_leaves_no_debt_for_the_next_month() {
    for mut site in sites(&monthly()) {
        assert_eq!(["3", "10", "40", "2"].map(|n| site.passed(&format!("org=a&quota={n}"), 50)), [3, 7, 30, 0]);
        let (refused, left) =
            (site.get("org=a&quota=2"), unix("2030-02-01T00:00:00Z") as u64 - site.now().0 / 1_000_000);
        assert!(refused.retry_after().unwrap().abs_diff(left) <= 100, "{:?}", refused.retry_after());
        site.skip_to("2030-02-01T00:00:01Z");
        assert_eq!(site.passed("org=a&quota=2", 9), 2);
    }
}

#[test]
fn a_request_that_may_wait_turns_no_larger_plans_use_into_its_own_debt() {
    let bucket = json!({"capacity": read("n", 1, 1_000), "every": "10s", "max_wait": "10s"});
    for mut site in sites(&json!({"bucket": bucket, "cost": {"header": "x-cost"}})) {
        site.spend("org=a&n=1000", 900);
        site.run(500);
        assert_eq!(site.get("org=a&n=5").retry_after(), Some(9));
        site.run(9_000);
        assert_eq!(site.get("org=a&n=5").remaining(), 4);
    }
}

#[test]
fn no_mix_of_plans_admits_more_than_the_largest_in_a_month() {
    for (seed, mut site) in sites(&monthly()).enumerate() {
        let random = Random::new(seed as u64);
        for month in 1..=6 {
            let mut used = 0;
            for day in 1..28 {
                site.skip_to(&format!("2030-{month:02}-{day:02}T06:00:00Z"));
                let quota = [0, 2, 9, 20][random.below(4)];
                let passed = site.passed(&format!("org=a&quota={quota}"), 3);
                assert_eq!(passed, usize::saturating_sub(quota, used).min(3), "{month}-{day}");
                used += passed;
            }
        }
    }
}

#[test]
fn a_flood_of_larger_plans_makes_no_key_forgotten() {
    let slow = json!({"bucket": {"capacity": read("quota", 9, 100_000), "refill": read("r", 9, 9), "every": "1d"}});
    for (limit, plan) in [(monthly(), "quota=9"), (slow, "quota=9000&r=0")] {
        for mut site in sites(&merged(limit, json!({"max_keys": 16, "cost": {"header": "x-cost"}}))) {
            site.spend(&format!("org=small&{plan}"), if plan == "quota=9" { 1 } else { 8_992 });
            site.skip_to("2030-01-20T00:00:00Z");
            site.get(&format!("org=small&{plan}"));
            (0..200).for_each(|org| drop(site.get(&format!("org={org}&quota=100000"))));
            assert_eq!(site.passed(&format!("org=small&{plan}"), 12), 7);
            assert!(matches!(site, Site::Fleet(..)) || site.count("overflowed") > 0);
        }
    }
}

#[test]
fn a_shadow_limit_reads_the_same_numbers_and_refuses_nothing() {
    for mut site in sites(&merged(monthly(), json!({"mode": "shadow"}))) {
        for _ in 0..9 {
            assert_eq!(site.passed("org=a&quota=2", 1), 1);
            site.run(300);
        }
        assert!(site.count("shadow_refused") >= 4);
        assert_eq!(fields(&site.key("query:org=a&query:quota=2"), ["limit", "used"]), json!([2, 2]));
    }
}
