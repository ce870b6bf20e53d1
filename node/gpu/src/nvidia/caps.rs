//! Finds the two capability device files that open a MIG instance.

use std::{collections::BTreeMap, path::PathBuf};

use super::card::Instance;
use crate::{Sources, files};

/// One card's lines of `mig-minors`. The file has thousands, so it is read again only for a name that is missing.
#[derive(Default)]
pub struct Caps(BTreeMap<String, u32>);

impl Caps {
    /// The GPU instance's file, then the compute instance's. The table names a card by its minor, not its index.
    pub fn files(&mut self, sources: &Sources, card_minor: u32, instance: Instance) -> Option<[PathBuf; 2]> {
        if self.minors(instance).is_none() {
            *self = Self::parse(&files::text(sources.proc.join("driver/nvidia-caps/mig-minors"))?, card_minor);
        }
        Some(self.minors(instance)?.map(|minor| sources.dev.join(format!("nvidia-caps/nvidia-cap{minor}"))))
    }

    fn minors(&self, Instance { gpu, compute }: Instance) -> Option<[u32; 2]> {
        Some([*self.0.get(&format!("gi{gpu}/access"))?, *self.0.get(&format!("gi{gpu}/ci{compute}/access"))?])
    }

    fn parse(text: &str, card_minor: u32) -> Self {
        let prefix = format!("gpu{card_minor}/");
        let entry = |line: &str| {
            let (name, minor) = line.strip_prefix(&prefix)?.split_once(' ')?;
            Some((name.to_owned(), minor.trim().parse().ok()?))
        };
        Self(text.lines().filter_map(entry).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn only_the_cards_own_lines_count(noise in "(.|\n)*", card in 1..32u32, gpu in 0..15u32, minors: [u32; 2]) {
            let [outer, inner] = minors;
            let text = format!(
                "config 1\n{noise}\ngpu{card}/gi{gpu}/access {outer}\ngpu{card}/gi{gpu}/ci0/access {inner}\n\
                 gpu{card}0/gi{gpu}/access 7\ngpu{card}0/gi{gpu}/ci1/access 8\ngpu{card}/gi{gpu}/ci1/access -1"
            );
            let caps = Caps::parse(&text, card);
            prop_assert_eq!(caps.minors(Instance { gpu, compute: 0 }), Some(minors));
            prop_assert_eq!(caps.minors(Instance { gpu, compute: 1 }), None);
        }
    }
}
