//! What `defer` needs of the Envoy config, and what in that config a stored event would miss.

use std::collections::BTreeSet;

use tidegate::policy::{Policy, Segment, Template};

use super::warning::Warning;
use crate::input::yaml::Node;
use crate::input::{Filter, is_filter};
use crate::{needs, text};

pub(super) const FLAG: &str = "allow_on_headers_stop_iteration";

/// The settings that bound a paused body when its route sets no limit, with the least default that Envoy has had.
const CONNECTION_BUFFER: (&str, u64) = ("per_connection_buffer_limit_bytes", 1 << 20);
const STREAM_WINDOW: (&str, u64) = ("http2_protocol_options.initial_stream_window_size", 16 << 20);

/// Past this many paths, every route is taken to carry events.
const MOST_PATHS: usize = 32;

/// Of a route, a virtual host or a route config.
const REWRITES: [&str; 12] = [
    "request_headers_to_add",
    "request_headers_to_remove",
    "route.prefix_rewrite",
    "route.regex_rewrite",
    "route.path_rewrite",
    "route.path_rewrite_policy",
    "route.host_rewrite",
    "route.host_rewrite_literal",
    "route.host_rewrite_header",
    "route.host_rewrite_path_regex",
    "route.auto_host_rewrite",
    "route.append_x_forwarded_host",
];

/// A route that may carry events, and its virtual host.
type Route<'a> = (&'a Node, &'a Node);

/// Adds nothing for a policy without `defer`.
pub(super) fn check(policy: &Policy, filter: &Filter<'_>, errors: &mut Vec<Warning>, warnings: &mut Vec<Warning>) {
    let Some(max_body) = needs::largest_event(policy) else { return };
    if !filter.is_native && !filter.plugin.is_true(FLAG) {
        let message = format!("`defer` needs `{FLAG}: true` beside vm_config, or a request with a body hangs");
        errors.push((filter.plugin.get(FLAG).unwrap_or(filter.plugin).place, "defer-needs-body", message));
    }
    let Some((manager, index)) = filter.manager else { return };
    let routes = routes(policy, manager);
    let connection = [(filter.listener, CONNECTION_BUFFER), (Some(manager), STREAM_WINDOW)];
    let of_connection = connection.map(|(parent, (name, usual))| match parent.and_then(|it| it.get(name)) {
        Some(node) => (node, name, number(node).unwrap_or(usual)),
        None => (parent.unwrap_or(manager), name, usual),
    });
    let of_routes: Vec<_> = routes.iter().map(own_buffer).collect();
    let is_short = |(.., bytes): &Buffer<'_>| *bytes < max_body;
    let finding = |(node, name, bytes): Buffer<'_>, code, unless: &str| {
        let (bytes, max_body) = (text::count(bytes), text::count(max_body));
        let cause = format!("{name} is {bytes}, and `defer` takes a max_body of {max_body}, so a larger event hangs");
        (node.place, code, format!("{cause}{unless}; raise it to max_body"))
    };
    // Which route an event takes is not certain, so it is an error only if none would do.
    let fails = |own: &Option<Buffer<'_>>| own.as_ref().map_or(of_connection.iter().any(is_short), is_short);
    let is_certain = !routes.is_empty() && of_routes.iter().all(fails);
    let unless = if is_certain { "" } else { " on Envoy 1.36, or on a route with no request_body_buffer_limit" };
    let mut short: Vec<_> = of_routes.iter().flatten().copied().filter(is_short).map(|it| (it, "")).collect();
    short.dedup_by_key(|((node, ..), _)| node.place);
    short.extend(of_connection.into_iter().filter(is_short).map(|it| (it, unless)));
    let findings = short.into_iter().map(|(buffer, unless)| finding(buffer, "defer-small-buffer", unless));
    if is_certain {
        errors.extend(findings)
    } else {
        warnings.extend(findings)
    }
    warnings.extend(skipped_rewrites(manager, &routes));
    warnings.extend(manager.list("http_filters").iter().skip(index + 1).filter_map(skipped_filter));
}

/// Where a bound is set, its name and its bytes.
type Buffer<'a> = (&'a Node, &'static str, u64);

