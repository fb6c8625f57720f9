//! Binding composite heads to the tensors that follow them, and the rules that members obey.

use crate::Result;
use crate::descriptor::{MemberRole, TensorDescriptor};
use crate::error::{ensure, invalid};
use crate::layout::Composition;
use crate::limits::MAX_COMPOSITE_DEPTH;
use crate::shape::checked_product;

/// The place of one tensor in a sequence of tensors in write order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Member {
    /// The position of the head that it is a direct member of.
    pub head: Option<usize>,
    /// One past the position of its last member at any depth, or of itself.
    pub end: usize,
}

/// Finds each head's members among named descriptors in write order, and validates each composite.
pub fn resolve_members(tensors: &[(&str, &TensorDescriptor)]) -> Result<Vec<Member>> {
    let mut places = Vec::with_capacity(tensors.len());
    while places.len() < tensors.len() {
        bind(tensors, None, 0, &mut places)?;
    }
    Ok(places)
}

fn bind(
    tensors: &[(&str, &TensorDescriptor)],
    head: Option<usize>,
    depth: usize,
    places: &mut Vec<Member>,
) -> Result<()> {
    let position = places.len();
    let (name, descriptor) = tensors[position];
    places.push(Member { head, end: position + 1 });
    if descriptor.layout().composition().is_none() {
        return Ok(());
    }
    check_depth(depth + 1).map_err(|error| error.in_tensor(name))?;
    let mut members = Vec::new();
    while members.len() < descriptor.layout().member_count()
        && let Some(&(_, member)) = tensors.get(places.len())
    {
        members.push(member);
        bind(tensors, Some(position), depth + 1, places)?;
    }
    places[position].end = places.len();
    check_members(descriptor, &members).map_err(|error| error.in_tensor(name))
}

pub(crate) fn check_depth(depth: usize) -> Result<()> {
    ensure!(
        depth <= MAX_COMPOSITE_DEPTH,
        "composites nest deeper than the limit of {MAX_COMPOSITE_DEPTH}"
    );
    Ok(())
}

/// Checks a tensor against its direct members.
pub(crate) fn check_members(head: &TensorDescriptor, members: &[&TensorDescriptor]) -> Result<()> {
    let (expected, found) = (head.layout().member_count(), members.len());
    ensure!(expected == found, "it announces {expected} members, but {found} follow");
    let Some(rule) = head.layout().composition() else { return Ok(()) };
    if let Composition::Private(..) = rule {
        return Ok(());
    }
    let mut boxes = Vec::with_capacity(found);
    for (position, member) in members.iter().enumerate() {
        let role = member.composite_member().map(|section| section.role);
        let due = if position == 0 { MemberRole::Base } else { MemberRole::Correction };
        ensure!(
            role == rule.is_overlay().then_some(due),
            "member {position} has the wrong role: only an overlay has roles, a base first and \
             then corrections"
        );
        if !rule.merges() {
            continue;
        }
        let shard = member.shard().filter(|shard| shard.parent_shape == **head.shape());
        let shard =
            shard.ok_or_else(|| invalid!("member {position} is no shard of {}", head.shape()))?;
        let decodes_to_head = match member.quantization() {
            Some(_) => head.element_type().is_float(),
            None => member.element_type() == head.element_type(),
        };
        ensure!(decodes_to_head, "member {position} does not decode to {}", head.element_type());
        boxes.push(Region { start: &shard.offset, shape: member.shape() });
    }
    if rule.is_overlay() {
        ensure!(members[0].shape() == head.shape(), "the base does not span the overlay");
    }
    if rule == Composition::Partition {
        check_cover(head.shape(), boxes)?;
    }
    Ok(())
}

struct Region<'a> {
    start: &'a [u64],
    shape: &'a [u64],
}

impl Region<'_> {
    fn meets_on(&self, other: &Self, axis: usize) -> bool {
        self.start[axis] < other.start[axis] + other.shape[axis]
            && other.start[axis] < self.start[axis] + self.shape[axis]
    }
}

/// Regions inside `shape` cover it exactly if none overlap and their volumes add up.
fn check_cover(shape: &[u64], mut regions: Vec<Region>) -> Result<()> {
    regions.retain(|region| !region.shape.contains(&0));
    // Sweeping the axis with the most distinct starts keeps the comparisons few.
    let distinct_starts = |&axis: &usize| {
        regions
            .iter()
            .map(|region| region.start[axis])
            .collect::<std::collections::HashSet<_>>()
            .len()
    };
    if let Some(sweep) = (0..shape.len()).max_by_key(distinct_starts) {
        regions.sort_by_key(|region| region.start[sweep]);
        for (position, region) in regions.iter().enumerate() {
            for other in regions[position + 1..].iter().take_while(|o| region.meets_on(o, sweep)) {
                ensure!(
                    !(0..shape.len()).all(|axis| region.meets_on(other, axis)),
                    "the members at {:?} and {:?} overlap",
                    region.start,
                    other.start
                );
            }
        }
    }
    let volume = |shape: &[u64]| checked_product(shape.iter().copied());
    let covered =
        regions.iter().try_fold(0u64, |sum, region| sum.checked_add(volume(region.shape)?));
    ensure!(
        covered.is_some() && covered == volume(shape),
        "the members do not cover the partition: there is a gap"
    );
    Ok(())
}
