// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Learns a spec's constants and types by compiling a C file that names them.

use std::collections::{BTreeMap, HashSet};
use std::io::ErrorKind;
use std::path::Path;
use std::process::Command;
use std::rc::Rc;
use std::{env, fs};

use devfile_table::format::{FOR_ARM64, NOT_FOR_X86_64};
use object::{Architecture, Object, ObjectSection};

use crate::ast::{CName, CText, File, Form};
use crate::c::dwarf;
use crate::c::types::Type;
use crate::{Fault, Result, input};

/// With `#line`, the C compiler's errors cite this file name and the spec's line numbers.
const SPEC_FILE: &str = "<spec>";
const CONSTANTS_SECTION: &str = ".devfile_constants";
const TYPE_VARIABLE: &str = "devfile_type_";
/// Separates the parts of a command's type. C has no such type, so each part is looked up alone.
pub const PART_SEPARATOR: &str = " + ";
const PRELUDE: &str = "\
#if !defined(DEVFILE_I386) && (!(defined(__x86_64__) || defined(__AARCH64EL__)) || defined(__ILP32__))
#error specs describe the ABI of x86-64 or arm64, and need a C compiler for one of them
#endif
#include <linux/errno.h>
#include <linux/ioctl.h>
#include <linux/types.h>
";

/// The x86-64 headers of Linux and of the C library serve i386 too, so no 32-bit package is needed.
/// Debian's compiler only does not look for them in their directory.
const I386: [&str; 4] = [
    "-m32",
    "-DDEVFILE_I386",
    "-idirafter",
    "/usr/include/x86_64-linux-gnu",
];
const TIME64: [&str; 2] = ["-D_TIME_BITS=64", "-D_FILE_OFFSET_BITS=64"];
/// The one header of glibc's that only its 32-bit package has. It lists functions, so an empty file
/// will do.
const I386_STUBS: &str = "gnu/stubs-32.h";

#[derive(Clone, Default)]
pub struct Headers {
    pub(super) constants: BTreeMap<String, i128>,
    pub(super) types: BTreeMap<String, Rc<Type>>,
    /// The optional ioctls that the headers lack.
    pub absent: Vec<String>,
    /// The table's flags for the architectures that all this is true of.
    pub architectures: u32,
    /// The same names on i386: with a 32-bit `time_t`, and then with a 64-bit one if that may differ.
    /// Empty if the C compiler cannot tell.
    pub i386: Vec<Headers>,
}

impl Headers {
    /// Looks up every constant and type that the spec needs. First removes from `file` the optional
    /// ioctls that the headers lack.
    pub fn query(file: &mut File, directory: &Path) -> Result<Headers> {
        let optional = file.ioctls.iter().filter(|it| it.form == Form::Optional);
        let names: Vec<_> = optional.map(|ioctl| &ioctl.number.name).collect();
        let mut absent = Vec::new();
        if !names.is_empty() {
            let mut probe = Probe::new(&file.includes);
            names.iter().for_each(|name| probe.is_defined(name));
            let defined = probe.run(directory)?;
            let lacking = names.iter().filter(|name| defined.constant(name) == 0);
            absent.extend(lacking.map(|name| name.text.clone()));
        }
        file.leave_out(&absent);

        let mut probe = Probe::new(&file.includes);
        for c_name in file.c_names() {
            match c_name {
                CName::Constant(constant) => probe.constant(constant),
                CName::Type(name) => probe.ctype(name),
            }
        }
        let mut headers = probe.run(directory)?;
        headers.absent = absent;
        if headers.architectures & NOT_FOR_X86_64 == 0
            && let Ok(time32) = probe.run_with(directory, &I386)
        {
            let differs = time32.constants != headers.constants || time32.types != headers.types;
            headers.i386.push(time32);
            if differs {
                let time64 = probe.run_with(directory, &[&I386[..], &TIME64].concat());
                headers.i386.extend(time64.ok());
            }
        }
        Ok(headers)
    }

    pub fn contains(&self, c_name: &CName) -> bool {
        match c_name {
            CName::Constant(constant) => self.constants.contains_key(&constant.text),
            CName::Type(name) => self.types.contains_key(&name.text),
        }
    }

