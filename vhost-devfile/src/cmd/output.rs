// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What subcommands print: tables for people, and JSON for programs.

use std::io::{self, Write};

#[derive(Clone, Copy)]
pub enum Align {
    Left,
    Right,
}

pub fn write_table<const N: usize>(
    out: &mut dyn Write,
    columns: [(&str, Align); N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let heading = columns.map(|(title, _)| title.to_owned());
    let rows: Vec<_> = std::iter::once(heading).chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widths = rows.iter().map(|row| row[column].chars().count());
        widths.max().unwrap_or(0)
    });
    for row in &rows {
        let cells = row.iter().zip(widths).zip(columns);
        let cells = cells.map(|((cell, width), (_, align))| match align {
            Align::Left => format!("{cell:<width$}"),
            Align::Right => format!("{cell:>width$}"),
        });
        writeln!(out, "{}", Vec::from_iter(cells).join("  ").trim_end())?;
    }
    Ok(())
}

/// Writes to standard output. It is not an error if the reader exits early, as `head` does.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    match write(&mut io::stdout().lock()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

pub fn write_json(out: &mut dyn Write, value: &impl serde::Serialize) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, value)?;
    writeln!(out)
}
