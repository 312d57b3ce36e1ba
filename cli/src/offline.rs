//! A policy in the library's simulated proxy, for `explain` and `replay`.

use std::rc::Rc;

use serde_json::Value;
use tidegate::classify::attribute;
use tidegate::policy::{Policy, PolicyError};
use tidegate::sim::{Options, Proxy};
use tidegate::units::Time;

/// One worker that calls nothing outside, so a fleet's policy counts as a single proxy's.
pub fn proxy(mut policy: Policy, start: Time) -> Result<Proxy, PolicyError> {
    policy.alerts = None;
    Proxy::new(Rc::new(policy.without_fleet()), Options { start, ..Options::default() })
}

/// A claim or a property. `text` is the value, or a JSON list of values.
pub fn attribute_value(text: &[u8]) -> attribute::Value {
    let list = text.starts_with(b"[").then(|| serde_json::from_slice::<Vec<Value>>(text).ok()).flatten();
    let Some(list) = list else { return attribute::Value::Text(text.into()) };
    let element = |item: &Value| item.as_str().map_or_else(|| item.to_string().as_str().into(), Into::into);
    attribute::Value::List(list.iter().map(element).collect())
}
