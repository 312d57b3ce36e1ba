//! What a thousand rules with string matchers or partial segments cost, against ten.

use crate::config::Setup;
use crate::envoy::Envoy;
use crate::paired::{self, Rounds};
use crate::rig::Rig;
use crate::table;
use crate::variant::{Job, Variant, one_bucket};
use anyhow::Result;
use serde_json::{Value, json};

const COUNTS: [usize; 2] = [10, 1_000];

/// A name, the match of a numbered rule that the request misses, and that of the last rule, which it meets.
type Form = (&'static str, fn(usize) -> Value, fn() -> Value);

const PREFIXES: Form = (
    "Path prefixes",
    |n| json!({"path": {"prefix": format!("/v1/service-{n}/")}, "method": {"not": "OPTIONS"}}),
    || json!({"path": {"prefix": "/v1/items/"}, "method": {"not": "OPTIONS"}}),
);
const AGENTS: Form = (
    "User agents, ignoring case",
    |n| json!({"header:user-agent": [{"contains": format!("bot-{n}/"), "ignore_case": true}, {"suffix": format!("(os {n})")}]}),
    || json!({"header:user-agent": [{"contains": "Bench/", "ignore_case": true}, {"suffix": "(os)"}]}),
);
const SEGMENTS: Form = (
    "Partial segments",
    |n| json!({"path": format!("/v1/{{kind}}:verb-{n}/{{id}}")}),
    || json!({"path": "/v1/{kind}s/{id}"}),
);

pub fn run(rig: &Rig) -> Result<()> {
    let forms = [PREFIXES, AGENTS, SEGMENTS];
    let names = |row: usize| COUNTS.map(|count| format!("matchers-{row}-{count}"));
    let mut variants = Vec::new();
    for (row, form) in forms.iter().enumerate() {
        let variant = |(name, count): (String, _)| Variant::tidegate(rig, &name, ruled(form, count), Job::Count);
        variants.extend(names(row).into_iter().zip(COUNTS).map(variant));
    }
    let envoy = Envoy::start(rig, "matchers", &variants, Setup::default())?;
    paired::prepare(&envoy, &variants)?;
    let (rounds, burst) = (rig.options.rounds.div_ceil(2), rig.options.burst);
    let rounds = Rounds::run_with(&envoy, &variants, rounds, paired::CONNECTIONS, burst)?;

    table::start("String matchers", &["Rules match by", "10 rules, µs", "1,000 rules, µs", "Ratio", "Target"]);
    for (row, (title, ..)) in forms.into_iter().enumerate() {
        let [few, many] = names(row);
        let cpu = |name| format!("{:.1}", rounds.median(name, |burst| burst.cpu_per_request));
        let ratio = rounds.cpu_ratio(&many, &few);
        table::row(&[title.into(), cpu(&few), cpu(&many), ratio.to_string(), table::at_most(ratio.median, 1.05, "×")]);
    }
    table::end();
    Ok(())
}

/// A request is counted only if it misses every rule but the last.
fn ruled((_, missed, met): &Form, count: usize) -> Value {
    let denials = (1..count).map(|n| json!({"match": [missed(n)], "deny": true}));
    let mut policy = one_bucket();
    policy["rules"] = denials.chain([json!({"match": [met()], "limits": ["bench"]})]).collect();
    policy
}
