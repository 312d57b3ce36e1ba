//! Each way in which a policy can be wrong, with the field that is named and the cause that is given.

use serde_json::{Value, json};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use super::{bucket, merged, only, policy_with, refusal};
use crate::policy::Policy;

/// Each case is a part of a policy, the path after `prefix`, and a part of the cause.
#[track_caller]
fn check(prefix: &str, whole: impl Fn(Value) -> Value, cases: Value) {
    for case in cases.as_array().unwrap() {
        let error = refusal(&whole(case[0].clone()));
        let (path, cause) = (case[1].as_str().unwrap(), case[2].as_str().unwrap());
        assert!(error.starts_with(&format!("{prefix}{path}: ")) && error.contains(cause), "{case} gave: {error}");
    }
}

fn check_kind(kind: &str, sound: Value, cases: Value) {
    check(&format!("limits.a.{kind}."), |more| only(json!({kind: merged(sound.clone(), more)})), cases);
}

#[test]
fn a_misspelt_name_gets_the_nearest_right_one() {
    let typo = only(json!({"bucket": {"capcity": 1, "every": "1s"}}));
    assert_eq!(refusal(&typo), r#"limits.a.bucket.capcity: unknown field; did you mean "capacity"?"#);
    let limits = json!({"per-user": bucket(json!({}))});
    check(
        "",
        policy_with,
        json!([
            [{"Limits": {}}, "Limits", "did you mean \"limits\"?"],
            [{"mode": "shadw"}, "mode", "unknown value \"shadw\"; did you mean \"shadow\"?"],
            [{"dialects": ["ietf", "x_ratelimit"]}, "dialects[1]", "did you mean \"x-ratelimit\"?"],
            [{"jwt": {"metadatakey": "x"}}, "jwt.metadatakey", "did you mean \"metadata_key\"?"],
            [{"rules": [{"limits": []}, {"contine": true}]}, "rules[1].contine", "did you mean \"continue\"?"],
            [{"rules": [{"limits": [{"name": "a", "wieght": 2}]}]}, "rules[0].limits[0].wieght", "\"weight\"?"],
            [{"rules": [{"match": [{"metod": "GET"}], "deny": true}]}, "rules[0].match[0].metod", "\"method\"?"],
            [{"limits": limits, "rules": [{"limits": ["per_usr"]}]}, "rules[0].limits[0]", "\"per-user\"?"],
            [only(bucket(json!({"key": ["ip", "headr:x-key"]}))), "limits.a.key[1]", "\"header:x-key\"?"],
            [only(bucket(json!({"cost": {"estimat": 1}}))), "limits.a.cost.estimat", "\"estimate\"?"],
            [{"mode": "zzzzzzzzz"}, "mode", "expected one of: enforce, shadow"],
        ]),
    );
}

#[test]
fn what_is_no_policy_at_all_is_refused() {
    for (bytes, cause) in [
        (&b"limits:\n  a: {}"[..], "neither JSON nor a google.protobuf.Struct"),
        (b"{\"limits\": {\n", "line 2"),
        (b"[]", "a policy is a map"),
        (b"", "at least one limit or rule"),
        (b"{}", "at least one limit or rule"),
    ] {
        let error = Policy::load(bytes).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn wrong_settings_are_named() {
    let token = "0".repeat(64);
    check(
        "",
        policy_with,
        json!([
            [{"namespace": "a.b"}, "namespace", "letters, digits"],
            [{"namespace": null}, "namespace", "has no value"],
            [{"namespace": ["a"]}, "namespace", "expected text"],
            [{"dialects": ["envoy", "azure-devops"]}, "dialects", "the same header"],
            [{"dialects": ["ietf", "ietf"]}, "dialects", "the same header"],
            [{"ipv6_prefix": 0}, "ipv6_prefix", "from 1 to 128"],
            [{"ipv6_prefix": 320}, "ipv6_prefix", "from 1 to 128"],
            [{"max_waiting": 1.5}, "max_waiting", "a whole number"],
            [{"case_sensitive_paths": "maybe"}, "case_sensitive_paths", "true or false"],
            [{"response": {"status": 65_965}}, "response.status", "from 200 to 599"],
            [{"response": {"content_type": "a\r\nb: c"}}, "response.content_type", "printable"],
            [{"usage_path": "/"}, "usage_path", "not the root"],
            [{"status": {"path": "/{a}", "token_sha256": token}}, "status.path", "a plain path"],
            [{"status": {"token_sha256": "secret"}}, "status.token_sha256", "64 hex digits"],
            [{"status": {}}, "status.token_sha256", "is required"],
            [{"alerts": {"cluster": ""}}, "alerts.cluster", "is empty"],
            [{"alerts": {"cluster": "a", "repeat": "0s"}}, "alerts.repeat", "at least 1s"],
            [{"alerts": {"cluster": "a", "contact": "mail"}}, "alerts.contact", "unknown source"],
            [{"rules": []}, "rules", "is empty"],
            [{"limits": {"a b": bucket(json!({}))}}, "limits.a b", "letters, digits"],
            [only(json!({})), "limits.a", "exactly one of"],
            [only(json!({"concurrency": {"max": 1}, "cost": 2})), "limits.a.cost", "applies only to"],
        ]),
    );
}

#[test]
fn wrong_fields_of_a_limit_are_named() {
    check(
        "limits.a",
        |more| only(bucket(more)),
        json!([
            [{"concurrency": {"max": 1}}, "", "exactly one of"],
            [{"label": "a,b"}, ".label", "printable ASCII"],
            [{"label": "é"}, ".label", "printable ASCII"],
            [{"key": "ip"}, ".key", "expected a list"],
            [{"key": ["header:"]}, ".key[0]", "needs a name"],
            [{"key": ["ip |"]}, ".key[0]", "unknown source"],
            [{"key": ["header:a b"]}, ".key[0]", "not a header name"],
            [{"key": ["path:vm"]}, ".key", "must capture {vm}"],
            [{"cost": 11}, ".cost", "can never fit"],
            [{"cost": -1}, ".cost", "not \"-1\""],
            [{"cost": {"header": "a b"}}, ".cost.header", "not a header name"],
            [{"cost": {"statuses": []}}, ".cost.statuses", "is empty"],
            [{"cost": {"statuses": [600]}}, ".cost.statuses", "from 100 to 599"],
        ]),
    );
}

#[test]
fn wrong_numbers_are_named() {
    check_kind(
        "bucket",
        json!({}),
        json!([
            [{"every": "1s"}, "capacity", "is required"],
            [{"capacity": 1}, "every", "is required"],
        ]),
    );
    check_kind(
        "bucket",
        json!({"capacity": 1, "every": "1s"}),
        json!([
            [{"capacity": -1}, "capacity", "not \"-1\""],
            [{"capacity": "NaN"}, "capacity", "not \"NaN\""],
            [{"refill": 0}, "refill", "more than 0"],
            [{"refill": 0.000001}, "refill", "from 0.00001"],
            [{"every": 60}, "every", "a duration"],
            [{"every": "-1s"}, "every", "a duration"],
            [{"every": "1M"}, "every", "a duration"],
            [{"every": "0s"}, "every", "at least 1ms"],
            [{"align": "utc", "stepped": false}, "align", "needs steps"],
        ]),
    );
    check_kind(
        "usage",
        json!({"limit": 10, "window": "1m"}),
        json!([
            [{"window": "29ms"}, "window", "at least 30ms"],
            [{"warn_at": 11}, "warn_at", "11 is above the limit of 10"],
            [{"block_at": 9.5}, "block_at", "9.5 is below the limit of 10"],
            [{"max_delay": "0s"}, "max_delay", "at least 1ms"],
            [{"pressure": {"limit": 1}}, "pressure.total", "unless there is a `header`"],
            [{"pressure": {"limit": 11, "total": 1}}, "pressure.limit", "above the usage limit"],
            [{"pressure": {"limit": 1, "header": "a b"}}, "pressure.header", "not a header name"],
        ]),
    );
    check_kind(
        "upstream",
        json!({}),
        json!([
            [{"release_rate": 0}, "release_rate", "more than 0"],
            [{"probe_timeout": "0s"}, "probe_timeout", "at least 1ms"],
            [{"statuses": [99]}, "statuses", "from 100 to 599"],
            [{"budgets": []}, "budgets", "from 1 to 64 budgets"],
            [{"except_budgets": ["core, search"]}, "except_budgets", "letters, digits"],
        ]),
    );
    check_kind("concurrency", json!({}), json!([[{"max": 0}, "max", "more than 0"]]));
}

#[test]
fn a_duration_at_the_very_end_of_the_range_is_an_error_like_any_other() {
    check_kind(
        "bucket",
        json!({"capacity": 1}),
        json!([
            [{"every": "18446744073709551615s 1000ms"}, "every", "a duration"],
            [{"every": "584542046090y 19767615s 1000ms"}, "every", "a duration"],
        ]),
    );
}

#[test]
fn an_override_cannot_change_what_the_state_depends_on() {
    let whole = |limit: Value| {
        move |more| only(merged(limit.clone(), json!({"overrides": [merged(json!({"match": [{"ip": "::1"}]}), more)]})))
    };
    check(
        "limits.a.overrides[0]",
        whole(bucket(json!({}))),
        json!([
            [{}, "", "the limit's own kind"],
            [{"usage": {"limit": 1}}, "", "the limit's own kind"],
            [{"unlimited": true, "bucket": {}}, ".unlimited", "cannot be combined"],
            [{"bucket": {"stepped": true}}, ".bucket.stepped", "cannot be changed"],
            [{"bucket": {"align": "utc"}}, ".bucket.align", "cannot be changed"],
        ]),
    );
    check(
        "limits.a.overrides[0]",
        whole(json!({"usage": {"limit": 10, "window": "1m"}})),
        json!([
            [{"usage": {"window": "2m"}}, ".usage.window", "cannot be changed"],
            [{"usage": {"pressure": {"limit": 1, "total": 1}}}, ".usage.pressure", "cannot be changed"],
        ]),
    );
}

#[test]
fn limits_in_one_pool_need_one_window() {
    let pooled =
        |window| json!({"usage": {"limit": 9, "window": window, "pressure": {"limit": 1, "total": 9, "pool": "db"}}});
    let error = refusal(&json!({"limits": {"a": pooled("1m"), "b": pooled("2m")}}));
    assert!(error.starts_with("limits.a.usage.window: ") && error.contains("\"b\""), "{error}");
}

#[test]
fn wrong_rules_are_named() {
    let small = json!([{"match": [{"ip": "::1"}], "bucket": {"capacity": 2}}]);
    let limits = json!({
        "a": bucket(json!({})),
        "vm": bucket(json!({"key": ["path:vm"]})),
        "tiered": bucket(json!({"overrides": small})),
        "slots": {"concurrency": {"max": 1}},
    });
    check(
        "rules[0]",
        |rule| json!({"limits": limits, "rules": [rule]}),
        json!([
            [{}, ".limits", "is required"],
            [{"match": null, "deny": true}, ".match", "has no value"],
            [{"match": [], "deny": true}, ".match", "is empty"],
            [{"match": [{}], "deny": true}, ".match[0]", "is empty"],
            [{"limits": [["a", 2]]}, ".limits[0]", "a list"],
            [{"name": "a\nb", "deny": true}, ".name", "one line"],
            [{"deny": true, "limits": []}, ".deny", "cannot be combined"],
            [{"deny": true, "continue": true}, ".deny", "cannot be combined"],
            [{"limits": ["nothing-like-it"]}, ".limits[0]", "no limit called \"nothing-like-it\""],
            [{"limits": [{"name": "a", "weight": 0}]}, ".limits[0].weight", "more than 0"],
            [{"limits": [{"name": "a", "weight": 10.5}]}, ".limits[0].weight", "10.5 can never fit"],
            [{"limits": [{"name": "tiered", "weight": 3}]}, ".limits[0].weight", "whose capacity is 2"],
            [{"limits": [{"name": "slots", "weight": 2}]}, ".limits[0].weight", "applies only to"],
            [{"match": [{"path": "/{vm}"}, {"path": "/a/{id}"}], "limits": ["a", "vm"]}, ".limits[1]", "must capture {vm}"],
        ]),
    );
}

#[test]
fn wrong_matches_are_named() {
    check(
        "rules[0].match[0].",
        |entries| json!({"rules": [{"match": [entries], "deny": true}]}),
        json!([
            [{"ip": "10.0.0.0/33"}, "ip", "neither an address nor a CIDR block"],
            [{"host": "a.test:80"}, "host", "without a port"],
            [{"host": "a.*.test"}, "host", "may start with"],
            [{"header:a": ""}, "header:a", "never matches"],
            [{"path:vm": "x"}, "path:vm", "captures {vm}"],
            [{"path": "a"}, "path", "starts with /"],
            [{"path": "/a?b=c"}, "path", "no query"],
            [{"path": "/a/*"}, "path", "a whole segment"],
            [{"path": "/a{*b}"}, "path", "a whole segment"],
            [{"path": "/{*a}/b"}, "path", "must come last"],
            [{"path": "/{a}/{a}"}, "path", "the same name"],
            [{"path": "/{}"}, "path", "a capture's name"],
            [{"path": "/a/../b"}, "path", "no dot segments"],
        ]),
    );
}

#[test]
fn an_error_is_one_line_whatever_the_policy_holds() {
    assert_eq!(refusal(&policy_with(json!({"a\r\n\u{1b}b": 1}))).matches(char::is_control).count(), 0);
}
