//! What the request path does by hand, for speed, gives what the plain way would.

use serde_json::json;
use tidegate::policy::NormalPath;
use tidegate::sim::{Random, Request};
use tidegate::worker::ById;

use crate::rig::{Rig, costing, merged, only, slow_bucket};

#[test]
fn a_stream_is_found_until_it_is_removed_however_long_it_lasts() {
    let (random, mut map, mut live) = (Random::new(4), ById::EMPTY, Vec::new());
    for id in (0..5_000).map(|number| (u32::MAX - 2_000).wrapping_add(number)) {
        assert_eq!(map.get_mut(id), None);
        map.insert(id, !id);
        live.push(id);
        let asked = live[random.below(live.len())];
        assert_eq!(map.get_mut(asked), Some(&mut !asked));
        if random.below(3) > 0 {
            let ended = live.swap_remove(random.below(live.len()));
            assert_eq!((map.remove(ended), map.remove(ended)), (Some(!ended), None));
        }
    }
    assert!(live.iter().all(|id| map.remove(*id) == Some(!id)));
}

fn jumble(random: &Random, pieces: &[&str]) -> String {
    (0..random.below(9)).map(|_| pieces[random.below(pieces.len())]).collect()
}

#[test]
fn a_plain_path_has_the_form_that_resolving_it_would_give() {
    let random = Random::new(1);
    for round in 0..20_000 {
        let path = jumble(&random, &["/", "/a", "/Bc", "d", ".", "?", "#", ";", "%2F", "É", " ", "\0"]);
        // A doubled slash changes nothing, but has to be resolved.
        let form = |prefix| NormalPath::new(format!("{prefix}{path}").as_bytes(), round % 2 == 0);
        assert_eq!(form(""), form("//"), "{path:?}");
    }
}

#[test]
fn an_address_is_the_key_that_the_standard_parser_reads() {
    let random = Random::new(2);
    let limit = merged(
        json!({"key": ["ip:x-client"], "on_missing_key": "reject"}),
        json!({"bucket": slow_bucket(1)["bucket"]}),
    );
    for _ in 0..300 {
        let mut rig = Rig::new(&only(limit.clone()));
        let text = format!("10.0.1.{}", jumble(&random, &["0", "25", "5", "6", ".", ":6", "553"]));
        let expected = text.parse().or(text.parse::<std::net::SocketAddrV4>().map(|socket| *socket.ip())).ok();
        let mut status = |address: &str| {
            let id = rig.submit(&Request::new("GET", "/").header("x-client", address));
            rig.finish(id, &costing(1)).status()
        };
        match expected {
            Some(ip) => {
                assert_eq!((status(&text), status(&ip.to_ipv6_mapped().to_string())), (Some(200), Some(429)), "{text}")
            }
            None => assert_eq!(status(&text), Some(400), "{text}"),
        }
    }
}

#[test]
fn a_key_that_only_a_later_rule_captures_is_charged() {
    for show_key in [false, true] {
        let key = json!({"key": ["path:id | header:x-id"], "on_missing_key": "skip", "show_key": show_key});
        let rules = json!([{"limits": ["a"], "continue": true}, {"match": [{"path": "/items/{id}"}], "limits": ["a"]}]);
        let mut rig = Rig::new(&json!({"limits": {"a": merged(slow_bucket(2), key)}, "rules": rules}));
        assert_eq!((rig.passed("/items/7", 5), rig.passed("/other", 5)), (2, 5));
    }
}
