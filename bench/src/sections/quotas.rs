//! What a sold quota costs, and whether the top list finds the heaviest among many keys.

use crate::client::{Pace, Reply};
use crate::config::Setup;
use crate::envoy::Envoy;
use crate::paired::{self, CONNECTIONS, Rounds};
use crate::request;
use crate::rig::{self, Rig};
use crate::table;
use crate::variant::{self, CAPACITY, Job, Variant};
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use std::cmp::Reverse;

/// Of the status page's token, `token`.
const TOKEN_SHA256: &str = "3c469e9d6c5875d37a43f353d4f88e61fcf812c66eee3457465a40b0da4153e0";
/// The length of `tidegate/top/1/` and a table, which names a list in shared data.
const LIST_NAME_BYTES: &str = "31";
/// One request in this many is a regular caller's. Each of the others brings a new key.
const REGULAR: u64 = 16;
const HEAVIEST: usize = 20;

/// Every variant gets the plan's headers, whether it reads them or not.
fn with_plan(caller: u64) -> String {
    let plan = format!("x-quota: {CAPACITY}\r\nx-cycle-start: 1769817600");
    format!("{}\r\n{plan}\r\n\r\n", request::api(caller).trim_end())
}

pub fn run(rig: &Rig) -> Result<()> {
    // Under the default, a caller's second request would be refused and fail the run.
    let quota = json!({"from": "header:x-quota", "default": 1, "max": 100 * CAPACITY});
    let monthly = json!({"capacity": quota, "every": "1mo", "align": {"from": "header:x-cycle-start"}});
    let fixed = variant::slow_bucket(CAPACITY);
    let mut read = fixed.clone();
    read["capacity"] = quota;
    let variants = [
        ("fixed", json!({"bucket": fixed})),
        ("read", json!({"bucket": read})),
        ("monthly", json!({"bucket": monthly})),
        ("top", json!({"bucket": fixed, "top": true})),
    ]
    .map(|(name, limit)| Variant {
        request: with_plan,
        ..Variant::tidegate(rig, name, variant::keyed(limit), Job::Count)
    });
    let mut policy =
        variant::keyed(json!({"bucket": fixed, "top": true, "show_key": true, "max_keys": rig.options.keys}));
    policy["status"] = json!({"token_sha256": TOKEN_SHA256});
    let many = Variant::tidegate(rig, "many", policy, Job::Count);

    let envoy = Envoy::start(rig, "quotas", &[&variants[..], std::slice::from_ref(&many)].concat(), Setup::default())?;
    paired::prepare(&envoy, &variants)?;
    let rounds = Rounds::run(&envoy, &variants, &rig.options)?;
    let (found, [early, late]) = skewed(&envoy, &many, rig.options.keys)?;

    table::start("Quotas that are sold", &["Measure", "Result", "Target"]);
    for (name, measure, target) in [
        ("read", "CPU with the capacity from a header, against a fixed one", Some(1.02)),
        ("monthly", "The same with calendar months, and the cycle from a header", None),
        ("top", "CPU with `top: true`, against without, when all keys are equally heavy", Some(1.03)),
    ] {
        let ratio = rounds.cpu_ratio(name, "fixed");
        let target = target.map_or(String::new(), |most| table::at_most(ratio.median, most, "×"));
        table::row(&[measure, &ratio.to_string(), &target]);
    }
    let keys = table::count(rig.options.keys);
    table::row(&[
        format!("Of the heaviest {HEAVIEST} among {keys} keys, those missing, misplaced or miscounted"),
        (HEAVIEST - found).to_string(),
        table::at_most((HEAVIEST - found) as f64, 0.0, ""),
    ]);
    table::row(&[
        "The list's shared data after all keys, against after a tenth".into(),
        format!("{} bytes, against {}", table::count(late), table::count(early)),
        table::at_most(late as f64 / early as f64, 1.0, "×"),
    ]);
    table::end();
    Ok(())
}

/// Sends each of `keys` keys once, mixed with requests whose callers follow Zipf's law. Gives how many of the
/// heaviest the list has right, and its bytes after a tenth of the keys and after all.
fn skewed(envoy: &Envoy, variant: &Variant, keys: u64) -> Result<(usize, [u64; 2])> {
    ensure!(keys >= 10_000, "KEYS must be at least 10000");
    let (mut client, mut random) = (envoy.client(variant, CONNECTIONS)?, fastrand::Rng::with_seed(1));
    let (mut sent, mut new) = (vec![0_u64; keys as usize], 0..keys);
    let admitted = |reply: &Reply| {
        ensure!(reply.status == 200, "a key got {}", reply.status);
        Ok(())
    };
    let (mut bytes, mut listed) = ([0; 2], Value::Null);
    paired::progress(&format!("making {} keys", table::count(keys)));
    for (count, bytes) in [keys / 10, keys - keys / 10].into_iter().zip(&mut bytes) {
        let request = |index| {
            let fresh = (index % REGULAR > 0).then(|| new.next()).flatten();
            let caller = fresh.unwrap_or_else(|| keys - (keys as f64).powf(random.f64()) as u64);
            sent[caller as usize] += 1;
            request::direct(caller)
        };
        client.run(count * REGULAR / (REGULAR - 1) + REGULAR, Pace::Flat, request, admitted)?;
        // The heaviest key's request changes the list, and the question makes the worker write it.
        let trace = envoy.trace(|| {
            sent[keys as usize - 1] += 1;
            client.run(1, Pace::Flat, |_| request::direct(keys - 1), admitted)?;
            top(envoy, variant).map(|answer| listed = answer)
        })?;
        *bytes = list_bytes(&trace).context("Envoy's trace shows no write of the list")?;
    }
    paired::progress("");
    ensure!(sent.iter().all(|count| *count > 0), "not every key was sent");

    let mut heaviest = sent.clone();
    heaviest.sort_unstable_by_key(|count| Reverse(*count));
    let is_right = |place: &usize| {
        let entry = &listed["keys"][place];
        let caller = entry["key"].as_str().and_then(|key| key.strip_prefix("key-")?.parse::<usize>().ok());
        // The bucket has regained a fraction of a token.
        let used = entry["used"].as_f64().map(|used| used.ceil() as u64);
        used == Some(heaviest[*place]) && used.as_ref() == caller.and_then(|caller| sent.get(caller))
    };
    Ok(((0..HEAVIEST).filter(is_right).count(), bytes))
}

fn top(envoy: &Envoy, variant: &Variant) -> Result<Value> {
    let headers = "host: a\r\nauthorization: Bearer token\r\nconnection: close";
    let answer =
        rig::ask(envoy.port(variant)?, &format!("GET /.tidegate/top?limit=bench HTTP/1.1\r\n{headers}\r\n\r\n"))?;
    let (_, body) = answer.split_once("\r\n\r\n").unwrap_or_default();
    serde_json::from_str(body).with_context(|| format!("the top list was {answer:.200}"))
}

/// The call's arguments are the name's address and length, and then the value's.
fn list_bytes(trace: &str) -> Option<u64> {
    trace.lines().rev().find_map(|line| {
        let arguments: Vec<_> = line.split_once("proxy_set_shared_data(")?.1.split(", ").collect();
        let [_, LIST_NAME_BYTES, _, bytes, ..] = arguments[..] else { return None };
        bytes.parse().ok()
    })
}
