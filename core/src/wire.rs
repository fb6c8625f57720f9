//! Little-endian fields, read with bounds checks.

use bytemuck::Pod;

use crate::Result;
use crate::error::{ensure, invalid};

pub(crate) struct Reader<'a> {
    bytes: &'a [u8],
    what: &'static str,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8], what: &'static str) -> Self {
        Self { bytes, what }
    }

    pub fn remaining(&self) -> usize {
        self.bytes.len()
    }

    pub fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.bytes.split_off(..length).ok_or_else(|| invalid!("the {} is truncated", self.what))
    }

    pub fn read<T: Pod>(&mut self) -> Result<T> {
        self.take(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    pub fn read_many<T: Pod>(&mut self, count: usize) -> Result<Vec<T>> {
        self.take(count.saturating_mul(size_of::<T>())).map(bytemuck::pod_collect_to_vec)
    }

    pub fn boolean(&mut self, field: &str) -> Result<bool> {
        let byte: u8 = self.read()?;
        ensure!(byte <= 1, "{field} must be 0 or 1, not {byte}");
        Ok(byte == 1)
    }

    pub fn reserved(&mut self, length: usize) -> Result<()> {
        let zeroed = self.take(length)?.iter().all(|&byte| byte == 0);
        ensure!(zeroed, "reserved bytes of the {} are not zero", self.what);
        Ok(())
    }

    /// Bytes that follow their 32-bit length.
    pub fn sized(&mut self) -> Result<&'a [u8]> {
        let length: u32 = self.read()?;
        self.take(length as usize)
    }

    /// A tensor name or KV key.
    pub fn name(&mut self) -> Result<String> {
        let length: u16 = self.read()?;
        ensure!(length > 0, "the {} holds an empty name", self.what);
        let bytes = self.take(length.into())?;
        self.utf8(bytes)
    }

    pub fn utf8(&self, bytes: &[u8]) -> Result<String> {
        String::from_utf8(bytes.to_vec())
            .map_err(|_| invalid!("the {} holds text that is not UTF-8", self.what))
    }
}

pub(crate) trait Put {
    fn put<T: Pod>(&mut self, value: T);
    fn put_many<T: Pod>(&mut self, values: &[T]);
    fn put_sized(&mut self, bytes: &[u8]) -> Result<()>;
    fn put_name(&mut self, name: &str) -> Result<()>;
}

impl Put for Vec<u8> {
    fn put<T: Pod>(&mut self, value: T) {
        self.put_many(&[value]);
    }

    fn put_many<T: Pod>(&mut self, values: &[T]) {
        self.extend_from_slice(bytemuck::cast_slice(values));
    }

    fn put_sized(&mut self, bytes: &[u8]) -> Result<()> {
        self.put(u32::try_from(bytes.len()).map_err(|_| invalid!("a value exceeds 4 GiB"))?);
        self.put_many(bytes);
        Ok(())
    }

    fn put_name(&mut self, name: &str) -> Result<()> {
        check_name(name)?;
        self.put(name.len() as u16);
        self.put_many(name.as_bytes());
        Ok(())
    }
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let length = name.len();
    ensure!((1..=0xFFFF).contains(&length), "a name takes 1 to 65,535 bytes, not {length}");
    Ok(())
}

/// Whether `tag` lies in the range that every tag space leaves to implementations.
pub(crate) fn is_private(tag: u8) -> bool {
    (0xF0..=0xFE).contains(&tag)
}

/// Defines an enum whose variants are wire tags, with an optional variant for the private range.
macro_rules! tags {
    (
        $(#[$doc:meta])* $name:ident, $what:literal {
            $($(#[$variant_doc:meta])* $variant:ident = $tag:literal,)*
        } $(else $private:ident)?
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
        #[serde(rename_all = "snake_case")]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)*
            $(
                /// A tag from `0xF0` to `0xFE`, whose meaning is agreed out of band.
                $private(u8),
            )?
        }

        impl $name {
            /// The value that `tag` stands for on the wire.
            pub fn from_tag(tag: u8) -> $crate::Result<Self> {
                match tag {
                    $($tag => Ok(Self::$variant),)*
                    $(0xF0..=0xFE => Ok(Self::$private(tag)),)?
                    _ => Err($crate::error::invalid!("unknown {} {tag:#04x}", $what)),
                }
            }

            /// The tag on the wire.
            pub fn tag(self) -> u8 {
                match self {
                    $(Self::$variant => $tag,)*
                    $(Self::$private(tag) => tag,)?
                }
            }
        }
    };
}

pub(crate) use tags;
