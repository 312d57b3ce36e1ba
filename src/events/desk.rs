//! The bound on the memory that one worker gives to events on their way in. No key takes over half of it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use crate::units::Fingerprint;

const USUAL: u64 = 32 << 20;
/// What an event takes besides its own bytes.
const OVERHEAD: u64 = 1_024;
/// No key has this fingerprint.
const TOTAL: Fingerprint = Fingerprint(0);

pub struct Desk {
    most: u64,
    held: RefCell<BTreeMap<Fingerprint, u64>>,
}

/// One event's part of the desk, until it is dropped.
pub struct Held {
    desk: Rc<Desk>,
    key: Fingerprint,
    bytes: u64,
}

impl Desk {
    pub fn new(largest_body: u64) -> Rc<Self> {
        Rc::new(Self { most: USUAL.max(4 * largest_body), held: RefCell::default() })
    }
}

impl Held {
    pub fn new(desk: &Rc<Desk>, key: Fingerprint) -> Self {
        Self { desk: desk.clone(), key, bytes: 0 }
    }

    /// Says whether there was room for an event of this size.
    pub fn grow_to(&mut self, size: usize) -> bool {
        self.set(size as u64 + OVERHEAD)
    }

    fn set(&mut self, bytes: u64) -> bool {
        let Ok(mut held) = self.desk.held.try_borrow_mut() else { return false };
        let after = |key| (key, held.get(&key).copied().unwrap_or(0).saturating_sub(self.bytes) + bytes);
        let (total, own) = (after(TOTAL), after(self.key));
        if total.1 > self.desk.most || own.1 > self.desk.most / 2 {
            return false;
        }
        for (key, sum) in [total, own] {
            if sum > 0 {
                held.insert(key, sum)
            } else {
                held.remove(&key)
            };
        }
        self.bytes = bytes;
        true
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.set(0);
    }
}
