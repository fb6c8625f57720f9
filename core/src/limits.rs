//! Limits past which input is refused.

/// Most dimensions of a tensor, as the specification requires.
pub const MAX_RANK: usize = 64;

/// Most levels of tiles within tiles.
pub const MAX_TILE_DEPTH: usize = 8;

/// Most levels of composites within composites.
pub const MAX_COMPOSITE_DEPTH: usize = 8;

/// Most direct members of one partition or overlay.
pub const MAX_MEMBERS: u32 = 1 << 16;

/// Largest descriptor. Only a private layout can come near it.
pub const MAX_DESCRIPTOR_BYTES: usize = 16 << 20;

/// Largest index or KV section of a file.
pub const MAX_SECTION_BYTES: u64 = 1 << 30;

/// Most items in the arrays of a KV section, each of which takes more in memory than on disk.
pub const MAX_KV_ITEMS: usize = 1 << 24;

/// A tensor with at most this many elements is expanded however few bytes it stores.
pub const FREE_EXPANSION_ELEMENTS: u64 = 1 << 30;

/// A larger sparse or broadcast tensor is expanded to at most this many elements per stored byte.
pub const MAX_ELEMENTS_PER_BYTE: u64 = 1 << 16;

/// Fails if so few stored `bytes` would expand to `count` of `what`.
pub fn check_expansion(bytes: u64, count: u64, what: &str) -> crate::Result<()> {
    if count > FREE_EXPANSION_ELEMENTS.max(bytes.saturating_mul(MAX_ELEMENTS_PER_BYTE)) {
        return Err(crate::error::unsupported!(
            "{bytes} stored bytes would expand to {count} {what}, past the limit of \
             {MAX_ELEMENTS_PER_BYTE} for each byte"
        ));
    }
    Ok(())
}
