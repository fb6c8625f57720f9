use std::sync::Arc;

use crate::Result;
use crate::composite::{check_depth, check_members};
use crate::descriptor::TensorDescriptor;
use crate::error::{ensure, invalid};

/// A descriptor with its buffers and, for a composite, its members.
///
/// `B` is whatever holds the bytes: a slice, a vector, or a shared buffer.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor<B> {
    descriptor: Arc<TensorDescriptor>,
    buffers: Vec<B>,
    members: Vec<Tensor<B>>,
}

impl<B: std::ops::Deref<Target = [u8]>> Tensor<B> {
    /// A tensor with one buffer for each entry of the buffer table, of the size given there.
    pub fn new(descriptor: impl Into<Arc<TensorDescriptor>>, buffers: Vec<B>) -> Result<Self> {
        Self::assemble(descriptor.into(), buffers, Vec::new())
    }

    /// A composite, validated against its rule.
    pub fn composite(head: TensorDescriptor, members: Vec<Self>) -> Result<Self> {
        Self::assemble(head.into(), Vec::new(), members)
    }

    /// Takes one tensor, with its members at every depth, from nodes in write order.
    pub fn from_nodes<D: Into<Arc<TensorDescriptor>>>(
        nodes: &mut impl Iterator<Item = Result<(D, Vec<B>)>>,
    ) -> Result<Option<Self>> {
        Self::take_nested(nodes, 1)
    }

    fn take_nested<D: Into<Arc<TensorDescriptor>>>(
        nodes: &mut impl Iterator<Item = Result<(D, Vec<B>)>>,
        depth: usize,
    ) -> Result<Option<Self>> {
        let Some((descriptor, buffers)) = nodes.next().transpose()? else { return Ok(None) };
        let (descriptor, mut members) = (descriptor.into(), Vec::new());
        for _ in 0..descriptor.layout().member_count() {
            check_depth(depth)?;
            let member = Self::take_nested(nodes, depth + 1)?;
            members.push(member.ok_or_else(|| invalid!("a composite lacks some of its members"))?);
        }
        Self::assemble(descriptor, buffers, members).map(Some)
    }

    fn assemble(
        descriptor: Arc<TensorDescriptor>,
        buffers: Vec<B>,
        members: Vec<Self>,
    ) -> Result<Self> {
        let declared = descriptor.buffers().iter().map(|handle| handle.byte_size());
        let given = buffers.iter().map(|buffer| buffer.len() as u64);
        ensure!(
            declared.clone().eq(given.clone()),
            "the descriptor declares buffers of {:?} bytes, but they have {:?}",
            declared.collect::<Vec<_>>(),
            given.collect::<Vec<_>>()
        );
        check_members(&descriptor, &members.iter().map(Self::descriptor).collect::<Vec<_>>())?;
        let tensor = Self { descriptor, buffers, members };
        check_depth(tensor.depth())?;
        Ok(tensor)
    }

    fn depth(&self) -> usize {
        let is_head = self.descriptor.layout().composition().is_some();
        usize::from(is_head) + self.members.iter().map(Self::depth).max().unwrap_or(0)
    }

    /// The descriptor.
    pub fn descriptor(&self) -> &TensorDescriptor {
        &self.descriptor
    }

    /// The buffers, in the order of the buffer table.
    pub fn buffers(&self) -> &[B] {
        &self.buffers
    }

    /// The direct members of a composite.
    pub fn members(&self) -> &[Self] {
        &self.members
    }

    /// This tensor and its members at every depth, in write order.
    pub fn nodes(&self) -> Vec<&Self> {
        std::iter::once(self).chain(self.members.iter().flat_map(Self::nodes)).collect()
    }

    /// The bytes in the buffers of this tensor and of all its members.
    pub fn stored_bytes(&self) -> u64 {
        self.descriptor.byte_size() + self.members.iter().map(Self::stored_bytes).sum::<u64>()
    }

    pub(crate) fn shared_descriptor(&self) -> Arc<TensorDescriptor> {
        Arc::clone(&self.descriptor)
    }

    pub(crate) fn into_parts(self) -> (Arc<TensorDescriptor>, Vec<B>, Vec<Self>) {
        (self.descriptor, self.buffers, self.members)
    }
}