    /// Cannot fail, because the parser has listed every constant as a [`CName`].
    pub fn constant(&self, constant: &CText) -> i128 {
        self.constants[&constant.text]
    }

    pub fn ctype(&self, name: &CText) -> Rc<Type> {
        self.types[&name.text].clone()
    }
}

/// A C file under construction, which names the constants and types to look up.
#[derive(Default)]
pub struct Probe {
    includes: Vec<CText>,
    declarations: String,
    /// Two array elements for each constant: its low 64 bits, and whether it is negative.
    initializers: String,
    constants: Vec<String>,
    types: Vec<String>,
    joined: Vec<String>,
    seen: HashSet<String>,
}

fn at_line(line: u32, code: &str) -> String {
    format!("#line {line} \"{SPEC_FILE}\"\n{code}\n")
}

impl Probe {
    pub fn new(includes: &[CText]) -> Probe {
        let mut declarations = PRELUDE.to_owned();
        for CText { text, line } in includes {
            declarations += &at_line(*line, &format!("#include {text}"));
        }
        Probe {
            includes: includes.to_vec(),
            declarations,
            ..Probe::default()
        }
    }

    fn is_defined(&mut self, CText { text, .. }: &CText) {
        self.initializers += &format!("#ifdef {text}\n1, 0,\n#else\n0, 0,\n#endif\n");
        self.constants.push(text.clone());
    }

    pub fn constant(&mut self, CText { text, line }: &CText) {
        if self.seen.insert(text.clone()) {
            self.initializers += &at_line(*line, &format!("({text}), ({text}) < 0,"));
            self.constants.push(text.clone());
        }
    }

    pub fn ctype(&mut self, CText { text, line }: &CText) {
        if text.contains(PART_SEPARATOR) {
            self.joined.push(text.clone());
        } else if !self.types.contains(text) {
            let variable = format!("{TYPE_VARIABLE}{}", self.types.len());
            // sizeof gives the clearest error for a struct that no header defines.
            let code =
                format!("_Static_assert(sizeof({text}), \"{text} is empty\"); {text} {variable};");
            self.declarations += &at_line(*line, &code);
            self.types.push(text.clone());
        }
    }

    /// Rejects includes that are not regular files. The C compiler would wait for ever on a FIFO,
    /// and read a device without end.
    fn check_includes(&self, directory: &Path) -> Result<()> {
        for CText { text, line } in &self.includes {
            let name = Path::new(text.trim_matches(['"', '<', '>']));
            if (text.starts_with('"') || name.is_absolute())
                && let Err(why) = input::check(&directory.join(name))
                && why.kind() == ErrorKind::InvalidInput
            {
                return Err(Fault::at(
                    *line,
                    format!("{text} is {why}: name a C header"),
                ));
            }
        }
        Ok(())
    }

    /// Preprocesses the headers followed by `text`, and leaves the `#define`s in the output.
    pub fn preprocess(&self, text: &str, directory: &Path) -> Result<String> {
        self.check_includes(directory)?;
        let source = format!("{}{text}", self.declarations);
        let output = compile(&source, directory, &["-E", "-dD"])?;
        Ok(String::from_utf8_lossy(&output).into_owned())
    }

    pub fn run(&self, directory: &Path) -> Result<Headers> {
        self.run_with(directory, &[])
    }

    fn run_with(&self, directory: &Path, abi: &[&str]) -> Result<Headers> {
        self.check_includes(directory)?;
        let source = format!(
            "{}__attribute__((section(\"{CONSTANTS_SECTION}\")))\n\
             const unsigned long long devfile_constants[] = {{\n{}0 }};\n",
            self.declarations, self.initializers
        );
        // A plain `char` is unsigned on arm64, which would change what a spec's comparisons mean.
        let options = ["-c", "-g", "-gz=none", "-fsigned-char"];
        let object = compile(&source, directory, &[&options[..], abi].concat())?;
        self.read(&object).map_err(|error| {
            Fault::general(format!(
                "cannot read the C compiler's output ({error}): set CC to gcc"
            ))
        })
    }

