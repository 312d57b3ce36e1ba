//! The forms in which a policy arrives, and the defaults that fill it in.

use prost::Message;
use prost_types::value::Kind as Proto;
use serde_json::{Value, json};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use super::{bucket, load, merged, only};
use crate::policy::{Dialect, FilterState, Kind, OnMissingKey, Pace, Policy, Source};
use crate::units::{Amount, Span};

/// As Envoy turns YAML into a Struct: small integers become doubles, and other numbers strings.
fn proto(value: &Value) -> prost_types::Value {
    let kind = match value {
        Value::Null => Proto::NullValue(0),
        Value::Bool(flag) => Proto::BoolValue(*flag),
        Value::Number(number) => match number.as_i64().and_then(|whole| i32::try_from(whole).ok()) {
            Some(small) => Proto::NumberValue(small.into()),
            None => Proto::StringValue(number.to_string()),
        },
        Value::String(text) => Proto::StringValue(text.clone()),
        Value::Array(items) => Proto::ListValue(prost_types::ListValue { values: items.iter().map(proto).collect() }),
        Value::Object(_) => Proto::StructValue(fields(value)),
    };
    prost_types::Value { kind: Some(kind) }
}

fn fields(map: &Value) -> prost_types::Struct {
    let entries = map.as_object().unwrap().iter().map(|(name, value)| (name.clone(), proto(value)));
    prost_types::Struct { fields: entries.collect() }
}

fn meaning(bytes: &[u8]) -> String {
    format!("{:?}", Policy::load(bytes).unwrap())
}

fn kind(limit: Value) -> Kind {
    load(&only(limit)).limits.remove(0).kind
}

#[test]
fn a_struct_means_the_same_as_json() {
    let json = include_bytes!("../../../tests/golden/0.1/policy.json");
    assert_eq!(meaning(&fields(&serde_json::from_slice(json).unwrap()).encode_to_vec()), meaning(json));
}

#[test]
fn a_struct_that_begins_with_a_newline_and_a_brace_is_not_taken_for_json() {
    let labelled = (1..100).map(|length| only(bucket(json!({"label": "x".repeat(length)}))));
    let document = labelled.into_iter().find(|it| fields(it).encode_to_vec().starts_with(b"\n{")).unwrap();
    assert_eq!(meaning(&fields(&document).encode_to_vec()), meaning(document.to_string().as_bytes()));
}

#[test]
fn a_struct_is_refused_in_the_same_words_as_json() {
    for document in [only(json!({"bucket": {"capcity": 1}})), only(bucket(json!({"max_keys": 0}))), only(Value::Null)] {
        let error = Policy::load(&fields(&document).encode_to_vec()).unwrap_err();
        assert_eq!(error.to_string(), super::refusal(&document));
    }
}

#[test]
fn json_as_editors_save_it_reads_the_same() {
    let document = only(bucket(json!({})));
    let saved = format!("\u{feff}\r\n{}\r\n", serde_json::to_string_pretty(&document).unwrap().replace('\n', "\r\n"));
    assert_eq!(meaning(saved.as_bytes()), meaning(document.to_string().as_bytes()));
}

#[test]
fn numbers_may_be_strings_or_doubles() {
    let plain = kind(json!({"bucket": {"capacity": 5_000_000_000_u64, "refill": 0.5, "every": "1s"}}));
    assert_eq!(kind(json!({"bucket": {"capacity": "5000000000", "refill": "0.5", "every": "1s"}})), plain);
    assert_eq!(kind(json!({"bucket": {"capacity": 5e9, "refill": "5e-1", "every": "1000ms"}})), plain);
    assert!(matches!(kind(json!({"concurrency": {"max": 12.0}})), Kind::Concurrency(slots) if slots.max == 12));
}

#[test]
fn match_values_may_be_numbers_or_booleans() {
    let policy = load(&json!({"rules": [{"match": [{"header:x": [12.0, true, 0.5]}], "deny": true}]}));
    assert_eq!(policy.rules[0].when[0].conditions[0].values, ["0.5", "12", "true"].map(str::as_bytes));
}

#[test]
fn durations_take_every_documented_unit() {
    for (text, millis) in
        [("0s", 0), ("250ms", 250), ("2.2s", 2_200), ("5m", 300_000), ("1h", 3_600_000), ("1d", 86_400_000)]
    {
        let Kind::Bucket(bucket) = kind(json!({"bucket": {"capacity": 1, "every": "1s", "max_wait": text}})) else {
            panic!()
        };
        assert_eq!(bucket.max_wait, Span::millis(millis), "{text}");
    }
}

