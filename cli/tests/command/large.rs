//! Large policies, and replays that pass their bounds. tests/envoy/test_cli_large.py has those at full size.

use std::io::{Cursor, Read};

use serde_json::{Value, json};
use tidegate::policy::Policy;
use tidegate_cli::replay::{Bounds, Settings, replay};

use super::{Folder, column, fields, policy};

#[test]
fn aliases_that_repeat_text_are_refused_by_size_wherever_the_text_is() {
    let long = "x".repeat(2_000);
    let levels: String = (1..=6).map(|n| format!("l{n}: &l{n} [{}]\n", format!("*l{}, ", n - 1).repeat(10))).collect();
    let texts = [
        format!("l0: &l0 {long}\n{levels}"),
        format!("l0: &l0 {{? {long} : 1}}\n{levels}"),
        format!("a: &a {long}\nb:\n{}", "  *a : 1\n".repeat(20_000)),
        format!("a: &a {long}\nb: [{}]\n---\n", "*a, ".repeat(10_000)).repeat(2),
    ];
    for text in texts {
        let ran = policy(text).run("check policy.yaml");
        assert!(ran.code == 1 && ran.err.contains("this file is larger than 32 MiB"), "{}", ran.err);
    }
    assert!(policy("- ".repeat(100_000)).run("check policy.yaml").err.contains("over 64 levels"));
}

#[test]
fn each_hidden_rule_among_thousands_is_found_at_its_place_on_one_long_line() {
    let shapes: [fn(usize) -> Value; 4] = [
        |n| json!({"method": ["GET", "HEAD"], "path": format!("/é/{{id}}/{n}")}),
        |n| json!({"host": format!("*.h{}.example", n % 50), "header:t": n / 50}),
        |n| json!({"ip": format!("10.{}.{}.0/24", n / 256, n % 256)}),
        |n| json!({"query:k": "v", format!("header:h{n}"): "*"}),
    ];
    let rule = |name: String, n: usize| json!({"name": name, "match": [shapes[n % 4](n)], "limits": ["a"]});
    let hidden = [0, 1, 2, 3, 5_996, 5_997, 5_998, 5_999];
    let rules = (0..6_000).map(|n| rule(format!("r{n}"), n)).chain(hidden.map(|n| rule(format!("again{n}"), n)));
    let text = json!({"limits": {"a": {"concurrency": {"max": 1}}}, "rules": rules.collect::<Vec<_>>()}).to_string();
    let ran = Folder::new().with("p.json", &text).run("check p.json");
    let lines: Vec<_> = ran.err.lines().collect();
    assert_eq!(lines.len(), 3 * hidden.len(), "{}", ran.err);
    for (warning, n) in lines.chunks(3).zip(hidden) {
        assert!(warning[0].ends_with(&format!("by \"r{n}\"")), "{}", warning[0]);
        let before = &text[..text.find(&rule(format!("again{n}"), n).to_string()).unwrap()];
        assert!(warning[0].contains(&format!("p.json:1:{}:", before.chars().count() + 1)), "{}", warning[0]);
        let shown: String = warning[1].chars().skip(warning[2].len() - 1).collect();
        assert!(shown.starts_with("{\"limits\":[\"a\"]"), "{}", warning[1]);
    }
}

fn line(millis: u64, user: u64, more: Value) -> String {
    let mut line = json!({"timestamp": 1_767_614_400_000 + millis, "method": "GET", "path": "/", "user": user});
    line.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    format!("{line}\n")
}

fn within(bounds: Bounds, limits: Value, logs: &[&str]) -> Value {
    let policy = Policy::load(json!({"limits": limits}).to_string().as_bytes()).unwrap();
    let logs = logs.iter().map(|log| ("log".into(), Box::new(Cursor::new(log.to_string())) as Box<dyn Read>));
    json!(replay(&policy, logs.collect(), &Settings { top: 1, bounds, ..Settings::default() }).unwrap())
}

fn by_user(bucket: Value) -> Value {
    json!({"key": ["header:user"], "bucket": bucket})
}

fn hourly() -> Value {
    by_user(json!({"capacity": 1, "every": "1h"}))
}

fn long_path() -> Value {
    json!({"path": format!("/{}", "x".repeat(5_000))})
}

