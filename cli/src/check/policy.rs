//! Warnings about a policy that the filter accepts. Each is certain: a rule called unreachable is.

use std::collections::{BTreeSet, HashMap, HashSet};

use tidegate::policy::{Alternative, FieldPath, Kind, Limit, Policy, Rule, Source, Step};
use tidegate::units::Span;

use super::earlier::Earlier;
use crate::input::yaml::{Node, Place};

/// The place, a code and the message.
pub(super) type Warning = (Place, &'static str, String);

/// Its places are those of `tree`.
pub(super) fn warnings(policy: &Policy, tree: &Node) -> Vec<Warning> {
    let mut warnings = Vec::new();
    repeated_fields(tree, &mut FieldPath::default(), &mut warnings);
    let (mut earlier, mut used) = (Earlier::default(), HashSet::new());
    let written = tree.list("rules");
    let alternatives = policy.rules.iter().flat_map(|rule| &rule.when);
    let with_head: BTreeSet<_> = alternatives.filter(|it| names_method(it, b"HEAD")).map(|it| &it.paths).collect();
    let mut acknowledging = HashSet::new();
    for (index, rule) in policy.rules.iter().enumerate() {
        if let Some(deciding) = rule.when.iter().map(|own| earlier.deciding(own)).collect::<Option<Vec<_>>>() {
            let mut names: Vec<_> = deciding.iter().map(|rule| format!("{:?}", policy.rules[*rule].name)).collect();
            names.dedup();
            let names = names.join(" and ");
            let message = format!("rules[{index}]: is unreachable: all that it matches is decided earlier, by {names}");
            warnings.push((written.get(index).unwrap_or(tree).place, "unreachable-rule", message));
            continue;
        }
        let own = written.get(index).unwrap_or(tree);
        let misses_head = |it: &Alternative| names_method(it, b"GET") && !with_head.contains(&it.paths);
        if (rule.deny || !rule.limits.is_empty()) && rule.when.iter().any(misses_head) {
            let cause = "names GET and not HEAD, which most servers answer with the same work; write [GET, HEAD]";
            warnings.push((own.place, "get-without-head", format!("rules[{index}]: {cause}")));
        }
        if let Some((status, gate)) = acknowledges(policy, rule) {
            let (parent, at) =
                if rule.response.is_some() { (own, format!("rules[{index}].")) } else { (tree, String::new()) };
            let message = format!(
                "{at}response.status: a request that the gate {gate:?} refuses gets {status} and is dropped; \
                 to keep it and deliver it later, use `upstream.defer`"
            );
            if acknowledging.insert(at) {
                warnings.push((
                    parent.get("response.status").unwrap_or(parent).place,
                    "acknowledged-and-dropped",
                    message,
                ));
            }
        }
        used.extend(rule.limits.iter().map(|(limit, _)| *limit));
        if !(rule.continues || rule.deny && policy.shadow) {
            rule.when.iter().for_each(|alternative| earlier.add(index, alternative));
        }
    }
    let written = last_fields(tree.get("limits").unwrap_or(tree));
    for (index, limit) in policy.limits.iter().enumerate() {
        let (code, cause) = if !used.contains(&index) {
            ("unused-limit", "is unused: no rule that can be reached names it")
        } else if !limit.fleet && is_day_long(limit) {
            let cause =
                "counts over a day or more; outside a `fleet`, each Envoy counts alone and a restart forgets it";
            ("day-long-without-fleet", cause)
        } else {
            continue;
        };
        let place = written.get(limit.name.as_str()).unwrap_or(&tree).place;
        warnings.push((place, code, format!("limits.{}: {cause}", limit.name)));
    }
    warnings
}

fn names_method(alternative: &Alternative, method: &[u8]) -> bool {
    let mut conditions = alternative.conditions.iter().filter(|it| it.source == Source::Method && !it.any);
    conditions.any(|condition| condition.values.iter().any(|value| value == method))
}

/// The status of a rule's refusals and the name of a gate of its own, if that status says all is well.
fn acknowledges<'a>(policy: &'a Policy, rule: &Rule) -> Option<(u16, &'a str)> {
    let status = rule.response.as_ref().or(policy.response.as_ref())?.status.filter(|it| (200..300).contains(it))?;
    let mut limits = rule.limits.iter().map(|(limit, _)| &policy.limits[*limit]);
    Some((status, &limits.find(|limit| matches!(limit.kind, Kind::Upstream(_)))?.name))
}

/// The fields that count.
fn last_fields(node: &Node) -> HashMap<&str, &Node> {
    node.fields().iter().map(|(name, value)| (name.as_str(), value)).collect()
}

/// What is inside a lost field is not looked at.
fn repeated_fields(node: &Node, at: &mut FieldPath, warnings: &mut Vec<Warning>) {
    let (last, mut names) = (last_fields(node), HashSet::new());
    for (name, value) in node.fields() {
        at.0.push(Step::Field(name.clone()));
        let counted = last[name.as_str()];
        if !names.insert(name) {
            warnings.push((
                counted.place,
                "repeated-field",
                format!("{at}: is written twice, and only the last counts"),
            ));
        }
        if std::ptr::eq(value, counted) {
            repeated_fields(value, at, warnings);
        }
        at.0.pop();
    }
    for (index, item) in node.items().iter().enumerate() {
        at.0.push(Step::Index(index));
        repeated_fields(item, at, warnings);
        at.0.pop();
    }
}

fn is_day_long(limit: &Limit) -> bool {
    limit.variants().any(|kind| match kind {
        Kind::Bucket(bucket) => {
            bucket.every.0.max(tidegate::units::mul_div(bucket.capacity.0, bucket.every.0, bucket.refill.0))
                >= Span::DAY.0
        }
        Kind::Usage(usage) => usage.window >= Span::DAY,
        _ => false,
    })
}