#[test]
fn the_smallest_policy_gets_the_documented_defaults() {
    let policy = load(&only(bucket(json!({}))));
    assert_eq!((policy.namespace.as_str(), policy.shadow), ("default", false));
    assert_eq!((policy.dialects.as_slice(), policy.filter_state), (&[Dialect::XRatelimit][..], FilterState::Limited));
    assert_eq!((policy.waiting.requests, policy.waiting.per_key, policy.waiting.bytes), (10_000, 1_000, 256 << 20));
    assert!(policy.status.is_none() && policy.usage_path.is_none() && policy.alerts.is_none());
    assert_eq!(policy.rules[0].limits, [(0, Amount::ONE)]);
    let limit = &policy.limits[0];
    assert_eq!((limit.label.as_str(), limit.max_keys, limit.ipv6_prefix), ("a", 100_000, 64));
    assert_eq!((limit.on_missing_key, limit.cost.estimate), (OnMissingKey::Shared, Amount::ONE));
    assert_eq!((limit.headers, limit.show_key, limit.fold_case), (true, false, false));
    let Kind::Bucket(bucket) = limit.kind else { panic!() };
    assert_eq!((bucket.refill, bucket.pace, bucket.max_wait), (bucket.capacity, Pace::Continuous, Span::ZERO));
}

#[test]
fn usage_and_gates_get_the_documented_defaults() {
    let Kind::Usage(usage) = kind(json!({"usage": {"limit": 200, "window": "5m"}})) else { panic!() };
    assert_eq!(
        (usage.warn_at, usage.block_at, usage.max_delay),
        (Amount::whole(160), Amount::whole(400), Span::secs(30))
    );
    let Kind::Upstream(gate) = kind(json!({"upstream": {}})) else { panic!() };
    assert_eq!((gate.default_reset, gate.max_reset, gate.max_wait), (Span::secs(900), Span::DAY, Span::secs(30)));
    assert_eq!(
        (gate.probe_timeout, gate.release_gap, gate.release_time),
        (Span::secs(10), Span::millis(20), Span::secs(20))
    );
}

#[test]
fn an_override_replaces_only_the_numbers_that_it_names() {
    let numbers = json!({"capacity": 10, "refill": 2, "every": "1m", "stepped": true, "max_wait": "3s"});
    let overrides = json!([{"match": [{"jwt:plan": "gold"}], "bucket": {"capacity": 60}}]);
    let policy = load(&only(json!({"bucket": numbers, "overrides": overrides})));
    assert_eq!(*policy.limits[0].numbers(Some(0)), kind(json!({"bucket": merged(numbers, json!({"capacity": 60}))})));
}

#[test]
fn a_limit_keeps_its_table_until_its_kind_key_window_or_size_changes() {
    let table = |limit: Value| load(&only(limit)).limits[0].table_id("default");
    let plain = table(bucket(json!({})));
    assert_eq!(table(json!({"bucket": {"capacity": 3, "refill": 1, "every": "1h"}, "label": "x", "cost": 2})), plain);
    assert_ne!(table(bucket(json!({"key": ["ip"]}))), plain);
    assert_ne!(table(bucket(json!({"max_keys": 5}))), plain);
    assert_ne!(table(bucket(json!({"key": ["ip", "host"]}))), table(bucket(json!({"key": ["ip | host"]}))));
    assert_ne!(load(&only(bucket(json!({})))).limits[0].table_id("other"), plain);
    let usage = |limit: u32, window: &str| table(json!({"usage": {"limit": limit, "window": window}}));
    assert_eq!(usage(1, "1m"), usage(2, "60s"));
    assert_ne!(usage(1, "1m"), usage(1, "2m"));
    assert_ne!(usage(10, "1m"), plain);
}

#[test]
fn a_source_is_written_as_it_is_read() {
    let plain = ["ip", "method", "host", "path", "peer", "route"];
    let named = ["ip:x-a", "path:Vm", "header:x-a", "query:A", "cookie:A", "jwt:https://a.test/b", "property:a.b"];
    for text in plain.into_iter().chain(named) {
        assert_eq!(Source::parse(text).unwrap().to_string(), text);
    }
    assert_eq!(Source::parse(" header: X-Key "), Ok(Source::Header("x-key".into())));
    assert_eq!(Source::parse("header:Host"), Ok(Source::Header(":authority".into())));
}