#[test]
fn lines_are_put_in_order_within_bytes_that_the_logs_share() {
    let bounds = Bounds { unordered: 150_000, ..Bounds::default() };
    let backwards = |more: Value| (0..20).rev().map(|millis| line(millis, 0, more.clone())).collect::<String>();
    let (short, long) = (backwards(json!({})), backwards(long_path()));
    assert_eq!(within(bounds, json!({"a": hourly()}), &[&long])["late"], 0);
    assert_eq!(within(bounds, json!({"a": hourly()}), &[&short, &short])["late"], 0);
    let report = within(bounds, json!({"a": hourly()}), &[&long, &long]);
    assert_eq!(fields(&report, "requests clean"), json!([40, false]));
    assert!(report["problems"][0].as_str().unwrap().contains("for the memory that a replay has"), "{report}");
}

#[test]
fn open_requests_past_their_bytes_end_first_and_the_run_is_not_clean() {
    let bounds = Bounds { open: 400_000, ..Bounds::default() };
    let log = |claim: &str| -> String {
        (0..100).map(|millis| line(millis, 0, json!({"duration": 60_000, "sub": claim}))).collect()
    };
    let waits = json!({"capacity": 1, "every": "1s", "max_wait": "5m"});
    for limit in
        [json!({"key": ["jwt:sub"], "concurrency": {"max": 500}}), json!({"key": ["jwt:sub"], "bucket": waits})]
    {
        assert_eq!(within(bounds, json!({"a": limit}), &[&log("x")])["clean"], true);
        let report = within(bounds, json!({"a": limit}), &[&log(&"x".repeat(5_000))]);
        assert_eq!(fields(&report, "requests clean"), json!([100, false]));
        assert!(report["problems"][0].as_str().unwrap().contains("open at once"), "{report}");
    }
}

#[test]
fn a_waiter_keeps_its_key_and_not_its_path() {
    let log: String = (0..100).map(|millis| line(millis, 7, long_path())).collect();
    let limit = by_user(json!({"capacity": 1, "every": "1s", "max_wait": "5m"}));
    let report = within(Bounds { open: 400_000, ..Bounds::default() }, json!({"a": limit}), &[&log]);
    assert_eq!(fields(&report, "clean delayed"), json!([true, 99]));
    assert_eq!(fields(&report["limits"][0]["top_keys"][0], "key delayed line"), json!(["7", 99, 2]));
}

#[test]
fn limits_share_the_bytes_for_keys_and_keep_the_key_hit_hardest() {
    let users = [0; 9].into_iter().chain((1..400).flat_map(|user| [user; 2]));
    let log: String = users.map(|user| line(0, user, json!({}))).collect();
    let bounds = Bounds { hits: 100_000, peaks: 50_000, ..Bounds::default() };
    let alone = within(bounds, json!({"a": hourly()}), &[&log])["limits"][0].clone();
    assert_eq!(fields(&alone, "keys_limited keys_approximate"), json!([400, false]));
    assert_eq!(fields(&alone["capacity"][0], "keys sampled"), json!([400, false]));
    let report = within(bounds, json!({"a": hourly(), "b": hourly(), "c": hourly()}), &[&log]);
    assert_eq!(column(&report["limits"], "keys_approximate"), json!([true, true, true]));
    for limit in report["limits"].as_array().unwrap() {
        assert_eq!(fields(&limit["top_keys"][0], "key refused"), json!(["0", 8]));
        let capacity = &limit["capacity"][0];
        assert!(capacity["sampled"] == true && (300..500).contains(&capacity["keys"].as_u64().unwrap()), "{capacity}");
    }
}

#[test]
fn a_waiter_with_too_much_behind_it_still_counts_toward_capacities() {
    let log: String = [0, 0].into_iter().chain(1..50).chain([0, 50]).map(|user| line(0, user, json!({}))).collect();
    let limits = json!({"a": by_user(json!({"capacity": 1, "every": "1m", "max_wait": "5m"}))});
    for behind in [0, 1_000, 1 << 20] {
        let report = within(Bounds { behind, ..Bounds::default() }, limits.clone(), &[&log]);
        assert_eq!(fields(&report["limits"][0]["capacity"][0], "keys p999"), json!([51, 3]), "{behind}");
    }
}

#[test]
fn fields_are_found_after_many_others_and_after_long_names() {
    let more: Value = (0..600).map(|n| (format!("{n}{}", "a".repeat(n)), n)).collect();
    let report = within(Bounds::default(), json!({"a": hourly()}), &[&line(0, 7, more).repeat(2)]);
    assert_eq!(fields(&report["limits"][0]["top_keys"][0], "key refused"), json!(["7", 1]));
}
