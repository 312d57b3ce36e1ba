//! Istio's kinds of proxy, and what a policy can see and do in each. `render` and `check` both go by this.

use tidegate::policy::{Kind, Policy, Source};

use crate::needs;

/// The annotation in which `render` says what a resource attaches to. Labels and Gateways do not show it.
pub const ANNOTATION: &str = "tidegate/proxy";

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Proxy {
    Gateway,
    Sidecar,
    #[value(skip)]
    Waypoint,
}

impl Proxy {
    pub fn named(name: &str) -> Option<Self> {
        let all = [("gateway", Self::Gateway), ("sidecar", Self::Sidecar), ("waypoint", Self::Waypoint)];
        all.into_iter().find(|(own, _)| *own == name).map(|(_, proxy)| proxy)
    }

    /// A gateway, if one of the labels is among those that Istio puts on gateways.
    pub fn labelled<'a>(mut labels: impl Iterator<Item = (&'a str, &'a str)>) -> Self {
        let is_gateways = |(name, value): (&str, &str)| {
            name == "istio"
                || name.ends_with("/gateway-name")
                || value.starts_with("istio-") && value.contains("gateway")
        };
        if labels.any(is_gateways) { Self::Gateway } else { Self::Sidecar }
    }

    /// A code and a message for each source of the policy's that does not name the caller here.
    pub fn blind_spots(self, policy: &Policy) -> Vec<(&'static str, String)> {
        let (name, identity) = match self {
            Self::Gateway => return Vec::new(),
            Self::Sidecar => ("sidecar", "peer"),
            Self::Waypoint => ("waypoint", r"property:filter_state.io\.istio\.peer_principal"),
        };
        let (sources, mut found) = (needs::sources(policy), Vec::new());
        let advice = format!("read `{identity}`, the identity that mutual TLS has proved");
        if sources.contains(&Source::Ip) {
            let cause =
                format!("a {name} does not set use_remote_address, so a client picks its own in X-Forwarded-For");
            found.push(("forgeable-ip", format!("the policy reads `ip`, and {cause}; {advice}")));
        }
        if self == Self::Waypoint && sources.contains(&Source::Peer) {
            let cause = "a waypoint ends TLS on another listener, so it is always missing";
            found.push(("peer-missing", format!("the policy reads `peer`, and {cause}; {advice}")));
        }
        found
    }
}

/// Such a policy is about the calls that a pod makes. Any other is about those that it takes.
pub fn has_only_gates(policy: &Policy) -> bool {
    !policy.limits.is_empty() && policy.limits.iter().all(|limit| matches!(limit.kind, Kind::Upstream(_)))
}
