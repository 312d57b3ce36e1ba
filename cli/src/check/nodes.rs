//! Errors in the cluster through which the filter follows Redis Cluster's redirects.

use tidegate::policy::Policy;

use super::envoy::{cluster, is_tcp, missing_cluster};
use super::warning::Warning;
use crate::input::Filter;
use crate::input::yaml::Node;
use crate::needs;

pub(super) fn errors(policy: &Policy, filter: &Filter<'_>) -> Vec<Warning> {
    let Some(name) = needs::nodes_cluster(policy) else { return Vec::new() };
    let mut errors = Vec::from_iter(missing_cluster(filter, "fleet", name));
    errors.extend(cluster(filter, name).and_then(lacking));
    errors.extend(filter.root.all().filter(|node| can_lead_to(node, name)).map(|node| {
        let message = format!("this can lead to the cluster {name:?}, through which a client could reach any address");
        (node.place, "redis-nodes-routed", message)
    }));
    errors
}

fn lacking(cluster: &Node) -> Option<Warning> {
    let settings = [
        (cluster.text("type") == Some("ORIGINAL_DST"), "`type: ORIGINAL_DST`"),
        (cluster.text("lb_policy") == Some("CLUSTER_PROVIDED"), "`lb_policy: CLUSTER_PROVIDED`"),
        (
            cluster.is_true("original_dst_lb_config.use_http_header"),
            "`original_dst_lb_config: {use_http_header: true}`",
        ),
        (is_tcp(cluster), "an upstream_config of envoy.upstreams.http.tcp"),
    ];
    let (_, setting) = settings.into_iter().find(|(is_set, _)| !is_set)?;
    Some((cluster.place, "redis-nodes-cluster", format!("the cluster for `nodes_cluster` needs {setting}")))
}

/// Routes, mirrors and TCP proxies all say where they lead in these fields.
fn can_lead_to(node: &Node, name: &str) -> bool {
    let weighted = node.list("weighted_clusters.clusters").iter().any(|it| it.text("name") == Some(name));
    weighted || node.text("cluster") == Some(name) || node.get("cluster_header").is_some()
}
