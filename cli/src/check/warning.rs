//! A warning, and where in a file it belongs.

use std::collections::HashMap;

use crate::input::yaml::{Node, Place};

/// The place, a code and the message.
pub(super) type Warning = (Place, &'static str, String);

/// The fields that count: of two with one name, the last.
pub(super) fn last_fields(node: &Node) -> HashMap<&str, &Node> {
    node.fields().iter().map(|(name, value)| (name.as_str(), value)).collect()
}
