// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The names that a guest may be given for a node.

use std::path::Path;

use devfile_protocol::NAME_SIZE;

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_.-".contains(c)
}

/// Whether a guest may be given `name`, which becomes a file name there.
pub fn is_valid_name(name: &str) -> bool {
    (1..NAME_SIZE).contains(&name.len()) && !name.starts_with('.') && name.chars().all(is_name_char)
}

/// Makes a valid name of `text`, by replacing other characters with `_` and truncating it.
pub fn valid_name_like(text: &str) -> String {
    let replace = |(at, c)| {
        if is_name_char(c) && (at, c) != (0, '.') {
            c
        } else {
            '_'
        }
    };
    text.chars()
        .enumerate()
        .map(replace)
        .take(NAME_SIZE - 1)
        .collect()
}

pub fn last_component(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_gives_a_valid_name() {
        assert_eq!(valid_name_like("../cciss!c0 ü"), "_._cciss_c0__");
        assert!(is_valid_name(&valid_name_like(&"x".repeat(200))));
    }

    #[test]
    fn names_that_could_mislead_a_guest_are_invalid() {
        for name in ["", ".", "..", "a/b", "a b", "a\n", &"x".repeat(NAME_SIZE)] {
            assert!(!is_valid_name(name), "{name:?}");
        }
    }
}
