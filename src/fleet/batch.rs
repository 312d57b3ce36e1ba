//! One call to Redis: many operations for the one script.

use super::resp;
use crate::units::{Fingerprint, Secret};

/// Sent whole with every call. That costs Redis a hash of a few kilobytes, and means that a
/// restart, a failover or `SCRIPT FLUSH` can never answer `NOSCRIPT`.
pub const SCRIPT: &str = include_str!("script.lua");

/// How far a proxy has read the feed of usage, and the feed of everything else.
pub type Cursors = [u64; 2];

#[derive(Clone, Default)]
pub struct Login {
    pub username: Option<String>,
    pub password: Option<Vec<u8>>,
}

impl Login {
    /// Tells one way to Redis from another. It is too short to give the password away.
    pub fn route(&self, cluster: &str) -> u16 {
        let mut digest = Secret::PUBLIC.digest();
        digest.part(0, cluster.as_bytes()).part(1, self.username.as_deref().unwrap_or_default().as_bytes());
        digest.part(2, self.password.as_deref().unwrap_or_default()).finish().0 as u16
    }
}

#[derive(Clone, Debug)]
pub struct Operation {
    pub table: u64,
    pub key: Fingerprint,
    /// The script's argument. Every number is under 2^53, so a double holds it exactly.
    pub numbers: Vec<i64>,
}

fn doubles(numbers: &[i64]) -> Vec<u8> {
    numbers.iter().flat_map(|number| (*number as f64).to_le_bytes()).collect()
}

/// The bytes of a whole call. It ends in `QUIT`, since Envoy reads the reply until Redis hangs up.
pub fn command(
    script: &str,
    namespace: &str,
    login: &Login,
    operations: &[Operation],
    poll: Option<Cursors>,
) -> Vec<u8> {
    let mut out = Vec::with_capacity(script.len() + 256 + 192 * operations.len());
    match (&login.username, &login.password) {
        (Some(username), Some(password)) => resp::command(&mut out, &[b"AUTH", username.as_bytes(), password]),
        (None, Some(password)) => resp::command(&mut out, &[b"AUTH", password]),
        (_, None) => {}
    }
    let keys = 3 + operations.len();
    resp::begin(&mut out, 3 + keys + 1 + operations.len());
    for text in ["EVAL", script, itoa::Buffer::new().format(keys as u64)] {
        resp::argument(&mut out, text.as_bytes());
    }
    // The `1` is the version of every value's format.
    let mut key = |name: &str| resp::argument(&mut out, ["tidegate:1:", namespace, ":", name].concat().as_bytes());
    ["sequence", "usage-feed", "gate-feed"].into_iter().for_each(&mut key);
    operations.iter().for_each(|it| key(&format!("{:016x}{:016x}", it.table, it.key.0)));
    resp::argument(&mut out, &poll.map(|cursors| doubles(&cursors.map(u64::cast_signed))).unwrap_or_default());
    operations.iter().for_each(|it| resp::argument(&mut out, &doubles(&it.numbers)));
    resp::command(&mut out, &[b"QUIT"]);
    out
}
