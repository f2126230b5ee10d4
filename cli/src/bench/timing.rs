//! Samples, and the statistics of them.

use anyhow::Result;
use hdrhistogram::Histogram;
use serde::Serialize;
use std::{
    ops::Range,
    time::{Duration, Instant},
};

const MIN_SAMPLES: u32 = 5;
const MAX_SAMPLE: Duration = Duration::from_millis(100);

/// Cuts `duration` into samples, and returns the median of what `sample` makes of each. That gets the sample's
/// deadline, and the fraction of the samples that are done.
pub fn median(duration: Duration, mut sample: impl FnMut(Instant, f64) -> Result<f64>) -> Result<f64> {
    let count = (duration.div_duration_f64(MAX_SAMPLE).round() as u32).max(MIN_SAMPLES);
    let take = |done| sample(Instant::now() + duration / count, f64::from(done) / f64::from(count));
    let mut samples = (0..count).map(take).collect::<Result<Vec<f64>>>()?;
    samples.sort_by(f64::total_cmp);
    Ok(samples[samples.len() / 2])
}

/// Does `action`, and says from when to when.
#[inline]
pub fn timed(action: impl FnOnce() -> Result<()>) -> Result<Range<Instant>> {
    let start = Instant::now();
    action().map(|()| start..Instant::now())
}

/// Calls `step` until a span that it returns passes `deadline`, which is at least once.
pub fn until(deadline: Instant, mut step: impl FnMut() -> Result<Range<Instant>>) -> Result<Vec<Range<Instant>>> {
    let mut spans: Vec<Range<Instant>> = Vec::new();
    while spans.last().is_none_or(|span| span.end < deadline) {
        spans.push(step()?);
    }
    Ok(spans)
}

/// The durations of single operations.
pub struct Latencies(Histogram<u64>);

/// In microseconds.
#[derive(Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

impl Latencies {
    pub fn new() -> Self {
        Self(Histogram::new(3).expect("three digits are within its limit"))
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    /// Records `spans`, and returns the seconds during which any was under way, over their number.
    pub fn add(&mut self, mut spans: Vec<Range<Instant>>) -> Result<f64> {
        spans.sort_by_key(|span| span.start);
        let (mut busy, mut reached) = (Duration::ZERO, None);
        for span in &spans {
            self.0.record((span.end - span.start).as_nanos() as u64)?;
            busy += span.end.saturating_duration_since(reached.map_or(span.start, |at| span.start.max(at)));
            reached = reached.max(Some(span.end));
        }
        Ok(busy.as_secs_f64() / spans.len() as f64)
    }

    /// The percentiles of one of the `legs` that each span had.
    pub fn percentiles(&self, legs: u32) -> Percentiles {
        let at = |quantile| self.0.value_at_quantile(quantile) as f64 / 1e3 / f64::from(legs);
        Percentiles { p50: at(0.5), p90: at(0.9), p99: at(0.99), p999: at(0.999), max: at(1.0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_spans_count_once_and_gaps_not_at_all() {
        let (zero, mut latencies) = (Instant::now(), Latencies::new());
        let span = |(start, end)| zero + Duration::from_secs(start)..zero + Duration::from_secs(end);
        assert_eq!(latencies.add([(20, 22), (0, 4), (1, 2), (3, 6)].map(span).into()).unwrap(), 8.0 / 4.0);
        let Percentiles { p50, max, .. } = latencies.percentiles(2);
        assert_eq!([p50, max].map(|micros| (micros / 1e4).round()), [100.0, 200.0]);
    }

    #[test]
    fn median_ignores_an_outlier() {
        let mut samples = [3.0, 900.0, 1.0, 4.0, 2.0].into_iter();
        assert_eq!(median(Duration::from_millis(500), |_, _| Ok(samples.next().unwrap())).unwrap(), 3.0);
    }
}
