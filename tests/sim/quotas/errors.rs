//! A wrong number or month is refused, with its place and its cause.

use serde_json::json;
use tidegate::policy::Policy;

use crate::rig::{merged, only};

#[test]
fn a_wrong_number_or_month_names_its_field_and_its_cause() {
    let bucket = |more| json!({"bucket": merged(json!({"capacity": 5, "every": "1mo", "align": "utc"}), more)});
    let capacity = |number| bucket(json!({"capacity": number}));
    let overridden = |own| merged(bucket(json!({})), json!({"overrides": [{"match": [{"path": "/"}], "bucket": own}]}));
    let mut wrong = Vec::new();
    for (limit, field, cause) in [
        (json!({"bucket": {"capacity": 5, "every": "1mo"}}), "bucket.every", "`align: utc`"),
        (bucket(json!({"every": "0mo"})), "bucket.every", "12mo"),
        (bucket(json!({"every": "13mo"})), "bucket.every", "12mo"),
        (bucket(json!({"every": "1.5mo"})), "bucket.every", "12mo"),
        (bucket(json!({"every": "1M"})), "bucket.every", "1mo"),
        (bucket(json!({"stepped": false})), "bucket.align", "`stepped`"),
        (bucket(json!({"align": "local"})), "bucket.align", "utc"),
        (bucket(json!({"align": {}})), "bucket.align.from", "required"),
        (bucket(json!({"align": {"from": "ip"}})), "bucket.align.from", "jwt:"),
        (bucket(json!({"refill": 0})), "bucket.refill", "more than 0"),
        (capacity(json!({"from": "jwt:quota"})), "capacity.default", "required"),
        (capacity(json!({"default": 1})), "capacity.from", "required"),
        (capacity(json!({"from": "quota", "default": 1})), "capacity.from", "quota"),
        (capacity(json!({"from": "method", "default": 1})), "capacity.from", "jwt:"),
        (capacity(json!({"from": "jwt:quota", "default": -1})), "capacity.default", "number"),
        (capacity(json!({"from": "jwt:quota", "default": 9, "max": 5})), "capacity.default", "above the max of 5"),
        (capacity(json!({"from": "jwt:quota", "default": 1, "maximum": 5})), "capacity.maximum", "max"),
        (overridden(json!({"align": {"from": "jwt:start"}})), "bucket.align", "override"),
        (json!({"usage": {"limit": 5, "window": "1mo"}}), "usage.window", "duration"),
        (json!({"concurrency": {"max": 5}, "top": true}), "top", "`bucket` and `usage`"),
    ] {
        let error = Policy::load(only(limit.clone()).to_string().as_bytes()).err().map(|error| error.to_string());
        if !error.as_ref().is_some_and(|error| error.contains(field) && error.contains(cause)) {
            wrong.push(format!("{limit}: {error:?}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
