//! Looking a key up by name, and resetting it.

use serde_json::json;
use tidegate::sim::{Request, Response};

use super::site::{fields, monthly, read, sites, unix};
use crate::rig::merged;

const FIGURES: [&str; 5] = ["limit", "used", "remaining", "reset", "state"];

#[test]
fn a_key_is_found_by_its_sources_with_its_plan_or_without_and_by_its_id() {
    for mut site in sites(&monthly()) {
        assert_eq!(site.passed("org=acme&quota=9&start=2029-12-15T00:00:00Z", 4), 4);
        let renewal = unix("2030-01-15T00:00:00Z");
        for _ in 0..3 {
            let told = site.key("query:org=acme&query:quota=9&query:start=2029-12-15T00:00:00Z");
            assert_eq!(fields(&told, FIGURES), json!([9, 4, 5, renewal, "ok"]));
            assert_eq!(fields(&told, ["key", "defaults"]), json!(["acme", []]));
            for query in ["query:org=acme".into(), format!("id={}", told["id"].as_str().unwrap())] {
                let bare = site.key(&query);
                assert_eq!(fields(&bare, FIGURES), json!([3, 4, 0, renewal, "blocked"]));
                assert_eq!(fields(&bare, ["id", "defaults"]), json!([told["id"], ["query:quota", "query:start"]]));
            }
        }
        assert_eq!(fields(&site.key("query:org=nobody"), ["used", "remaining", "state"]), json!([0, 3, "ok"]));
        site.skip_to("2030-01-15T00:00:01Z");
        assert_eq!(site.key("query:org=acme")["used"], 0);
    }
}

#[test]
fn a_key_is_described_as_a_request_would_carry_it_and_that_selects_its_override() {
    let overrides = json!([{"match": [{"jwt:plan": "pro"}], "bucket": {"capacity": 50}}]);
    let key = json!(["jwt:org | ip", "header:x-team", "method"]);
    let limit =
        json!({"key": key, "fold_case": true, "bucket": {"capacity": 5, "every": "300d"}, "overrides": overrides});
    for mut site in sites(&limit) {
        let request = Request::new("GET", "/").header("x-team", "R&D ü").address("[2001:db8::1]:80");
        site.send(&request, &Response::new(200));
        site.send(
            &request.claim("jwt_payload", "org", "Acme").claim("jwt_payload", "plan", "pro"),
            &Response::new(200),
        );
        for (query, left) in [("jwt:org=ACME&jwt:plan=pro", 49), ("jwt%3Aorg=acme", 4), ("ip=2001:db8::2", 4)] {
            assert_eq!(
                site.key(&format!("header:X-Team=r%26d+%C3%BC&method=get&{query}"))["remaining"],
                left,
                "{query}"
            );
        }
        // The operator's own address and method describe nothing.
        for (query, missing) in [("header:x-team=a&method=GET", "`jwt:org`"), ("ip=::1&header:x-team=a", "`method`")] {
            let (status, body) = site.reply("GET", &format!("/.tidegate/key?limit=a&{query}"));
            assert!(status == 400 && body.to_string().contains(missing), "{body}");
        }
    }
}

#[test]
fn a_reset_by_name_or_id_says_whether_the_key_had_spent_anything() {
    let usage = json!({"usage": {"limit": read("quota", 3, 9), "block_at": 3, "window": "1d"}});
    for limit in [monthly(), usage, json!({"bucket": {"capacity": 3, "every": "300d"}})] {
        for mut site in sites(&limit) {
            let id = format!("id={}", site.key("query:org=a")["id"].as_str().unwrap());
            for query in ["query:org=a", &id] {
                assert_eq!(site.operate("POST", "reset", query), json!({"reset": true, "found": false}), "{limit}");
                site.run(500);
                assert_eq!(site.passed("org=a", 3), 3);
                site.run(1_000);
                assert_eq!(site.passed("org=a", 3), 0);
                assert_eq!(site.operate("POST", "reset", query), json!({"reset": true, "found": true}), "{limit}");
                site.run(500);
                assert_eq!(site.key("query:org=a")["used"], 0);
            }
        }
    }
}

#[test]
fn a_wrong_look_up_names_its_cause() {
    let overrides = json!([{"match": [{"query:org": "staff"}], "unlimited": true}]);
    for mut site in sites(&merged(monthly(), json!({"overrides": overrides}))) {
        for (route, status, cause) in [
            ("key?query:org=a", 404, "`limit`"),
            ("key?limit=b&query:org=a", 404, "`limit`"),
            ("key?limit=a", 400, "`query:org` is missing"),
            ("key?limit=a&query:org=", 400, "`query:org` is missing"),
            ("key?limit=a&org=a", 400, "org"),
            ("key?limit=a&query:org=a&query:org=b", 400, "`query:org` is given twice"),
            ("key?limit=a&query:org=a&query:quota=lots", 400, "`query:quota` must be a number"),
            ("key?limit=a&query:org=a&query:start=2030-02-30T00:00:00Z", 400, "`query:start` must be a Unix time"),
            ("key?limit=a&query:org=a&ip=here", 400, "`ip` must be an address"),
            ("key?limit=a&query:org=staff", 400, "`unlimited`"),
            ("key?limit=a&id=12", 400, "16 hex digits"),
            ("top?limit=a", 400, "`top: true`"),
            ("reset?limit=a&query:org=a", 405, "POST"),
        ] {
            let (got, body) = site.reply("GET", &format!("/.tidegate/{route}"));
            assert!(got == status && body.to_string().contains(cause), "{route}: {got} {body}");
        }
        let stranger = site.send(&Request::new("GET", "/.tidegate/key?limit=a&query:org=a"), &Response::new(200));
        assert_eq!(stranger.status(), Some(401));
    }
}
