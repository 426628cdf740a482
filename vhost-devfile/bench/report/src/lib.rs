// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Turns the benchmark's samples into rows. `docs/internals/performance.md` describes their JSON.

use std::fmt;

use serde::{Deserialize, Serialize};

/// One run's figures for one operation.
#[derive(Clone, Copy)]
pub struct Sample {
    /// In microseconds.
    pub time: f64,
    pub detail: Option<Detail>,
}

impl Sample {
    pub fn of(time: f64) -> Self {
        Self { time, detail: None }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Detail {
    pub p99_us: f64,
    pub front_end_cpu_us: f64,
    pub back_end_cpu_us: f64,
}

/// The costs of one operation that are the same on every machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub round_trips: f64,
    pub kicks: f64,
    pub interrupts: f64,
    pub system_calls: f64,
    pub allocations: f64,
    pub bytes: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    /// There must be at least one value.
    fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
        Self {
            median,
            min: values[0],
            max: values[last],
        }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { median, min, max } = self;
        f.pad(&format!("{median:.2} ({min:.2}-{max:.2})"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "bound", content = "target", rename_all = "kebab-case")]
pub enum Target {
    /// An upper limit on the measured time divided by the baseline's.
    AtMost(f64),
    /// A lower limit on the measured rate divided by the baseline's.
    AtLeast(f64),
    /// No limit. The measured time divided by the baseline's is only reported.
    None,
}

impl Target {
    fn ratio(self, time: f64, other: f64) -> f64 {
        match self {
            Self::AtMost(_) | Self::None => time / other,
            Self::AtLeast(_) => other / time,
        }
    }

    /// The fraction of the target's allowance that `ratio` uses. Above 1, the target is missed.
    pub fn share(self, ratio: f64) -> f64 {
        match self {
            Self::AtMost(limit) => ratio / limit,
            Self::AtLeast(limit) => limit / ratio,
            Self::None => 0.0,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self {
            Self::AtMost(limit) => format!("<= {limit}"),
            Self::AtLeast(limit) => format!(">= {limit}"),
            Self::None => "none".into(),
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Comparison {
    pub beside: String,
    pub time_us: Spread,
    pub floor_us: Spread,
    pub ratios: Spread,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub name: String,
    pub ratio: f64,
    #[serde(flatten)]
    pub target: Target,
    pub met: bool,
    #[serde(flatten)]
    pub comparison: Option<Comparison>,
    #[serde(flatten)]
    pub detail: Option<Detail>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counts: Option<Counts>,
}

impl Row {
    pub fn new(name: &str, ratio: f64, target: Target) -> Self {
        Self {
            name: name.to_owned(),
            met: match target {
                Target::AtMost(limit) => ratio <= limit,
                Target::AtLeast(limit) => ratio >= limit,
                Target::None => true,
            },
            ratio,
            target,
            comparison: None,
            detail: None,
            counts: None,
        }
    }

    /// Makes a row from runs that each have a sample and the baseline's time. `beside` names the
    /// baseline.
    pub fn compare(name: &str, beside: &str, target: Target, runs: &[(Sample, f64)]) -> Self {
        let ratios = Spread::of(runs.iter().map(|run| target.ratio(run.0.time, run.1)));
        let details: Option<Vec<_>> = runs.iter().map(|run| run.0.detail).collect();
        Self {
            comparison: Some(Comparison {
                beside: beside.to_owned(),
                time_us: Spread::of(runs.iter().map(|run| run.0.time)),
                floor_us: Spread::of(runs.iter().map(|run| run.1)),
                ratios,
            }),
            detail: details.map(|details| {
                let median = |of: fn(&Detail) -> f64| Spread::of(details.iter().map(of)).median;
                Detail {
                    p99_us: median(|detail| detail.p99_us),
                    front_end_cpu_us: median(|detail| detail.front_end_cpu_us),
                    back_end_cpu_us: median(|detail| detail.back_end_cpu_us),
                }
            }),
            ..Self::new(name, ratios.median, target)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(target: Target) -> Row {
        let runs = [(12.0, 2.0), (28.0, 4.0), (10.0, 10.0)];
        let runs = runs.map(|(time, floor)| (Sample::of(time), floor));
        Row::compare("poll", "a floor", target, &runs)
    }

    #[test]
    fn median_of_an_even_count_lies_between_the_middle_two() {
        let expected = Spread {
            median: 2.5,
            min: 1.0,
            max: 9.0,
        };
        assert_eq!(Spread::of([9.0, 2.0, 1.0, 3.0]), expected);
    }

    #[test]
    fn ratio_is_the_median_of_the_runs_own_ratios() {
        let json = serde_json::to_value(row(Target::AtMost(5.0))).unwrap();
        assert_eq!(json["name"], "poll");
        assert_eq!(json["ratio"], 6.0);
        assert_eq!(json["target"], 5.0);
        assert_eq!(json["met"], false);
        let read: Row = serde_json::from_value(json).unwrap();
        assert_eq!(read.comparison.unwrap().floor_us.median, 4.0);
    }

    #[test]
    fn a_rate_is_the_inverse_of_a_time() {
        assert_eq!(row(Target::AtLeast(0.1)).ratio, 1.0 / 6.0);
        assert!(row(Target::AtLeast(0.1)).met);
        assert!(!row(Target::AtLeast(0.2)).met);
    }
}
