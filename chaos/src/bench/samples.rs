//! Repeated measurements of one thing.

use std::{fmt, time::Instant};

use anyhow::Result;

/// With fewer, the 99th percentile is just the largest.
const ENOUGH_FOR_P99: usize = 100;

/// In rising order.
#[derive(Clone, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn take(count: usize, measure: impl FnMut(usize) -> Result<f64>) -> Result<Self> {
        (0..count).map(measure).collect()
    }

    pub fn percentile(&self, rank: usize) -> f64 {
        self.0.get((self.0.len() * rank).div_ceil(100).saturating_sub(1)).copied().unwrap_or(f64::NAN)
    }

    pub fn median(&self) -> f64 {
        self.percentile(50)
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut values: Vec<f64> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        Self(values)
    }
}

/// The median, and then the spread.
impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [least, median, p99, most] = [0, 50, 99, 100].map(|rank| rounded(self.percentile(rank)));
        match self.0.len() {
            ..=1 => write!(f, "{median}"),
            2..ENOUGH_FOR_P99 => write!(f, "{median} ({least} to {most})"),
            _ => write!(f, "{median} ({least} to {most}, p99 {p99})"),
        }
    }
}

pub fn rounded(value: f64) -> String {
    format!("{value:.*}", usize::from(value < 100.0) + usize::from(value < 1.0))
}

/// Milliseconds, and the work's result.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let began = Instant::now();
    let result = work()?;
    Ok((began.elapsed().as_secs_f64() * 1e3, result))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spread_has_a_p99_only_with_enough_samples() {
        assert_eq!([3.0, 1.0, 250.0].into_iter().collect::<Samples>().to_string(), "3.0 (1.0 to 250)");
        assert_eq!((1..=200).map(f64::from).collect::<Samples>().to_string(), "100 (1.0 to 200, p99 198)");
    }
}
