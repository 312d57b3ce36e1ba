//! `check` on a policy inside an Envoy config or a manifest.

use serde_json::{Value, json};

use super::{Folder, column, fields};

const CONFIG: &str = r#"
static_resources:
  listeners:
  - filter_chains:
    - filters:
      - typed_config:
          use_remote_address: true
          stream_idle_timeout: 61s
          route_config: {virtual_hosts: [{routes: [{route: {timeout: 1s}}]}]}
          http_filters:
          #before
          - name: limiter
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
              config:
                vm_config: {vm_id: a}
                configuration:
                  value:
                    limits:
                      a: {key: [ip], bucket: {capacity: 5, every: 1m, max_wait: 1m}}
          #after
          - name: envoy.filters.http.router
  clusters: [{name: upstream}]
"#;
const CORS: &str = "- name: envoy.filters.http.cors";
const JWT: &str =
    "- {name: envoy.filters.http.jwt_authn, typed_config: {providers: {a: {payload_in_metadata: jwt_payload}}}}";

fn check(text: &str) -> Value {
    Folder::new().with("envoy.yaml", text).run("check envoy.yaml --json").json()
}

/// The codes of the warnings after some replacements.
fn warnings(edits: &[(&str, &str)]) -> Value {
    let report = check(&edits.iter().fold(CONFIG.to_owned(), |text, (old, new)| {
        assert!(text.contains(old), "{old}");
        text.replace(old, new)
    }));
    assert_eq!(report["ok"], true, "{report}");
    column(&report["warnings"], "code")
}

#[test]
fn a_sound_config_has_no_warning_in_either_spelling_of_its_fields() {
    assert_eq!(warnings(&[]), json!([]));
    assert_eq!(warnings(&[("use_remote_address", "useRemoteAddress"), ("typed_config", "typedConfig")]), json!([]));
}

#[test]
fn an_ip_source_needs_use_remote_address() {
    let off = ("use_remote_address: true", "");
    assert_eq!(warnings(&[off]), json!(["forgeable-ip"]));
    assert_eq!(warnings(&[("address: true", "address: off")]), json!(["forgeable-ip"]));
    assert_eq!(warnings(&[off, ("[ip]", "[host]")]), json!([]));
}

#[test]
fn every_timeout_that_runs_during_a_wait_must_outlast_it() {
    let idle = "stream_idle_timeout: 61s";
    for short in [
        "stream_idle_timeout: 60s",
        "request_timeout: {seconds: 30}",
        "common_http_protocol_options: {max_stream_duration: 59.5s}",
    ] {
        assert_eq!(warnings(&[(idle, short)]), json!(["short-timeout"]), "{short}");
    }
    assert_eq!(warnings(&[("timeout: 1s", "idle_timeout: 5s")]), json!(["short-timeout"]));
    let long = ("max_wait: 1m", "max_wait: 6m");
    assert_eq!(warnings(&[long, (idle, "")]), json!(["short-timeout"]));
    assert_eq!(warnings(&[long, ("61s", "0s")]), json!([]));
    assert_eq!(warnings(&[long, ("timeout: 1s", "idle_timeout: 400s")]), json!([]));
    // The wait at a gate, and the release after it, come on top of a bucket's.
    assert_eq!(
        warnings(&[("61s", "110s"), ("   a: {", "   g: {upstream: {}}\n                      a: {")]),
        json!(["short-timeout"])
    );
}

#[test]
fn cors_and_jwt_authn_belong_before_the_filter() {
    let claims = ("[ip]", "['jwt:sub']");
    assert_eq!(warnings(&[("#after", CORS)]), json!(["cors-after"]));
    assert_eq!(warnings(&[("#before", CORS)]), json!([]));
    assert_eq!(warnings(&[claims, ("#after", JWT)]), json!(["jwt-after"]));
    assert_eq!(warnings(&[claims, ("#before", JWT)]), json!([]));
    assert_eq!(warnings(&[claims]), json!(["jwt-missing"]));
    assert_eq!(warnings(&[claims, ("#before", JWT), ("jwt_payload", "other")]), json!(["jwt-missing"]));
}

#[test]
fn allow_on_headers_stop_iteration_is_harmless_without_defer() {
    assert_eq!(warnings(&[("vm_config: {vm_id: a}", "allow_on_headers_stop_iteration: true")]), json!([]));
}

#[test]
fn the_last_entry_of_x_forwarded_for_is_the_balancers_if_envoy_appends_it() {
    let header = ("[ip]", "['ip:X-Forwarded-For']");
    assert_eq!(warnings(&[header]), json!(["balancer-ip"]));
    assert_eq!(warnings(&[header, ("use_remote_address: true", "")]), json!([]));
    assert_eq!(warnings(&[header, ("http_filters:", "skip_xff_append: true\n          http_filters:")]), json!([]));
    assert_eq!(warnings(&[("[ip]", "['ip:x-real-ip']")]), json!([]));
}

#[test]
fn the_cluster_for_alerts_must_exist_unless_clusters_are_discovered() {
    let alerts = ("limits:", "alerts: {cluster: am}\n                    limits:");
    assert_eq!(warnings(&[alerts]), json!(["missing-cluster"]));
    assert_eq!(warnings(&[alerts, ("name: upstream", "name: am")]), json!([]));
    assert_eq!(
        warnings(&[alerts, ("static_resources", "dynamic_resources: {cds_config: {}}\nstatic_resources")]),
        json!([])
    );
}

#[test]
fn a_fleet_needs_its_variables_and_a_cluster_with_the_tcp_upstream() {
    let fleet =
        ("limits:", "fleet: {cluster: r, secret_env: S, password_env: P, replicas: 2}\n                    limits:");
    let variables = ("vm_id: a", "environment_variables: {host_env_keys: [S], key_values: {P: x}}");
    let tcp = "name: r, upstream_config: {typed_config: {'@type': a.tcp.v3.TcpConnectionPoolProto}}";
    assert_eq!(warnings(&[fleet]), json!(["missing-cluster", "missing-variable", "missing-variable"]));
    assert_eq!(warnings(&[fleet, variables, ("name: upstream", "name: r")]), json!(["redis-not-tcp"]));
    let sound = [fleet, variables, ("name: upstream", tcp), ("every: 1m", "every: 1d")];
    assert_eq!(warnings(&sound), json!([]));
    assert_eq!(warnings(&[&sound[..], &[("key: [ip]", "scope: local")]].concat()), json!(["day-long-without-fleet"]));
}

#[test]
fn an_error_has_its_line_in_the_config_also_when_the_policy_is_a_json_string() {
    assert_eq!(check(&CONFIG.replace("capacity: 5", "capacity: -5"))["errors"][0]["line"], 20);
    let as_json = CONFIG.replace("value:", "value: |").replace("limits:", "{\"limits\":");
    let as_json =
        as_json.replace("a: {key: [ip], bucket: {capacity: 5, every: 1m, max_wait: 1m}}", r#"{"a": {"kye": []}}}"#);
    assert_eq!(fields(&check(&as_json)["errors"][0], "line column"), json!([20, 30]));
}

#[test]
fn a_manifest_may_use_merge_keys_since_kubectl_expands_them() {
    let manifest = "kind: Secret\n---\nkind: WasmPlugin\nspec:\n  pluginConfig:\n    limits:\n      a: &a {concurrency: {max: 1}}\n      b: {<<: *a, max_keys: 7}";
    let limits = check(manifest)["policies"][0]["limits"].clone();
    assert_eq!(
        [column(&limits, "kind"), column(&limits, "max_keys")],
        [json!(["concurrency", "concurrency"]), json!([100_000, 7])]
    );
}
