//! The policy format: what it accepts, what that means, and how it refuses the rest.

mod defer;
mod errors;
mod forms;
mod paths;
mod reach;
mod sizes;

use serde_json::{Value, json};

use super::Policy;

pub(crate) fn load(document: &Value) -> Policy {
    Policy::load(document.to_string().as_bytes()).unwrap()
}

/// The error as it is logged.
#[track_caller]
fn refusal(document: &Value) -> String {
    match Policy::load(document.to_string().as_bytes()) {
        Ok(_) => panic!("accepted: {document}"),
        Err(error) => error.to_string(),
    }
}

/// `base` with the fields of `more` in place of its own.
pub(crate) fn merged(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// A sound bucket with more fields.
pub(crate) fn bucket(more: Value) -> Value {
    merged(json!({"bucket": {"capacity": 10, "every": "1m"}}), more)
}

/// A policy whose one limit is called `a`.
pub(crate) fn only(limit: Value) -> Value {
    json!({"limits": {"a": limit}})
}

/// A sound policy with more fields.
pub(crate) fn policy_with(more: Value) -> Value {
    merged(only(bucket(json!({}))), more)
}
