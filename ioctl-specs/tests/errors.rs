// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Each mistake in a spec gives a one-line error, with the spec's line number and the cause.

mod common;

#[track_caller]
fn assert_error(declarations: &str, line: u32, cause: &str) {
    let error = common::compile(declarations).unwrap_err().to_string();
    assert!(error.contains(&format!("test.spec:{line}: ")), "{error}");
    assert!(error.contains(cause), "{error}");
    assert_eq!(error.lines().count(), 1, "{error}");
}

/// `NAME: DECLARATIONS => LINE, CAUSE;`, where the declarations start on line 3.
macro_rules! errors {
    ($($name:ident: $text:expr => $line:literal, $cause:literal;)+) => {
        $(#[test]
        fn $name() {
            assert_error(&$text, $line, $cause);
        })+
    };
}

fn rules(record: &str, rules: &str) -> String {
    format!("ioctl T_PLAIN: in struct {record} {{\n{rules}\n}}")
}

// Syntax
errors! {
    unknown_declaration: "\niotcl T_PLAIN: none" => 4, "found `iotcl`";
    missing_colon: "ioctl T_PLAIN none" => 3, "expected `:`";
    missing_direction: "ioctl T_PLAIN: int" => 3, "expected `in`, `out`";
    unknown_modifier: "ioctl T_PLAIN: in int sometimes" => 3, "found `sometimes`";
    unknown_operation: "allow read, seek" => 3, "found `seek`";
    typed_number: "ioctl 0x5401: none" => 3, "numbers come from headers";
    octal_number: "ioctl T_PLAIN: in int[010]" => 3, "decimal or hexadecimal";
    too_negative: "ioctl T_PLAIN: in int[-0xffffffffffffffff]" => 3, "too far below 0";
    missing_errno: "ioctl T_PLAIN: refuse \"no\"" => 3, "expected an errno";
    missing_reason: "ioctl T_PLAIN: refuse EPERM" => 3, "expected the reason";
    open_string: "ioctl T_PLAIN: refuse EPERM \"no\n" => 3, "has no end";
    curly_quote: "ioctl T_PLAIN: refuse EPERM \u{201c}no\u{201d}" => 3, "U+201C";
    open_block: "ioctl T_PLAIN: in int {\n\nioctl T_NOTHING: none" => 3, "never closed";
    unknown_function: "ioctl T_PLAIN: in int[abs(1)]" => 3, "no function `abs`";
    endless_nesting: format!("ioctl T_PLAIN: in int[{}", "(".repeat(9999)) => 3, "nested too deeply";
    endless_expression: format!("ioctl T_PLAIN: in int[1{}]", "+1".repeat(99999)) => 3, "too long";
    bad_name: "shim ../input" => 3, "bad name";
    second_shim: "shim a\nshim b" => 4, "one shim";
    second_data: "data int\ndata int" => 4, "one type of data";
    bad_include: "include linux/input.h" => 3, "bad header name";
    empty_match: "match" => 3, "every node";
    unknown_match_key: "match vendor 1" => 3, "unexpected `vendor 1`";
    bad_match_pattern: "match name tty[" => 3, "bad pattern";
    bad_match_numbers: "match minor 9..3" => 3, "bad numbers";
    two_sizes: "ioctl T_NAME(a, b): in int" => 3, "one size";
    unknown_rules: rules("t_fill", "use other") => 4, "no rules `other`";
    unused_rules: "rules idle { }" => 3, "never used";
    repeated_rules: "rules a { }\nrules a { }" => 4, "line 3 has rules named `a`";
}

// Headers
errors! {
    missing_header: "\ninclude <linux/absent.h>" => 4, "install the header";
    unknown_ioctl: "ioctl T_NOTHING: none\nioctl T_ABSENT: none" => 4, "T_ABSENT";
    unknown_ioctl_macro: "ioctl T_ABSENT(len): none" => 3, "T_ABSENT";
    unknown_constant_in_macro: "\nioctl T_AXIS(0..T_ABSENT): out int" => 4, "T_ABSENT";
    unknown_struct: "ioctl T_PLAIN:\n in struct t_absent" => 4, "struct t_absent";
    unknown_constant: rules("t_fill", "ids: in int[T_ABSENT]") => 4, "T_ABSENT";
    not_an_errno: "ioctl T_PLAIN: refuse T_LOW \"no\"" => 3, "not an errno";
    not_an_ioctl: "ioctl T_WIDE: none" => 3, "exceeds 32 bits";
}

