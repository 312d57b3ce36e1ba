//! Who gets a freed slot.

use serde_json::json;
use tidegate::sim::{Memory, Request, Stage};
use tidegate::units::Span;

use super::{backend, just, shared, weighted};
use crate::rig::{Rig, Seen, merged};

#[test]
fn without_a_share_the_oldest_waiter_is_next_on_whichever_worker_it_is() {
    let mut rig = Rig::new(&just(json!({"concurrency": {"max": 1, "max_wait": "1m"}})));
    let ids = [0, 3, 3, 1, 0, 2, 2, 2, 1, 3, 0].map(|worker| rig.join_on(worker, ""));
    assert_eq!(rig.served(&ids), ids);
    rig.assert_at_rest(1);
}

#[test]
fn one_share_alone_uses_every_slot_and_a_light_one_gets_the_next() {
    let mut rig = backend(8);
    let heavy = rig.join("t=heavy", 100);
    let light = rig.join("t=light", 1);
    assert_eq!((rig.sent(&heavy), rig.sent(&light)), (heavy[..8].into(), vec![]));
    rig.complete(heavy[0]);
    assert_eq!((rig.sent(&heavy).len(), rig.sent(&light)), (7, light.clone()));
    rig.complete(light[0]);
    assert_eq!(rig.sent(&heavy), heavy[1..9]);
}

#[test]
fn shares_with_nothing_in_flight_take_turns_and_each_keeps_its_own_order() {
    let mut rig = backend(1);
    let [a, b, c] = [("t=a", 20), ("t=b", 20), ("t=c", 1)].map(|(query, count)| rig.join(query, count));
    let order = rig.served(&[&a[..], &b, &c].concat());
    assert_eq!(order[..8], [a[0], a[1], b[0], c[0], a[2], b[1], a[3], b[2]]);
    for own in [a, b] {
        assert_eq!(Vec::from_iter(order.iter().copied().filter(|id| own.contains(id))), own);
    }
}

#[test]
fn a_light_share_waits_for_one_turn_of_each_of_more_heavy_ones_than_there_are_slots() {
    let mut rig = backend(4);
    let heavy: Vec<_> = (0..30).flat_map(|tenant| rig.join(&format!("t={tenant}"), 12)).collect();
    let light = rig.join("t=light", 1);
    let mut turns = 0;
    while rig.sent(&light).is_empty() {
        let oldest = rig.sent(&heavy).into_iter().min_by_key(|id| rig.exchange(*id).unwrap().sent).unwrap();
        rig.complete(oldest);
        turns += 1;
    }
    assert_eq!(turns, 31);
}

#[test]
fn weights_divide_the_slots_whether_written_or_read_and_on_any_workers() {
    let gold = json!({"overrides": [{"match": [{"query:t": "a"}], "concurrency": {"weight": 3}}]});
    let capped = json!({"weight": {"from": "query:w", "default": 1, "max": 3}});
    for (policy, a, b) in [
        (weighted(16), "t=a&w=3", "t=b"),
        (weighted(16), "t=a&w=0.75", "t=b&w=0.25"),
        (just(shared(16, capped)), "t=a&w=1000", "t=b&w=junk"),
        (just(merged(shared(16, json!({})), gold)), "t=a", "t=b"),
    ] {
        let mut rig = Rig::new(&policy);
        let b: Vec<_> = (0..100).map(|_| rig.join_on(0, b)).collect();
        let a: Vec<_> = (0..200).map(|n| rig.join_on(1 + n % 2, a)).collect();
        for round in 0..8 {
            // All at once, so that the workers have to share out many slots.
            rig.hang_up(&rig.sent(&[&a[..], &b].concat()));
            rig.settle();
            assert_eq!([rig.sent(&a).len(), rig.sent(&b).len()], [12, 4], "{policy}, round {round}");
        }
    }
}

#[test]
fn a_weight_of_zero_gets_one_slot_and_any_that_nobody_wants() {
    let mut rig = Rig::new(&weighted(4));
    let (idle, usual) = (rig.join("t=a&w=0", 9), rig.join("t=b", 9));
    assert_eq!(rig.sent(&idle).len(), 4);
    rig.hang_up(&idle[..4]);
    rig.settle();
    assert_eq!([rig.sent(&idle).len(), rig.sent(&usual).len()], [1, 3]);
}

