//! An array's indices. A ledger counts tasks by their place in the array, so that finished ones form ranges
//! whatever the steps are.

use std::{fmt, ops::Range};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub first: u32,
    pub last: u32,
    pub step: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Array {
    /// In rising order, without overlap.
    pub spans: Vec<Span>,
    pub max_running: Option<u32>,
}

impl Span {
    fn count(self) -> u64 {
        let steps = self.last.checked_sub(self.first).and_then(|length| length.checked_div(self.step));
        steps.map_or(0, |steps| u64::from(steps) + 1)
    }
}

impl Array {
    /// From rising spans, of which those that run on from each other become one.
    pub fn joining(spans: Vec<Span>, max_running: Option<u32>) -> Self {
        let mut joined: Vec<Span> = Vec::new();
        for span in spans {
            let runs_on = |last: &&mut Span| {
                last.step == span.step
                    && last.last.checked_add(last.step) == Some(span.first)
                    && (last.last - last.first).is_multiple_of(last.step)
            };
            match joined.last_mut().filter(runs_on) {
                Some(last) => last.last = span.last,
                None => joined.push(span),
            }
        }
        Self { spans: joined, max_running }
    }

    pub fn count(&self) -> u64 {
        self.spans.iter().map(|span| span.count()).sum()
    }

    pub fn is_ordered(&self) -> bool {
        self.spans.iter().all(|span| span.count() > 0) && self.spans.windows(2).all(|pair| pair[0].last < pair[1].first)
    }

    /// The index of the task in this place, counting places from zero.
    pub fn index_at(&self, place: u32) -> Option<u32> {
        let mut place = u64::from(place);
        for span in &self.spans {
            if place < span.count() {
                return Some(span.first + place as u32 * span.step);
            }
            place -= span.count();
        }
        None
    }

    /// The places of the tasks whose indices lie between these two, both included.
    pub fn places(&self, first: u32, last: u32) -> Range<u32> {
        let below = |index: u64| {
            let within = |span: &Span| index.saturating_sub(span.first.into()).div_ceil(span.step.max(1).into());
            self.spans.iter().map(|span| within(span).min(span.count())).sum::<u64>().try_into().unwrap_or(u32::MAX)
        };
        below(first.into())..below(u64::from(last.max(first)) + 1)
    }

    /// The indices of the tasks in these places.
    pub fn spans_at(&self, places: Range<u32>) -> Vec<Span> {
        let ends = places.clone().next().and_then(|first| self.index_at(first).zip(self.index_at(places.end - 1)));
        let Some((first, last)) = ends else { return Vec::new() };
        let clipped = |span: &Span| Span { first: span.first.max(first), last: span.last.min(last), step: span.step };
        self.spans.iter().map(clipped).filter(|span| span.first <= span.last).collect()
    }

    pub fn contains(&self, index: u32) -> bool {
        let holds =
            |span: &Span| (span.first..=span.last).contains(&index) && (index - span.first).is_multiple_of(span.step);
        self.spans.iter().any(holds)
    }

    pub fn indices(&self) -> impl Iterator<Item = u32> {
        self.spans.iter().flat_map(|span| (span.first..=span.last).step_by(span.step.max(1) as usize))
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (place, span) in self.spans.iter().enumerate() {
            write!(f, "{}{}", if place == 0 { "" } else { "," }, span.first)?;
            if span.last > span.first {
                write!(f, "-{}", span.last)?;
            }
            if span.step > 1 {
                write!(f, ":{}", span.step)?;
            }
        }
        self.max_running.map_or(Ok(()), |limit| write!(f, "%{limit}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn places_and_indices_agree(spans in prop::collection::vec((0..60u32, 0..60u32, 1..7u32), 0..4)) {
            let spans = spans.into_iter().map(|(first, last, step)| Span { first, last, step }).collect();
            let array = Array { spans, max_running: None };
            let indices: Vec<u32> = array.indices().collect();
            prop_assert_eq!(array.count(), indices.len() as u64);
            for place in 0..=indices.len() {
                prop_assert_eq!(array.index_at(place as u32), indices.get(place).copied());
            }
            for (first, last) in [(0, 59), (7, 31), (20, 20)].into_iter().filter(|_| array.is_ordered()) {
                let between: Vec<u32> = indices.iter().copied().filter(|it| (first..=last).contains(it)).collect();
                let places = array.places(first, last);
                prop_assert_eq!(&indices[places.start as usize..places.end as usize], &between[..]);
                let part = Array::joining(places.flat_map(|place| array.spans_at(place..place + 1)).collect(), None);
                prop_assert_eq!(part.indices().collect::<Vec<_>>(), between);
            }
            for index in 0..60 {
                prop_assert_eq!(array.contains(index), indices.contains(&index));
            }
        }
    }
}
