//! What stands in for `src/fleet/script.lua`, which describes the arguments and the reply.

use super::buckets;
use super::keyspace::{Keyspace, LONGEST};
use crate::limit::{Cell, Window};
use crate::units::{Amount, Span, Time};

const TAKE: i64 = 1;
const ADJUST: i64 = 2;
const USAGE: i64 = 3;
const CLOSE: i64 = 4;
const RESET: i64 = 5;

const FEED_LENGTH: usize = 100_000;
const POLL_LENGTH: usize = 250;
const MINUTE: Span = Span::secs(60);

pub fn run(keyspace: &mut Keyspace, keys: &[&[u8]], arguments: &[&[u8]]) -> Option<Vec<u8>> {
    let (&[sequence_key, usage_feed, gate_feed], names) = keys.split_first_chunk()?;
    let (cursors, operations) = arguments.split_first()?;
    let (now, [stored]) = (keyspace.now(), keyspace.first(sequence_key));
    let mut sequence = if (now..=now + LONGEST).contains(&Time(stored)) { stored } else { now.0 };
    keyspace.save(sequence_key, &[sequence + keys.len() as u64], MINUTE);

    let (mut rows, mut request, mut published) = (Vec::new(), Vec::new(), Vec::new());
    for (&key, operation) in names.iter().zip(operations.iter().map(|bytes| numbers(bytes))) {
        let mut publish = |keyspace: &mut Keyspace, feed, row: &[u64], life| {
            sequence += 1;
            keyspace.save(key, row, life);
            keyspace.set(feed, life).add(sequence, key);
            published.push(feed);
        };
        match *operation {
            [TAKE, .., joined] => {
                request.push((key, operation));
                if joined == 0 {
                    rows.extend(buckets::take(keyspace, &std::mem::take(&mut request))?);
                }
            }
            [ADJUST, ..] => rows.push(buckets::adjust(keyspace, key, &operation)?),
            [USAGE, window, _, change] => {
                let row = usage(keyspace.load(key), Span(window as u64), now, change);
                publish(keyspace, usage_feed, &row, Span(window as u64));
                rows.push(row);
            }
            [CLOSE, hold] => {
                let (hold, [reset]) = (Span(hold as u64), keyspace.first(key));
                if now + hold > Time(reset) {
                    publish(keyspace, gate_feed, &[(now + hold).0], hold);
                }
                rows.push(Vec::new());
            }
            [RESET] => {
                publish(keyspace, gate_feed, &[0], MINUTE);
                rows.push(Vec::new());
            }
            _ => return None,
        }
    }
    published.into_iter().for_each(|feed| keyspace.set(feed, Span::ZERO).trim(sequence, FEED_LENGTH));

    let (mut read_to, mut behind) = ([0; 2], false);
    for ((feed, cursor), read_to) in [usage_feed, gate_feed].into_iter().zip(numbers(cursors)).zip(&mut read_to) {
        *read_to = if cursor as u64 > sequence { 0 } else { cursor as u64 };
        let changed = keyspace.members(feed, *read_to + 1).take_while(|(score, _)| *score <= sequence);
        for (count, (score, key)) in (1..=POLL_LENGTH).zip(changed) {
            (*read_to, behind) = (*score, behind || count == POLL_LENGTH);
            rows.extend(change(key, keyspace.load(key)));
        }
    }
    rows.insert(0, [&[now.0][..], &read_to, &[behind.into()]].concat());
    let reply = rows.into_iter().flat_map(|row| [row.len() as u64].into_iter().chain(row));
    Some(reply.flat_map(|number| (number as f64).to_le_bytes()).collect())
}

fn numbers(bytes: &[u8]) -> Vec<i64> {
    bytes.as_chunks().0.iter().map(|number| f64::from_le_bytes(*number) as i64).collect()
}

/// The row of a usage key after a charge or a refund.
fn usage(row: &[u64], window: Span, now: Time, change: i64) -> Vec<u64> {
    let (latest, cells) = row.split_first().map_or((Time::ZERO, row), |(latest, cells)| (Time(*latest), cells));
    let (expiry, amount) = (Window::expiry(latest, window), Amount(change.unsigned_abs()));
    let cells = cells.as_chunks().0.iter().map(|&[age, amount]| Cell { age: age as u8, amount: Amount(amount) });
    let cells = cells.filter(|cell| expiry(cell.age) > now.max(latest)).collect();
    let old = Window { latest, cells, ..Window::default() };
    let new = if change < 0 { old.refund(window, None, amount) } else { old.add(window, now, amount) };
    [new.latest.0].into_iter().chain(new.cells.iter().flat_map(|cell| [cell.age.into(), cell.amount.0])).collect()
}

/// A feed's row for a key that has not expired: the 32 hex digits of its name, then its state.
fn change(key: &[u8], state: &[u64]) -> Option<Vec<u64>> {
    let name = u128::from_str_radix(str::from_utf8(key.last_chunk::<32>()?).ok()?, 16).ok()?;
    (!state.is_empty()).then(|| [&[96, 64, 32, 0].map(|shift| u64::from((name >> shift) as u32)), state].concat())
}
