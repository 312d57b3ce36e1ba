//! The IETF draft's `RateLimit` and `RateLimit-Policy` fields, written and read.

use sfv::{BareItem, Dictionary, List, ListEntry, Parser};

use super::shown::{HeaderMap, Shown};
use crate::units::Now;

pub(super) const RATELIMIT: &str = "ratelimit";

#[inline(never)]
pub(super) fn write(shown: &[Shown<'_>], now: Now, out: &mut dyn HeaderMap) {
    let Some(least) = shown.iter().map(|it| it.standing.remaining.floor()).min() else { return };
    if out.get(RATELIMIT).is_some_and(|theirs| read(&theirs).iter().any(|(remaining, _)| *remaining <= least)) {
        return;
    }
    let (mut standings, mut policies) = (Vec::new(), Vec::new());
    // A label has no quote or backslash, so it needs no escaping.
    for Shown { limit, charge, standing } in shown {
        let more_at = if standing.next_at > now.steady { standing.next_at } else { standing.recovered_at };
        standings.push(format!(
            "\"{}\";r={};t={}",
            limit.label,
            standing.remaining.floor(),
            (more_at - now.steady).seconds()
        ));
        let unit = match limit.numbers(charge.claim.variant).period() {
            Some(period) => format!("w={}", period.seconds()),
            None => "qu=\"concurrent-requests\"".into(),
        };
        policies.push(format!("\"{}\";q={};{unit}", limit.label, standing.quota.floor()));
    }
    out.set(RATELIMIT, standings.join(", ").as_bytes());
    out.set("ratelimit-policy", policies.join(", ").as_bytes());
}

/// What remains of each quota, and the seconds to its reset. A malformed field has none.
pub(super) fn read(field: &[u8]) -> Vec<(u64, Option<u64>)> {
    let number = |item: &BareItem| u64::try_from(i64::from(item.as_integer()?)).ok();
    let quota = |remaining: Option<&BareItem>, reset: Option<&BareItem>| {
        Some((number(remaining?)?, reset.map_or(Some(None), |reset| number(reset).map(Some))?))
    };
    let item = |entry: &ListEntry| match entry {
        ListEntry::Item(item) => Some(item.clone()),
        ListEntry::InnerList(_) => None,
    };
    if let Ok(list) = Parser::new(field).parse::<List>() {
        return list.iter().filter_map(item).filter_map(|it| quota(it.params.get("r"), it.params.get("t"))).collect();
    }
    // Draft 7 had one quota, as a dictionary.
    let dictionary = Parser::new(field).parse::<Dictionary>().unwrap_or_default();
    let member = |name: &str| dictionary.get(name).and_then(item).map(|it| it.bare_item);
    quota(member("remaining").as_ref(), member("reset").as_ref()).into_iter().collect()
}
