//! Checked `match` fields.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};

use super::error::{Checked, FieldPath};
use super::path::{NormalPath, Template};
use super::source::Source;
use super::spec::{self, Either, Text};
use crate::units::sort;

/// All of these must hold.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Alternative {
    /// The path must fit one of these. The first that it fits gives the captures.
    pub paths: Option<Vec<Template>>,
    /// Those on captures come last.
    pub conditions: Vec<Condition>,
}

/// A source, and the values of which it must have one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub source: Source,
    /// `"*"`: any value will do.
    pub any: bool,
    /// Sorted. A host's `*.example.com` is kept as `.example.com`.
    pub values: Vec<Vec<u8>>,
    /// Sorted, and none inside another.
    pub networks: Vec<IpNet>,
}

impl Alternative {
    /// The captures that its conditions read.
    pub(super) fn capture_names(&self) -> impl Iterator<Item = &str> {
        self.conditions.iter().filter_map(|condition| match &condition.source {
            Source::Capture(name) => Some(name.as_str()),
            _ => None,
        })
    }
}

pub(super) fn check(spec: &spec::Match, at: &FieldPath, case_sensitive: bool) -> Checked<Vec<Alternative>> {
    at.require("match", !spec.is_empty(), "is empty, so it would match nothing")?;
    at.at_most("match", spec.len(), 10_000)?;
    let mut alternatives = Vec::new();
    for (index, entries) in spec.iter().enumerate() {
        if entries.0.is_empty() {
            return Err(at.field("match").index(index).error("is empty; leave `match` out to match every request"));
        }
        let (mut alternative, mut on_captures) = (Alternative::default(), Vec::new());
        for (source, values) in &entries.0 {
            let values = match values {
                Either::Short(value) => std::slice::from_ref(value),
                Either::Long(values) => values,
            };
            add(&mut alternative, source, values, case_sensitive)
                .map_err(|cause| at.field("match").index(index).field(source).error(&cause))?;
            on_captures.extend(alternative.conditions.pop_if(|it| matches!(it.source, Source::Capture(_))));
        }
        alternative.conditions.append(&mut on_captures);
        alternatives.push(alternative);
    }
    Ok(alternatives)
}

fn add(alternative: &mut Alternative, source: &str, values: &[Text], case_sensitive: bool) -> Result<(), String> {
    let source = Source::parse(source)?;
    let any = values.iter().any(|value| value.0 == "*");
    let values = values.iter().map(|value| value.0.as_str()).filter(|value| *value != "*");
    if source == Source::Path {
        let parse = |text| Template::parse(text, case_sensitive).map_err(|cause| format!("{text:?}: {cause}"));
        let templates = values.map(parse).collect::<Result<_, _>>()?;
        alternative.paths = (!any).then_some(templates);
        return Ok(());
    }
    let mut condition = Condition { source, any, values: Vec::new(), networks: Vec::new() };
    for value in values {
        match &condition.source {
            _ if value.is_empty() => return Err("an empty value counts as missing, so it never matches".into()),
            Source::Ip | Source::IpHeader(_) => condition.networks.push(network(value)?),
            Source::Method => condition.values.push(value.to_ascii_uppercase().into()),
            Source::Host => condition.values.push(host(value)?),
            Source::Capture(_) => {
                condition.values.push(NormalPath::new(value.as_bytes(), case_sensitive).tail(0).into())
            }
            _ => condition.values.push(value.into()),
        }
    }
    sort(&mut condition.values);
    // A network sorts just before those inside it.
    sort(&mut condition.networks);
    condition.networks.dedup_by(|next, kept| kept.contains(&*next));
    alternative.conditions.push(condition);
    Ok(())
}

fn network(text: &str) -> Result<IpNet, String> {
    let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    let network: IpNet = network.map_err(|_| format!("{text:?} is neither an address nor a CIDR block"))?;
    let mapped = match (network, network.addr().to_canonical()) {
        (IpNet::V6(_), IpAddr::V4(address)) => {
            network.prefix_len().checked_sub(96).and_then(|bits| Ipv4Net::new(address, bits).ok())
        }
        _ => None,
    };
    Ok(mapped.map_or(network, IpNet::V4).trunc())
}

fn host(text: &str) -> Result<Vec<u8>, String> {
    let name = text.strip_prefix("*.").unwrap_or(text);
    if name.contains(['*', '/']) || name.starts_with('.') || (name.contains(':') && !name.ends_with(']')) {
        return Err(format!("{text:?}: a host is a name without a port, and may start with \"*.\""));
    }
    Ok(text.trim_start_matches('*').trim_end_matches('.').to_ascii_lowercase().into())
}
