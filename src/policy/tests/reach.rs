//! What is refused of matchers, partial segments, templates, bans and `enforce_percent`, and with which cause.

use serde_json::{Value, json};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use super::{bucket, load, merged, only, refusal};
use crate::policy::fill;
use crate::units::Amount;

/// Each case is a part of a policy, and a part of its error. All errors are at or under `field`.
#[track_caller]
fn check(field: &str, whole: impl Fn(Value) -> Value, cases: Value) {
    for case in cases.as_array().unwrap() {
        let error = refusal(&whole(case[0].clone()));
        assert!(error.starts_with(field) && error.contains(case[1].as_str().unwrap()), "{case} gave: {error}");
    }
}

fn denying(when: Value) -> Value {
    json!({"rules": [{"match": [when], "deny": true}]})
}

#[test]
fn a_matcher_that_could_never_fit_is_refused() {
    let cases = json!([
        [{"header:a": {}}, "exactly one of"],
        [{"header:a": {"prefix": "a", "suffix": "b"}}, "exactly one of"],
        [{"header:a": {"prefx": "a"}}, "did you mean \"prefix\"?"],
        [{"header:a": {"regex": "a"}}, "unknown field"],
        [{"header:a": {"prefix": ""}}, "1 to 1024 bytes"],
        [{"header:a": {"contains": "a".repeat(1_025)}}, "1 to 1024 bytes"],
        [{"header:a": {"not": "a", "ignore_case": true}}, "`not` stands alone"],
        [{"header:a": ["a", {"not": "b"}]}, "`not` stands alone"],
        [{"header:a": {"not": {"not": "b"}}}, "`not` stands alone"],
        [{"header:a": {"not": ""}}, "counts as missing"],
        [{"ip": {"prefix": "10."}}, "CIDR block"],
        [{"path": {"prefix": "api"}}, "a path starts with /"],
        [{"path": {"contains": "?debug"}}, "without its query"],
        [{"path": {"contains": "/%2e%2e/"}}, "dot segments"],
        [{"path": {"prefix": "//"}}, "doubled slashes"],
        [{"host": {"suffix": ".test:8080"}}, "without a scheme, a port"],
        [{"host": {"prefix": "https://a"}}, "without a scheme, a port"],
        [{"path": ["/{a}", {"prefix": "/b"}], "path:a": "1"}, "captures {a}"],
        [{"path": "/{a}.{b}"}, "one {name} in a segment"],
        [{"path": "/a{*b}"}, "a whole segment {*name}"],
        [{"path": "/a{b"}, "one {name} in a segment"],
        [{"path": "/a{}"}, "a capture's name"],
        [{"path": "/{a};v"}, "has no ;"],
        [{"path": format!("/{}{{a}}", "x".repeat(256))}, "255 bytes at most"],
        [{"credentials": "a"}, "did you mean \"credential\"?"],
    ]);
    check("rules[0].match[0]", denying, cases);
}

#[test]
fn the_matchers_of_a_policy_have_a_bound_in_bytes() {
    let of = |count| {
        denying(json!({"host": Value::from_iter((0..count).map(|at| json!({"contains": format!("{at:01024}")})))}))
    };
    assert!(refusal(&of(257)).contains("more than 256 KiB"));
}

#[test]
fn a_response_that_could_not_be_sent_is_refused() {
    let cases = json!([
        [{"template": "${retryafter}"}, "did you mean \"retry_after\"?"],
        [{"template": "${key}"}, "unknown or unclosed field \"key\""],
        [{"template": "${limit"}, "unclosed"],
        [{"template": "a", "body": "b"}, "cannot be combined"],
        [{"template": "a".repeat(65_537)}, "64 KiB"],
        [{"headers": {"a b": "c"}}, "not a header name"],
        [{"headers": {"a": "b\r\nc: d"}}, "printable ASCII"],
        [{"headers": {"a": "${nope}"}}, "\"nope\""],
        [{"headers": {"a": "1", "A": "2"}}, "named twice"],
        [{"headers": {":status": "200"}}, "Envoy's to set"],
        [{"headers": {"Content-Length": "1"}}, "Envoy's to set"],
        [{"headers": {"grpc-status": "0"}}, "Envoy's to set"],
        [{"headers": Value::from_iter((0..33).map(|at| (format!("h{at}"), "1")))}, "32"],
    ]);
    check("limits.a.response", |response| only(bucket(json!({"response": response}))), cases);
    let cases =
        json!([[{"template": "${limit}"}, "a denial has no"], [{"headers": {"a": "${label}"}}, "a denial has no"]]);
    check("rules[0].response", |response| json!({"rules": [{"deny": true, "response": response}]}), cases);
}

#[test]
fn a_template_keeps_every_other_dollar() {
    let filled = fill("$5 $$ $${limit} ${limit}${label} {reset} $", &["1", "2", "3", "4", "${reset}"]);
    assert_eq!(filled.as_deref(), Ok("$5 $$ ${limit} 2${reset} {reset} $"));
}

#[test]
fn a_ban_or_a_share_out_of_range_is_refused() {
    let ban = json!({"after": 3, "within": "1m", "for": "1h"});
    let cases = json!([[{"after": 0}, "after: must be more"], [{"within": "1ms"}, "within: must be"], [{"for": "0s"}, "for: must be"]]);
    check("limits.a.ban", |more| only(bucket(json!({"ban": merged(ban.clone(), more)}))), cases);
    let cases = json!([
        [bucket(json!({"ban": {"after": 3, "within": "1m"}})), "ban.for: is required"],
        [{"concurrency": {"max": 1}, "ban": ban}, "ban: applies only to"],
        [{"upstream": {}, "ban": ban}, "ban: applies only to"],
        [bucket(json!({"enforce_percent": 100.5})), "enforce_percent: must be from 0 to 100"],
        [bucket(json!({"enforce_percent": -1})), "enforce_percent: "],
    ]);
    check("limits.a.", only, cases);
}

#[test]
fn a_limits_own_mode_or_share_wins_over_the_policys() {
    let (shadow, enforce) = (json!({"mode": "shadow"}), json!({"mode": "enforce"}));
    let share = |percent| json!({"enforce_percent": percent});
    for (policy, limit, expected) in [
        (share(10), json!({}), 10),
        (share(10), share(20), 20),
        (share(10), enforce, 100),
        (share(10), shadow.clone(), 0),
        (shadow.clone(), share(20), 20),
        (merged(shadow.clone(), share(10)), json!({}), 0),
        (json!({}), merged(shadow, share(20)), 0),
    ] {
        let document = merged(only(bucket(limit)), policy);
        assert_eq!(load(&document).limits[0].enforce_percent, Amount::whole(expected), "{document}");
    }
}
