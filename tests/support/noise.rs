//! Seeded input for decoders. Uniform noise fails at the first tag, so this favours what the encoding is made of.

use peerq_gossip::codec::{self, FORMAT};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde::{Serialize, de::DeserializeOwned};

pub struct Noise(StdRng);

impl Noise {
    /// The seed is that of the property tests.
    pub fn new() -> Self {
        let seed = std::env::var("PROPTEST_RNG_SEED").ok().and_then(|seed| seed.parse().ok()).unwrap_or(1);
        eprintln!("PROPTEST_RNG_SEED={seed}");
        Self(StdRng::seed_from_u64(seed))
    }

    /// A format number and a variant, and then small numbers with a few extreme ones among them.
    pub fn bytes(&mut self) -> Vec<u8> {
        let extremes: [&[u8]; 4] = [
            &[251, 255, 255],
            &[252, 255, 255, 255, 255],
            &[252, 0, 0, 0, 8],
            &[253, 255, 255, 255, 255, 255, 255, 255, 255],
        ];
        let variants = *[2, 8, 48].choose(&mut self.0).unwrap();
        let mut bytes = vec![FORMAT, self.0.random_range(0..variants)];
        while bytes.len() < 200 {
            match self.0.random_range(0..32) {
                0 => bytes.extend(*extremes.choose(&mut self.0).unwrap()),
                1 => bytes.push(self.0.random()),
                2..6 => bytes.push(self.0.random_range(2..12)),
                6..14 => bytes.push(1),
                _ => bytes.push(0),
            }
        }
        bytes
    }

    /// Reads some noise as plain bincode, where no length has to fit. Zeros take over where the noise makes no sense.
    pub fn value<T: DeserializeOwned>(&mut self) -> Option<T> {
        let noise = self.bytes();
        [200, 50, 12].into_iter().find_map(|length| {
            let bytes = [&[1], &noise[1..length], &[0; 200]].concat();
            codec::decode_format_1::<(T, codec::Unknown)>(&bytes, |_, count| count).ok().map(|(value, _)| value)
        })
    }

    /// The encoding of such a value, with a few of its bytes replaced.
    #[allow(dead_code, reason = "only the daemon's own tests use it")]
    pub fn damaged<T: Serialize + DeserializeOwned>(&mut self) -> Option<Vec<u8>> {
        let mut bytes = codec::encode(&self.value::<T>()?);
        for byte in self.bytes().into_iter().skip(1).take(self.0.random_range(0..4)) {
            let at = self.0.random_range(1..bytes.len());
            bytes[at] = byte;
        }
        Some(bytes)
    }
}
