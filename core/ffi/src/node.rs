//! Composites as arrays of nodes in pre-order.

use std::sync::Arc;

use hry_core::Tensor;
use hry_core::descriptor::TensorDescriptor;
use hry_core::values::check_buffer_sizes;

use crate::descriptor::HurrayDescriptor;
use crate::pointers::{HurrayIoSlice, array, shared};
use crate::status::{Failure, Result};

/// A node with payloads.
pub const HURRAY_ITEM_TENSOR: u8 = 0;
/// A head, whose members follow it.
pub const HURRAY_ITEM_COMPOSITE: u8 = 1;

/// A tensor or a head in a composite. Fields that the kind does not select are ignored, and all
/// pointers are borrowed until the call returns. The default is all zeros, like `{0}` in C.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct HurrayCompositeNode {
    /// `HURRAY_ITEM_TENSOR` or `HURRAY_ITEM_COMPOSITE`.
    pub kind: u8,
    /// UTF-8, with no terminator. Every node of a file needs a name, and a stream ignores them.
    pub name: *const u8,
    /// The bytes in `name`.
    pub name_len: usize,
    /// The descriptor. A head's has the composite layout.
    pub descriptor: *const HurrayDescriptor,
    /// For a tensor: the bytes of each of the descriptor's buffers, in order.
    pub payloads: *const HurrayIoSlice,
    /// For a tensor: the number of payloads.
    pub payload_count: usize,
    /// For a head: its direct members, which must be as many as its descriptor announces.
    pub member_count: u32,
}

impl HurrayCompositeNode {
    unsafe fn parts<'a>(&self) -> Result<(Arc<TensorDescriptor>, Vec<&'a [u8]>)> {
        let descriptor = Arc::clone(&unsafe { shared(self.descriptor, "descriptor") }?.inner);
        let (layout, buffers) = (descriptor.layout(), descriptor.buffers().len());
        let cause = match (self.kind, layout.composition().is_some()) {
            (HURRAY_ITEM_TENSOR, false) if self.payload_count == buffers => {
                let payloads = unsafe { array(self.payloads, buffers, "payloads") }?.iter();
                let payloads =
                    payloads.map(|payload| unsafe { array(payload.ptr, payload.len, "payloads") });
                return Ok((descriptor, payloads.collect::<Result<_>>()?));
            }
            (HURRAY_ITEM_COMPOSITE, true)
                if self.member_count as usize == layout.member_count() =>
            {
                return Ok((descriptor, Vec::new()));
            }
            (HURRAY_ITEM_TENSOR, false) => {
                format!("it has {} payloads for {buffers} buffers", self.payload_count)
            }
            (HURRAY_ITEM_COMPOSITE, true) => {
                format!(
                    "it has {} members, but its descriptor announces {}",
                    self.member_count,
                    layout.member_count()
                )
            }
            (HURRAY_ITEM_TENSOR, true) => "it is a tensor, but its descriptor is a head's".into(),
            (HURRAY_ITEM_COMPOSITE, false) => "it is a head, but its descriptor has buffers".into(),
            (kind, _) => format!("unknown kind {kind}"),
        };
        Err(Failure::invalid(cause))
    }
}

/// Applies `read` to each node, and says which one fails.
pub(crate) fn each_node<T>(
    nodes: &[HurrayCompositeNode],
    read: impl Fn(&HurrayCompositeNode) -> Result<T>,
) -> Result<Vec<T>> {
    let read =
        |(index, node)| read(node).map_err(|failure| failure.within(format_args!("node {index}")));
    nodes.iter().enumerate().map(read).collect()
}

/// The one tree that `nodes` spell, validated as a whole.
pub(crate) unsafe fn tree<'a>(nodes: &[HurrayCompositeNode]) -> Result<Tensor<&'a [u8]>> {
    let mut parts = each_node(nodes, |node| unsafe { node.parts() })?.into_iter().map(Ok);
    let tensor =
        Tensor::from_nodes(&mut parts)?.ok_or_else(|| Failure::invalid("there are no nodes"))?;
    if parts.len() > 0 {
        return Err(Failure::invalid(format!("{} nodes follow the last member", parts.len())));
    }
    check_buffer_sizes(&tensor)?;
    Ok(tensor)
}
