//! What `replay` makes of the requests: each kind of limit, the keys, the capacities and the page.

use serde_json::{Value, json};
use tidegate::sim::Random;

use super::{Folder, column, fields, policy};

/// A JSON line at `millis` past a whole minute, with more fields.
fn line(millis: u64, more: Value) -> String {
    let mut line =
        json!({"timestamp": 1_767_614_400_000 + millis, "method": "GET", "path": "/", "status": 200, "duration": 0});
    line.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    format!("{line}\n")
}

fn at(times: &[u64]) -> String {
    times.iter().map(|millis| line(*millis, json!({}))).collect()
}

fn replay(limit: &str, log: &str) -> Value {
    let ran = policy(format!("limits: {{a: {{{limit}}}}}")).with("log", log).run("replay policy.yaml log --json");
    assert_eq!(ran.code, 0, "{}", ran.err);
    ran.json()
}

fn totals(limit: &str, log: &str) -> Value {
    fields(&replay(limit, log), "admitted delayed refused")
}

#[test]
fn a_stepped_bucket_follows_the_logs_clock() {
    let minutes = [0, 8, 0, 13, 5, 0].into_iter().zip(0..).flat_map(|(count, minute)| vec![minute * 60_000; count]);
    let log = at(&minutes.collect::<Vec<_>>());
    assert_eq!(totals("bucket: {capacity: 12, refill: 4, every: 1m, stepped: true}", &log), json!([24, 0, 2]));
}

#[test]
fn a_daily_quota_starts_again_at_midnight_utc() {
    let midnight = 12 * 3_600_000;
    let log = at(&[0, midnight - 1, midnight, midnight + 1]);
    assert_eq!(totals("bucket: {capacity: 1, every: 1d, align: utc}", &log), json!([2, 0, 2]));
}

#[test]
fn waiters_are_followed_past_the_end_of_the_log() {
    let report = replay("bucket: {capacity: 1, refill: 2, every: 1s, max_wait: 2.2s}", &at(&[0; 8]));
    assert_eq!(fields(&report, "admitted delayed refused longest_delay_seconds"), json!([1, 4, 3, 2.0]));
}

#[test]
fn concurrency_uses_the_logged_duration_without_our_own_delay() {
    let log = |delay| line(0, json!({"duration": 900, "delay": delay})) + &at(&[499, 899, 901]);
    assert_eq!(totals("concurrency: {max: 1}", &log(json!(null))), json!([2, 0, 2]));
    assert_eq!(totals("concurrency: {max: 1}", &log(json!("0.4"))), json!([3, 0, 1]));
}

#[test]
fn the_waits_for_slots_follow_from_the_logged_durations_for_each_share() {
    let request = |millis, org: &str| line(millis, json!({"duration": 1_000, "x_org": org}));
    // Two slots: the heavy one's go at 0, 0, 1, 2 and 2 s, and the last runs out of time.
    let log = request(0, "heavy").repeat(6) + &request(400, "light");
    let limit = "concurrency: {max: 2, max_wait: 2500ms, share: ['header:x-org']}";
    let report = &replay(limit, &log)["limits"][0];
    assert_eq!(fields(report, "admitted delayed refused"), json!([2, 4, 1]));
    assert_eq!(report["wait_seconds"], json!({"p50": 0.6, "p99": 2.0, "max": 2.0}));
    assert_eq!(column(&report["top_keys"], "key"), json!(["heavy", "light"]));
    let waits = json!([{"mean": 1.666666, "max": 2.0}, {"mean": 0.6, "max": 0.6}]);
    assert_eq!(column(&report["top_keys"], "wait_seconds"), waits);

    let folder = policy(format!("limits: {{a: {{{limit}}}}}")).with("log", &log);
    let text = folder.run("replay policy.yaml log").out;
    assert!(text.contains("waited 600ms at most, 99% 2s, and all 2s.") && text.contains("Mean wait"), "{text}");
    let hidden = replay(&limit.replace("x-org", "x-token"), &log.replace("x_org", "x_token"));
    assert!(!hidden.to_string().contains("heavy"), "{hidden}");
}

