//! `render` and `check` for Redis Cluster. tests/envoy/external/test_redis_cluster.py runs the result.

use serde_json::{Value, json};

use super::{column, policy};

const POLICY: &str = "fleet: {cluster: redis, cluster_mode: true, nodes_cluster: nodes, secret_env: KEY, replicas: 2}
limits: {a: {bucket: {capacity: 5, every: 1m}}}";

fn render(options: &str) -> String {
    policy(POLICY).run(&format!("render policy.yaml --redis rediss://redis.example:6379 --for {options}")).out
}

fn errors(config: &str) -> Value {
    column(&policy(config).run("check policy.yaml --json").json()["errors"], "code")
}

#[test]
fn every_target_asks_all_of_a_names_addresses_and_has_tls_to_each_node() {
    for target in ["envoy", "istio --image images.example/t:1", "envoy-gateway --image images.example/t:1"] {
        let config = render(target);
        let counts = ["STRICT_DNS", "ORIGINAL_DST", "UpstreamTlsContext"].map(|word| config.matches(word).count());
        assert_eq!((counts, errors(&config)), ([1, 1, 2], json!([])), "{config}");
    }
}

#[test]
fn check_refuses_a_nodes_cluster_that_is_incomplete_or_that_a_client_could_aim() {
    let config = render("envoy");
    for (old, new, code) in [
        ("name: nodes", "name: other", "missing-cluster"),
        ("ORIGINAL_DST", "STATIC", "redis-nodes-cluster"),
        ("CLUSTER_PROVIDED", "ROUND_ROBIN", "redis-nodes-cluster"),
        ("use_http_header: true", "use_http_header: false", "redis-nodes-cluster"),
        ("cluster: upstream", "cluster: nodes", "redis-nodes-routed"),
        ("cluster: upstream", "cluster_header: x-to", "redis-nodes-routed"),
        ("cluster: upstream", "weighted_clusters: {clusters: [{name: nodes, weight: 1}]}", "redis-nodes-routed"),
    ] {
        assert!(config.contains(old), "{old} is not in {config}");
        assert_eq!(errors(&config.replacen(old, new, 1)), json!([code]), "{new}");
    }
}
