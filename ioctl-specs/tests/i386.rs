// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Tests the conversions that the compiler derives for i386 programs. The expected numbers and
//! offsets are those of Linux's own handlers for such programs.

mod common;

use common::*;
use devfile_spec::{Names, Spec};
use devfile_table::format::{HAS_COMPAT, Header};
use devfile_table::{Converter, Narrow, Table};
use zerocopy::FromBytes;

/// An open file of an i386 program. Its driver answers each `ask` with `kind` in every word.
struct File {
    spec: Spec,
    variables: [u64; 4],
    kind: u32,
}

impl File {
    fn of(spec: Spec) -> File {
        File {
            spec,
            variables: [0; 4],
            kind: 0,
        }
    }

    /// Converts the call's `buffer`th buffer that differs, and lets `driver` change the wide form.
    /// Returns the words that the driver got, and those that the caller gets.
    fn call(
        &mut self,
        cmd: u32,
        buffer: usize,
        narrow: &[u32],
        driver: impl FnOnce(&mut [u32]),
    ) -> (Vec<u32>, Vec<u32>) {
        let compat = self.spec.table().compat();
        let layout = &compat.layouts_of(compat.entry(cmd).unwrap())[buffer];
        let mut converter = Converter {
            compat,
            variables: self.variables,
            ask: |_, answer: &mut [u8]| {
                answer.copy_from_slice(&words(&vec![self.kind; answer.len() / 4]));
                Ok(())
            },
        };
        let mut narrow = Narrow::new(layout, &words(narrow));
        let sent = as_words(&converter.widen(&mut narrow).unwrap());
        let mut results = sent.clone();
        driver(&mut results);
        converter
            .narrow(&mut narrow, &words(&results), true)
            .unwrap();
        self.variables = converter.variables;
        (sent, as_words(&narrow.bytes))
    }

    /// The words that a driver gets. Also checks that the caller's come back as they were.
    fn widen(&mut self, cmd: u32, buffer: usize, narrow: &[u32]) -> Vec<u32> {
        let (sent, returned) = self.call(cmd, buffer, narrow, |_| {});
        assert_eq!(returned, narrow);
        sent
    }
}

fn as_words(bytes: &[u8]) -> Vec<u32> {
    let words = bytes.as_chunks().0.iter();
    words.map(|word| u32::from_le_bytes(*word)).collect()
}

/// `len` words, of which those at the given indexes are not 0.
fn sparse(len: usize, values: &[(usize, u32)]) -> Vec<u32> {
    let mut words = vec![0; len];
    values.iter().for_each(|&(at, value)| words[at] = value);
    words
}

const PLAIN: u32 = 0x5401;
const MINUS_ONE: u32 = u32::MAX;

fn plain(target: &str) -> File {
    File::of(compile(&format!("ioctl T_PLAIN: {target}")).unwrap())
}

#[test]
fn the_shipped_specs_leave_nothing_out() {
    for spec in devfile_spec::builtin() {
        assert_eq!(spec.not_for_i386(), [""; 0], "{:?}", spec.table());
    }
}

#[test]
fn numbers_are_mapped_for_both_widths_of_time() {
    let cases = [
        ("v4l2", 0xc044_5611, 0xc058_5611),
        ("v4l2", 0xc04c_5611, 0xc058_5611),
        ("v4l2", 0x8078_5659, 0x8088_5659),
        ("v4l2", 0x8080_5659, 0x8088_5659),
        ("snd_pcm", 0xc084_4123, 0xc088_4123),
        ("snd_pcm", 0xc088_4123, 0xc088_4123),
        ("snd_rawmidi", 0xc024_5720, 0xc038_5720),
        ("drm", 0xc024_6400, 0xc040_6400),
        ("drm", 0xc064_64b8, 0xc068_64b8),
        // ADDFB2 from before it had modifiers, and a struct that lacks only its last padding.
        ("drm", 0xc044_64b8, 0xc068_64b8),
        ("drm", 0xc00c_64b5, 0xc00c_64b5),
        // EVIOCGBIT for EV_REL, which fits a long, and for EV_ABS.
        ("evdev", 0x8060_4522, 0x8004_4522),
        ("evdev", 0x8060_4523, 0x8060_4523),
        ("evdev", 0x402c_4580, 0x4030_4580),
        ("media", 0xc01c_7c02, 0xc028_7c02),
        ("spidev", 0x4040_6b00, 0x4040_6b00),
        ("tty", 0x541e, 0x541e),
        ("sg", 0x2285, 0x2285),
    ];
    for (name, i386, native) in cases {
        let found = shipped(name).table().compat().number(i386);
        assert_eq!(found, Ok((native, true)), "{name}: {i386:#x}");
    }
}

