//! Where a call to Alertmanager or Redis goes.

use super::ports::{Call, Runtime};
use crate::policy::{Alerts, Fleet};
use crate::units::Span;

pub(super) struct Target<'a> {
    cluster: &'a str,
    host: &'a str,
    path: &'a str,
    content_type: &'a str,
    header: Option<(&'a [u8], &'a [u8])>,
}

impl<'a> Target<'a> {
    pub(super) fn alertmanager(alerts: &'a Alerts, login: Option<&'a [u8]>) -> Self {
        let header = login.map(|login| (&b"authorization"[..], login));
        Self {
            cluster: &alerts.cluster,
            host: &alerts.host,
            path: &alerts.path,
            content_type: "application/json",
            header,
        }
    }

    /// Either cluster sends the body alone, as raw bytes. `node` is an `IP:PORT`.
    pub(super) fn redis(fleet: &'a Fleet, node: Option<&'a str>) -> Self {
        let (cluster, header) = match fleet.nodes_cluster.as_ref().zip(node) {
            Some((nodes, node)) => (nodes, Some((&b"x-envoy-original-dst-host"[..], node.as_bytes()))),
            None => (&fleet.cluster, None),
        };
        Self { cluster, host: "tidegate", path: "/", content_type: "application/octet-stream", header }
    }

    pub(super) fn post(self, runtime: &impl Runtime, body: &[u8], timeout: Span) -> Option<u32> {
        let Self { cluster, host, path, content_type, header } = self;
        let usual = [(":method", "POST"), (":path", path), (":authority", host), ("content-type", content_type)];
        let mut headers = usual.map(|(name, value)| (name.as_bytes(), value.as_bytes())).to_vec();
        headers.extend(header);
        runtime.call(Call { cluster, headers: &headers, body, timeout })
    }
}
