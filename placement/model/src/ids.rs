//! A type for each kind of identifier.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LedgerId(pub u64);

/// A job's true identity. People see its [`JobNumber`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobKey {
    pub ledger: LedgerId,
    pub index: u16,
}

/// A count of the origin's submits, followed by digits that name the origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobNumber(pub u64);

/// Names a claim, and then the attempt that was granted against it. A runner's ids only rise, across restarts too.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClaimId(pub u64);

/// Drawn by the client, so that a repeated submit makes no second job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Token(pub u128);

/// A hash of a GPU's UUID: short enough to send with every change of load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GpuId(pub u64);

impl JobNumber {
    /// The last digit is the node's number from 1 to 8. A last 9 says that two digits precede it, and a last 0 five.
    /// So a small cluster has short ids, and no two nodes can make the same one.
    pub fn new(count: u64, node_number: u32) -> Self {
        let node = u64::from(node_number);
        let (scale, suffix) = match node {
            1..=8 => (10, node),
            9..=99 => (1000, node * 10 + 9),
            _ => (1_000_000, node % 100_000 * 10),
        };
        Self(count.saturating_mul(scale).saturating_add(suffix))
    }

    pub(crate) fn count(self) -> u64 {
        match self.0 % 10 {
            0 => self.0 / 1_000_000,
            9 => self.0 / 1000,
            _ => self.0 / 10,
        }
    }

    pub fn node_number(self) -> u32 {
        let node = match self.0 % 10 {
            0 => self.0 / 10 % 100_000,
            9 => self.0 / 10 % 100,
            digit => digit,
        };
        node as u32
    }
}

impl ClaimId {
    const COUNT_BITS: u32 = 40;

    pub fn first_of(generation: u32) -> Self {
        Self(u64::from(generation) << Self::COUNT_BITS)
    }
}

impl GpuId {
    /// FNV-1a, which never changes between releases as the standard library's hash may.
    pub fn of(uuid: &str) -> Self {
        Self(
            uuid.bytes()
                .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)),
        )
    }
}

impl fmt::Display for JobNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for LedgerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "L{:04x}", self.0 & 0xffff)
    }
}

impl fmt::Debug for ClaimId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 >> Self::COUNT_BITS, self.0 & ((1 << Self::COUNT_BITS) - 1))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn node_numbers() -> impl Strategy<Value = u32> {
        prop_oneof![1..12u32, 90..110u32, 1..100_000u32]
    }

    proptest! {
        #[test]
        fn a_job_number_names_its_origin_and_count(
            a in (1..2000u64, node_numbers()),
            b in (1..2000u64, node_numbers()),
        ) {
            prop_assert_eq!(JobNumber::new(a.0, a.1).node_number(), a.1);
            prop_assert_eq!(JobNumber::new(a.0, a.1) == JobNumber::new(b.0, b.1), a == b);
        }
    }
}