#[test]
fn measured_costs_take_a_user_from_warned_to_delayed_to_blocked() {
    let log: String = [170, 60, 200, 1]
        .iter()
        .zip(0..)
        .map(|(cost, minute)| line(minute * 60_000, json!({"x_cost": cost})))
        .collect();
    let report = replay("usage: {limit: 200, window: 5m}, cost: {estimate: 0.01, header: x-cost}", &log);
    assert_eq!(fields(&report, "admitted warned delayed refused"), json!([2, 1, 1, 1]));
}

#[test]
fn only_the_listed_statuses_cost_and_only_they_need_capacity() {
    let log: String = [200, 200, 401, 200, 401, 200]
        .iter()
        .zip(0..)
        .map(|(status, at)| line(at, json!({"status": status})))
        .collect();
    let report = replay("bucket: {capacity: 2, every: 1h, stepped: true}, cost: {statuses: [401]}", &log);
    assert_eq!(fields(&report, "admitted refused"), json!([5, 1]));
    assert_eq!(report["limits"][0]["capacity"][0]["p99"], 3);
}

#[test]
fn a_gate_closes_on_the_upstreams_429_and_not_on_a_local_one() {
    let log = |details| {
        line(0, json!({"status": 429, "retry_after": 60, "response_code_details": details}))
            + &at(&[1_000, 50_000, 90_000])
    };
    assert_eq!(totals("upstream: {max_wait: 30s}", &log("via_upstream")), json!([2, 1, 1]));
    assert_eq!(totals("upstream: {max_wait: 30s}", &log("tidegate_refused")), json!([4, 0, 0]));
}

#[test]
fn a_shadow_limit_reports_what_it_would_have_done() {
    let report = replay("mode: shadow, bucket: {capacity: 2, every: 1h}", &at(&[0; 5]));
    assert_eq!(fields(&report, "admitted refused shadow_refused"), json!([5, 0, 3]));
    assert_eq!(fields(&report["limits"][0], "shadow admitted refused"), json!([true, 2, 3]));
}

#[test]
fn a_fleets_policy_counts_as_one_proxys_and_needs_no_secret() {
    let text = "fleet: {cluster: r, secret_env: S, replicas: 3}\nlimits: {a: {bucket: {capacity: 6, every: 1h}}}";
    let folder = policy(text).with("one", at(&[0; 4])).with("two", at(&[1; 4]));
    assert_eq!(fields(&folder.run("replay policy.yaml one two --json").json(), "admitted refused"), json!([6, 2]));
    assert_eq!(folder.run("explain policy.yaml GET / --json").json()["limits"][0]["remaining"], 5);
}

#[test]
fn every_request_has_exactly_one_outcome() {
    let text = r#"
usage_path: /usage
limits: {a: {key: ["jwt:sub"], on_missing_key: reject, bucket: {capacity: 1, every: 1h}}}
rules: [{match: [{"jwt:roles": banned}], deny: true}, {limits: [a]}]
"#;
    let more = [
        json!({"sub": 7}),
        json!({"jwt:sub": "7"}),
        json!({"roles": ["a", "banned"]}),
        json!({}),
        json!({"path": "/usage"}),
    ];
    let log: String = more.into_iter().map(|more| line(0, more)).collect();
    let report = policy(text).with("log", log).run("replay policy.yaml log --json").json();
    assert_eq!(
        fields(&report, "clean requests admitted refused denied bad_request answered"),
        json!([true, 5, 1, 1, 1, 1, 1])
    );
}

