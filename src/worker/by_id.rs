//! A map from streams to values, for the request path.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use crate::units::StreamId;

const NEAR: usize = 256;

/// Envoy numbers streams one after another, so a recent one is found by its low bits alone. Only one
/// that outlives the next `NEAR` goes into a hash map.
pub struct ById<T> {
    near: [Option<(StreamId, T)>; NEAR],
    far: HashMap<StreamId, T, BuildHasherDefault<IdHasher>>,
}

impl<T> ById<T> {
    pub const EMPTY: Self = Self { near: [const { None }; NEAR], far: HashMap::with_hasher(BuildHasherDefault::new()) };

    /// `id` must not be in the map.
    #[inline(always)]
    pub fn insert(&mut self, id: StreamId, value: T) {
        if let Some(older) = self.near.get_mut(id as usize % NEAR).and_then(|slot| slot.replace((id, value))) {
            self.insert_far(older);
        }
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: StreamId) -> Option<&mut T> {
        match self.near.get_mut(id as usize % NEAR)? {
            Some((own, value)) if *own == id => Some(value),
            _ if self.far.is_empty() => None,
            _ => get_far(&mut self.far, id),
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, id: StreamId) -> Option<T> {
        match self.near.get_mut(id as usize % NEAR)?.take_if(|(own, _)| *own == id) {
            Some((_, value)) => Some(value),
            None if self.far.is_empty() => None,
            None => self.remove_far(id),
        }
    }

    #[inline(never)]
    fn insert_far(&mut self, (id, value): (StreamId, T)) {
        self.far.insert(id, value);
    }

    #[inline(never)]
    fn remove_far(&mut self, id: StreamId) -> Option<T> {
        self.far.remove(&id)
    }
}

#[inline(never)]
fn get_far<T>(far: &mut HashMap<StreamId, T, BuildHasherDefault<IdHasher>>, id: StreamId) -> Option<&mut T> {
    far.get_mut(&id)
}

/// Clients do not choose the numbers, so their hash need not withstand one.
#[derive(Default)]
struct IdHasher(u64);

impl Hasher for IdHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|byte| self.write_u32(self.0 as u32 ^ u32::from(*byte)));
    }

    fn write_u32(&mut self, id: u32) {
        self.0 = u64::from(id).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
