//! Envoy's `/config_dump`, rearranged as a bootstrap config of what is serving now. Every value keeps its place.

use std::collections::HashMap;

use super::yaml::{Body, Node};

/// Empty for a file that is no config dump.
pub fn sections(root: &Node) -> &[Node] {
    let sections = root.list("configs");
    let is_dump = sections.iter().any(|it| it.text("@type").is_some_and(|name| name.contains("/envoy.admin.")));
    if is_dump { sections } else { &[] }
}

/// What is at `field` in each entry of these lists.
fn resources<'a>(root: &'a Node, lists: &'a [&str], field: &'a str) -> impl Iterator<Item = &'a Node> {
    let entries = sections(root).iter().flat_map(move |section| lists.iter().flat_map(|name| section.list(name)));
    entries.filter_map(move |entry| entry.get("active_state").unwrap_or(entry).get(field))
}

fn by_name<'a>(resources: impl Iterator<Item = &'a Node>) -> HashMap<&'a str, &'a Node> {
    resources.filter_map(|it| Some((it.text("name")?, it))).collect()
}

/// What a listener only names: the filters that came by ECDS, and the routes that came by RDS.
struct Discovered<'a> {
    filters: HashMap<&'a str, &'a Node>,
    routes: HashMap<&'a str, &'a Node>,
}

impl Discovered<'_> {
    fn put_in(&self, node: &Node) -> Node {
        let body = match &*node.body {
            Body::Leaf(_) => return node.clone(),
            Body::List(items) => Body::List(items.iter().map(|item| self.put_in(item)).collect()),
            Body::Map(fields) => {
                let name = node.get("config_discovery").and_then(|_| node.text("name"));
                let filter = name.and_then(|name| Some(("typed_config", self.filters.get(name)?.get("typed_config")?)));
                let routes =
                    node.text("rds.route_config_name").and_then(|it| Some(("route_config", *self.routes.get(it)?)));
                let added = filter.into_iter().chain(routes).map(|(name, value)| (name.to_owned(), value.clone()));
                Body::Map(fields.iter().map(|(name, value)| (name.clone(), self.put_in(value))).chain(added).collect())
            }
        };
        Node::new(node.place, body)
    }
}

/// Leaves out the listeners that are warming, draining or refused.
pub(super) fn serving(root: &Node) -> Node {
    let discovered = Discovered {
        filters: by_name(resources(root, &["ecds_filters"], "ecds_filter")),
        routes: by_name(resources(root, &["dynamic_route_configs"], "route_config")),
    };
    let listeners = resources(root, &["static_listeners", "dynamic_listeners"], "listener");
    let clusters = resources(root, &["static_clusters", "dynamic_active_clusters"], "cluster");
    let list = |name: &str, items| (name.to_owned(), Node::new(root.place, Body::List(items)));
    let all = vec![
        list("listeners", listeners.map(|it| discovered.put_in(it)).collect()),
        list("clusters", clusters.cloned().collect()),
    ];
    Node::new(root.place, Body::Map(vec![("static_resources".into(), Node::new(root.place, Body::Map(all)))]))
}
