//! A fixed set of pages that holds one limit's keys, and the loop that changes one of them.

use std::marker::PhantomData;
use std::rc::Rc;

use super::page::{self, Fit, PAGE_HEADER, Room, SLOT_HEADER, Slot};
use super::record::Record;
use super::shared::{Contended, MAX_ATTEMPTS, Note, Store};
use crate::limit::Wear;
use crate::units::{Fingerprint, Secret};

/// What Envoy spends on an entry beyond its value, rounded up.
const ENTRY_OVERHEAD: u64 = 128;

/// Pages that grow side by side leave half-empty blocks of every size behind in Envoy's allocator, which nearly
/// doubles a table's resident memory. From this many on that matters more than the cost of copying some padding.
const MANY_PAGES: u64 = 8_192;

/// Where a record went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Placed {
    #[default]
    Own,
    Overflow,
}

pub struct Table<R> {
    pages: Pages,
    record: PhantomData<R>,
}

/// The part of a table that does not depend on its record, so that all tables share its code.
struct Pages {
    store: Rc<Store>,
    id: u64,
    kind: u8,
    count: u64,
    room: Room,
    /// The limit whose stats count this table's evictions and overflows.
    limit: Option<usize>,
}

impl Pages {
    /// `tg/`, the kind, the table and the page: short enough for Envoy to keep without allocating.
    #[inline(always)]
    fn name(&self, key: Fingerprint) -> [u8; 16] {
        let prefix = u32::from_le_bytes([b't', b'g', b'/', self.kind]);
        let page = ((key.0 & u64::from(u32::MAX)) * self.count) >> 32;
        (u128::from(prefix) | u128::from(self.id) << 32 | u128::from(page) << 96).to_le_bytes()
    }

    fn read(&self, key: Fingerprint) -> Slot {
        let (slot, sound) = Slot::find(self.store.shared.get(&self.name(key)), self.kind, key);
        if !sound {
            self.store.note(Note::DamagedPage);
        }
        slot
    }

    fn commit(&self, slot: &Slot) -> bool {
        let written = self.store.shared.swap(&self.name(slot.key), &slot.page, slot.version);
        match (slot.fit, self.limit) {
            _ if !written => self.store.note(Note::Retried),
            (Fit::ByEviction, Some(limit)) => self.store.note(Note::Evicted(limit)),
            (Fit::InOverflow, Some(limit)) => self.store.note(Note::Overflowed(limit)),
            _ => {}
        }
        written
    }
}

impl<R: Record> Table<R> {
    pub fn new(store: &Rc<Store>, id: u64, max_keys: u64, limit: Option<usize>) -> Self {
        let (count, keys) = Self::shape(max_keys);
        let padded =
            if count >= MANY_PAGES { PAGE_HEADER + R::PADDED_SLOTS * (SLOT_HEADER + R::MAX_BYTES as usize) } else { 0 };
        let pages = Pages { store: store.clone(), id, kind: R::KIND, count, room: Room { keys, padded }, limit };
        Self { pages, record: PhantomData }
    }

    /// A table for the filter's own bookkeeping.
    pub fn named(store: &Rc<Store>, name: &[&str], max_keys: u64) -> Self {
        let id = Secret::PUBLIC.digest().part(u8::MAX, name.join("/").as_bytes()).finish().0;
        Self::new(store, id, max_keys, None)
    }

    /// Pages and slots per page, for room of twice `max_keys`.
    fn shape(max_keys: u64) -> (u64, u64) {
        let slots = max_keys.saturating_mul(2).max(2);
        (slots.div_ceil(R::SLOTS), slots.min(R::SLOTS))
    }

    /// The bytes that a table takes when every slot holds `records` of the longest record.
    pub fn worst_case(max_keys: u64, records: u64) -> u64 {
        let (pages, room) = Self::shape(max_keys);
        pages * (ENTRY_OVERHEAD + PAGE_HEADER as u64 + (room + 1) * (SLOT_HEADER as u64 + R::MAX_BYTES * records))
    }

    pub fn id(&self) -> u64 {
        self.pages.id
    }

    /// A key's record, and the copy of the page that it is in.
    #[inline(always)]
    pub fn read(&self, key: Fingerprint) -> (R, Slot) {
        let slot = self.pages.read(key);
        (slot.record(), slot)
    }

    pub fn get(&self, key: Fingerprint) -> R {
        self.read(key).0
    }

    /// Counts a key that was refused for what others had spent from the overflow slot.
    pub fn note_refusal(&self, slot: &Slot) {
        if let Some(limit) = self.pages.limit.filter(|_| slot.is_shared()) {
            self.pages.store.note(Note::Overflowed(limit));
        }
    }

    /// Puts `record` into the copy of the page. `wear` judges the page's other records when room is needed.
    #[inline(always)]
    pub fn stage(&self, slot: &mut Slot, record: &R, wear: &dyn Fn(&R) -> Wear) -> Placed {
        slot.fit = slot.put(record.bytes().as_ref(), self.pages.room, &|bytes| page::wear_of(bytes, wear));
        if slot.fit == Fit::InOverflow { Placed::Overflow } else { Placed::Own }
    }

    /// Stores the copy, unless the page has changed since it was read. Says whether it did.
    #[inline(always)]
    pub fn commit(&self, slot: &Slot) -> bool {
        self.pages.commit(slot)
    }

    /// Replaces a key's record with what `change` makes of it, and gives what was written.
    /// `change` also learns whether the record is the key's own. It may run more than once.
    pub fn update(
        &self,
        key: Fingerprint,
        wear: &dyn Fn(&R) -> Wear,
        change: &mut dyn FnMut(R, bool) -> Option<R>,
    ) -> Result<Option<R>, Contended> {
        self.update_at(key, false, wear, change)
    }

    /// The same. With `stays`, a record from the overflow slot goes back there, as one that was lowered must.
    pub fn update_at(
        &self,
        key: Fingerprint,
        stays: bool,
        wear: &dyn Fn(&R) -> Wear,
        change: &mut dyn FnMut(R, bool) -> Option<R>,
    ) -> Result<Option<R>, Contended> {
        for _ in 0..MAX_ATTEMPTS {
            let (old, mut slot) = self.read(key);
            slot.stays = stays;
            let Some(record) = change(old, slot.is_own()) else { return Ok(None) };
            self.stage(&mut slot, &record, wear);
            if self.commit(&slot) {
                return Ok(Some(record));
            }
        }
        Err(Contended)
    }
}