    fn read(&self, object: &[u8]) -> dwarf::Result<Headers> {
        let object = object::File::parse(object)?;
        let section = object
            .section_by_name(CONSTANTS_SECTION)
            .ok_or("no constants")?;
        let (words, _) = section.data()?.as_chunks();
        let mut words = words.iter().map(|word| u64::from_le_bytes(*word));
        let mut headers = Headers::default();
        if object.architecture() == Architecture::Aarch64 {
            headers.architectures = FOR_ARM64 | NOT_FOR_X86_64;
        }
        for text in self.constants.iter().cloned() {
            let (bits, negative) = words.next().zip(words.next()).ok_or("too few constants")?;
            let value = if negative != 0 {
                bits.cast_signed().into()
            } else {
                bits.into()
            };
            headers.constants.insert(text, value);
        }
        let mut variables = dwarf::variables(&object, TYPE_VARIABLE)?;
        for (index, text) in self.types.iter().cloned().enumerate() {
            let ty = variables
                .remove(&format!("{TYPE_VARIABLE}{index}"))
                .ok_or("no DWARF")?;
            headers.types.insert(text, ty);
        }
        for text in self.joined.iter().cloned() {
            let parts = text
                .split(PART_SEPARATOR)
                .map(|part| headers.types.get(part).cloned());
            let parts: Vec<_> = parts.collect::<Option<_>>().ok_or("a part is missing")?;
            headers.types.insert(text, Rc::new(Type::joined(&parts)));
        }
        Ok(headers)
    }
}

fn compile(source: &str, directory: &Path, options: &[&str]) -> Result<Vec<u8>> {
    let scratch_error =
        |error| Fault::general(format!("cannot use a temporary file ({error}): set TMPDIR"));
    let scratch = tempfile::tempdir().map_err(scratch_error)?;
    let [input, output] = ["probe.c", "probe.o"].map(|name| scratch.path().join(name));
    fs::write(&input, source).map_err(scratch_error)?;
    let stubs = scratch.path().join(I386_STUBS);
    let made = stubs.parent().map_or(Ok(()), fs::create_dir);
    made.and_then(|()| fs::write(stubs, ""))
        .map_err(scratch_error)?;

    let command = env::var("CC").unwrap_or_default();
    let mut words = command.split_whitespace();
    let program = words.next().unwrap_or("cc");
    let result = Command::new(program)
        .args(words)
        .args(options)
        .args([Path::new("-idirafter"), scratch.path()])
        .args(["-Werror=implicit-function-declaration", "-iquote"])
        .args([directory, &input, Path::new("-o"), &output])
        .env("LC_ALL", "C")
        .output()
        .map_err(|error| {
            Fault::general(format!(
                "cannot run the C compiler `{program}` ({error}): install gcc and linux-libc-dev, \
                 or load a file made by `devfile-spec compile`"
            ))
        })?;
    if !result.status.success() {
        return Err(first_error(&String::from_utf8_lossy(&result.stderr)));
    }
    fs::read(output).map_err(scratch_error)
}

fn first_error(diagnostics: &str) -> Fault {
    let lines: Vec<&str> = diagnostics.lines().collect();
    let error =
        |(index, line): (usize, &&str)| Some((index, line.split_once("error: ")?.1.to_owned()));
    let Some((index, message)) = lines.iter().enumerate().find_map(error) else {
        let first = lines.first().unwrap_or(&"no message");
        return Fault::general(format!("the C compiler failed ({first}): set CC to gcc"));
    };

    let spec_line = |line: &&str| {
        let (_, place) = line.split_once(&format!("{SPEC_FILE}:"))?;
        place.split([':', ',']).next()?.parse().ok()
    };
    // For an error inside a header, the spec's line appears either in the notes that follow the
    // error, or in the "included from" lines before it.
    let notes = lines[index + 1..]
        .iter()
        .take_while(|line| !line.contains("error: "));
    let line = spec_line(&lines[index])
        .or_else(|| {
            notes
                .filter(|line| line.contains("macro"))
                .find_map(spec_line)
        })
        .or_else(|| lines[..index].iter().rev().find_map(spec_line));

    let message = message.replace(" here (not in a function)", "");
    let message = message.split(" [-W").next().unwrap_or_default();
    let advice = match message.contains("No such file") || message.contains("file not found") {
        true => "check the name, or install the header (the kernel's are in linux-libc-dev)",
        false => "check the spelling, and `include` the header that defines it",
    };
    Fault {
        line,
        message: format!("{message}: {advice}"),
    }
}
