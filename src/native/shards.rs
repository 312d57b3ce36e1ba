//! The data that all workers and configs share. It lasts as long as the process.
//!
//! Each entry has a lock of its own. A table's pages lie side by side in shards, so that a page is two reads of
//! memory away, and a worker takes the directory's lock only the first time that it uses a shard.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::Mutex;

use siphasher::sip128::SipHasher13;

use super::guard::lock;

const PAGES_IN_A_SHARD: usize = 256;
/// Where a page's number starts, in its name of 16 bytes.
const PAGE_BIT: u32 = 96;

/// A value and its version.
type Entry = Mutex<Option<(Box<[u8]>, u32)>>;
type Directory = HashMap<(u64, u64), &'static [Entry], BuildHasherDefault<Mixer>>;

static DIRECTORY: Mutex<Directory> = Mutex::new(HashMap::with_hasher(BuildHasherDefault::new()));

/// One worker's way to the shards, with those that it has used.
#[derive(Default)]
pub struct Shards(RefCell<Directory>);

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

#[cold]
fn find_or_add(shard: (u64, u64), size: usize) -> &'static [Entry] {
    lock(&DIRECTORY).entry(shard).or_insert_with(|| Vec::from_iter((0..size).map(|_| Entry::default())).leak())
}

impl Shards {
    /// Any name but a page's is hashed, and has a shard to itself.
    #[inline(always)]
    fn entry(&self, name: &[u8]) -> Option<&'static Entry> {
        let (whole, size) = match name.try_into() {
            Ok(page) => (u128::from_le_bytes(page), PAGES_IN_A_SHARD),
            Err(_) => (SipHasher13::new().hash(name).as_u128(), 1),
        };
        let index = (whole >> PAGE_BIT) as usize & (size - 1);
        let first = whole ^ (index as u128) << PAGE_BIT;
        let shard = (first as u64, (first >> 64) as u64);
        let entries = *self.0.borrow_mut().entry(shard).or_insert_with(|| find_or_add(shard, size));
        entries.get(index)
    }

    /// Copies an entry over `value`, and gives its version.
    #[inline(always)]
    pub fn get(&self, name: &[u8], value: &mut Vec<u8>) -> Option<u32> {
        let entry = lock(self.entry(name)?);
        let (stored, version) = entry.as_ref()?;
        stored.as_ref().clone_into(value);
        Some(*version)
    }

    /// Writes an entry only if it is still at `version`, or with `None` still missing.
    #[inline(always)]
    pub fn swap(&self, name: &[u8], value: &[u8], version: Option<u32>) -> bool {
        let Some(mut entry) = self.entry(name).map(lock) else { return false };
        if entry.as_ref().map(|(_, own)| *own) != version {
            return false;
        }
        let (stored, version) = entry.get_or_insert_default();
        if stored.len() == value.len() {
            stored.copy_from_slice(value);
        } else {
            *stored = value.into();
        }
        *version = version.wrapping_add(1);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(table: u64, page: u32) -> Vec<u8> {
        [&b"tg/b"[..], &table.to_le_bytes(), &page.to_le_bytes()].concat()
    }

    #[test]
    fn a_write_needs_the_version_that_stands() {
        let (shards, name, mut value) = (Shards::default(), b"a name that is no page's", vec![9]);
        assert_eq!(shards.get(name, &mut value), None);
        assert_eq!([Some(0), None, None].map(|version| shards.swap(name, b"one", version)), [false, true, false]);
        let version = shards.get(name, &mut value);
        assert_eq!([b"longer", b"second"].map(|new| shards.swap(name, new, version)), [true, false]);
        assert_ne!(shards.get(name, &mut value), version);
        assert_eq!(value, b"longer");
    }

    #[test]
    fn workers_that_race_lose_no_write() {
        let name = page(1, 0);
        let add = || {
            let (shards, mut value, mut added) = (Shards::default(), Vec::new(), 0);
            while added < 1_000 {
                value.clear();
                let version = shards.get(&name, &mut value);
                value.push(0);
                added += usize::from(shards.swap(&name, &value, version));
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(add))));
        let mut value = Vec::new();
        Shards::default().get(&name, &mut value);
        assert_eq!(value.len(), 4_000);
    }

    #[test]
    fn each_page_of_each_table_is_an_entry_of_its_own() {
        let shards = Shards::default();
        let mut pages = [2, 3].into_iter().flat_map(|table| (0..1_000).map(move |number| page(table, number)));
        assert!(pages.all(|name| shards.swap(&name, b"first", None)));
    }

    #[test]
    fn a_page_is_written_while_the_next_one_and_the_directory_are_locked() {
        let shards = Shards::default();
        let _held = (lock(shards.entry(&page(4, 0)).unwrap()), lock(&DIRECTORY));
        assert!(shards.swap(&page(4, 1), b"free", None));
    }
}
