//! A `match` as its author writes it.

use serde_json::Value;

use super::read::{self, Named, Read};
use super::scalars::{Either, Text};
use crate::policy::error::Checked;

/// Alternatives. Each maps sources to what they must have, and all its entries must hold.
pub type Match = Vec<Named<Wanted>>;

/// A value or a matcher, or a list of them of which one must fit.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(untagged))]
pub enum Wanted {
    One(Box<Either<Text, Matcher>>),
    Any(Vec<Either<Text, Matcher>>),
}

impl Wanted {
    pub fn choices(&self) -> &[Either<Text, Matcher>] {
        match self {
            Self::One(choice) => std::slice::from_ref(choice),
            Self::Any(choices) => choices,
        }
    }
}

impl Read for Wanted {
    fn read(value: &Value) -> Checked<Self> {
        if value.is_array() {
            Vec::read(value).map(Self::Any)
        } else {
            Either::read(value).map(Box::new).map(Self::One)
        }
    }
}

maps! {
    /// It has exactly one of `exact`, `prefix`, `suffix`, `contains` and `not`.
    Matcher {
        exact: Option<Text>,
        prefix: Option<Text>,
        suffix: Option<Text>,
        contains: Option<Text>,
        /// Ignores the case of ASCII letters.
        ignore_case: Option<bool>,
        /// Holds when this does not, as when the source is missing.
        not: Option<Wanted>,
    }
}