#[test]
fn fields_move_and_longs_keep_their_sign() {
    assert_eq!(
        plain("inout struct t_padded").widen(PLAIN, 0, &[1, 2, 3]),
        [1, 0, 2, 3]
    );
    assert_eq!(
        plain("inout struct t_long").widen(PLAIN, 0, &[MINUS_ONE]),
        [MINUS_ONE, 0]
    );
    assert_eq!(
        plain("inout struct t_timed").widen(PLAIN, 0, &[1, MINUS_ONE, 3, 1]),
        [1, 0, MINUS_ONE, MINUS_ONE, 3, 0, 1, 0]
    );
}

#[test]
fn arrays_are_converted_behind_pointers_and_in_the_number() {
    let mut file = File::of(CONSTRUCTS.clone());
    let transfer = with_size(number(&CONSTRUCTS, "T_TRANSFER"), 8);
    assert_eq!(file.widen(transfer, 0, &[0x9000, 2]), [0x9000, 0, 2, 0]);
    assert_eq!(
        file.widen(transfer, 1, &[1, 2, 3, 4]),
        [1, 0, 2, 0, 3, 0, 4, 0]
    );

    let messages = |size| with_size(number(&CONSTRUCTS, "T_MESSAGES"), size);
    let numbers = [24, 20, 0x3ff8].map(|size| CONSTRUCTS.table().compat().number(messages(size)));
    assert_eq!(numbers, [Ok((messages(48), true)), Err(22), Err(22)]);
}

#[test]
fn a_flexible_array_follows_its_converted_struct() {
    let tailed = with_size(number(&CONSTRUCTS, "T_TAILED"), 8);
    let sent = File::of(CONSTRUCTS.clone()).widen(tailed, 1, &[1, 8, 5, 6]);
    assert_eq!(sent, [1, 0, 8, 5, 6]);
}

#[test]
fn a_member_is_active_where_a_rule_follows_its_pointer() {
    let rules = "if kind { u.far.data: in bytes[u.far.len] } else { u: opaque }";
    let mut file = plain(&format!("inout struct t_shapes {{ {rules} }}"));
    assert_eq!(file.widen(PLAIN, 0, &[0, 7, 8, 9]), [0, 0, 7, 8, 9, 0]);
    assert_eq!(file.widen(PLAIN, 0, &[1, 7, 8, 9]), [1, 0, 7, 0, 8, 0]);
}

#[test]
fn what_cannot_be_converted_is_refused_with_its_reason() {
    let cases = [
        ("in struct t_values", "active member"),
        ("in struct t_long no_compat", "no_compat"),
        (
            "in struct t_fill { ids: in bytes[count * sizeof(long)] }",
            "sizeof(long)",
        ),
        (
            "in struct t_shapes { if u.far.len { u.far.data: in int } else { u: opaque } }",
            "lies in the union",
        ),
        (
            "in struct t_shapes { if !null(u.far.data) { u.far.data: in int } else { u: opaque } }",
            "lies in the union",
        ),
    ];
    for (target, reason) in cases {
        let spec = plain(target).spec;
        let left_out = spec.not_for_i386();
        assert!(
            matches!(left_out, [it] if it.contains(reason)),
            "{left_out:?}"
        );
        assert_eq!(spec.table().compat().number(PLAIN), Ok((PLAIN, false)));
        assert!(!allows_compat(&spec, "T_PLAIN"));
    }
}

#[test]
fn a_spec_compiles_where_i386_layouts_cannot_be_had() {
    let (text, path) = ("spec a\nioctl OLD: in long", test_file("a.spec"));
    let abi = "constant OLD = 1\ntype long = varying signed 8\n";
    let spec = Names::parse(abi, &path).unwrap().compile(text).unwrap();
    assert!(spec.not_for_i386()[0].contains("-m32"));
    assert!(!allows_compat(&spec, "OLD"));
}

