use std::fmt;
use std::str::FromStr;

use crate::error::invalid;
use crate::values::ValueType;
use crate::{Error, Result};

macro_rules! element_types {
    ($($variant:ident = $tag:literal, $name:literal, $bits:literal, $value:ident;)*) => {
        /// How one element is stored.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum ElementType {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
            /// A private type, whose width the descriptor's extension section gives.
            Extension(u8),
        }

        impl ElementType {
            /// Every type that the specification defines.
            pub const ALL: [Self; 26] = [$(Self::$variant),*];

            /// The type that `tag` stands for on the wire.
            pub fn from_tag(tag: u8) -> Result<Self> {
                match tag {
                    $($tag => Ok(Self::$variant),)*
                    0xF0..=0xFE => Ok(Self::Extension(tag)),
                    _ => Err(invalid!("unknown element type {tag:#04x}")),
                }
            }

            /// The tag on the wire.
            pub fn tag(self) -> u8 {
                match self {
                    $(Self::$variant => $tag,)*
                    Self::Extension(tag) => tag,
                }
            }

            /// The name in the specification, or `extension`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                    Self::Extension(_) => "extension",
                }
            }

            /// Bits per element. An extension type reports 0.
            pub fn bits(self) -> u32 {
                match self {
                    $(Self::$variant => $bits,)*
                    Self::Extension(_) => 0,
                }
            }

            /// The type that unquantized elements are read as, unless the type is private.
            pub fn value_type(self) -> Option<ValueType> {
                match self {
                    $(Self::$variant => Some(ValueType::$value),)*
                    Self::Extension(_) => None,
                }
            }
        }
    };
}

element_types! {
    Float16 = 0x01, "float16", 16, F16;
    BFloat16 = 0x02, "bfloat16", 16, F32;
    Float32 = 0x03, "float32", 32, F32;
    Float64 = 0x04, "float64", 64, F64;
    Int8 = 0x10, "int8", 8, I8;
    Uint8 = 0x11, "uint8", 8, U8;
    Int16 = 0x12, "int16", 16, I16;
    Uint16 = 0x13, "uint16", 16, U16;
    Int32 = 0x14, "int32", 32, I32;
    Uint32 = 0x15, "uint32", 32, U32;
    Int64 = 0x16, "int64", 64, I64;
    Uint64 = 0x17, "uint64", 64, U64;
    Bool = 0x20, "bool", 1, Bool;
    Float8E4M3 = 0x40, "float8_e4m3", 8, F32;
    Float8E5M2 = 0x41, "float8_e5m2", 8, F32;
    Float8E8M0 = 0x42, "float8_e8m0", 8, F32;
    Float4E2M1 = 0x43, "float4_e2m1", 4, F32;
    Float6E2M3 = 0x44, "float6_e2m3", 6, F32;
    Float6E3M2 = 0x45, "float6_e3m2", 6, F32;
    Float128 = 0x46, "float128", 128, F64;
    Int4 = 0x48, "int4", 4, I8;
    Uint4 = 0x49, "uint4", 4, U8;
    Int2 = 0x4A, "int2", 2, I8;
    Uint2 = 0x4B, "uint2", 2, U8;
    Complex64 = 0x50, "complex64", 64, F32;
    Complex128 = 0x51, "complex128", 128, F64;
}

impl ElementType {
    /// Whether an element is a real and an imaginary part.
    pub fn is_complex(self) -> bool {
        matches!(self, Self::Complex64 | Self::Complex128)
    }

    /// Whether this is a real floating-point type.
    pub fn is_float(self) -> bool {
        self.value_type().is_some_and(ValueType::is_float) && !self.is_complex()
    }

    /// The smallest and largest value of an integer type.
    pub fn integer_range(self) -> Option<(i128, i128)> {
        let span = 1i128.checked_shl(self.bits())?;
        match self.value_type()? {
            ty if ty.is_float() || ty == ValueType::Bool => None,
            ty if ty.is_signed() => Some((-span / 2, span / 2 - 1)),
            _ => Some((0, span - 1)),
        }
    }

    /// The bytes that we write for `count` elements. Six-bit types fill whole groups of four.
    pub fn buffer_size(self, count: u64) -> u64 {
        match self.bits() {
            6 => count.div_ceil(4).saturating_mul(3),
            bits => packed_size(count, bits),
        }
    }

    /// Bytes per element once sub-byte codes are unpacked to one byte each.
    pub(crate) fn code_width(self) -> usize {
        self.bits().div_ceil(8) as usize
    }
}

/// The fewest bytes that hold `count` elements, saturating.
pub(crate) fn packed_size(count: u64, bits: u32) -> u64 {
    (u128::from(count) * u128::from(bits)).div_ceil(8).try_into().unwrap_or(u64::MAX)
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for ElementType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        if name.eq_ignore_ascii_case("float8") {
            return Ok(Self::Float8E4M3);
        }
        Self::ALL.into_iter().find(|ty| ty.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            invalid!("unknown type `{name}`; use one of {}", Self::ALL.map(Self::name).join(", "))
        })
    }
}

impl serde::Serialize for ElementType {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