#[test]
fn the_suggested_capacities_are_the_least_that_leave_so_many_keys_untouched() {
    let random = Random::new(5);
    let mut requests = Vec::new();
    for key in 0..1_000 {
        let count = if key < 25 { 8 + 3 * key } else { 2 };
        requests.extend((0..count).map(|_| (random.draw() % 40_000, key)));
    }
    requests.sort_unstable();
    let log: String = requests.iter().map(|(millis, key)| line(*millis, json!({"user": key}))).collect();
    for pace in ["stepped: true", "max_wait: 5s"] {
        let run = |capacity: u64| {
            let limit = format!("key: ['header:user'], bucket: {{capacity: {capacity}, refill: 3, every: 7s, {pace}}}");
            replay(&limit, &log)["limits"][0].clone()
        };
        let advice = run(4)["capacity"][0].clone();
        assert_eq!(fields(&advice, "keys sampled configured"), json!([1_000, false, 4]));
        for (field, allowed) in [("p99", 10), ("p999", 1)] {
            let capacity = advice[field].as_u64().unwrap();
            let touched = [capacity, capacity - 1].map(|capacity| run(capacity)["keys_limited"].as_u64().unwrap());
            assert!(touched[0] <= allowed && touched[1] > allowed, "{pace}: {field} of {capacity} touches {touched:?}");
        }
    }
}

fn two_limited_keys(header: &str) -> Folder {
    let keys =
        ["quiet", "b", "b", "<script>alert(1)</script>", "<script>alert(1)</script>", "<script>alert(1)</script>"];
    let log: String = keys.iter().zip(0..).map(|(key, second)| line(second * 1_000, json!({header: key}))).collect();
    policy(format!("limits: {{a: {{key: ['header:{header}'], bucket: {{capacity: 1, every: 1h}}}}}}")).with("log", log)
}

#[test]
fn the_keys_hit_hardest_come_first_with_their_place_in_the_log() {
    let folder = two_limited_keys("x-tenant");
    let keys = folder.run("replay policy.yaml log --json").json()["limits"][0]["top_keys"].clone();
    assert_eq!(
        fields(&keys[0], "refused line first last"),
        json!([2, 5, "2026-01-05T12:00:04Z", "2026-01-05T12:00:05Z"])
    );
    assert_eq!(column(&keys, "key"), json!(["<script>alert(1)</script>", "b"]));
    let out = folder.run("replay policy.yaml log --top 1").out;
    assert!(out.contains("log:5") && !out.contains("log:3") && out.contains("2 keys limited"), "{out}");
}

#[test]
fn a_key_that_looks_like_a_credential_is_shown_only_on_request() {
    let folder = two_limited_keys("x-api-key");
    assert!(!folder.run("replay policy.yaml log --json").out.contains("alert(1)"));
    assert!(folder.run("replay policy.yaml log --json --show-keys").out.contains("alert(1)"));
}

#[test]
fn the_page_plots_each_second_and_keeps_a_key_as_text() {
    let folder = two_limited_keys("x-tenant");
    assert_eq!(folder.run("replay policy.yaml log --html page.html").code, 0);
    let page = std::fs::read_to_string(folder.0.join("page.html")).unwrap();
    assert!(page.contains("<td>&lt;script&gt;alert(1)&lt;/script&gt;</td>") && !page.contains("<script"));
    assert!(page.contains("<title>2026-01-05 12:00:02: 0 admitted, 0 delayed, 1 refused</title>"));
    assert_eq!(["admitted", "refused"].map(|kind| page.matches(&format!("<rect class=\"{kind}\"")).count()), [3, 6]);
}

#[test]
fn the_page_never_replaces_a_log_and_failing_to_write_it_loses_no_report() {
    let folder = two_limited_keys("x-tenant");
    assert!(folder.run("replay policy.yaml log --html ./log").err.contains("would overwrite"));
    let ran = folder.run("replay policy.yaml log --json --html nowhere/page.html");
    assert_eq!((ran.code, &ran.json()["requests"]), (1, &json!(6)));
}
