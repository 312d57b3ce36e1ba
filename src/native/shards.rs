//! The data that all workers and configs share. It lasts as long as the process.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::Mutex;

use siphasher::sip128::SipHasher13;

use super::guard::lock;

/// So many that two workers with keys of their own all but never want the same lock.
const COUNT: usize = 1 << 12;

/// A cache line to itself, so that its lock disturbs no other.
#[repr(align(64))]
struct Shard(Mutex<HashMap<Name, Entry, BuildHasherDefault<Mixer>>>);

/// A table's page has a name of this size. Any other name is hashed to it.
type Name = (u64, u64);

struct Entry {
    value: Box<[u8]>,
    version: u32,
}

static SHARDS: [Shard; COUNT] = [const { Shard(Mutex::new(HashMap::with_hasher(BuildHasherDefault::new()))) }; COUNT];

/// Clients cannot choose a name, so the hash need not withstand them.
#[derive(Default)]
struct Mixer(u64);

impl Hasher for Mixer {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|byte| self.write_u64((*byte).into()));
    }

    fn write_u64(&mut self, word: u64) {
        let product = u128::from(self.0 ^ word) * 0x9e37_79b9_7f4a_7c15;
        self.0 = (product >> 64) as u64 ^ product as u64;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// The name's shard, by bits of the hash that the shard's own map does not use.
#[inline(always)]
fn locate(name: &[u8]) -> (usize, Name) {
    let whole = name.try_into().map_or_else(|_| SipHasher13::new().hash(name).as_u128(), u128::from_le_bytes);
    let (name, mut mixer) = ((whole as u64, (whole >> 64) as u64), Mixer::default());
    mixer.write_u64(name.0);
    mixer.write_u64(name.1);
    ((mixer.0 >> 32) as usize % COUNT, name)
}

/// Copies an entry over `value`, and gives its version.
#[inline(always)]
pub fn get(name: &[u8], value: &mut Vec<u8>) -> Option<u32> {
    let (index, name) = locate(name);
    let entries = lock(&SHARDS.get(index)?.0);
    let entry = entries.get(&name)?;
    entry.value.as_ref().clone_into(value);
    Some(entry.version)
}

/// Writes an entry only if it is still at `version`, or with `None` still missing.
#[inline(always)]
pub fn swap(name: &[u8], value: &[u8], version: Option<u32>) -> bool {
    let (index, name) = locate(name);
    let Some(mut entries) = SHARDS.get(index).map(|shard| lock(&shard.0)) else { return false };
    match entries.get_mut(&name) {
        Some(entry) if Some(entry.version) == version => {
            if entry.value.len() == value.len() {
                entry.value.copy_from_slice(value);
            } else {
                entry.value = value.into();
            }
            entry.version = entry.version.wrapping_add(1);
        }
        None if version.is_none() => drop(entries.insert(name, Entry { value: value.into(), version: 0 })),
        _ => return false,
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(table: u64, page: u32) -> Vec<u8> {
        [&b"tg/b"[..], &table.to_le_bytes(), &page.to_le_bytes()].concat()
    }

    #[test]
    fn a_write_needs_the_version_that_stands() {
        let (name, mut value) = (b"a name that is no page's", vec![9]);
        assert_eq!(get(name, &mut value), None);
        assert_eq!([Some(0), None, None].map(|version| swap(name, b"one", version)), [false, true, false]);
        let version = get(name, &mut value);
        assert_eq!([b"longer", b"second"].map(|new| swap(name, new, version)), [true, false]);
        assert_ne!(get(name, &mut value), version);
        assert_eq!(value, b"longer");
    }

    #[test]
    fn threads_that_race_lose_no_write() {
        let name = page(1, 0);
        let add = || loop {
            let mut value = Vec::new();
            let version = get(&name, &mut value);
            value.push(0);
            if swap(&name, &value, version) {
                break;
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| (0..1_000).for_each(|_| add())))));
        let mut value = Vec::new();
        get(&name, &mut value);
        assert_eq!(value.len(), 4_000);
    }

    #[test]
    fn the_pages_of_a_table_spread_over_the_locks() {
        let mut loads = vec![0; COUNT];
        (0..16 * COUNT as u32).for_each(|number| loads[locate(&page(0x1234_5678_9abc_def0, number)).0] += 1);
        assert!(loads.iter().all(|load| (1..48).contains(load)), "{:?}", loads.iter().max());
    }

    #[test]
    fn a_page_is_written_while_the_lock_of_another_is_held() {
        let _held = lock(&SHARDS[locate(&page(2, 0)).0].0);
        assert!(swap(&page(2, 1), b"free", None));
    }
}
