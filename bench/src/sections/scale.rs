//! What ten times a usual request, or ten times a usual policy, costs.

use crate::config::Setup;
use crate::envoy::Envoy;
use crate::paired::{self, Rounds};
use crate::request::{self, Request};
use crate::rig::Rig;
use crate::table;
use crate::variant::{CAPACITY, Job, Variant, one_bucket, slow_bucket};
use anyhow::Result;
use serde_json::{Value, json};

/// The rules of the usual policy, which has as many overrides.
const USUAL: usize = 50;
/// The entries of the smaller policy that is loaded. Fewer would be lost in the time that a worker takes to start.
const LOADED: usize = 5_000;
/// One start can take twice as long as the next, so the least of these counts.
const STARTS: usize = 8;

/// Makes one numbered alternative of a match.
type Alternative = fn(usize) -> Value;

pub fn run(rig: &Rig) -> Result<()> {
    requests(rig)?;
    loading(rig)
}

fn requests(rig: &Rig) -> Result<()> {
    let rows: [(&str, usize, usize, Request); 4] = [
        ("scale-usual", 1, 1, request::with_parameters::<10>),
        ("scale-request", 10, 1, request::with_parameters::<100>),
        ("scale-policy", 1, 10, request::with_parameters::<10>),
        ("scale-both", 10, 10, request::with_parameters::<100>),
    ];
    let variants = rows.map(|(name, _, times, request)| Variant {
        request,
        ..Variant::tidegate(rig, name, reading(times * USUAL), Job::Count)
    });
    let envoy = Envoy::start(rig, "scale", &variants, Setup::default())?;
    paired::prepare(&envoy, &variants)?;
    let rounds = Rounds::run(&envoy, &variants, &rig.options)?;

    table::start("Larger requests and policies", &["Request", "Policy", "µs", "Against the first row", "Target"]);
    for (name, request, policy, _) in rows {
        let (ratio, is_usual) = (rounds.cpu_ratio(name, rows[0].0), name == rows[0].0);
        table::row(&[
            format!("{request}×"),
            format!("{policy}×"),
            format!("{:.1}", rounds.median(name, |burst| burst.cpu_per_request)),
            if is_usual { String::new() } else { ratio.to_string() },
            if is_usual { String::new() } else { table::at_most(ratio.median, 10.0, "×") },
        ]);
    }
    table::end();
    Ok(())
}

/// Each rule reads another cookie and each override another parameter, so no index can pass them over.
fn reading(count: usize) -> Value {
    let rule = |n| json!({"match": [{format!("cookie:blocked-{n}"): "*"}], "deny": true});
    let entry = |n| json!({"match": [{format!("query:plan-{n}"): "*"}], "unlimited": true});
    let overrides = Value::from_iter((0..count).map(entry));
    let limit = json!({"key": ["header:x-api-key"], "bucket": slow_bucket(CAPACITY), "overrides": overrides});
    let rules = Value::from_iter((0..count).map(rule).chain([json!({"limits": ["bench"]})]));
    json!({"dialects": ["envoy"], "limits": {"bench": limit}, "rules": rules})
}

fn loading(rig: &Rig) -> Result<()> {
    let (small, large) = (table::count(LOADED as u64), table::count(10 * LOADED as u64));
    table::start("Loading a policy", &["Entries", &format!("{small}, ms"), &format!("{large}, ms"), "Ratio", "Target"]);
    let forms: [(&str, Alternative); 2] = [
        ("Paths", |n| json!({"path": format!("/v1/service-{n}/{{id}}")})),
        ("Header names", |n| json!({format!("header:x-flag-{n}"): "on"})),
    ];
    for (name, alternative) in forms {
        let least = |count| -> Result<f64> {
            let times = (0..STARTS).map(|_| start(rig, count, alternative)).collect::<Result<Vec<_>>>()?;
            Ok(times.into_iter().fold(f64::INFINITY, f64::min))
        };
        let (small, large) = (least(LOADED)?, least(10 * LOADED)?);
        let ratio = large / small;
        let target = table::at_most(ratio, 15.0, "×");
        table::row(&[name.into(), format!("{small:.0}"), format!("{large:.0}"), format!("{ratio:.1}×"), target]);
    }
    table::end();
    Ok(())
}

/// The milliseconds of CPU that a worker takes to load rules with `count` alternatives.
///
/// The main thread compiles the module, so a worker's time until it has answered once is nearly all the policy's.
fn start(rig: &Rig, count: usize, alternative: Alternative) -> Result<f64> {
    let rule = |n| json!({"match": Value::from_iter((10 * n..10 * n + 10).map(alternative)), "deny": true});
    let mut policy = one_bucket();
    policy["rules"] = (0..count / 10).map(rule).chain([json!({"limits": ["bench"]})]).collect();
    let variants = [Variant::tidegate(rig, "load", policy, Job::Count)];
    let envoy = Envoy::start(rig, "load", &variants, Setup::default())?;
    paired::prepare(&envoy, &variants)?;
    Ok(envoy.process.thread_time("wrk:")?.as_secs_f64() * 1e3)
}
