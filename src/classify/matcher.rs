//! Whether one alternative holds for a request.

use std::net::IpAddr;

use super::request::Request;
use crate::policy::{Alternative, Condition, Source, Template};

/// A match, with the template that gives its captures.
pub(super) struct Matched<'a>(pub Option<&'a Template>);

/// `fitting` is the first of the alternative's templates that the path fits, if that is known.
/// `outer` gives the captures when the alternative has no path of its own.
#[inline(always)]
pub(super) fn matches<'a>(
    alternative: &'a Alternative,
    fitting: Option<usize>,
    request: &Request<'_>,
    outer: Option<&'a Template>,
) -> Option<Matched<'a>> {
    let templates = match &alternative.paths {
        Some(templates) => Some(templates.get(fitting.or_else(|| first_fitting(templates, request))?..)?),
        None => None,
    };
    for (index, condition) in alternative.conditions.iter().enumerate() {
        if let (Source::Capture(_), Some(templates)) = (&condition.source, templates) {
            return by_captures(templates, alternative.conditions.get(index..)?, request);
        }
        if !holds(condition, request, outer) {
            return None;
        }
    }
    Some(Matched(templates.map_or(outer, <[Template]>::first)))
}

#[cold]
fn first_fitting(templates: &[Template], request: &Request<'_>) -> Option<usize> {
    templates.iter().position(|template| template.matches(request.path()))
}

/// The first template that the path fits, and whose captures meet the conditions.
#[cold]
fn by_captures<'a>(templates: &'a [Template], conditions: &[Condition], request: &Request<'_>) -> Option<Matched<'a>> {
    // Many templates may capture the same place, so each condition has a bit for each place tried, and for each met.
    let mut places = vec![(0_u128, 0_u128); conditions.len()];
    let mut meets = |template: &Template| {
        conditions.iter().zip(&mut places).all(|(condition, (tried, met))| {
            let [_, name] = condition.source.spelling();
            let whole = template.place(name).filter(|place| place.1 == [0; 2]);
            let Some(bit) = whole.and_then(|place| 1_u128.checked_shl(place.0.into())) else {
                return holds(condition, request, Some(template));
            };
            if *tried & bit == 0 && holds(condition, request, Some(template)) {
                *met |= bit;
            }
            *tried |= bit;
            *met & bit != 0
        })
    };
    Some(Matched(Some(templates.iter().find(|template| template.matches(request.path()) && meets(template))?)))
}

fn holds(condition: &Condition, request: &Request<'_>, template: Option<&Template>) -> bool {
    let source = &condition.source;
    let is_listed = if source.is_address() {
        request.address(source).is_some_and(|ip| condition.any || in_networks(condition, ip))
    } else {
        let (values, is_host) = (request.values_inline(source, template), matches!(source, Source::Host));
        if condition.any { values.bytes() > 0 } else { values.any_in(is_host, &condition.values, |_| true) }
    };
    if condition.is_plain() {
        is_listed
    } else {
        (is_listed || fits(condition, request, template)) != condition.negated
    }
}

/// Whether one of its templates or string matchers fits.
#[cold]
fn fits(condition: &Condition, request: &Request<'_>, template: Option<&Template>) -> bool {
    let Condition { source, patterns, templates, .. } = condition;
    first_fitting(templates, request).is_some()
        || (!patterns.is_empty() && request.fitting(source, template).any_in(false, patterns, |_| true))
}

#[cold]
fn in_networks(condition: &Condition, address: IpAddr) -> bool {
    let after = condition.networks.partition_point(|network| network.network() <= address);
    condition.networks.get(after.wrapping_sub(1)).is_some_and(|network| network.contains(&address))
}
