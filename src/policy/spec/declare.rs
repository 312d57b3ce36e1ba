//! The macros that declare the format's maps and words.

/// Declares maps of the policy format: unknown fields are refused, and the schema is derived.
macro_rules! maps {
    ($($(#[$doc:meta])* $name:ident { $($(#[$meta:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(deny_unknown_fields))]
        pub struct $name { $($(#[$meta])* pub $field: $type,)* }

        impl Read for $name {
            fn read(value: &Value) -> Checked<Self> {
                let map = read::fields(value, &[$(stringify!($field),)*])?;
                Ok(Self { $($field: read::field(map, stringify!($field))?,)* })
            }
        }
    )*};
}

/// Declares the fields that take one of a few words.
macro_rules! words {
    ($($(#[$doc:meta])* $name:ident { $($variant:ident = $word:literal),* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(rename_all = "kebab-case"))]
        pub enum $name { $($variant,)* }

        impl $name {
            pub fn word(self) -> &'static str {
                match self { $(Self::$variant => $word,)* }
            }
        }

        impl Read for $name {
            fn read(value: &Value) -> Checked<Self> {
                read::word(value, &[$($word,)*], &[$(Self::$variant,)*])
            }
        }
    )*};
}
