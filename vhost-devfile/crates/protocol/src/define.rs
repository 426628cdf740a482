// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Macros that define wire types, and list them for the comparison with the C headers.

macro_rules! wire_structs {
    ($($(#[$doc:meta])* struct $name:ident { $($field:ident: $ty:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
        #[derive(zerocopy::Immutable, zerocopy::KnownLayout)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $ty,)*
        }

        impl Default for $name {
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }
    )*};
}

/// Defines constants and structures that a C header also defines, where each name has the header's
/// prefix. It also lists them for the tests that compare the two.
macro_rules! shared_with_c {
    (
        $(const $constant:ident: $constant_ty:ty = $value:expr;)*
        $(struct $name:ident = $c_name:ident { $($field:ident: $ty:ty,)* })*
    ) => {
        $(pub const $constant: $constant_ty = $value;)*

        wire_structs! { $(struct $name { $($field: $ty,)* })* }

        #[cfg(test)]
        pub(crate) fn definitions() -> crate::tests::Definitions {
            crate::tests::Definitions {
                constants: vec![$((stringify!($constant), format!("{:?}", $constant)),)*],
                structs: vec![$((stringify!($c_name), size_of::<$name>()),)*],
                fields: vec![$($((
                    stringify!($c_name),
                    stringify!($field),
                    core::mem::offset_of!($name, $field),
                    size_of::<$ty>(),
                ),)*)*],
            }
        }
    };
}