// Numbers
errors! {
    repeated_ioctl: "ioctl T_PLAIN: none\nioctl T_PLAIN: value" => 4, "T_PLAIN on line 3";
    overlapping_range: "ioctl T_AXIS(0..4): out int\nioctl T_AXIS(4): out int" => 4, "on line 3";
    overlapping_size: "ioctl T_NAME(4): out int\nioctl T_NAME(n): out bytes[n]" => 4, "on line 3";
    backward_range: "ioctl T_AXIS(4..0): out int" => 3, "count upwards";
    range_over_sizes: "ioctl T_NAME(0..4): out int" => 3, "count upwards";
    wrong_direction: "ioctl T_WRONG: out int" => 3, "says `in`";
    wrong_size: "ioctl T_WRONG: in int[2]" => 3, "says 4 bytes, not 8";
    ignored_argument: "ioctl T_WRONG: none" => 3, "has an argument";
}

// Pointers
errors! {
    pointer_without_rule: rules("t_transfer", "") => 3, "pointer `messages`";
    pointer_argument_without_rule: "ioctl T_PLAIN: out struct t_cookie" => 3, "pointer `user_data`";
    pointer_in_union: rules("t_tagged", "") => 3, "pointer `text`";
    pointer_in_inline_array: rules("t_grid", "cells[0]: opaque\nnames: opaque") => 3, "`cells[1].data`";
    pointer_behind_pointer: rules("t_transfer", "messages: in struct t_message[count]") => 4, "pointer `data`";
    pointer_in_one_arm_only: rules("t_message", "if len { data: in bytes[len] }") => 3, "in every case";
    pointer_in_data: "data struct t_cookie" => 3, "holds a pointer";
    flexible_array: rules("t_flexible", "") => 3, "flexible array `items`";
    flexible_array_one_way: rules("t_flexible", "items: out int[1]") => 4, "travels with its struct";
    narrow_pointer: rules("t_fill", "count: in int") => 4, "cannot hold an address";
    pointer_followed_twice: rules("t_tagged", "text: in int\nwords: in int") => 5, "overlaps `text`";
    pointer_in_separate_ifs: rules("t_fill", "if count { ids: in int }\nif pad { ids: in int }") => 5, "overlaps";
    pointers_out_of_order: rules("t_sum", "values: in int\ncounts: in int") => 5, "order of the fields";
    pointer_as_number: rules("t_message", "data: in bytes[data]") => 4, "test `null(data)`";
    integer_pointer_as_number: rules("t_fill", "if ids > 9 { ids: in int }") => 4, "test `null(ids)`";
    pointer_read_through_union: rules("t_tagged", "text: in int\nrefuse EIO \"\" if number") => 5, "`number` reads";
    pointer_read_by_child: rules("t_fill", "ids: in int {\nrefuse EIO \"\" if ids }") => 5, "`ids` reads";
    pointer_read_by_sum: rules("t_sum", "counts: in struct t_fill { ids: in int }\nvalues: in int[sum(counts, ids)]") => 5, "`ids` reads";
    pointer_in_out_buffer: "ioctl T_PLAIN: out struct t_fill { ids: in int }" => 3, "never sent";
    rule_for_outer_pointer: rules("t_sum", "counts: in int { values: in int }") => 4, "no field `values`";
}

