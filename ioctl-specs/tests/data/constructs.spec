# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Uses every construct of the language.
spec constructs
shim test-shim
include "constructs.h"

match subsystem misc name t[0-9]*
match major 240..241 minor 1,4..6
allow read, mmap, same_thread
mmap: refuse ENXIO "control pages" if offset >= 0x80000000
mmap: cache uncached if offset == 0x1000
mmap: cache write_combining if offset >= 0x1000
attribute name, device/id/vendor
related device/t*

variable clock
variable frame_size
variable port
data struct t_record after { if stamped { ns: time clock } }

rules message {
    if flags & T_READ {
        data: out bytes[len]
    } else {
        data: in bytes[len]
    }
}

ioctl T_PLAIN: out struct t_aligned
ioctl T_NOTHING: none
ioctl T_VALUE: value { refuse ERANGE "too large" if arg >= T_MAX }
ioctl T_WRONG: out struct t_aligned misdeclared no_compat
ioctl T_NAME(len): out __u16[len / sizeof(__u16)] up_to_result
ioctl T_AXIS(0..T_MAX): out __u32
ioctl T_FORBIDDEN: refuse EPERM "acts on the daemon"
optional ioctl T_FUTURE: in struct t_future { refuse EIO "absent" if T_FUTURE_FLAG }

ioctl T_TRANSFER: in struct t_transfer {
    messages: in struct t_message[count] { use message }
}
ioctl T_FILL: inout struct t_fill always { ids: inout __u32[count] }
ioctl T_SUM: in struct t_sum {
    counts: in __u32[count]
    values: in __u64[sum(counts)]
}
ioctl T_GATHER: in struct t_gather {
    messages: in struct t_message[count] { use message }
    reply: out bytes[sum(messages, len + 1)]
}
ioctl T_TAGGED: in struct t_tagged {
    if kind == T_TEXT {
        text: in char[len]
    } else if kind == T_WORDS && !null(words) {
        words: in __u32[len]
    } else if kind in (T_NONE, T_NUMBER) {
        refuse EDOM "reserved" if number == T_WIDE
        number: opaque
    } else {
        refuse ENOSYS "unknown kind"
    }
}
ioctl T_GRID: in struct t_grid {
    each cells { data: in bytes[len * unit] }
    names[1][0]: in char
    names: opaque
}
ioctl T_VERSIONED: inout struct t_versioned any_size { data: in bytes[len] }
ioctl T_COOKIE: in struct t_cookie {
    refuse EBUSY "taken" if .VALUE != 0
    user_data: opaque
}
ioctl T_CALCULATE: in struct t_operands {
    refuse EDOM "out of range" if small < T_LOW || small > 100
    if op == 0 {
        data: out bytes[a + b * 2]
    } else if op == 1 {
        data: out bytes[a - b]
    } else if op == 2 {
        data: out bytes[a / b]
    } else if op == 3 {
        data: out bytes[a << b]
    } else if op == 4 {
        data: out bytes[a >> b]
    } else if op == 5 {
        data: out bytes[a | b & 0xc]
    } else if op == 6 {
        data: out bytes[min(a, b) + 10 * max(a, b)]
    } else if op == 7 {
        data: out bytes[(a <= b) + 2 * (small == -1) + 4 * (b && a / b)]
    } else {
        data: out bytes[small]
    }
}

ioctl T_SHARE: inout struct t_share {
    refuse EBADF "needs a file" if negative(in) && slot
    in: fd in as (slot)
    out: fd out stream
}
ioctl T_MANY(len): in int[len / 4] { self: fd in }
ioctl T_LEND: in struct t_lend {
    parts: in struct t_lent[count] { address: out bytes[len] kept as (group, position()) }
}
ioctl T_RETURN: inout struct t_lend { parts: out struct t_lent[count] } after {
    let filled = count
    each parts {
        if position() < filled {
            address: recall (group, position())
            sync used of (group, position())
        }
    }
}
ioctl T_RELEASE: in struct t_release after {
    if last { forget (group, first .. last) } else { forget (group) }
}
ioctl T_STAMPS: out struct t_stamps { secret: opaque } after {
    coarse: time 0
    fine: time 1
    ns: time 7
    secret: clear
}
ioctl T_CLOCK: value after { set clock = arg }
ioctl T_CARD: inout struct t_card { card: number } after {
    card: number
    seconds: seconds 1
}
ioctl T_FRAME_SIZE: value after { set frame_size = arg }
ioctl T_FRAMES: in struct t_fill { ids: in bytes[count * frame_size] }
ioctl T_PORT: inout struct t_port after {
    set frame_size = count
    remember port = id
    node: device
}
ioctl T_PORT_IDS: in struct t_fill {
    look_up port = count with T_PORT
    ids: out __u32[frame_size]
}
ioctl T_CHECKED: value { escape drm_properties }
ioctl T_ITEMS: inout struct t_flexible { items: inout __u32[count] }
ioctl T_JOIN: value { arg: fd in }

ioctl T_MESSAGES(len): in struct t_message[len / sizeof(struct t_message)] { use message }
ioctl T_TAILED: inout struct t_tailed { items: inout bytes[count] }
ioctl T_KIND_OF: inout struct t_kind_of
ioctl T_VALUES: inout struct t_values
compat variable last_scale
compat T_VALUES {
    if ask(T_KIND_OF, id, kind) == T_NUMBER { u.longs: active }
    if !scale { scale = last_scale }
} after {
    set last_scale = scale
    scale = scale % 8
}
compat T_NAME { len = min(len, 16) }

host_only "pinning"
commands __u32
command T_REGISTER: __u32 + struct t_lent { address: inout bytes[len] pinned } after { keep as (used) }
