//! Files that hold policies, and messages that point into them.

mod document;
pub mod dump;
mod file;
mod find;
pub mod yaml;

pub use document::{Document, Finding};
pub use file::{decoded, name, open};
pub use find::{Filter, Found, Manifest, Setting, is_filter};
