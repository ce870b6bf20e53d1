//! A set of an array's places, kept as ranges and counted.

use std::ops::Range;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Vec<Range<u32>>", into = "Vec<Range<u32>>")]
pub struct TaskSet {
    set: RangeSet<u32>,
    count: u32,
}

pub const ALL: Range<u32> = 0..u32::MAX;

impl TaskSet {
    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn contains(&self, place: u32) -> bool {
        self.set.contains(&place)
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u32>> {
        self.set.iter().cloned()
    }

    pub fn add(&mut self, places: Range<u32>) {
        if !places.is_empty() {
            self.take(places.clone());
            self.count += places.end - places.start;
            self.set.insert(places);
        }
    }

    /// Removes those that it has of these, and returns them.
    pub fn take(&mut self, places: Range<u32>) -> Vec<Range<u32>> {
        if places.is_empty() {
            return Vec::new();
        }
        let clipped = |held: &Range<u32>| held.start.max(places.start)..held.end.min(places.end);
        let taken: Vec<Range<u32>> = self.set.overlapping(&places).map(clipped).collect();
        self.count -= taken.iter().map(|range| range.end - range.start).sum::<u32>();
        self.set.remove(places);
        taken
    }

    pub fn pop_first(&mut self) -> Option<u32> {
        let first = self.set.first()?.start;
        self.take(first..first + 1);
        Some(first)
    }
}

impl From<Vec<Range<u32>>> for TaskSet {
    fn from(ranges: Vec<Range<u32>>) -> Self {
        let mut places = Self::default();
        ranges.into_iter().for_each(|range| places.add(range));
        places
    }
}

impl From<TaskSet> for Vec<Range<u32>> {
    fn from(places: TaskSet) -> Self {
        places.ranges().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_behaves_as_a_set(steps in prop::collection::vec((0..3u8, 0..40u32, 0..40u32), 0..30)) {
            let (mut places, mut model) = (TaskSet::default(), BTreeSet::new());
            for (step, start, end) in steps {
                match step {
                    0 => (places.add(start..end), model.extend(start..end)).0,
                    1 => prop_assert_eq!(places.pop_first(), model.pop_first()),
                    _ => prop_assert!(places.take(start..end).into_iter().flatten().eq((start..end).filter(|it| model.remove(it)))),
                }
                prop_assert!(places.ranges().flatten().eq(model.iter().copied()));
                prop_assert_eq!(places.count() as usize, model.len());
            }
        }
    }
}
