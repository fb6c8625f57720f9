//! Floating-point formats that Rust has no type for. The narrow ones are written without
//! branches, so that loops over them vectorize.

use std::sync::LazyLock;

use crate::ElementType;

#[derive(Clone, Copy, PartialEq)]
enum Specials {
    /// The top exponent holds infinities and NaNs.
    Ieee,
    /// The top code is NaN.
    OneNan,
    None,
}

#[derive(Clone, Copy)]
pub(crate) struct Minifloat {
    exponent_bits: u32,
    mantissa_bits: u32,
    specials: Specials,
}

pub(crate) const FLOAT16: Minifloat = Minifloat::new(5, 10, Specials::Ieee);
pub(crate) const BFLOAT16: Minifloat = Minifloat::new(8, 7, Specials::Ieee);

impl Minifloat {
    const fn new(exponent_bits: u32, mantissa_bits: u32, specials: Specials) -> Self {
        Self { exponent_bits, mantissa_bits, specials }
    }

    pub fn of(element_type: ElementType) -> Option<Self> {
        Some(match element_type {
            ElementType::Float16 => FLOAT16,
            ElementType::BFloat16 => BFLOAT16,
            ElementType::Float8E4M3 => Self::new(4, 3, Specials::OneNan),
            ElementType::Float8E5M2 => Self::new(5, 2, Specials::Ieee),
            ElementType::Float6E2M3 => Self::new(2, 3, Specials::None),
            ElementType::Float6E3M2 => Self::new(3, 2, Specials::None),
            ElementType::Float4E2M1 => Self::new(2, 1, Specials::None),
            _ => return None,
        })
    }

    #[inline(always)]
    fn sign_bit(self) -> u32 {
        1 << (self.exponent_bits + self.mantissa_bits)
    }

    #[inline(always)]
    fn bias(self) -> u32 {
        (1 << (self.exponent_bits - 1)) - 1
    }

    #[inline(always)]
    fn max_code(self) -> u32 {
        self.sign_bit()
            - match self.specials {
                Specials::Ieee => (1 << self.mantissa_bits) + 1,
                Specials::OneNan => 2,
                Specials::None => 1,
            }
    }

    /// The largest finite value.
    pub fn max(self) -> f32 {
        self.decode(self.max_code())
    }

    #[inline(always)]
    pub fn decode(self, code: u32) -> f32 {
        let magnitude = code & (self.sign_bit() - 1);
        let aligned = magnitude << (23 - self.mantissa_bits);
        let normal = aligned + ((127 - self.bias()) << 23);
        let least = power_of_two(1 - (self.bias() + self.mantissa_bits) as i32) as f32;
        let subnormal = (magnitude as i32 as f32 * least).to_bits();
        let finite = if magnitude < 1 << self.mantissa_bits { subnormal } else { normal };
        let bits = if magnitude > self.max_code() { aligned | 0x7F80_0000 } else { finite };
        f32::from_bits(
            bits | (code & self.sign_bit()) << (31 - self.exponent_bits - self.mantissa_bits),
        )
    }

    /// Rounds to nearest, ties to even. Overflow gives infinity, or else NaN, or else the largest
    /// value, according to what the format has.
    #[inline(always)]
    pub fn encode(self, value: f64) -> u32 {
        let sign = if value.is_sign_negative() { self.sign_bit() } else { 0 };
        let top = self.sign_bit() - 1;
        let code = self.round(value).min(self.max_code() + 1).min(top);
        sign | if value.is_nan() { top } else { code }
    }

    /// Whether `value` survives [`Self::encode`] as a number of the same kind.
    #[inline(always)]
    pub fn holds(self, value: f64) -> bool {
        (value.is_finite() & (self.round(value) <= self.max_code()))
            | (value.is_nan() & (self.specials != Specials::None))
            | (value.is_infinite() & (self.specials == Specials::Ieee))
    }

