//! Alerts and the status page, over hours and under floods.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tidegate::sim::{Request, Response};
use tidegate::units::Span;

use crate::rig::{Rig, merged, only, slow_bucket, throttled};

fn watched(limit: Value) -> Rig {
    Rig::new(&merged(
        only(limit),
        json!({
            "alerts": {"cluster": "alertmanager", "contact": "query:mail"},
            "status": {"token_sha256": hex::encode(Sha256::digest("token"))},
        }),
    ))
}

/// Lets a second pass, answers the calls to Alertmanager, and gives their alerts' labels.
fn alerts(rig: &mut Rig, status: u16) -> Vec<Value> {
    rig.advance(Span::SECOND);
    let mut labels = Vec::new();
    for call in rig.calls() {
        assert_eq!((call.cluster.as_str(), call.path.as_str()), ("alertmanager", "/api/v2/alerts"));
        labels.extend(serde_json::from_slice::<Vec<Value>>(&call.body).unwrap().iter().map(|it| it["labels"].clone()));
        rig.answer_call(call.token, Some(status), b"");
    }
    labels
}

fn operate(rig: &mut Rig, method: &str, route: &str) -> Value {
    let id = rig.submit(&Request::new(method, format!("/.tidegate/{route}")).header("authorization", "Bearer token"));
    let reply = rig.finish(id, &Response::new(500)).reply.unwrap();
    assert_eq!(reply.status, 200);
    serde_json::from_slice(&reply.body).unwrap()
}

/// The seconds, of a client's steady requests to all workers, in which an alert went out.
fn alerted_seconds(seconds: usize, status: u16) -> Vec<usize> {
    let mut rig = watched(slow_bucket(1));
    rig.get("/");
    (0..seconds).flat_map(|second| (rig.passed("/", 2), vec![second; alerts(&mut rig, status).len()]).1).collect()
}

#[test]
fn an_alert_is_sent_once_in_each_repeat_whichever_worker_sees_the_key() {
    assert_eq!(alerted_seconds(7_300, 200), [0, 3_600, 7_200]);
}

#[test]
fn an_alert_that_was_not_delivered_is_raised_again_after_a_pause() {
    assert_eq!(alerted_seconds(70, 503), [0, 31, 62]);
}

#[test]
fn a_long_delay_and_a_closed_gate_raise_alerts_with_a_plain_contact() {
    let mut rig = watched(json!({"bucket": {"capacity": 1, "every": "600ms", "max_wait": "1m"}}));
    rig.open_many("/short?mail=bob@example.test", 2);
    rig.open_many("/long?mail=ann@example.test", 3);
    let [alert] = &alerts(&mut rig, 200)[..] else { panic!() };
    assert_eq!([&alert["alertname"], &alert["contact"]], ["TidegateDelayed", "ann@example.test"]);

    let mut rig = watched(json!({"upstream": {}}));
    rig.call("/secret?mail=a@example.test%0d%0aBcc:b@example.test", &throttled(900));
    rig.passed("/secret", 9);
    let [alert] = &alerts(&mut rig, 200)[..] else { panic!() };
    assert_eq!([&alert["alertname"], &alert["contact"]], ["TidegateGateClosed", ""]);
    assert!(!format!("{alert}{}", operate(&mut rig, "GET", "status.json")).contains("secret"));
}

#[test]
fn with_alertmanager_silent_a_flood_keeps_calls_and_lists_bounded_and_then_all_is_still() {
    let mut rig = watched(slow_bucket(1));
    for key in 0..3_000 {
        assert_eq!(rig.passed(&format!("/{key}"), 3), 1);
        rig.advance(Span::millis(4));
        assert!(key % 100 > 0 || (rig.calls().len() <= 4 && rig.calls().iter().all(|call| call.body.len() < 64 << 10)));
    }
    assert_eq!(operate(&mut rig, "GET", "status.json")["recent"].as_array().unwrap().len(), 200);
    rig.advance(Span::secs(15));
    assert!(rig.count("alerts_failed") > 0);
    assert_eq!((rig.count("alerts_sent"), rig.next_timer()), (0, None));
}

#[test]
fn the_status_shows_a_gates_waiters_on_all_workers_and_a_reset_lets_them_go() {
    let mut rig = watched(json!({"upstream": {"max_wait": "15m"}}));
    rig.call("/", &Response::new(429));
    let ids = rig.open_many("/", 6);
    rig.run_to(60_000);
    let gate = operate(&mut rig, "GET", "status.json")["gates"][0].take();
    assert_eq!(json!([gate["active"], gate["deferred"], gate["reset_at"]]), json!([true, 6, "2030-01-01T00:15:00Z"]));
    operate(&mut rig, "POST", &format!("reset?limit=a&id={}", gate["id"].as_str().unwrap()));
    rig.run_to(61_000);
    assert_eq!(rig.tally(&ids), [1, 5, 0]);
}

#[test]
fn a_reset_frees_that_key_alone() {
    let mut rig = watched(merged(slow_bucket(2), json!({"show_key": true})));
    assert_eq!((rig.passed("/a", 7), rig.passed("/b", 3)), (2, 2));
    rig.advance(Span::SECOND);
    let status = operate(&mut rig, "GET", "status.json");
    let entry = status["recent"].as_array().unwrap().iter().find(|it| it["key"] == "/a").unwrap();
    assert_eq!(entry["count"], 5);
    operate(&mut rig, "POST", &format!("reset?limit=a&id={}", entry["id"].as_str().unwrap()));
    assert_eq!((rig.passed("/a", 7), rig.passed("/b", 3)), (2, 0));
}

#[test]
fn a_gates_alert_fires_until_the_reset_and_is_prolonged_if_the_gate_closes_again() {
    let mut rig = watched(json!({"upstream": {}}));
    // For how many seconds each alert fires that a closing of this length raises.
    let mut close = |seconds| -> Vec<u64> {
        rig.call("/", &throttled(seconds));
        rig.advance(Span::SECOND);
        let calls = rig.calls();
        for call in &calls {
            rig.answer_call(call.token, Some(200), b"");
        }
        rig.advance(Span::secs(seconds + 1));
        let alerts = calls.iter().flat_map(|call| serde_json::from_slice::<Vec<Value>>(&call.body).unwrap());
        let time = |it: &Value| humantime::parse_rfc3339(it.as_str().unwrap()).unwrap();
        alerts.map(|it| time(&it["endsAt"]).duration_since(time(&it["startsAt"])).unwrap().as_secs()).collect()
    };
    assert_eq!(close(10), [300]);
    assert_eq!(close(10), [0; 0]);
    assert!(matches!(close(900)[..], [899..=901]));
    // It has ended by now, and `repeat` has not passed.
    assert_eq!(close(900), [0; 0]);
}
