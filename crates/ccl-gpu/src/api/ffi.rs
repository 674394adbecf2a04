//! Macros that declare a C interface once, for calling it and for checking it against its header.

use std::ffi::{CStr, c_char};

/// A C function that [`functions!`](crate::functions) has declared. Types are spelled as in Rust,
/// with the header's names for its own types.
#[derive(Clone, Copy, Debug)]
pub struct Function {
    /// The name of the function.
    pub symbol: &'static str,
    /// For an optional function, the feature that needs it and the version that introduced it.
    pub optional: Option<(&'static str, &'static str)>,
    /// The type of each parameter.
    pub parameters: &'static [&'static str],
    /// The type of the result.
    pub returns: &'static str,
}

/// The layout of a C struct that [`structs!`](crate::structs) has declared.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The name in the header.
    pub name: &'static str,
    /// The size in bytes.
    pub size: usize,
    /// The alignment in bytes.
    pub align: usize,
    /// The name and offset of each field. A trailing `_` is not part of the header's name.
    pub fields: &'static [(&'static str, usize)],
}

/// Copies a C string; null reads as empty.
///
/// # Safety
///
/// `text` is null or ends in a zero byte.
pub unsafe fn string(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// Returns the text in `buffer`, up to its first zero byte.
pub fn text_in(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

/// Declares a struct of C function pointers. Its `load` fills them from a function that resolves
/// symbols, and its `FUNCTIONS` lists them.
#[macro_export]
macro_rules! functions {
    (
        $(#[$doc:meta])* $vis:vis struct $table:ident;
        $(fn $name:ident($($type:ty),*) -> $result:ty;)*
        $(optional($feature:literal, $since:literal)
            fn $new:ident($($new_type:ty),*) -> $new_result:ty;)*
    ) => {
        $(#[$doc])*
        #[allow(missing_docs, non_snake_case, reason = "the fields are the C functions")]
        $vis struct $table {
            $(pub $name: unsafe extern "C" fn($($type),*) -> $result,)*
            $(pub $new: Option<unsafe extern "C" fn($($new_type),*) -> $new_result>,)*
        }

        impl $table {
            /// A description of every function in the table.
            pub const FUNCTIONS: &[$crate::ffi::Function] = &[
                $($crate::functions!(@describe $name, None, $result, $($type),*),)*
                $($crate::functions!(
                    @describe $new, Some(($feature, $since)), $new_result, $($new_type),*
                ),)*
            ];

            /// Fills the table, or names the first required function that is missing.
            ///
            /// # Safety
            ///
            /// `resolve` gives functions of the declared types, which stay loaded.
            pub unsafe fn load(
                resolve: impl Fn(&str) -> Option<*mut ::std::ffi::c_void>,
            ) -> ::std::result::Result<Self, &'static str> {
                Ok(Self {
                    $($name: $crate::functions!(@find resolve, $name, $result, $($type),*)
                        .ok_or(stringify!($name))?,)*
                    $($new: $crate::functions!(@find resolve, $new, $new_result, $($new_type),*),)*
                })
            }
        }
    };
    (@describe $name:ident, $optional:expr, $result:ty, $($type:ty),*) => {
        $crate::ffi::Function {
            symbol: stringify!($name),
            optional: $optional,
            parameters: &[$(stringify!($type)),*],
            returns: stringify!($result),
        }
    };
    (@find $resolve:ident, $name:ident, $result:ty, $($type:ty),*) => {
        // SAFETY: the caller of `load` vouches for the type.
        $resolve(stringify!($name)).map(|address| unsafe {
            ::std::mem::transmute::<*mut ::std::ffi::c_void, unsafe extern "C" fn($($type),*) -> $result>(
                address,
            )
        })
    };
}

/// Declares C enums as integer newtypes, since newer libraries add values, and plain constants.
/// `CONSTANTS` lists them all.
#[macro_export]
macro_rules! constants {
    (
        $(enum $enum:ident { $($variant:ident = $value:expr),* $(,)? })*
        $(const $name:ident: $type:ty = $constant:expr;)*
    ) => {
        $(
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            #[repr(transparent)]
            pub struct $enum(pub ::std::ffi::c_int);
            $(pub const $variant: $enum = $enum($value);)*

            impl $enum {
                /// The name in the header, if this value is declared.
                pub fn name(self) -> Option<&'static str> {
                    let names: &[(Self, &str)] = &[$(($variant, stringify!($variant))),*];
                    names.iter().find(|(value, _)| *value == self).map(|(_, name)| *name)
                }
            }
        )*
        $(pub const $name: $type = $constant;)*

        /// The name and value of every constant.
        pub const CONSTANTS: &[(&str, i64)] = &[
            $($((stringify!($variant), $variant.0 as i64),)*)*
            $((stringify!($name), $name as i64),)*
        ];
    };
}

/// Declares C structs. `LAYOUTS` lists them all. None may have padding, whose bytes are undefined
/// and which a later release may turn into a field.
#[macro_export]
macro_rules! structs {
    ($($(#[$doc:meta])* struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }
            const _: () = assert!(size_of::<$name>() == 0 $(+ size_of::<$type>())*, "padding");
        )*

        /// The layout of every struct.
        pub const LAYOUTS: &[$crate::ffi::Layout] = &[$($crate::ffi::Layout {
            name: stringify!($name),
            size: size_of::<$name>(),
            align: align_of::<$name>(),
            fields: &[$((stringify!($field), ::std::mem::offset_of!($name, $field))),*],
        }),*];
    };
}
