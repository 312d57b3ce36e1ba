//! From a request to the rules that it matches, and the limits and keys that it draws on.
//!
//! The work is bounded by the request's size plus the policy's. `tests/sim/work.rs` holds it to that.
//!
//! The module runs with cold caches, where a call to another function costs more than its work. So
//! the usual request's steps are `inline(always)`, and what branches off them is `cold`.

mod address;
pub mod attribute;
mod index;
mod key;
mod matcher;
mod memo;
mod parse;
mod request;
#[cfg(test)]
mod tests;
mod values;

use std::rc::Rc;

pub use attribute::Attributes;
use index::Index;
pub use key::one_line;
use matcher::Matched;
use memo::Memo;
pub use request::{Headers, Request, header};
pub use values::Values;

use crate::policy::{Alternative, Limit, OnMissingKey, Policy, Source, Template};
use crate::units::{Amount, Fingerprint, Secret, sort};

/// A limit is looked for among this many claims one by one.
const SCANNED: usize = 8;

/// One limit, as it applies to one request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    /// An index into the policy's limits.
    pub limit: usize,
    /// The rule that first named the limit.
    pub rule: usize,
    /// The override that matched.
    pub variant: Option<usize>,
    pub key: Fingerprint,
    pub weight: Amount,
    /// The key as text, if the limit has `show_key`.
    pub shown: Option<Box<str>>,
}

impl Claim {
    /// For a key that comes with no request.
    pub fn of_key(limit: usize, key: Fingerprint) -> Self {
        Self { limit, rule: 0, variant: None, key, weight: Amount::ONE, shown: None }
    }

    /// The key as logs, alerts and pages show it.
    pub fn key_text(&self) -> String {
        self.shown.as_deref().map_or_else(|| self.key.short(), str::to_owned)
    }
}

/// Why a request is turned away before any limit is looked at.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rejection {
    /// By the last of the rules that matched.
    Denied,
    MissingKey {
        limit: usize,
        source: Source,
    },
    RepeatedKey {
        limit: usize,
        source: Source,
    },
}

#[derive(Debug, Default)]
pub struct Classified {
    /// The rules that matched, in order.
    pub rules: Vec<usize>,
    /// In the order in which those rules name their limits.
    pub claims: Vec<Claim>,
    /// The limits whose keys lacked a part.
    pub missing_keys: Vec<usize>,
    /// The shadow limits that would have answered 400.
    pub shadow_rejected: Vec<usize>,
    pub shadow_denied: bool,
    pub rejection: Option<Rejection>,
    /// For each limit, its place in `claims` if that is past the scanned ones. Any other entry is stale, so none needs clearing.
    places: Vec<u16>,
    /// The limits that were tried, from the time that one gave no claim.
    tried: Option<Box<Memo<()>>>,
}

impl Classified {
    /// Whether there is more to report than rules and claims.
    #[inline(always)]
    pub fn has_findings(&self) -> bool {
        !self.missing_keys.is_empty()
            || !self.shadow_rejected.is_empty()
            || self.shadow_denied
            || self.rejection.is_some()
    }

    #[cold]
    fn forget_all_but_rules(&mut self) {
        *self = Self {
            rules: std::mem::take(&mut self.rules),
            places: std::mem::take(&mut self.places),
            ..Self::default()
        };
    }

    #[inline(always)]
    fn claim_on(&mut self, limit: usize) -> Option<&mut Claim> {
        let scanned = self.claims.iter().take(SCANNED).position(|claim| claim.limit == limit);
        let place = scanned.or_else(|| self.places.get(limit).map(|place| usize::from(*place)))?;
        self.claims.get_mut(place).filter(|claim| claim.limit == limit)
    }

    /// The next claim will be on `limit`.
    #[cold]
    fn note_place(&mut self, limit: usize) {
        self.places.resize(self.places.len().max(limit + 1), 0);
        if let Some(place) = self.places.get_mut(limit) {
            *place = self.claims.len() as u16;
        }
    }

    /// A limit that gave no claim may have been tried, and noted, under several rules.
    #[cold]
    fn drop_repeated_notes(&mut self) {
        for limits in [&mut self.missing_keys, &mut self.shadow_rejected] {
            sort(limits);
            limits.dedup();
        }
    }
}

pub struct Classifier {
    policy: Rc<Policy>,
    secret: Secret,
    rules: Index,
    /// One for each limit.
    overrides: Vec<Index>,
    /// For each limit, the sorted names of the captures that its key and overrides read.
    captures: Vec<Vec<Vec<u8>>>,
}

/// A limit that a matching rule names.
#[derive(Clone, Copy)]
struct Named<'a> {
    limit: usize,
    rule: usize,
    weight: Amount,
    template: Option<&'a Template>,
}

impl Classifier {
    pub fn new(policy: Rc<Policy>, secret: Secret) -> Self {
        let rules: Vec<&[Alternative]> = policy.rules.iter().map(|rule| rule.when.as_slice()).collect();
        let overrides =
            |limit: &Limit| Index::new(&limit.overrides.iter().map(|it| it.when.as_slice()).collect::<Vec<_>>());
        Self {
            rules: Index::new(&rules),
            overrides: policy.limits.iter().map(overrides).collect(),
            captures: policy.limits.iter().map(captures_read).collect(),
            secret,
            policy,
        }
    }

    pub fn classify(&self, request: &Request<'_>) -> Classified {
        let mut result = Classified::default();
        self.classify_into(request, &mut result);
        result
    }

