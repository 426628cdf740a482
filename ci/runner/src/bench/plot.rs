// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The benchmark's rows as a picture: how far each is from its target.

use anyhow::Result;
use devfile_report::{Row, Target};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

const WIDTH: u32 = 820;
const MARGIN: i32 = 50;
const LINE: i32 = 26;
/// The x coordinates at which the bars begin, and of the target line.
const START: i32 = 190;
const TARGET: i32 = 390;
/// Longer bars are cut off, at twice the target.
const END: i32 = 590;

const MET: RGBColor = RGBColor(0x44, 0x77, 0xaa);
const MISSED: RGBColor = RGBColor(0xee, 0x66, 0x77);

#[expect(clippy::cast_possible_truncation, reason = "it is clamped")]
fn place(row: &Row, ratio: f64) -> i32 {
    let length = row.target.share(ratio) * f64::from(TARGET - START);
    START + length.clamp(0.0, f64::from(END - START)) as i32
}

pub fn of(rows: &[Row]) -> Result<String> {
    let rows = rows.iter().filter(|row| row.target != Target::None);
    let rows = Vec::from_iter(rows.filter_map(|row| Some((row, row.comparison.as_ref()?.ratios))));
    let bottom = MARGIN + LINE * i32::try_from(rows.len())?;
    let mut svg = String::new();
    {
        let size = (WIDTH, (bottom + LINE).try_into()?);
        let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        area.fill(&WHITE)?;
        let text = |text: &str, anchor, at| {
            let style = TextStyle::from(("sans-serif", 16)).pos(Pos::new(anchor, VPos::Center));
            area.draw_text(text, &style, at)
        };
        let title = "Cost beside the target: shorter is better; lines span the runs";
        text(title, HPos::Center, (TARGET, LINE / 2 + 2))?;
        for ((row, ratios), y) in rows.into_iter().zip((0..).map(|n| MARGIN + LINE * n + 12)) {
            let color = if row.met { MET } else { MISSED };
            let bar = [(START, y - 8), (place(row, ratios.median), y + 8)];
            area.draw(&Rectangle::new(bar, color.filled()))?;
            let span = [ratios.min, ratios.max].map(|ratio| (place(row, ratio), y));
            area.draw(&PathElement::new(span, BLACK))?;
            text(&row.name, HPos::Right, (START - 8, y))?;
            let label = format!("{:.2}, target {}", ratios.median, row.target);
            text(&label, HPos::Left, (END + 8, y))?;
        }
        let line = [(TARGET, MARGIN), (TARGET, bottom)];
        area.draw(&PathElement::new(line, BLACK))?;
        text("target", HPos::Center, (TARGET, MARGIN - 10))?;
        area.present()?;
    }
    Ok(svg)
}

#[cfg(test)]
mod tests {
    use devfile_report::Target;

    use super::*;

    #[test]
    fn a_miss_lies_past_the_target_whichever_way_that_points() {
        let at = |target, ratio| place(&Row::new("", ratio, target), ratio);
        assert_eq!(at(Target::AtMost(3.0), 1.5), START.midpoint(TARGET));
        assert_eq!(at(Target::AtLeast(0.9), 0.9), TARGET);
        assert_eq!(at(Target::AtLeast(0.9), 0.1), END);
    }
}
