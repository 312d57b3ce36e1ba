//! Replies of the policy's own, and what gRPC callers are told.

use serde_json::{Value, json};
use tidegate::sim::{Exchange, Request, Response};
use tidegate::units::Span;

use crate::rig::{Rig, Seen, merged, only};

fn every(period: &str, more: Value) -> Value {
    merged(json!({"bucket": {"capacity": 1, "every": period}}), more)
}

fn body(exchange: &Exchange) -> String {
    String::from_utf8_lossy(&exchange.reply.as_ref().unwrap().body).into()
}

fn second(policy: &Value, content_type: &str) -> Exchange {
    let mut rig = Rig::new(policy);
    rig.get("/");
    rig.advance(Span::millis(500));
    let id = rig.submit(&Request::new("POST", "/").header("content-type", content_type));
    rig.finish(id, &Response::new(200))
}

#[test]
fn a_template_and_headers_are_filled_with_the_refusing_limits_figures() {
    let headers = json!({"X-Quota": " ${remaining}/${limit} ", "Retry-After": "1${retry_after}", "link": "</plans>"});
    let response = json!({"status": 402, "template": "${label} ${retry_after} ${reset} $${x}", "headers": headers});
    let limit =
        json!({"label": "Free plan", "bucket": {"capacity": 5, "every": "50s"}, "cost": 3, "response": response});
    let refusal = second(&only(limit), "text/plain");
    assert_eq!(refusal.status(), Some(402));
    assert_eq!(body(&refusal), format!("Free plan 10 {} ${{x}}", refusal.number("x-ratelimit-reset").unwrap()));
    let found = ["x-quota", "retry-after", "link", "content-type"].map(|name| refusal.headers.text(name).unwrap());
    assert_eq!(found, ["2/5", "110", "</plans>", "text/plain"]);
}

#[test]
fn the_limit_with_the_longest_wait_answers_then_its_rule_then_the_policy() {
    let says = |text: &str| json!({"response": {"body": text}});
    for (slow, rule, expected) in
        [(says("slow"), says("rule"), "slow"), (json!({}), says("rule"), "rule"), (json!({}), json!({}), "${policy}")]
    {
        let limits = json!({"fast": every("10s", says("fast")), "slow": every("1h", slow)});
        let rules = [merged(json!({"limits": ["fast", "slow"]}), rule)];
        let policy = merged(json!({"limits": limits, "rules": rules}), says("${policy}"));
        assert_eq!(body(&second(&policy, "text/plain")), expected);
    }
}

#[test]
fn headers_alone_keep_the_dialects_body_and_reach_a_denial_too() {
    let response = json!({"headers": {"x-why": "plan"}});
    let refusal = second(&only(every("1m", json!({"response": response}))), "text/plain");
    assert!(body(&refusal).contains("\"status\":429"));
    let denial = second(&json!({"rules": [{"deny": true, "response": response}]}), "text/plain");
    assert_eq!([&refusal, &denial].map(|it| it.headers.text("x-why")), [Some("plan"); 2]);
}

#[test]
fn a_gate_fills_a_template_though_it_has_no_quota() {
    let mut rig = Rig::new(&only(
        json!({"upstream": {"max_wait": "0s"}, "response": {"template": "${retry_after} ${limit} ${reset}"}}),
    ));
    rig.call("/", &crate::rig::throttled(40));
    assert_eq!(body(&rig.get("/")), format!("40 0 {}", (rig.start + Span::secs(40)).seconds()));
}

#[test]
fn only_grpc_callers_and_the_envoy_dialect_are_told_not_to_retry() {
    let told = |dialect: &str, content_type| {
        let refusal = second(&merged(only(every("1m", json!({}))), json!({"dialects": [dialect]})), content_type);
        (refusal.headers.text("x-envoy-ratelimited").is_some(), refusal.number("grpc-retry-pushback-ms"))
    };
    assert_eq!([told("ietf", "text/plain"), told("envoy", "text/plain")], [(false, None), (true, None)]);
    assert_eq!(told("ietf", "application/grpc+proto"), (true, Some(59_500)));
}

#[test]
fn a_pushback_fits_the_32_bits_that_clients_read() {
    let refusal = second(&only(every("300d", json!({}))), "application/grpc");
    assert_eq!(refusal.number("grpc-retry-pushback-ms"), Some(i32::MAX as u64));
}

#[test]
fn a_grpc_web_caller_that_has_waited_is_still_refused_in_its_protocol() {
    let mut rig =
        Rig::new(&only(json!({"concurrency": {"max": 1, "max_wait": "1s"}, "response": {"body": "50%\r\nà"}})));
    rig.open("/");
    let id = rig.submit(&Request::new("POST", "/").header("content-type", "application/grpc-web+json"));
    let refusal = rig.finish(id, &Response::new(200));
    assert_eq!(
        (refusal.status(), refusal.headers.text("content-type")),
        (Some(200), Some("application/grpc-web+json"))
    );
    assert!(body(&refusal).contains("grpc-status:8\r\ngrpc-message:50%25%0D%0A%C3%A0\r\n"), "{}", body(&refusal));
}
