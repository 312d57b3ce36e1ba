//! The list of a limit's heaviest keys.

use std::cmp::Reverse;

use serde_json::{Value, json};
use tidegate::sim::Random;

use super::site::{Site, fleet_of, monthly, policy, read, sites};
use crate::fleet::rig::{Fate, PROXIES};
use crate::rig::{Rig, merged};

fn listing(more: Value) -> Value {
    merged(monthly(), merged(json!({"top": true}), more))
}

fn pairs<const N: usize>(list: [(&str, u64); N]) -> Vec<(String, u64)> {
    list.map(|(key, used)| (key.into(), used)).into()
}

#[test]
fn among_thousands_of_keys_the_list_has_the_heaviest_hundred_with_their_exact_use() {
    let usage = json!({"usage": {"limit": read("quota", 3, 100_000), "window": "1h"}, "cost": {"header": "x-cost"}});
    for limit in [listing(json!({})), merged(usage, json!({"top": true, "show_key": true}))] {
        for (seed, mut site) in sites(&limit).enumerate().take(2) {
            let (random, mut truth) = (Random::new(seed as u64), vec![0; 4_096]);
            for _ in 0..4_000 {
                let (org, cost) = (random.below(4_096) >> random.below(8), 1 + random.below(20) as u64);
                site.spend(&format!("org={org}&quota=100000"), cost);
                truth[org] += cost;
                // Each proxy hears of the others' charges before it makes the key's next.
                site.run(if truth[org] < 200 { 20 } else { 0 });
            }
            site.run(4_000);
            let mut heaviest = truth.clone();
            heaviest.sort_by_key(|used| Reverse(*used));
            for _ in PROXIES {
                let top = site.top();
                assert!(top.iter().all(|(org, used)| truth[org.parse::<usize>().unwrap()] == *used));
                assert_eq!(Vec::from_iter(top.iter().map(|it| it.1)), heaviest[..100], "{limit}");
            }
        }
    }
}

#[test]
fn a_key_leaves_the_list_when_its_cycle_renews_or_it_is_reset() {
    for mut site in sites(&listing(json!({}))) {
        assert_eq!(site.top(), []);
        for (org, cost) in [("org=a&start=2029-12-10T00:00:00Z", 30), ("org=b", 20), ("org=c", 10)] {
            site.spend(&format!("{org}&quota=99"), cost);
        }
        site.run(4_000);
        assert_eq!(site.top(), pairs([("a", 30), ("b", 20), ("c", 10)]));
        site.skip_to("2030-01-11T00:00:00Z");
        site.operate("POST", "reset", "query:org=c");
        assert_eq!(site.top(), pairs([("b", 20)]));
    }
}

#[test]
fn light_keys_are_listed_once_the_heavy_ones_of_last_month_have_renewed() {
    for mut site in sites(&listing(json!({}))) {
        (0..450).for_each(|org| site.spend(&format!("org={org}&quota=999"), 500));
        site.run(4_000);
        site.skip_to("2030-02-01T00:00:01Z");
        site.run(1_100);
        site.spend("org=light", 1);
        site.run(4_000);
        assert_eq!(site.top(), pairs([("light", 1)]));
    }
}

#[test]
fn without_show_key_the_list_has_fingerprints_that_a_look_up_takes() {
    for mut site in sites(&listing(json!({"show_key": false}))) {
        site.spend("org=secret", 2);
        site.run(4_000);
        let top = site.operate("GET", "top", "");
        assert!(!top.to_string().contains("secret"));
        assert_eq!(site.key(&format!("id={}", top["keys"][0]["id"].as_str().unwrap()))["used"], 2);
    }
}

#[test]
fn the_list_outlasts_every_proxy_and_lost_calls() {
    let mut site = fleet_of(&policy(&listing(json!({}))), json!({}), 1);
    (1..=3).for_each(|cost| site.spend(&format!("org={cost}"), cost));
    site.run(100);
    site.fleet().fates = vec![Fate::Answered, Fate::LostReply, Fate::LateRequest];
    site.run(5_000);
    site.fleet().fates = vec![Fate::Answered];
    site.run(4_000);
    PROXIES.into_iter().for_each(|proxy| site.fleet().replace(proxy));
    site.run(200);
    assert!(PROXIES.iter().all(|_| site.top() == pairs([("3", 3), ("2", 2), ("1", 1)])));
}

#[test]
fn the_list_takes_the_same_room_however_many_keys_there_are() {
    let (rig, memory) = Rig::with_memory(&policy(&listing(json!({}))));
    let mut site = Site::Alone(rig);
    let sizes = [0..1_000, 1_000..9_000].map(|orgs| {
        orgs.for_each(|org| site.spend(&format!("org={org:04}&quota=9999"), org));
        site.run(1_100);
        memory.dump().into_iter().find(|(name, _)| name.starts_with(b"tidegate/top/")).unwrap().1.len()
    });
    assert_eq!(sizes, [16 + 200 * (36 + 4); 2]);
}