#[test]
fn a_newcomer_leaves_a_free_slot_to_the_waiter_whose_bell_has_not_been_answered_yet() {
    for worker in 0..3 {
        let mut rig = backend(1);
        let [holder, waiter] = [0, 1].map(|worker| rig.join_on(worker, "t=a"));
        rig.hang_up(&[holder]);
        let soon = rig.now() + Span::MILLISECOND;
        rig.set_clock(soon);
        let newcomer = rig.send(worker, &Request::new("GET", "/?t=b"));
        rig.settle();
        assert_eq!(rig.sent(&[waiter, newcomer]), [waiter]);
    }
}

#[test]
fn a_newcomer_goes_at_once_if_there_are_slots_for_all_who_wait() {
    let mut rig = backend(3);
    let holders = rig.join("t=a", 3);
    let waiters = [1, 1].map(|worker| rig.join_on(worker, "t=a"));
    rig.hang_up(&holders);
    let soon = rig.now() + Span::MILLISECOND;
    rig.set_clock(soon);
    let newcomers = [2, 3].map(|worker| rig.send(worker, &Request::new("GET", "/?t=a")));
    assert_eq!(newcomers.map(|id| rig.stage(id)), [Stage::Sent, Stage::Waiting]);
    rig.settle();
    assert_eq!(rig.sent(&waiters), waiters);
}

#[test]
fn a_waiter_with_a_larger_max_is_not_held_up_by_those_that_have_no_slot_to_take() {
    let read = json!({"max": {"from": "query:m", "default": 2, "max": 4}, "max_wait": "1m"});
    let reserve = json!([{"match": [{"query:m": "9"}], "concurrency": {"max": 4}}]);
    for limit in [
        json!({"concurrency": read}),
        shared(2, read),
        json!({"concurrency": {"max": 2, "max_wait": "1m"}, "overrides": reserve}),
    ] {
        let mut rig = Rig::new(&just(limit));
        let usual: Vec<_> = (0..400).flat_map(|tenant| rig.join(&format!("t={tenant}"), 1)).collect();
        let urgent = rig.join("t=399&m=9", 3);
        assert_eq!((rig.sent(&usual).len(), rig.sent(&urgent)), (2, urgent[..2].into()));
        rig.complete(usual[0]);
        assert_eq!((rig.sent(&usual).len(), rig.sent(&urgent)), (1, urgent));
    }
}

#[test]
fn a_max_of_zero_and_an_override_with_no_wait_refuse_at_once() {
    let impatient = json!({"overrides": [{"match": [{"query:t": "now"}], "concurrency": {"max_wait": "0s"}}]});
    let mut rig = Rig::new(&just(merged(shared(1, json!({"max": {"from": "query:m", "default": 1}})), impatient)));
    assert_eq!(rig.get("/?t=a&m=0").status(), Some(429));
    let ids = rig.join("t=a", 2);
    let refused = rig.get("/?t=now");
    assert_eq!(
        (refused.status(), refused.retry_after(), rig.now() - refused.arrived),
        (Some(429), Some(1), Span::ZERO)
    );
    assert_eq!(rig.served(&ids), ids);
    assert_eq!(rig.passed("/?t=now", 2), 2);
}

#[test]
fn each_key_has_its_own_slots_and_queue() {
    let mut rig = Rig::new(&just(merged(shared(1, json!({})), json!({"key": ["query:k"]}))));
    let [x, y] = ["k=x&t=a", "k=y&t=a"].map(|query| rig.join(query, 3));
    assert_eq!(rig.served(&y), y);
    assert_eq!(rig.tally(&x), [1, 2, 0]);
}

#[test]
fn a_request_that_lacks_its_share_is_treated_as_one_that_lacks_its_key() {
    for (choice, expected) in [("shared", [1, 2, 0]), ("skip", [3, 0, 0]), ("reject", [0, 0, 3])] {
        let mut rig = Rig::new(&just(merged(shared(1, json!({})), json!({"on_missing_key": choice}))));
        let ids = rig.join("", 3);
        assert_eq!((rig.tally(&ids), rig.count("limit.a.missing_key")), (expected, 3), "{choice}");
    }
}

#[test]
fn with_more_bids_than_a_board_holds_every_worker_still_gets_its_turn() {
    let mut rig = Rig::over(&just(shared(70, json!({}))), std::rc::Rc::new(Memory::default()), 32, 0);
    let holders: Vec<_> = (0..70).flat_map(|tenant| rig.join(&format!("t={tenant}"), 1)).collect();
    for (worker, tenant) in (0..32).flat_map(|worker| (0..64).map(move |tenant| (worker, tenant))) {
        rig.join_on(worker, &format!("t={tenant}"));
    }
    let light = rig.join_on(31, "t=light");
    rig.complete(holders[69]);
    assert_eq!(rig.stage(light), Stage::Sent);
}
