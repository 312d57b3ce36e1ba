//! The simulator's store answers each call with the bytes that Redis and Valkey do, and keeps the same keys.

use std::collections::BTreeSet;

use tidegate::limit::Window;
use tidegate::policy::{Bucket, Pace};
use tidegate::sim::{Random, Redis};
use tidegate::units::{Amount, Span, Time};

use crate::agreement::{YEAR, any_bucket, number, part};
use crate::calls::{ADJUST, CLOSE, Call, RESET, SCRIPT, TAKE, USAGE, client_key, on_bucket, rows, words};
use crate::server::{PROGRAMS, Server};

/// In the year 2100, so that the real clock expires nothing.
const START: Time = Time(4_102_444_800_000_000);
const CLOCK: &str = include_str!("clock.lua");

struct Pair {
    real: Server,
    simulated: Redis,
    now: Time,
}

impl Pair {
    fn new(program: &str, name: &str) -> Self {
        Self { real: Server::start_program(program, name), simulated: Redis::default(), now: START }
    }

    fn flush(&mut self) {
        self.real.send(&[words("FLUSHALL"), words("QUIT")].concat());
        self.simulated.flush();
    }

    /// The rows that both answer with.
    fn run(&mut self, call: &Call) -> Vec<Vec<i64>> {
        let set_clock = words(&format!("SET clock {}", self.now.0));
        let real = self.real.send(&[set_clock, call.bytes(&[CLOCK, SCRIPT].concat())].concat());
        let simulated = self.simulated.call(&call.bytes(SCRIPT), self.now);
        assert_eq!(rows(&simulated), rows(&real), "{call:?}");
        assert_eq!(real.strip_prefix(b"+OK\r\n"), Some(&*simulated), "{call:?}");
        let keys = self.real.eval("return table.concat(redis.call('KEYS', 'tidegate:*'), ' ')", &[]);
        let keys = BTreeSet::from_iter(str::from_utf8(&keys).unwrap().split(' '));
        assert_eq!(BTreeSet::from_iter(self.simulated.keys().map(|key| str::from_utf8(key).unwrap())), keys);
        rows(&real)
    }
}

/// Draws calls on three buckets, two windows and two gates.
struct Client {
    random: Random,
    buckets: [Bucket; 3],
    window: Span,
    scale: u64,
    /// The row that each bucket's last charge gave.
    charges: [Vec<i64>; 3],
    cursors: Vec<i64>,
}

impl Client {
    fn new(seed: u64) -> Self {
        let random = Random::new(seed);
        Self {
            buckets: [Pace::Continuous, Pace::Stepped, Pace::Aligned].map(|pace| any_bucket(&random, pace)),
            window: Span(number(&random, YEAR).max(Span::SECOND.0)),
            scale: number(&random, Amount::MAX_STORED.0),
            charges: [(); 3].map(|()| vec![0; 3]),
            cursors: vec![0; 2],
            random,
        }
    }

    fn one_in(&self, count: usize) -> bool {
        self.random.below(count) == 0
    }

    fn up_to(&self, most: u64) -> i64 {
        part(&self.random, most).cast_signed()
    }

    fn on_bucket(&self, code: i64, index: usize, rest: [i64; 4]) -> (String, Vec<i64>) {
        let bucket = &self.buckets[index];
        let slowest = if self.one_in(4) { any_bucket(&self.random, bucket.pace) } else { *bucket };
        (client_key(1, index as u64), on_bucket(code, bucket, &slowest, rest))
    }

    fn take(&self, index: usize, joined: bool) -> (String, Vec<i64>) {
        let Bucket { capacity, max_wait, .. } = self.buckets[index];
        let lease = if self.one_in(3) { self.up_to(capacity.0) } else { 0 };
        let cost = self.up_to(capacity.0) >> self.random.below(3);
        self.on_bucket(TAKE, index, [max_wait.0.cast_signed(), cost, lease, joined.into()])
    }

    fn operations(&self) -> Vec<(String, Vec<i64>)> {
        let (index, fingerprint) = (self.random.below(3), u64::MAX - self.random.below(2) as u64);
        let (capacity, charge) = (self.buckets[index].capacity.0, &self.charges[index]);
        vec![match self.random.below(24) {
            0..3 => return (index..3).map(|index| self.take(index, index < 2)).collect(),
            3..8 => self.take(index, false),
            8 => self.on_bucket(ADJUST, index, [self.up_to(3 * capacity), -1, -1, -1]),
            9..13 => {
                let round = if self.one_in(3) { -1 } else { charge[2] };
                let [spent, at] = if self.one_in(2) { [-1; 2] } else { [charge[0], charge[1]] };
                self.on_bucket(ADJUST, index, [-self.up_to(capacity), round, spent, at])
            }
            13..21 => {
                let [window, width] = [self.window.0, Window::cell_width(self.window)].map(u64::cast_signed);
                let change = self.up_to(self.scale) * if self.one_in(6) { -1 } else { 1 };
                (client_key(2, fingerprint), vec![USAGE, window, width, change])
            }
            21..23 => (client_key(u64::MAX, fingerprint), vec![CLOSE, self.up_to(self.window.0)]),
            _ => {
                let (table, key) = [(1, index as u64), (2, fingerprint), (u64::MAX, fingerprint)][self.random.below(3)];
                (client_key(table, key), vec![RESET])
            }
        }]
    }