// Fields, modifiers and limits
errors! {
    unknown_field: rules("t_fill", "ids: in int[cuont]") => 4, "no field `cuont`";
    index_out_of_range: rules("t_grid", "names[2]: opaque") => 4, "no field `names[2]`";
    field_without_struct: "ioctl T_PLAIN: in int[len]" => 3, "no struct here";
    bit_field: rules("t_bits", "refuse EIO \"\" if flag") => 4, "not a plain integer";
    each_without_array: rules("t_fill", "each ids { }") => 4, "not an array";
    sum_before_rule: rules("t_sum", "counts: in int[sum(values)]") => 4, "put its rule earlier";
    sum_of_rule_in_other_block: rules("t_sum", "if pad { counts: in int }\nvalues: in int[sum(counts)]") => 5, "put its rule earlier";
    sum_of_structs: rules("t_sum", "counts: in struct t_long\nvalues: in int[sum(counts)]") => 5, "sum(counts, FIELD)";
    mixed_signs: rules("t_operands", "refuse EIO \"\" if small < a") => 3, "signed value";
    always_on_out: "ioctl T_PLAIN: out int always" => 3, "write `inout`";
    result_on_in: "ioctl T_PLAIN: in int[2] up_to_result" => 3, "`out` or `inout` array";
    any_size_on_array: "ioctl T_PLAIN: in int[2] any_size" => 3, "for one struct";
    ioctl_modifier_on_field: rules("t_fill", "ids: in int no_compat") => 4, "describe an ioctl";
    too_deep: rules("t_chain", &("next: in struct t_chain {".repeat(8) + &"}".repeat(8))) => 4, "over 8 buffers";
    too_many_registers: format!("ioctl T_PLAIN: in int[{}1{}]", "1+(".repeat(16), ")".repeat(16)) => 3, "registers";
    too_large: rules("t_fill", &"refuse EIO \"\" if count\n".repeat(2000)) => 3, "exceeds 65536 bytes";
}

fn after(dir: &str, record: &str, rules: &str, after: &str) -> String {
    format!("variable v\nioctl T_PLAIN: {dir} struct {record} {{ {rules} }} after {{\n{after}\n}}")
}

// References
errors! {
    wide_descriptor: rules("t_fill", "ids: fd in") => 4, "cannot hold a descriptor";
    descriptor_as_number: rules("t_share", "in: fd in as (in)") => 4, "test `negative(in)`";
    sign_of_new_descriptor: "ioctl T_PLAIN: inout struct t_share {\nout: fd out a\nif negative(out) { } }" => 5, "`out` reads";
    new_descriptor_in_input: rules("t_share", "out: fd out a") => 4, "never comes back";
    descriptor_in_output: "ioctl T_PLAIN: out int { self: fd in }" => 3, "never sent";
    descriptors_out_of_order: rules("t_share", "out: fd in\nin: fd in") => 5, "order of the fields";
    descriptor_twice: rules("t_share", "in: fd in\nin: fd in") => 5, "overlaps";
    kept_and_followed: rules("t_lent", "address: in int kept as (0)\naddress: in int") => 5, "overlaps";
    kept_address_as_number: rules("t_lent", "address: in int kept as (address)") => 4, "test `null(address)`";
    kept_without_key: rules("t_lent", "address: in int kept") => 4, "expected `as`";
    kept_pointers: rules("t_lent", "address: in struct t_chain kept as (0)") => 4, "holds pointers";
    kept_with_modifier: rules("t_lent", "address: inout int always kept as (0)") => 4, "no rules or modifiers";
    long_key: rules("t_share", "in: fd in as (1, 2, 3, 4)") => 4, "at most 3 parts";
    position_without_array: rules("t_share", "in: fd in as (position())") => 4, "no array here";
    let_past_its_block: rules("t_fill", "if pad { let n = 1 }\nids: in int[n]") => 5, "no field `n`";
    path_upwards: "attribute name, device/../x" => 3, "bad path";
    absolute_path: "related /sys/class/*" => 3, "bad path";
    endless_search: "related subsystem/**" => 3, "bad path";
    query_of_no_ioctl: "queries NOTHING*" => 3, "fits none";
    setting_of_another_device: "setting device/driver/unbind" => 3, "bad setting";
    setting_upwards: "setting name, device/.." => 3, "bad setting";
    star_in_attribute: "attribute device/*" => 3, "bad path";
}

