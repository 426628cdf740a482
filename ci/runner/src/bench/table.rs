// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The benchmark's rows as text.

use devfile_report::{Row, Target};

/// Three tables: ratios, times and counts. Each has the rows that have such measurements.
pub fn of(rows: &[Row]) -> String {
    let tables = [
        table(rows, "|ratio (min-max)|target||beside", ratios),
        table(rows, "us|ours|beside|p99|front CPU|back CPU", times),
        table(
            rows,
            "per call|round trips|kicks|interrupts|system calls|allocations|bytes",
            counts,
        ),
    ];
    Vec::from_iter(tables.into_iter().flatten()).join("\n")
}

fn ratios(row: &Row) -> Option<Vec<String>> {
    let (ratio, beside) = match &row.comparison {
        Some(comparison) => (comparison.ratios.to_string(), comparison.beside.clone()),
        None => (format!("{:.6}", row.ratio), String::new()),
    };
    let verdict = match (row.target, row.met) {
        (Target::None, _) => "",
        (_, true) => "met",
        (_, false) => "MISSED",
    };
    Some(vec![ratio, row.target.to_string(), verdict.into(), beside])
}

fn times(row: &Row) -> Option<Vec<String>> {
    let comparison = row.comparison.as_ref()?;
    let spreads = [comparison.time_us, comparison.floor_us];
    let mut cells = Vec::from(spreads.map(|spread| spread.to_string()));
    if let Some(of) = row.detail {
        cells.extend([of.p99_us, of.front_end_cpu_us, of.back_end_cpu_us].map(number));
    }
    Some(cells)
}

fn counts(row: &Row) -> Option<Vec<String>> {
    let of = row.counts?;
    let (trips, calls) = (of.round_trips, of.system_calls);
    let all = [trips, of.kicks, of.interrupts, calls, of.allocations];
    let mut cells = Vec::from(all.map(number));
    cells.push(format!("{:.0}", of.bytes));
    Some(cells)
}

fn number(value: f64) -> String {
    format!("{value:.2}")
}

fn table(rows: &[Row], heads: &str, cells: fn(&Row) -> Option<Vec<String>>) -> Option<String> {
    let mut lines = vec![Vec::from_iter(heads.split('|').map(str::to_owned))];
    let named = |row: &Row| Some([vec![row.name.clone()], cells(row)?].concat());
    lines.extend(rows.iter().filter_map(named));
    let width = |column| {
        let cells = lines.iter().filter_map(|line| line.get(column));
        cells.map(String::len).max().unwrap_or(0)
    };
    let text = |line: &Vec<String>| {
        let padded = |(column, cell)| format!("{cell:0$}  ", width(column));
        let line: String = line.iter().enumerate().map(padded).collect();
        format!("{}\n", line.trim_end())
    };
    (lines.len() > 1).then(|| lines.iter().map(text).collect())
}

#[cfg(test)]
mod tests {
    use devfile_report::Sample;

    use super::*;

    #[test]
    fn a_table_has_only_the_rows_that_have_its_figures() {
        let runs = [(Sample::of(3.0), 2.0)];
        let rows = [
            Row::compare("poll", "a floor", Target::AtMost(1.2), &runs),
            Row::new("idle", 0.0, Target::AtMost(0.0)),
        ];
        let expected = "      ratio (min-max)   target          beside
poll  1.50 (1.50-1.50)  <= 1.2  MISSED  a floor
idle  0.000000          <= 0    met

us    ours              beside            p99  front CPU  back CPU
poll  3.00 (3.00-3.00)  2.00 (2.00-2.00)
";
        assert_eq!(of(&rows), expected);
    }
}
