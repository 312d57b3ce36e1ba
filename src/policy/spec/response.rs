//! A `response` as its author writes it.

use serde_json::Value;

use super::read::{self, Named, Read};
use super::scalars::{Count, Text};
use crate::policy::error::Checked;

maps! {
    /// A reply of your own.
    Response {
        /// From 200 to 599. Default: 429, or 403 for a denial.
        status: Option<Count>,
        /// Default: `text/plain` with a body of your own.
        content_type: Option<Text>,
        /// Up to 64 KiB. Default: the dialect's.
        body: Option<Text>,
        /// In place of `body`, with ${retry_after}, ${limit}, ${remaining}, ${reset} and ${label} filled in.
        template: Option<Text>,
        /// Headers to set. Their values are templates too.
        headers: Option<Named<Text>>,
    }
}
