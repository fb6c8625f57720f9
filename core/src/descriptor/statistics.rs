//! The statistics section. It is advisory, and may be false.

use crate::Result;
use crate::error::ensure;
use crate::wire::{Put, Reader};

/// Which fields of [`Statistics`] are declared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StatisticsMask(pub u32);

impl StatisticsMask {
    /// `nnz`
    pub const NNZ: Self = Self(1);
    /// `sparsity_ratio`
    pub const SPARSITY: Self = Self(1 << 1);
    /// `value_min`, `value_max` and `value_abs_max`
    pub const VALUE_RANGE: Self = Self(1 << 2);
    /// `value_mean` and `value_stddev`
    pub const VALUE_STATS: Self = Self(1 << 3);
    /// `nm_n` and `nm_m`
    pub const NM_SPARSITY: Self = Self(1 << 4);
    /// `has_nan` and `has_inf`
    pub const NAN_INF: Self = Self(1 << 5);

    /// Whether every bit of `other` is set.
    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

/// What a writer declared about a tensor's values. Only fields in `mask` mean anything.
#[derive(Clone, Copy, Debug, Default)]
pub struct Statistics {
    /// The declared fields.
    pub mask: StatisticsMask,
    /// Elements that are not zero.
    pub nnz: u64,
    /// The share of elements that are zero.
    pub sparsity_ratio: f64,
    /// The smallest value.
    pub value_min: f64,
    /// The largest value.
    pub value_max: f64,
    /// The largest magnitude.
    pub value_abs_max: f64,
    /// The mean.
    pub value_mean: f64,
    /// The population standard deviation.
    pub value_stddev: f64,
    /// N of an N:M sparsity pattern.
    pub nm_n: u8,
    /// M of an N:M sparsity pattern.
    pub nm_m: u8,
    /// Whether any value is NaN.
    pub has_nan: bool,
    /// Whether any value is infinite.
    pub has_inf: bool,
}

/// One field of [`Statistics`].
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(untagged)]
pub enum Statistic {
    /// A count.
    Count(u64),
    /// A real number.
    Real(f64),
    /// A flag.
    Flag(bool),
}

impl Statistics {
    /// Every field's name, value, and whether it is declared.
    pub fn fields(&self) -> [(&'static str, Statistic, bool); 11] {
        use {Statistic::*, StatisticsMask as Mask};
        [
            ("nnz", Count(self.nnz), Mask::NNZ),
            ("sparsity_ratio", Real(self.sparsity_ratio), Mask::SPARSITY),
            ("value_min", Real(self.value_min), Mask::VALUE_RANGE),
            ("value_max", Real(self.value_max), Mask::VALUE_RANGE),
            ("value_abs_max", Real(self.value_abs_max), Mask::VALUE_RANGE),
            ("value_mean", Real(self.value_mean), Mask::VALUE_STATS),
            ("value_stddev", Real(self.value_stddev), Mask::VALUE_STATS),
            ("nm_n", Count(self.nm_n.into()), Mask::NM_SPARSITY),
            ("nm_m", Count(self.nm_m.into()), Mask::NM_SPARSITY),
            ("has_nan", Flag(self.has_nan), Mask::NAN_INF),
            ("has_inf", Flag(self.has_inf), Mask::NAN_INF),
        ]
        .map(|(name, value, bit)| (name, value, self.mask.contains(bit)))
    }

    pub(super) fn decode(reader: &mut Reader) -> Result<Self> {
        let mask = StatisticsMask(reader.read()?);
        reader.reserved(4)?;
        let statistics = Self {
            mask,
            nnz: reader.read()?,
            sparsity_ratio: reader.read()?,
            value_min: reader.read()?,
            value_max: reader.read()?,
            value_abs_max: reader.read()?,
            value_mean: reader.read()?,
            value_stddev: reader.read()?,
            nm_n: reader.read()?,
            nm_m: reader.read()?,
            has_nan: reader.boolean("has_nan")?,
            has_inf: reader.boolean("has_inf")?,
        };
        reader.reserved(4)?;
        Ok(statistics)
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(72);
        out.put([self.mask.0, 0]);
        out.put(self.nnz);
        out.put([self.sparsity_ratio, self.value_min, self.value_max, self.value_abs_max]);
        out.put([self.value_mean, self.value_stddev]);
        out.put([self.nm_n, self.nm_m, self.has_nan.into(), self.has_inf.into(), 0, 0, 0, 0]);
        out
    }

    pub(super) fn validate(&self) -> Result<()> {
        ensure!(self.mask.0 < 1 << 6, "reserved bits of the statistics mask are set");
        let pattern = self.mask.contains(StatisticsMask::NM_SPARSITY);
        ensure!(
            !pattern || self.nm_n <= self.nm_m,
            "{}:{} is no sparsity pattern",
            self.nm_n,
            self.nm_m
        );
        Ok(())
    }
}

/// Sections are equal when their bytes are, so one that declares NaN equals itself.
impl PartialEq for Statistics {
    fn eq(&self, other: &Self) -> bool {
        self.encode() == other.encode()
    }
}

impl serde::Serialize for Statistics {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let declared = self.fields().into_iter().filter(|field| field.2);
        serializer.collect_map(declared.map(|(name, value, _)| (name, value)))
    }
}
