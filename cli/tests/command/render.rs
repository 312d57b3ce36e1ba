//! `render`. Real Envoy loads what it writes in tests/envoy/test_cli_render.py.

use serde_json::json;

use super::{Folder, column, policy};

const TARGETS: [&str; 3] = ["envoy", "istio", "envoy-gateway"];

#[test]
fn awkward_values_mean_the_same_in_every_target() {
    let yaml = r#"---
response: {body: "{{policy}} \"q\"\n\u0085 é: #"}
limits:
  "on": {key: ["header:v"], bucket: {capacity: 0.5, every: 1h}, cost: 0.5}
rules:
  - {name: "no", match: [{"header:v": [1.10, "010", "y", 5000000000, "1_000", ~x]}], limits: ["on"]}
"#;
    let json = r#"{"response": {"body": "{{policy}} \"q\"\n\u0085 é: #"},
	"limits": {"on": {"key": ["header:v"], "bucket": {"capacity": 5e-1, "every": "1h"}, "cost": 0.5}},
	"rules": [{"name": "no", "match": [{"header:v": ["1.10", "010", "y", 5000000000, "1_000", "~x"]}], "limits": ["on"]}]}"#;
    let sources = [("a.yaml", yaml), ("b.yaml", &yaml[4..]), ("c.json", json)];
    for ((name, text), target) in sources.into_iter().flat_map(|source| TARGETS.map(|target| (source, target))) {
        let rendered = Folder::new().with(name, text).run(&format!("render {name} --for {target}")).out;
        let folder = Folder::new().with("out.yaml", &rendered);
        for value in ["1.10", "010", "y", "5000000000", "1_000", "~x"] {
            let report = folder.run(&format!("explain out.yaml GET / -H v:{value} --repeat 2 --json")).json();
            assert_eq!(
                (&report["rules"], &report["body"]),
                (&json!(["no"]), &json!("{{policy}} \"q\"\n\u{85} é: #")),
                "{rendered}"
            );
        }
    }
}

#[test]
fn an_envoy_config_keeps_the_policys_comments() {
    let ran = policy("# Why.\r\nlimits:\r\n  a: {concurrency: {max: 1}} # And why.\r\n")
        .run("render policy.yaml --for envoy");
    assert!(ran.out.contains("  # Why.\n") && ran.out.contains("} # And why.\n") && !ran.out.contains('\r'));
}

#[test]
fn timeouts_outlast_the_longest_wait() {
    let folder = policy("limits: {a: {upstream: {max_wait: 1h}}}");
    assert!(folder.run("render policy.yaml --for envoy").out.contains("stream_idle_timeout: 3900s"));
    assert!(folder.run("render policy.yaml --for envoy-gateway").out.contains("streamIdleTimeout: 65m"));
}

#[test]
fn claims_are_wired_up_or_else_warned_of() {
    let folder = policy("limits: {a: {key: ['jwt:sub'], concurrency: {max: 1}}}");
    assert!(folder.run("render policy.yaml --for envoy").err.contains("--jwks"));
    assert!(folder.run("render policy.yaml --for envoy-gateway").err.contains("metadata_key"));
    assert!(folder.run("render policy.yaml --for istio").out.contains("    jwt: {metadata_key: payload}\n"));
    let config = folder.run("render policy.yaml --for envoy --jwks https://login.example/keys").out;
    assert_eq!(folder.with("out.yaml", config).run("check --strict out.yaml").code, 0);
}

#[test]
fn a_manifest_has_the_image_the_target_and_the_clusters_that_the_filter_calls() {
    let folder = policy("alerts: {cluster: am}\nlimits: {a: {concurrency: {max: 1}}}");
    let options = "--image oci://images.example/t:1 --namespace shop --alertmanager am.monitoring:9093";
    let istio = folder.run(&format!("render policy.yaml --for istio {options} --selector app=cart"));
    let gateway =
        folder.run(&format!("render policy.yaml --for envoy-gateway {options} --gateway public --listener http"));
    let cluster = "{address: am.monitoring, port_value: 9093}";
    for (ran, parts) in [
        (istio, ["\"oci://images.example/t:1\"", "matchLabels: {app: cart}", "kind: EnvoyFilter", cluster]),
        (gateway, ["\"images.example/t:1\"", "kind: Gateway, name: public", "kind: EnvoyPatchPolicy", cluster]),
    ] {
        assert!(ran.err.is_empty() && parts.iter().all(|part| ran.out.contains(part)), "{}{}", ran.out, ran.err);
        let report = Folder::new().with("out.yaml", ran.out).run("check --json out.yaml").json();
        assert_eq!(column(&report["policies"][0]["limits"], "name"), json!(["a"]));
    }
}

#[test]
fn a_wrong_policy_or_server_renders_nothing() {
    let ran = policy("limits: {a: {}}").run("render policy.yaml --for istio");
    assert_eq!((ran.code, ran.out.as_str()), (1, ""));
    for server in ["app", "app:99999", "ftp://app", "https://app/path", "redis://user:secret@app"] {
        assert_eq!(policy("").run(&format!("render policy.yaml --for envoy --upstream {server}")).code, 2, "{server}");
    }
}

#[test]
fn an_options_text_stays_one_value() {
    let folder = policy("limits: {a: {concurrency: {max: 1}}}");
    for (target, option) in
        [("envoy", "cors-origin"), ("envoy", "module"), ("istio", "name"), ("envoy-gateway", "image")]
    {
        let out = folder.run(&format!("render policy.yaml --for {target} --{option} {{{{x}}}},\"#")).out;
        assert!(out.contains(r##": "{{x}},\"#""##), "{out}");
    }
    assert!(
        folder.run("render policy.yaml --for envoy --upstream no:80").out.contains("{address: \"no\", port_value: 80}")
    );
}

#[test]
fn a_server_takes_its_port_from_its_scheme_unless_it_has_one() {
    let folder = policy("limits: {a: {concurrency: {max: 1}}}");
    let cases = [
        ("App_1:80", "app_1, port_value: 80}", false),
        ("http://app:443/", "app, port_value: 443}", false),
        ("https://xn--bcher-kva.example", "xn--bcher-kva.example, port_value: 443}", true),
        ("rediss://[2001:DB8::1]", "\"2001:db8::1\", port_value: 6379}", true),
    ];
    for (server, address, tls) in cases {
        let out = folder.run(&format!("render policy.yaml --for envoy --upstream {server}")).out;
        assert!(out.contains(address) && out.contains("transport_socket") == tls, "{out}");
    }
}