    /// The same, in the memory of an earlier result.
    #[inline(always)]
    pub fn classify_into(&self, request: &Request<'_>, result: &mut Classified) {
        if result.has_findings() || !result.claims.is_empty() || result.tried.is_some() {
            result.forget_all_but_rules();
        }
        result.rules.clear();
        for candidate in self.rules.candidates(request).iter() {
            let number = candidate.owner;
            let Some(rule) = self.policy.rules.get(number).filter(|_| result.rules.last() != Some(&number)) else {
                continue;
            };
            let alternative = rule.when.get(candidate.alternative);
            let matched = alternative.and_then(|it| matcher::matches(it, candidate.fitting, request, None));
            let Some(Matched(template)) = matched else { continue };
            result.rules.push(number);
            if rule.deny && self.policy.shadow {
                // Later rules may name limits that are enforced, and this one must change nothing.
                result.shadow_denied = true;
                continue;
            }
            if rule.deny {
                result.forget_all_but_rules();
                result.rejection = Some(Rejection::Denied);
                return;
            }
            for &(limit, weight) in &rule.limits {
                let named = Named { limit, rule: number, weight, template };
                if let Some(earlier) = result.claim_on(limit) {
                    earlier.weight = earlier.weight.max(weight);
                } else if result.tried.as_ref().is_none_or(|tried| self.is_untried(tried, named))
                    && !self.claim(named, request, result)
                {
                    result.tried.get_or_insert_default();
                }
            }
            if !rule.continues {
                break;
            }
        }
        if result.missing_keys.len() + result.shadow_rejected.len() > 1 {
            result.drop_repeated_notes();
        }
    }

    /// A claim on each enforced limit whose whole key the request carries, whatever the rules say.
    pub fn carried(&self, request: &Request<'_>) -> Vec<Claim> {
        let mut result = Classified::default();
        for (limit, _) in self.policy.limits.iter().enumerate().filter(|(_, limit)| !limit.shadow) {
            let named = Named { limit, rule: 0, weight: Amount::ONE, template: None };
            if self.claim(named, request, &mut result) && result.missing_keys.last() == Some(&limit) {
                result.claims.pop();
            }
        }
        result.claims
    }

    /// Thousands of rules may name a limit that gives no claim. Only one that moves a capture which the
    /// limit reads can change that.
    #[cold]
    fn is_untried(&self, tried: &Memo<()>, named: Named<'_>) -> bool {
        let read = self.captures.get(named.limit).map_or(&[][..], Vec::as_slice);
        let mut layout = Vec::new();
        for (name, place) in named.template.into_iter().flat_map(Template::captures) {
            if let Some(number) = values::place_in(read, name.as_bytes()) {
                layout.extend_from_slice(&(number << 8 | usize::from(place.0)).to_le_bytes());
            }
        }
        let mut is_new = false;
        tried.get(&[&named.limit.to_le_bytes(), &layout], || is_new = true);
        is_new
    }

    /// Adds the limit's claim, or the reason why there is none. Says whether there is one.
    #[inline(always)]
    fn claim(&self, named: Named<'_>, request: &Request<'_>, result: &mut Classified) -> bool {
        let Some(limit) = self.policy.limits.get(named.limit) else { return false };
        let variant = if limit.overrides.is_empty() { None } else { self.variant(named, limit, request) };
        if variant.and_then(|index| limit.overrides.get(index)).is_some_and(|entry| entry.kind.is_none()) {
            return false;
        }
        let key = match key::build(limit, request, named.template, &self.secret) {
            Ok(key) => key,
            Err(key::Ambiguous(source)) => {
                return reject(
                    limit,
                    named.limit,
                    source,
                    |limit, source| Rejection::RepeatedKey { limit, source },
                    result,
                );
            }
        };
        if let Some(source) = key.missing {
            result.missing_keys.push(named.limit);
            match limit.on_missing_key {
                OnMissingKey::Shared => {}
                OnMissingKey::Skip => return false,
                OnMissingKey::Reject => {
                    return reject(
                        limit,
                        named.limit,
                        source,
                        |limit, source| Rejection::MissingKey { limit, source },
                        result,
                    );
                }
            }
        }
        let Named { limit, rule, weight, .. } = named;
        if result.claims.len() >= SCANNED {
            result.note_place(limit);
        }
        result.claims.push(Claim { limit, rule, variant, key: key.fingerprint, weight, shown: key.shown });
        true
    }

    #[cold]
    fn variant(&self, named: Named<'_>, limit: &Limit, request: &Request<'_>) -> Option<usize> {
        self.overrides.get(named.limit)?.candidates(request).iter().find_map(|candidate| {
            let alternative = limit.overrides.get(candidate.owner)?.when.get(candidate.alternative)?;
            matcher::matches(alternative, candidate.fitting, request, named.template).map(|_| candidate.owner)
        })
    }
}

/// Always false, since a limit that rejects a request has no claim on it.
#[cold]
fn reject(
    limit: &Limit,
    index: usize,
    source: &Source,
    why: fn(usize, Source) -> Rejection,
    result: &mut Classified,
) -> bool {
    if limit.shadow {
        result.shadow_rejected.push(index);
    } else if result.rejection.is_none() {
        result.rejection = Some(why(index, source.clone()));
    }
    false
}

fn captures_read(limit: &Limit) -> Vec<Vec<u8>> {
    let conditions = limit.overrides.iter().flat_map(|it| &it.when).flat_map(|it| &it.conditions);
    let mut names = Vec::new();
    for source in limit.key.iter().flatten().chain(conditions.map(|it| &it.source)) {
        if let Source::Capture(name) = source {
            names.push(name.as_bytes().to_vec());
        }
    }
    sort(&mut names);
    names
}