/// A released reader does not know the flag, and so sees only bytes that belong to no section.
#[test]
fn a_table_is_whole_without_its_conversions() {
    for spec in devfile_spec::builtin() {
        let mut bytes = spec.table().as_bytes().to_vec();
        Header::mut_from_prefix(&mut bytes).unwrap().0.flags &= !HAS_COMPAT;
        let table = Table::parse(&bytes).unwrap();
        assert!(table.code().iter().all(|insn| insn.op < 64));
        assert_eq!(table.compat().size(), 0);
    }
}

#[test]
fn a_restricted_table_keeps_its_conversions() {
    let spec = shipped("v4l2");
    let restricted = spec.restrict(0, 1, |_| true).unwrap();
    let [old, new] = [spec, restricted].map(|it| it.table().compat().to_bytes());
    assert_eq!(old, new);
}

#[test]
fn events_have_their_32_bit_form() {
    for (name, sizes) in [("evdev", (16, 24)), ("gpio_v1_event", (12, 16))] {
        let layout = *shipped(name).table().compat().record_layout().unwrap();
        assert_eq!((layout.narrow_size.get(), layout.wide_size.get()), sizes);
    }
}

#[test]
fn a_mixer_value_has_longs_only_if_its_element_says_so() {
    const ELEM_WRITE: u32 = 0xc2c4_5513;
    let value = sparse(177, &[(17, MINUS_ONE), (18, 5), (144, 9)]);
    let mut file = File::of(shipped("snd_control"));
    file.kind = 2;
    let longs = [(18, MINUS_ONE), (19, MINUS_ONE), (20, 5), (272, 9)];
    assert_eq!(file.widen(ELEM_WRITE, 0, &value), sparse(306, &longs));
    file.kind = 4;
    let bytes = [(18, MINUS_ONE), (19, 5), (145, 9)];
    assert_eq!(file.widen(ELEM_WRITE, 0, &value), sparse(306, &bytes));
}

/// Returns a stream whose buffer has `frames` frames, and the boundary that its caller is told.
fn stream(frames: u32) -> (File, u32) {
    let mut file = File::of(shipped("snd_pcm"));
    file.call(0xc25c_4111, 0, &[0; 151], |params| params[92] = frames);
    let boundary = file.call(0xc068_4113, 0, &[0; 26], |_| {}).1[9];
    (file, boundary)
}

#[test]
fn a_stream_has_the_boundary_that_a_32_bit_program_calculates() {
    for frames in [1, 3, 1024, 22050, 48000, 65535, 192_000, 1 << 24] {
        let mut expected = u64::from(frames);
        while 2 * expected <= 0x7fff_ffff - u64::from(frames) {
            expected *= 2;
        }
        assert_eq!(u64::from(stream(frames).1), expected, "{frames}");
    }
}

#[test]
fn thresholds_at_the_boundary_reach_the_drivers() {
    let (mut file, boundary) = stream(48000);
    let params = sparse(26, &[(6, boundary), (8, boundary - 1), (9, boundary)]);
    let sent = file.widen(0xc068_4113, 0, &params);
    assert_eq!(sent[10..12], [boundary, 0x7fff_ffff]);
    assert_eq!(sent[14..16], [boundary - 1, 0]);
}

#[test]
fn positions_go_on_for_the_driver_while_they_wrap_for_the_caller() {
    let (mut file, boundary) = stream(48000);
    let (boundary, mut position) = (u64::from(boundary), 0u64);
    // Forwards over several boundaries, and back over one.
    let steps = [[1; 20].as_slice(), &[-1; 6]].concat();
    for step in steps {
        position = position.wrapping_add_signed(step * 400_000_000);
        let own = u32::try_from(position % boundary).unwrap();
        let halves = as_words(&position.to_le_bytes());
        let as_hw_ptr = |sync: &mut [u32]| sync[4..6].copy_from_slice(&halves);
        let (sent, returned) = file.call(0xc084_4123, 0, &sparse(33, &[(17, own)]), as_hw_ptr);
        assert_eq!(sent[18..20], halves);
        assert_eq!((returned[3], returned[17]), (own, own));
    }
}