// Results
errors! {
    action_before_the_call: rules("t_lent", "address: clear") => 4, "move it to an `after`";
    rule_after_the_call: after("inout", "t_lent", "", "address: in int") => 5, "move it out";
    refusal_after_the_call: after("inout", "t_lent", "", "refuse EIO \"\"") => 5, "has run by now";
    recall_into_input: after("in", "t_lent", "", "address: recall (0)") => 5, "never comes back";
    recall_into_a_struct: after("out", "t_stamps", "secret: opaque", "fine: clear") => 5, "holds no address";
    recall_on_failure: "ioctl T_PLAIN: inout int always after { self: clear }" => 3, "remove `always`";
    recall_under_a_variable: after("out", "t_lent", "", "if v { address: clear }") => 4, "read none";
    recalled_field_as_number: after("out", "t_lent", "", "if address { address: clear }") => 5, "`address` reads";
    followed_field_in_results: after("inout", "t_fill", "ids: in int", "set v = ids") => 5, "`ids` reads";
    each_without_rule: after("inout", "t_fill", "", "each ids { }") => 5, "no rule follows";
    each_with_two_types: after("in", "t_fill", "if pad { ids: in int } else { ids: in char }", "each ids { }") => 5, "several types";
    narrow_time: after("out", "t_lent", "", "len: time 0") => 5, "not a time";
    unknown_variable: after("in", "t_lent", "", "set w = 1") => 5, "no variable `w`";
    wide_number: rules("t_fill", "ids: number") => 4, "cannot hold a number";
    number_in_a_descriptor: rules("t_share", "in: fd in\nin: number") => 5, "`in` reads";
    number_never_sent: "ioctl T_PLAIN: out int { self: number }" => 3, "never sent";
    number_never_returned: after("in", "t_card", "", "card: number") => 5, "never comes back";
    device_in_an_integer: after("out", "t_port", "", "id: device") => 5, "not a device number";
    device_in_the_argument: rules("t_port", "node: device") => 4, "move it to an `after` block";
    look_up_after_the_call: after("in", "t_port", "", "look_up v = id with T_PORT") => 5, "has run by now";
    look_up_without_an_answer: after("in", "t_port", "look_up v = id with T_SUM", "") => 4, "cannot be asked";
    look_up_after_a_read: after("in", "t_port", "look_up v = v with T_PORT", "") => 4, "move it up";
    seconds_in_a_struct: after("out", "t_stamps", "secret: opaque", "fine: seconds 0") => 5, "not a time";
    compat_without_ioctl: "compat T_FILL { count = 0 }" => 3, "no ioctl T_FILL";
    compat_twice: "ioctl T_PLAIN: in int\ncompat T_PLAIN\ncompat T_PLAIN" => 5, "already";
    compat_without_results: "ioctl T_PLAIN: in int\ncompat T_PLAIN after { self = 0 }" => 4, "would never run";
    compat_follows: "ioctl T_FILL: inout struct t_fill\ncompat T_FILL { ids: in int }" => 3, "cannot take";
    compat_shares_variable: "variable v\nioctl T_PLAIN: in int\ncompat T_PLAIN { self = v }" => 4, "share no variables";
    compat_asks_with_rules: "ioctl T_CARD: inout struct t_card { card: number }\ncompat T_CARD { card = ask(T_CARD, card, card) }" => 4, "cannot make";
    active_too_late: "ioctl T_VALUES: inout struct t_values\ncompat T_VALUES { id = 0\nu.longs: active }" => 5, "put it first";
    assignment_in_rules: rules("t_fill", "count = 0") => 4, "move it to a `compat` line";
    unknown_escape: rules("t_fill", "escape other") => 4, "expected `drm_properties`";
    escape_after_the_call: after("in", "t_fill", "", "escape drm_properties") => 5, "has run by now";
    mmap_without_refusal: "mmap: opaque" => 3, "expected `refuse`, `copy`, `anonymous` or `cache`";
    unknown_cache_type: "mmap: cache write_through" => 3, "`write_combining` or `uncached`";
    copy_at_no_ioctl: "mmap: copy at NOTHING*" => 3, "fits none";
    repeated_variable: "variable v\nvariable v" => 4, "exists";
    fifth_variable: "variable a\nvariable b\nvariable c\nvariable d\nvariable e" => 7, "at most 4";
}