    #[inline(always)]
    fn round(self, value: f64) -> u32 {
        let least_exponent = 1 - self.bias() as i32;
        let exponent =
            (((value.to_bits() >> 52) & 0x7FF) as i32 - 1023).max(least_exponent).min(256);
        // Adding a number whose last place is one step of this format rounds to whole steps.
        let rounder = power_of_two(exponent + 52 - self.mantissa_bits as i32);
        let steps = ((value.abs() + rounder).to_bits() - rounder.to_bits()) as u32 & 0xFFFF;
        (((exponent - least_exponent) as u32) << self.mantissa_bits) + steps
    }
}

/// The value of each code, for a float of at most 8 bits.
pub(crate) fn value_table(element_type: ElementType) -> Option<&'static [f32; 256]> {
    static TABLES: LazyLock<Vec<(ElementType, [f32; 256])>> = LazyLock::new(|| {
        let narrow = ElementType::ALL.into_iter().filter(|element| element.bits() <= 8);
        let formats = narrow.filter_map(|element| Some((element, Minifloat::of(element)?)));
        formats
            .map(|(element, format)| {
                (element, std::array::from_fn(|code| format.decode(code as u32)))
            })
            .collect()
    });
    TABLES.iter().find(|(element, _)| *element == element_type).map(|(_, table)| table)
}

/// Two to the power `exponent`, which must be that of a normal `f64`.
#[inline(always)]
pub(crate) fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// [`Minifloat::decode`] for `float16` in half the steps: one multiplication moves the exponent.
#[inline(always)]
pub(crate) fn decode_float16(code: u16) -> f32 {
    let aligned = (i32::from(code.cast_signed()) << 13).cast_unsigned() & 0x8FFF_E000;
    let finite = (f32::from_bits(aligned) * power_of_two(112) as f32).to_bits();
    f32::from_bits(if aligned & 0x0F80_0000 == 0x0F80_0000 {
        aligned | 0x7F80_0000
    } else {
        finite
    })
}

#[inline(always)]
pub(crate) fn decode_bfloat16(code: u16) -> f32 {
    f32::from_bits(u32::from(code) << 16)
}

#[inline(always)]
pub(crate) fn decode_e8m0(code: u8) -> f32 {
    match code {
        0 => f32::from_bits(1 << 22),
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(code) << 23),
    }
}

/// The nearest `f64` to an IEEE binary128 number, ties to even.
pub(crate) fn decode_float128(bits: u128) -> f64 {
    const IMPLICIT_ONE: u128 = 1 << 112;
    let (exponent, fraction) = ((bits >> 112) as i32 & 0x7FFF, bits % IMPLICIT_ONE);
    let magnitude = match exponent - 16383 {
        16384 if fraction != 0 => f64::NAN,
        1024.. => f64::INFINITY,
        ..-1075 => 0.0,
        exponent => {
            let dropped = 60 + (-1022 - exponent).max(0);
            let significand = IMPLICIT_ONE | fraction;
            let odd = significand >> dropped & 1;
            let rounded = (significand + (1 << (dropped - 1)) - 1 + odd) >> dropped;
            f64::from_bits((((exponent + 1022).max(0) as u64) << 52) + rounded as u64)
        }
    };
    if bits >> 127 == 1 { -magnitude } else { magnitude }
}

/// Bytes of the binary128 number equal to `value`.
pub(crate) fn encode_float128(value: f64) -> u128 {
    let sign = u128::from(value.is_sign_negative()) << 127;
    let (exponent, fraction) =
        ((value.to_bits() >> 52) & 0x7FF, u128::from(value.to_bits() % (1 << 52)));
    sign | match exponent {
        0x7FF => 0x7FFF << 112 | fraction << 60,
        0 if fraction == 0 => 0,
        0 => {
            let top = fraction.ilog2();
            (u128::from(top + 16383 - 1074) << 112) | ((fraction << (112 - top)) % (1 << 112))
        }
        _ => u128::from(exponent + 16383 - 1023) << 112 | fraction << 60,
    }
}
