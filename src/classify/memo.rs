//! Results that one request may be asked for many times.

use std::cell::RefCell;
use std::collections::BTreeMap;

/// Where each result is. It is the same for every `T`, since each type of map adds kilobytes to the module.
type Places = BTreeMap<Vec<u8>, u32>;

#[derive(Debug)]
pub(super) struct Memo<T> {
    known: RefCell<(Places, Vec<T>)>,
}

impl<T> Default for Memo<T> {
    fn default() -> Self {
        Self { known: RefCell::default() }
    }
}

impl<T: Clone> Memo<T> {
    /// The result that goes by this name. `work` runs only the first time, and may ask for other results.
    pub fn get(&self, name: &[&[u8]], work: impl FnOnce() -> T) -> T {
        let name = name.concat();
        let known = self.known.try_borrow().ok().and_then(|it| it.1.get(*it.0.get(&name)? as usize).cloned());
        known.unwrap_or_else(|| {
            let result = work();
            if let Ok((places, results)) = self.known.try_borrow_mut().as_deref_mut() {
                places.entry(name).or_insert(results.len() as u32);
                results.push(result.clone());
            }
            result
        })
    }
}
