//! A job's variables, in one piece.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// These describe the submitter's own job or machine, and would mislead on the runner.
const NOT_INHERITED: [&str; 6] = [
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "PEERQ_CGROUP",
    "PEERQ_GPU_SHARE_MIB",
];

/// Whether a job or a step takes this variable from the process that starts it.
pub fn is_inherited(name: &[u8]) -> bool {
    let is_of_a_rank = name.starts_with(b"PMI_") || (name.starts_with(b"PMIX_") && !name.starts_with(b"PMIX_MCA_"));
    !is_of_a_rank && NOT_INHERITED.iter().all(|other| other.as_bytes() != name)
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Environment {
    /// Each name and each value, with a NUL after it.
    words: ByteBuf,
    count: usize,
}

impl Environment {
    pub fn variables(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut words = self.words.split(|&byte| byte == 0);
        std::iter::from_fn(move || words.next().zip(words.next()))
    }

    /// False if a name or a value held a NUL of its own.
    pub fn is_sound(&self) -> bool {
        self.words.iter().filter(|&&byte| byte == 0).count() == self.count.saturating_mul(2)
    }
}

impl<T: AsRef<[u8]>> FromIterator<(T, T)> for Environment {
    fn from_iter<I: IntoIterator<Item = (T, T)>>(variables: I) -> Self {
        let (mut words, mut count) = (Vec::new(), 0);
        for (name, value) in variables {
            [name.as_ref(), b"\0", value.as_ref(), b"\0"].iter().for_each(|part| words.extend_from_slice(part));
            count += 1;
        }
        Self { words: words.into(), count }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn variables_come_back_whole_unless_one_holds_a_nul(
            given in prop::collection::vec((prop::collection::vec(0..9u8, 0..3), prop::collection::vec(0..9u8, 0..3)), 0..4),
        ) {
            let environment: Environment = given.iter().cloned().collect();
            let has_nul = given.iter().any(|(name, value)| name.contains(&0) || value.contains(&0));
            prop_assert_eq!(environment.is_sound(), !has_nul);
            prop_assert!(has_nul || environment.variables().eq(given.iter().map(|(name, value)| (&name[..], &value[..]))));
        }
    }
}
