//! What the templates of `render` and of `replay`'s page have in common.

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, UndefinedBehavior, Value};

/// A tag that has a line to itself leaves no line behind, and an unknown name is an error.
/// `escaped` writes every value that is not marked safe.
pub fn environment(language: AutoEscape, escaped: fn(&Value) -> String) -> Result<Environment<'static>, Error> {
    let mut all = Environment::new();
    all.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).keep_trailing_newline(true).build()?);
    all.set_undefined_behavior(UndefinedBehavior::Strict);
    all.set_auto_escape_callback(move |_| language.clone());
    all.set_formatter(move |out, _, value| {
        Ok(out.write_str(&if value.is_safe() { value.to_string() } else { escaped(value) })?)
    });
    Ok(all)
}
