//! Reading the format's maps and lists out of a JSON value.
//!
//! Derived serde code would do, at a sixth of the module's size.

use serde_json::{Map, Value};

use crate::policy::error::{Checked, FieldPath, PolicyError, Step, suggestion};
use crate::units::{decimal, ranked};

pub(in crate::policy) trait Read: Sized {
    /// An error's path starts at `value`.
    fn read(value: &Value) -> Checked<Self>;

    /// The value of a field that is left out, if it may be.
    fn absent() -> Option<Self> {
        None
    }
}

/// Any leaf, as text.
pub(super) fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) if number.is_f64() => number.as_f64().map(decimal),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

pub(super) fn expected(what: &str, value: &Value) -> PolicyError {
    let found = match value {
        // A field left blank is a slip. Taken as absent, a blank `match` would match everything.
        Value::Null => return FieldPath::default().error("has no value"),
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "a map".to_owned(),
        leaf => format!("{:?}", text(leaf).unwrap_or_default().chars().take(40).collect::<String>()),
    };
    FieldPath::default().error(&format!("expected {what}, not {found}"))
}

fn under(step: Step, mut error: PolicyError) -> PolicyError {
    error.path.0.insert(0, step);
    error
}

fn plain(name: &str) -> &str {
    name.trim_start_matches("r#")
}

/// The fields of a map that may have only the `known` ones.
pub(super) fn fields<'a>(value: &'a Value, known: &[&str]) -> Checked<&'a Map<String, Value>> {
    let map = value.as_object().ok_or_else(|| expected("a map", value))?;
    let known: Vec<&str> = known.iter().map(|name| plain(name)).collect();
    match map.keys().find(|name| !known.contains(&name.as_str())) {
        Some(name) => {
            Err(FieldPath::default().field(name).error(&format!("unknown field; {}", suggestion(name, &known))))
        }
        None => Ok(map),
    }
}

#[inline(never)]
pub(super) fn field<T: Read>(map: &Map<String, Value>, name: &str) -> Checked<T> {
    match value_of(map, name) {
        Some(value) => T::read(value).map_err(|error| in_field(name, Some(error))),
        None => T::absent().ok_or_else(|| in_field(name, None)),
    }
}

// These two stay out of `field`, of which the module has a copy for each type.

#[inline(never)]
fn value_of<'a>(map: &'a Map<String, Value>, name: &str) -> Option<&'a Value> {
    map.get(plain(name))
}

/// An error inside a field, or else that it is missing.
#[inline(never)]
fn in_field(name: &str, error: Option<PolicyError>) -> PolicyError {
    under(Step::Field(plain(name).into()), error.unwrap_or_else(|| FieldPath::default().error("is required")))
}

/// Which of the `known` words a value is.
pub(super) fn word<T: Copy>(value: &Value, known: &[&str], meanings: &[T]) -> Checked<T> {
    let word = text(value).ok_or_else(|| expected("a word", value))?;
    let meaning = known.iter().position(|name| *name == word).and_then(|at| meanings.get(at));
    meaning
        .copied()
        .ok_or_else(|| FieldPath::default().error(&format!("unknown value {word:?}; {}", suggestion(&word, known))))
}

impl Read for bool {
    fn read(value: &Value) -> Checked<Self> {
        value.as_bool().ok_or_else(|| expected("true or false", value))
    }
}

impl<T: Read> Read for Option<T> {
    fn read(value: &Value) -> Checked<Self> {
        T::read(value).map(Some)
    }

    fn absent() -> Option<Self> {
        Some(None)
    }
}

impl<T: Read> Read for Vec<T> {
    fn read(value: &Value) -> Checked<Self> {
        let mut items = Self::new();
        for item in value.as_array().ok_or_else(|| expected("a list", value))? {
            items.push(T::read(item).map_err(|error| under(Step::Index(items.len()), error))?);
        }
        Ok(items)
    }
}

/// A map whose keys are the author's own, sorted by key.
#[derive(Clone, Debug)]
pub struct Named<T>(pub Vec<(String, T)>);

/// A program that links this library may have made JSON maps keep their order, so this sorts them.
fn by_name(value: &Value) -> Checked<Vec<(&String, &Value)>> {
    let entries: Vec<_> = value.as_object().ok_or_else(|| expected("a map", value))?.iter().collect();
    Ok(ranked(entries.iter().map(|it| it.0.as_bytes())).iter().filter_map(|it| entries.get(it.1).copied()).collect())
}

impl<T: Read> Read for Named<T> {
    fn read(value: &Value) -> Checked<Self> {
        let mut entries = Vec::new();
        for (name, item) in by_name(value)? {
            let item = T::read(item).map_err(|error| under(Step::Field(name.clone()), error))?;
            entries.push((name.clone(), item));
        }
        Ok(Self(entries))
    }
}

#[cfg(feature = "schema")]
impl<T: schemars::JsonSchema> schemars::JsonSchema for Named<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        std::collections::BTreeMap::<String, T>::schema_name()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        std::collections::BTreeMap::<String, T>::json_schema(generator)
    }
}
