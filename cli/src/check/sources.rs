//! Warnings about what a policy reads from a request, and what it compares that with.

use tidegate::policy::{FieldPath, Limit, Policy, Source};

use super::warning::{Warning, last_fields};
use crate::input::yaml::Node;
use crate::needs;

/// Each number, cycle or weight that is read, by the field's path under its limit or override.
const READ: [&str; 7] = [
    "bucket.capacity",
    "bucket.refill",
    "bucket.align",
    "usage.limit",
    "concurrency.max",
    "concurrency.weight",
    "cost.estimate",
];
/// The attributes under `request` that hold what the client sent.
const SENT: [&str; 9] = ["headers", "path", "url_path", "query", "host", "referer", "useragent", "id", "size"];

/// `tree` is that of `policy`, which is valid. Both warnings are about what is written, and so go by the tree.
pub(super) fn warnings(policy: &Policy, tree: &Node) -> Vec<Warning> {
    let mut warnings = Vec::new();
    for (index, rule) in tree.list("rules").iter().enumerate() {
        literal_stars(rule, &FieldPath::default().field("rules").index(index), &mut warnings);
    }
    let written = last_fields(tree.get("limits").unwrap_or(tree));
    for Limit { name, .. } in &policy.limits {
        let (Some(limit), at) = (written.get(name.as_str()), FieldPath::default().field("limits").field(name)) else {
            continue;
        };
        forgeable_numbers(limit, &at, &mut warnings);
        for (index, entry) in limit.list("overrides").iter().enumerate() {
            let at = at.field("overrides").index(index);
            literal_stars(entry, &at, &mut warnings);
            forgeable_numbers(entry, &at, &mut warnings);
        }
    }
    warnings
}

fn is_clients(source: &Source) -> bool {
    match source {
        Source::Jwt(_) | Source::Peer | Source::Route => false,
        Source::Property(name) => {
            let field = name.strip_prefix("request.").and_then(|rest| rest.split('.').next());
            field.is_some_and(|it| SENT.contains(&it)) || needs::model_field(source) == Some("max_tokens")
        }
        _ => true,
    }
}

fn forgeable_numbers(numbers: &Node, at: &FieldPath, warnings: &mut Vec<Warning>) {
    for field in READ {
        let Some(from) = numbers.get(field).and_then(|number| number.get("from")) else { continue };
        let mut sources = from.as_text().unwrap_or_default().split('|').filter_map(|text| Source::parse(text).ok());
        if let Some(source) = sources.find(is_clients) {
            let message = format!(
                "{at}.{field}: a client can set `{source}`, unless something before Tidegate replaces it; \
                 read a `jwt:` claim, or ext_authz's metadata through `property:`"
            );
            warnings.push((from.place, "forgeable-number", message));
        }
    }
}

fn literal_stars(owner: &Node, at: &FieldPath, warnings: &mut Vec<Warning>) {
    for (index, alternative) in owner.list("match").iter().enumerate() {
        for (name, wanted) in alternative.fields() {
            match Source::parse(name) {
                // These have wildcards of their own, or stars that clients really send.
                Ok(Source::Host | Source::Path) | Err(_) => continue,
                Ok(Source::Header(name)) if name == "accept" => continue,
                Ok(_) => {}
            }
            let wanted = wanted.get("not").unwrap_or(wanted);
            for value in wanted.items().iter().chain([wanted]) {
                let Some((text, meant)) = value.as_text().and_then(|text| Some((text, matcher(text)?))) else {
                    continue;
                };
                let message = format!(
                    "{}: {text:?} is compared letter for letter, stars too; write {meant}, or {{exact: {text:?}}} if \
                     that is meant",
                    at.field("match").index(index).field(name)
                );
                warnings.push((value.place, "literal-star", message));
            }
        }
    }
}

/// The matcher that comes nearest to a glob or a regular expression. `None` for text that looks like neither.
fn matcher(text: &str) -> Option<String> {
    let glob = text.replace(".*", "*");
    let pieces: Vec<_> = glob.split('*').collect();
    let (form, piece) = match pieces[..] {
        [] | [_] => return None,
        [first, ..] if !first.is_empty() => ("prefix", text.split('*').next()?),
        [.., last] if !last.is_empty() => ("suffix", last),
        _ => ("contains", *pieces.iter().max_by_key(|piece| piece.len())?),
    };
    (!piece.is_empty()).then(|| format!("{{{form}: {piece:?}}}"))
}
