// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What subcommands print: tables for people, and JSON for programs.

use std::io::{self, Write};

use tabular::{Row, Table};

/// A column's alignment, in `tabular`'s notation.
pub const LEFT: &str = "{:<}";
pub const RIGHT: &str = "{:>}";

/// Each of `columns` is a title and an alignment.
pub fn write_table<const N: usize>(
    out: &mut dyn Write,
    columns: [(&str, &str); N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut table = Table::new(&columns.map(|(_, align)| align).join("  "));
    table.add_row(Row::from_cells(columns.map(|(title, _)| title)));
    for row in rows {
        table.add_row(Row::from_cells(row));
    }
    for line in table.to_string().lines() {
        writeln!(out, "{}", line.trim_end())?;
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