fn model(lines: &str) -> String {
    let ioctl = "ioctl T_PLAIN: inout struct t_fill { ids: in int[count] }";
    format!("{ioctl}\nstate idle reusable\n{lines}")
}

// State models
errors! {
    unknown_policy: "sharing fair" => 3, "choose from concurrent";
    policy_without_a_model: "sharing handoff" => 3, "needs a state model";
    foreground_with_a_busy_state: model("state busy\nsharing foreground") => 6, "needs a state model";
    busy_first_state: "state busy" => 3, "add `reusable`";
    repeated_state: model("state idle") => 5, "exists";
    unknown_state: model("on T_PLAIN: enter busy") => 5, "no state `busy`";
    unknown_effect: model("on T_PLAIN: leave") => 5, "expected `enter`";
    rule_for_no_ioctl: model("on T_NONE*: free") => 5, "fits none";
    rule_for_a_call_that_is_not_allowed: model("on read: waits") => 5, "add `allow read`";
    key_that_is_no_integer: model("on T_PLAIN: replay by nothing") => 5, "no integer `nothing`";
    read_in_a_context: model("allow read\non read: replay") => 6, "only ioctls";
    open_with_an_effect: model("on open: enter idle") => 5, "can only be `free`";
    repeatable_in_one_state: model("on fsync in idle: repeatable") => 5, "as a whole";
    own_call_with_a_pointer: model("on arrival: call T_PLAIN") => 5, "`call` takes";
}

fn with_variable(record: &str, text: &str) -> String {
    format!("variable v\n{}", rules(record, text))
}

// A guest can lie about a variable, while the driver acts on its own state.
errors! {
    variable_decides_a_pointer: with_variable("t_message", "if v { data: in int } else { data: opaque }") => 5, "a variable decides";
    variable_decides_an_address: with_variable("t_fill", "if count && !v {\nids: in int }") => 6, "a variable decides";
    variable_decides_a_descriptor: with_variable("t_share", "let w = v + 1\nif w == 2 { } else if slot { in: fd in }") => 6, "a variable decides";
    variable_decides_an_escape: with_variable("t_fill", "if v { escape drm_properties }") => 5, "a variable decides";
    variable_decides_through_a_sum: with_variable("t_sum", "counts: in int[v]\nif sum(counts) { values: in int }") => 6, "a variable decides";
    variable_guards_an_opaque_field: with_variable("t_message", "refuse EIO \"\" if v\ndata: opaque") => 6, "a variable may refuse";
    variable_hides_elements: with_variable("t_transfer", "messages: in struct t_message[v] { if len { data: in int } else { data: opaque } }") => 5, "hide elements";
}

fn doubling_rules() -> String {
    let rules = (1..64).map(|n| format!("rules r{n} {{ use r{0}\nuse r{0} }}\n", n - 1));
    format!("rules r0 {{ let a = 1 }}\n{}", String::from_iter(rules))
}

// Short texts whose expansion would exhaust memory.
errors! {
    doubling_choices: format!("ioctl T_PLAIN: in int[1{}]", " in (1, 2)".repeat(64)) => 3, "too long";
    doubling_uses: doubling_rules() => 28, "over 32768 rules";
}

// Commands and pinned memory
errors! {
    command_without_header: "command T_PLAIN: int" => 3, "need a header";
    second_header: "commands int\ncommands int" => 4, "one header";
    write_beside_commands: "commands int\nallow write" => 3, "past its rules";
    command_number_with_a_size: "commands int\ncommand T_VALUE: int" => 4, "bits 16 to 29";
    pointer_in_a_command: "commands int\ncommand T_PLAIN: int + struct t_transfer" => 4, "needs a rule";
    pinned_in_a_driver_vm: rules("t_lent", "address: in bytes[len] pinned") => 4, "`host_only`";
    nothing_to_keep: "ioctl T_PLAIN: in int after { keep as (1) }" => 3, "nothing to keep";
    attribute_that_leaves_its_class: "attribute net[name]/../x" => 3, "bad path";
}
