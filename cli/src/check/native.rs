//! What the native module needs of a policy, and of the config around it.

use tidegate::native::properties::{self, COPY_PREFIX};
use tidegate::policy::Policy;

use super::warning::Warning;
use crate::input::yaml::Node;
use crate::input::{Filter, Found, Setting};

/// Adds nothing for the wasm module.
pub(super) fn check(policy: &Policy, found: &Found<'_>, errors: &mut Vec<Warning>, warnings: &mut Vec<Warning>) {
    let (plugin, name_field, filter) = match &found.setting {
        Setting::Envoy(filter) if filter.is_native => (filter.plugin, "filter_name", Some(filter)),
        Setting::Kubernetes(manifest) if manifest.is_native => (&manifest.plugin, "filterName", None),
        _ => return,
    };
    errors.extend(properties::obstacle(policy).map(|cause| (found.node.place, "native-property", cause)));
    if plugin.text(name_field) != Some("tidegate") {
        let place = plugin.get(name_field).unwrap_or(plugin).place;
        errors.push((place, "native-name", format!("the native module needs `{name_field}: tidegate`")));
    }
    // A filter that came alone, as by ECDS, does not show what is before it.
    let shows_its_chain = filter.is_none_or(|filter| filter.manager.is_some());
    for space in properties::copied_namespaces(policy) {
        if shows_its_chain && !filter.is_some_and(|filter| copies(filter, &space)) {
            let message = format!(
                "the native module reads inside the metadata {space} only from a copy: a set_filter_state filter, \
                 after jwt_authn and before Tidegate, must put it in {COPY_PREFIX}{space}, as `render` writes it"
            );
            errors.push((plugin.place, "native-needs-copy", message));
        }
    }
    let has_tags = filter.is_some_and(|filter| filter.root.get("stats_config.stats_tags").is_some());
    if has_tags && plugin.text("dynamic_module_config.metrics_namespace") != Some("wasmcustom") {
        let message = "the shipped stats_tags find the stats only with `metrics_namespace: wasmcustom`";
        warnings.push((plugin.get("dynamic_module_config").unwrap_or(plugin).place, "native-stats", message.into()));
    }
}

/// Whether a filter makes the copy before Tidegate, and after any that verifies tokens.
fn copies(filter: &Filter<'_>, space: &str) -> bool {
    let Some((manager, index)) = filter.manager else { return false };
    let key = format!("{COPY_PREFIX}{space}");
    let stores_claims = |entry: &&Node| entry.all().any(|it| it.get("payload_in_metadata").is_some());
    let is_claims = space.ends_with(".jwt_authn");
    let before = manager.list("http_filters")[..index].iter().rev().take_while(|it| !(is_claims && stores_claims(it)));
    before.flat_map(Node::all).any(|it| it.text("object_key") == Some(&key))
}
