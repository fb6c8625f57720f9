//! The section that members of an overlay carry.

use crate::Result;
use crate::wire::{Put, Reader, tags};

tags! {
    /// The part that a member plays in an overlay.
    MemberRole, "member role" {
        /// It changes what lies under it.
        Correction = 0,
        /// It comes first and spans the whole head.
        Base = 1,
    }
}

/// The composite member section.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct CompositeMemberDescriptor {
    /// The member's role.
    pub role: MemberRole,
}

impl CompositeMemberDescriptor {
    pub(super) fn decode(reader: &mut Reader) -> Result<Self> {
        let role = MemberRole::from_tag(reader.read()?)?;
        reader.reserved(15)?;
        Ok(Self { role })
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.put(u128::from(self.role.tag()));
    }
}