    fn call(&self) -> Call {
        let cursors = match self.random.below(10) {
            0..4 => Vec::new(),
            // Another server's.
            4 => vec![(1 << 53) - 1, 0],
            _ => self.cursors.clone(),
        };
        Call { cursors, operations: (0..self.random.below(6)).flat_map(|_| self.operations()).collect() }
    }
}

#[test]
#[ignore = "needs redis-server and valkey-server"]
fn random_calls_of_every_operation_get_the_same_bytes() {
    for program in PROGRAMS {
        let mut pair = Pair::new(program, "mirror");
        let [mut refused, mut waited, mut leased, mut changes, mut expired, mut longest] = [0; 6];
        for seed in 0..60 {
            println!("{program}, seed {seed}");
            let mut client = Client::new(seed);
            pair.flush();
            pair.now = START + Span(seed * 7_919);
            for _ in 0..50 {
                let index = client.random.below(3);
                let pace = if seed % 2 == 0 { client.window.0 / 30 } else { client.buckets[index].every.0 };
                let pause = Span(part(&client.random, 2 * pace));
                match client.random.below(20) {
                    0 => pair.now = pair.now - pause,
                    1 => client.buckets[index] = any_bucket(&client.random, client.buckets[index].pace),
                    2..7 => {}
                    _ => pair.now = pair.now + pause,
                }
                let (call, keys) = (client.call(), pair.simulated.keys().count());
                let rows = pair.run(&call);
                if !call.cursors.is_empty() {
                    client.cursors = rows[0][1..3].into();
                }
                for ((key, numbers), row) in call.operations.iter().zip(&rows[1..]) {
                    longest = longest.max(row.len());
                    match (numbers[0], &row[..]) {
                        (TAKE, &[.., 0, _, _, _]) => refused += 1,
                        (TAKE, &[.., ready, lease]) => {
                            waited += usize::from(ready > rows[0][0]);
                            leased += usize::from(lease > 0);
                            client.charges[key[key.len() - 1..].parse::<usize>().unwrap()] = row.clone();
                        }
                        _ => {}
                    }
                }
                changes += rows.len() - 1 - call.operations.len();
                expired += usize::from(pair.simulated.keys().count() < keys);
            }
        }
        let seen = [refused, waited, leased, changes, expired];
        assert!(seen.iter().all(|count| *count > 50) && longest > 20, "{seen:?} {longest}");
    }
}

#[test]
#[ignore = "needs redis-server and valkey-server"]
fn a_long_feed_comes_in_the_same_pages() {
    for program in PROGRAMS {
        let mut pair = Pair::new(program, "pages");
        let close = |key| (client_key(1, key), vec![CLOSE, 60_000_000]);
        let mut call = Call { cursors: vec![0; 2], operations: (0..500).map(close).collect() };
        for (changes, behind) in [(250, 1), (250, 1), (0, 0)] {
            let rows = pair.run(&call);
            assert_eq!((rows.len() - 1 - call.operations.len(), rows[0][3]), (changes, behind));
            call = Call { cursors: rows[0][1..3].into(), operations: Vec::new() };
        }
    }
}

#[test]
#[ignore = "needs redis-server and valkey-server"]
fn logins_get_the_same_answers() {
    let call = Call { cursors: Vec::new(), operations: vec![(client_key(1, 1), vec![RESET]); 2] };
    for program in PROGRAMS {
        let mut pair = Pair::new(program, "logins");
        // The script's result holds the real time, so only each reply's first word is compared.
        let kinds = |reply: &[u8]| {
            let lines = reply.split(|byte| *byte == b'\n').filter(|line| line.is_ascii() && !line.contains(&0));
            Vec::from_iter(lines.map(|line| str::from_utf8(line).unwrap().split(' ').next().unwrap().to_owned()))
        };
        for user in ["ann", "default"] {
            pair.real.send(&[words(&format!("ACL SETUSER {user} on >right ~* +@all")), words("QUIT")].concat());
            pair.simulated.set_user(user, "right");
            for login in ["", "AUTH right", "AUTH wrong", "AUTH ann right", "AUTH ann wrong", "AUTH bob right"] {
                for call in [&Call::default(), &call] {
                    let bytes = [if login.is_empty() { Vec::new() } else { words(login) }, call.bytes(SCRIPT)].concat();
                    let (real, simulated) = (pair.real.send(&bytes), pair.simulated.call(&bytes, START));
                    assert_eq!(kinds(&simulated), kinds(&real), "{program}, {user}: {login}");
                }
            }
        }
    }
}