/// Protobuf's JSON writes a 64-bit number as text.
fn number(node: &Node) -> Option<u64> {
    node.leaf()?.as_u64().or_else(|| node.as_text()?.parse().ok())
}

fn own_buffer<'a>((route, host): &Route<'a>) -> Option<Buffer<'a>> {
    let fields = ["request_body_buffer_limit", "per_request_buffer_limit_bytes"].into_iter();
    let mut candidates = fields.flat_map(|name| [(*route, name), (*host, name)]);
    candidates.find_map(|(parent, name)| parent.get(name).and_then(|node| Some((node, name, number(node)?))))
}

/// What every path that fits a template begins with, in lower case.
fn start(template: &Template) -> String {
    let literal = |segment: &Segment| match segment {
        Segment::Literal(text) => Some(format!("/{}", String::from_utf8_lossy(text).to_lowercase())),
        _ => None,
    };
    let start: String = template.0.iter().map_while(literal).collect();
    let goes_on = template.0.iter().find(|it| literal(it).is_none()).is_some_and(|it| matches!(it, Segment::One(_)));
    if goes_on || start.is_empty() { start + "/" } else { start }
}

/// How the paths begin that reach a limit with `defer`.
fn starts(policy: &Policy) -> BTreeSet<String> {
    let defers = |(limit, _): &(usize, _)| policy.limits[*limit].defer.is_some();
    let alternatives = policy.rules.iter().filter(|rule| rule.limits.iter().any(defers)).flat_map(|rule| &rule.when);
    let of =
        |paths: &Option<Vec<Template>>| paths.as_ref().map_or(vec!["/".into()], |it| it.iter().map(start).collect());
    let starts: BTreeSet<_> = alternatives.flat_map(|alternative| of(&alternative.paths)).collect();
    if starts.len() > MOST_PATHS { ["/".into()].into() } else { starts }
}

/// Leaves out those that send nothing upstream, those for other paths, and those that an earlier one hides.
fn routes<'a>(policy: &Policy, manager: &'a Node) -> Vec<Route<'a>> {
    let (starts, mut found) = (starts(policy), Vec::new());
    for host in manager.list("route_config.virtual_hosts") {
        let mut left = starts.clone();
        for route in host.list("routes") {
            let names = ["match.prefix", "match.path", "match.path_separated_prefix"];
            let own = names.iter().find_map(|name| route.text(name)).unwrap_or_default().to_lowercase();
            if route.get("route").is_some() && left.iter().any(|it| it.starts_with(&own) || own.starts_with(it)) {
                found.push((route, host));
            }
            if route.get("match.prefix").is_some() && route.get("match").is_some_and(|it| it.fields().len() == 1) {
                left.retain(|start| !start.starts_with(&own));
            }
        }
    }
    found
}

fn skipped_rewrites(manager: &Node, routes: &[Route<'_>]) -> Vec<Warning> {
    let mut hosts: Vec<_> = routes.iter().map(|(_, host)| *host).collect();
    hosts.dedup_by_key(|host| host.place);
    let parents = manager.get("route_config").into_iter().chain(hosts).chain(routes.iter().map(|(route, _)| *route));
    let is_set = |node: &&Node| node.leaf().map_or(node.children().next().is_some(), |value| value != false);
    let warning = |parent: &Node, name: &str| {
        let name_alone = name.trim_start_matches("route.");
        let message = format!("a deferred event goes straight to its cluster, as it was sent, without {name_alone}");
        Some((parent.get(name).filter(is_set)?.place, "defer-skips-route", message))
    };
    parents.flat_map(|parent| REWRITES.into_iter().filter_map(move |name| warning(parent, name))).collect()
}

fn skipped_filter(entry: &Node) -> Option<Warning> {
    let name = entry.text("name").unwrap_or_default();
    let is_router = name == "envoy.filters.http.router"
        || entry.get("typed_config").is_some_and(|config| is_filter(config, ".router.v3.Router"));
    let message = format!(
        "a deferred event never passes the filter {name:?}, which comes after Tidegate; \
         put whatever checks or changes requests before it"
    );
    (!is_router).then_some((entry.place, "defer-skips-filter", message))
}
