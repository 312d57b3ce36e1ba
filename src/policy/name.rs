//! The names that a policy gives to its own things.

pub(super) const NAME_RULE: &str = "a name is 1 to 64 letters, digits, - and _";

/// Names become parts of stat names, which are split at dots.
pub fn is_name(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_'))
}
