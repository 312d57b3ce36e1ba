//! The waiting room: who waits, the bounds on waiting, and who is due.

mod bounds;
mod longest;
mod schedule;
mod seats;
#[cfg(test)]
mod tests;

pub use schedule::Line;
pub use seats::{Room, Visitor};
