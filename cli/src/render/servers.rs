//! The clusters through which Envoy reaches other servers.

use serde::Serialize;
use tidegate::policy::Policy;

use super::endpoint::Endpoint;
use crate::needs;

#[derive(clap::Args)]
#[group(id = "servers")]
pub struct Options {
    /// Redis, for `fleet`: HOST:PORT, or rediss://HOST:PORT for TLS [default: 127.0.0.1:6379]
    #[arg(long, value_name = "SERVER", value_parser = Endpoint::parse)]
    pub redis: Option<Endpoint>,
    /// Alertmanager, for `alerts`: HOST:PORT or a URL [default: 127.0.0.1:9093]
    #[arg(long, value_name = "SERVER", value_parser = Endpoint::parse)]
    pub alertmanager: Option<Endpoint>,
    /// The root certificates, on Envoy's machine, for the servers that it reaches over TLS
    #[arg(long, value_name = "FILE", default_value = "/etc/ssl/certs/ca-certificates.crt")]
    trusted_ca: String,
}

/// What `cluster.yaml` is told.
#[derive(Serialize)]
pub struct Cluster<'a> {
    name: &'a str,
    server: Endpoint,
    trusted_ca: &'a str,
    #[serde(flatten)]
    purpose: Purpose,
}

#[derive(Serialize)]
#[serde(tag = "purpose", rename_all = "lowercase")]
pub enum Purpose {
    Upstream { most_requests: u64 },
    Jwks,
    Alerts,
    Redis { is_cluster: bool },
    Nodes,
}

impl Options {
    pub fn cluster<'a>(&'a self, name: &'a str, server: &Endpoint, purpose: Purpose) -> Cluster<'a> {
        Cluster { name, server: server.clone(), trusted_ca: &self.trusted_ca, purpose }
    }

    /// The clusters that the filter calls.
    pub fn called<'a>(&'a self, policy: &'a Policy) -> Vec<Cluster<'a>> {
        let alerts = policy.alerts.as_ref().map(|alerts| alerts.cluster.as_str());
        let nodes = needs::nodes_cluster(policy);
        let all = [
            (alerts, &self.alertmanager, 9093, Purpose::Alerts),
            (needs::redis_cluster(policy), &self.redis, 6379, Purpose::Redis { is_cluster: nodes.is_some() }),
            (nodes, &self.redis, 6379, Purpose::Nodes),
        ];
        let cluster = |(name, given, port, purpose): (Option<_>, &Option<_>, _, _)| {
            Some(self.cluster(name?, given.as_ref().unwrap_or(&Endpoint::loopback(port)), purpose))
        };
        all.into_iter().filter_map(cluster).collect()
    }
}
