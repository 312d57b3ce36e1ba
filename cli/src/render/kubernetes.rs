//! Manifests for Istio and Envoy Gateway.

use minijinja::value::Serde;
use minijinja::{Value, context};
use tidegate::policy::Policy;

use super::{servers, write};
use crate::input::yaml::Node;
use crate::needs;

const PLACEHOLDER_IMAGE: &str = concat!("REGISTRY/tidegate:", env!("CARGO_PKG_VERSION"));

#[derive(clap::Args)]
#[group(id = "kubernetes")]
pub struct Options {
    /// The image that holds the module, as `make dist` writes it
    #[arg(long, default_value = PLACEHOLDER_IMAGE)]
    image: String,
    /// The name of the resource
    #[arg(long, default_value = "tidegate")]
    name: String,
    /// Its Kubernetes namespace, which is that of the Gateway or the pods
    #[arg(long, default_value = "default")]
    namespace: String,
    /// The Gateway to attach to
    #[arg(long, value_name = "NAME", default_value = "gateway")]
    gateway: String,
    /// Istio only: attach to the pods that have this label instead; may be repeated
    #[arg(long, value_name = "LABEL=VALUE", value_parser = crate::text::assignment, conflicts_with = "gateway")]
    selector: Vec<(String, String)>,
}

fn lacks_metadata_key(policy: &Policy, tree: &Node) -> bool {
    needs::reads_claims(policy) && tree.get("jwt.metadata_key").is_none()
}

impl Options {
    /// What the templates of both kinds of manifest are told.
    fn context(&self, servers: &servers::Options, policy: &Policy, warnings: &mut Vec<String>) -> Value {
        let placeholders = [
            (self.image == PLACEHOLDER_IMAGE, "the image is a placeholder; name yours with --image"),
            (
                policy.alerts.is_some() && servers.alertmanager.is_none(),
                "Alertmanager is taken to be in the pod; set --alertmanager",
            ),
            (
                needs::redis_cluster(policy).is_some() && servers.redis.is_none(),
                "Redis is taken to be in the pod; set --redis",
            ),
        ];
        warnings.extend(placeholders.into_iter().filter(|(unset, _)| *unset).map(|(_, warning)| warning.into()));
        context! {
            name => &self.name,
            namespace => &self.namespace,
            gateway => &self.gateway,
            selector => Value::from_pairs(self.selector.iter().cloned()),
            image => self.image.strip_prefix("oci://").unwrap_or(&self.image),
            clusters => Serde(servers.called(policy)),
        }
    }

    pub fn istio(&self, servers: &servers::Options, policy: &Policy, tree: &Node, warnings: &mut Vec<String>) -> Value {
        let adds_metadata_key = lacks_metadata_key(policy, tree);
        let kept = tree.fields().iter().filter(|(name, _)| !(adds_metadata_key && name == "jwt"));
        context! {
            adds_metadata_key,
            policy => Value::from_pairs(kept.map(|(name, node)| (name, write::value(node)))),
            ..self.context(servers, policy, warnings)
        }
    }

    pub fn envoy_gateway(
        &self,
        servers: &servers::Options,
        policy: &Policy,
        tree: &Node,
        warnings: &mut Vec<String>,
    ) -> Value {
        let context = self.context(servers, policy, warnings);
        if !self.selector.is_empty() {
            warnings.push("--selector is for Istio; this attaches to the Gateway that --gateway names".into());
        }
        if lacks_metadata_key(policy, tree) {
            warnings.push(
                "set the policy's `jwt: {metadata_key: NAME}` to the name of the SecurityPolicy's JWT provider".into(),
            );
        }
        context
    }
}
