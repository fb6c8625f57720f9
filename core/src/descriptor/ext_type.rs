//! The section that describes a private element type.

use crate::Result;
use crate::error::ensure;
use crate::wire::{Put, Reader};

/// The width and kind of a private element type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct ExtensionTypeDescriptor {
    /// Bits per element: 1, 2, 4, or at least 8.
    pub bit_width: u32,
    /// Whether it is a floating-point type.
    pub is_float: bool,
    /// Whether it is a signed integer type.
    pub is_signed: bool,
    /// Sign bits of a float.
    pub sign_bits: u8,
    /// Exponent bits of a float.
    pub exponent_bits: u8,
    /// Mantissa bits of a float.
    pub mantissa_bits: u8,
    /// Exponent bias of a float.
    pub exponent_bias: u32,
    /// Whether a float can be NaN.
    pub has_nan: bool,
    /// Whether a float can be infinite.
    pub has_inf: bool,
}

impl ExtensionTypeDescriptor {
    /// Elements per byte.
    pub fn packing_factor(&self) -> u8 {
        (8 / self.bit_width.clamp(1, 8)) as u8
    }

    pub(super) fn decode(reader: &mut Reader) -> Result<Self> {
        let (bit_width, packing_factor) = (reader.read()?, reader.read::<u8>()?);
        let (is_float, is_signed) = (reader.boolean("is_float")?, reader.boolean("is_signed")?);
        let [sign_bits, exponent_bits, mantissa_bits] = reader.read::<[u8; 3]>()?;
        reader.reserved(2)?;
        let section = Self {
            bit_width,
            is_float,
            is_signed,
            sign_bits,
            exponent_bits,
            mantissa_bits,
            exponent_bias: reader.read()?,
            has_nan: reader.boolean("has_nan")?,
            has_inf: reader.boolean("has_inf")?,
        };
        reader.reserved(2)?;
        ensure!(
            packing_factor == section.packing_factor(),
            "{packing_factor} elements of {bit_width} bits do not fill a byte"
        );
        Ok(section)
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.put(self.bit_width);
        out.put([self.packing_factor(), self.is_float.into(), self.is_signed.into()]);
        out.put([self.sign_bits, self.exponent_bits, self.mantissa_bits, 0, 0]);
        out.put(self.exponent_bias);
        out.put([u8::from(self.has_nan), self.has_inf.into(), 0, 0]);
    }

    pub(super) fn validate(&self) -> Result<()> {
        let bits = self.bit_width;
        ensure!(matches!(bits, 1 | 2 | 4 | 8..), "an extension type cannot have {bits} bits");
        let float_fields =
            (self.sign_bits, self.exponent_bits, self.mantissa_bits, self.exponent_bias);
        let consistent = match self.is_float {
            true => !self.is_signed && self.sign_bits <= 1,
            false => float_fields == (0, 0, 0, 0),
        };
        ensure!(consistent, "an extension type mixes the fields of integers and floats");
        Ok(())
    }
}
