# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Playback and capture nodes: sound/core/pcm_native.c.
spec snd_pcm
shim sound
include <sound/asound.h>
include <time.h>

match subsystem sound name pcmC[0-9]*
allow read, write, mmap, same_thread
data bytes

attribute device/id, pcm_class, dev
# Capture nodes are not brought along. One is forwarded only if it is named, or with the whole card.
related subsystem/timer, device/controlC*, device/pcmC*p

# The status page holds times that cannot be translated in place. Callers fall back to SYNC_PTR.
mmap: refuse ENXIO "the status and control pages stay with the driver" if
    offset in (SNDRV_PCM_MMAP_OFFSET_STATUS_OLD, SNDRV_PCM_MMAP_OFFSET_CONTROL_OLD,
        SNDRV_PCM_MMAP_OFFSET_STATUS_NEW, SNDRV_PCM_MMAP_OFFSET_CONTROL_NEW)
# Nearly every ioctl moves or reports a position in the ring buffer, so all are sync points.
mmap: copy at SNDRV_PCM_IOCTL_*

variable sample_bits
variable channels
variable raw_clock
# The upper bounds that the caller gave the last HW_REFINE: channels * 256 + bits per sample. It
# becomes 1 once a driver has answered with larger values, which fails all later HW_REFINE and
# HW_PARAMS calls.
variable allowed

# The stream
ioctl SNDRV_PCM_IOCTL_PVERSION: out int
ioctl SNDRV_PCM_IOCTL_USER_PVERSION, SNDRV_PCM_IOCTL_TSTAMP: in int
ioctl SNDRV_PCM_IOCTL_TTSTAMP: in int after {
    set raw_clock = self == SNDRV_PCM_TSTAMP_TYPE_MONOTONIC_RAW
}
ioctl SNDRV_PCM_IOCTL_INFO: out struct snd_pcm_info after { card: number }
ioctl SNDRV_PCM_IOCTL_CHANNEL_INFO: inout struct snd_pcm_channel_info misdeclared

# Parameters. The intervals start with SAMPLE_BITS, FRAME_BITS and CHANNELS; masks[1] has the
# formats. These decide how much memory later calls grant, so the driver may not choose larger
# values than the caller allows.
rules widest_format {
    let low = masks[1].bits[0]
    let high = masks[1].bits[1]
    # The masks group the formats by their physical widths in pcm_misc.c.
    let narrow = max(4, max(8 * (low & 0x300003 || high & 0x1a000), 16 * (low & 0x3c || high & 0xa0000)))
    let wide = max(32 * (low & 0x1e0cffc0 || high & 0x140000), 64 * (low & 0x30000 != 0))
    let width = max(max(narrow, wide), 24 * (high & 0xfff != 0))
}
rules only_from_an_honest_driver {
    refuse EIO "the driver has widened parameters, which callers pass on unread" if allowed == 1
}
ioctl SNDRV_PCM_IOCTL_HW_REFINE: inout struct snd_pcm_hw_params {
    use only_from_an_honest_driver
    use widest_format
    set allowed = intervals[2].max * 256 + width
} after {
    use widest_format
    if intervals[2].max > allowed / 256 || width > allowed & 0xff { set allowed = 1 }
}
ioctl SNDRV_PCM_IOCTL_HW_PARAMS: inout struct snd_pcm_hw_params {
    use only_from_an_honest_driver
    use widest_format
    set sample_bits = min(intervals[0].max, width)
    set channels = intervals[2].max
} after {
    set sample_bits = min(sample_bits, intervals[0].min)
    set channels = min(channels, intervals[2].min)
}
ioctl SNDRV_PCM_IOCTL_HW_FREE: none
ioctl SNDRV_PCM_IOCTL_SW_PARAMS: inout struct snd_pcm_sw_params after {
    # Protocol version 2.0.12 added `tstamp_type`.
    if proto >= 0x2000c { set raw_clock = tstamp_type == SNDRV_PCM_TSTAMP_TYPE_MONOTONIC_RAW }
}

# State
ioctl SNDRV_PCM_IOCTL_PREPARE, SNDRV_PCM_IOCTL_RESET, SNDRV_PCM_IOCTL_START, SNDRV_PCM_IOCTL_DROP,
    SNDRV_PCM_IOCTL_DRAIN, SNDRV_PCM_IOCTL_RESUME, SNDRV_PCM_IOCTL_XRUN, SNDRV_PCM_IOCTL_UNLINK: none
ioctl SNDRV_PCM_IOCTL_PAUSE: value
ioctl SNDRV_PCM_IOCTL_LINK: value { arg: fd in }

# Position
ioctl SNDRV_PCM_IOCTL_HWSYNC: none
ioctl SNDRV_PCM_IOCTL_DELAY: out snd_pcm_sframes_t
ioctl SNDRV_PCM_IOCTL_REWIND, SNDRV_PCM_IOCTL_FORWARD: inout snd_pcm_uframes_t always misdeclared

# A stream's clock may have been chosen through another file (O_APPEND, as by dmix). So tell the
# wall clock from the others by the time itself: 2^30 s is the year 2004, or 34 years of uptime.
rules choose_clock {
    let clock = (seconds < 0x40000000) * max(CLOCK_MONOTONIC, raw_clock * CLOCK_MONOTONIC_RAW)
}
rules translate_status {
    let seconds = max(tstamp.tv_sec, trigger_tstamp.tv_sec)
    use choose_clock
    if trigger_tstamp.tv_sec || trigger_tstamp.tv_nsec { trigger_tstamp: time clock }
    if tstamp.tv_sec || tstamp.tv_nsec { tstamp: time clock }
    if driver_tstamp.tv_sec || driver_tstamp.tv_nsec { driver_tstamp: time clock }
}
ioctl SNDRV_PCM_IOCTL_STATUS: out struct snd_pcm_status after { use translate_status }
ioctl SNDRV_PCM_IOCTL_STATUS_EXT: inout struct snd_pcm_status after { use translate_status }
ioctl SNDRV_PCM_IOCTL_SYNC_PTR: inout struct snd_pcm_sync_ptr after {
    let seconds = s.status.tstamp.tv_sec
    use choose_clock
    if seconds || s.status.tstamp.tv_nsec { s.status.tstamp: time clock }
}

# Samples. A short read leaves the rest of the caller's buffer as it was, hence `inout`.
ioctl SNDRV_PCM_IOCTL_WRITEI_FRAMES: inout struct snd_xferi always misdeclared {
    buf: in bytes[frames * channels * sample_bits / 8]
}
ioctl SNDRV_PCM_IOCTL_READI_FRAMES: inout struct snd_xferi always misdeclared {
    buf: inout bytes[frames * channels * sample_bits / 8]
}
ioctl SNDRV_PCM_IOCTL_WRITEN_FRAMES: inout struct snd_xfern always misdeclared {
    bufs: in unsigned long[channels] { self: in bytes[frames * sample_bits / 8] }
}
ioctl SNDRV_PCM_IOCTL_READN_FRAMES: inout struct snd_xfern always misdeclared {
    bufs: in unsigned long[channels] { self: inout bytes[frames * sample_bits / 8] }
}

# Positions wrap at the largest product of the buffer's size and a power of 2 that suits the
# caller's long: see recalculate_boundary(). A 32-bit caller's boundary divides the driver's.
compat variable known_boundary
compat variable last_appl_ptr
compat SNDRV_PCM_IOCTL_HW_PARAMS after {
    let size = intervals[9].min    # SNDRV_PCM_HW_PARAM_BUFFER_SIZE
    let a = size << 16 * (size < 1 << 15)
    let b = a << 8 * (a < 1 << 23)
    let c = b << 4 * (b < 1 << 27)
    let d = c << 2 * (c < 1 << 29)
    let e = d << (d < 1 << 30)
    set known_boundary = e >> (e + size > 0x7fffffff)
    set last_appl_ptr = 0
}
# A file that joined a stream (O_APPEND) has not seen the size. 2^30 is right for a power of 2.
rules find_boundary { let wrap = known_boundary + (!known_boundary << 30) }

# A threshold at the boundary has a special meaning. The caller gets only the low half back.
compat SNDRV_PCM_IOCTL_SW_PARAMS {
    use find_boundary
    if stop_threshold >= wrap { stop_threshold = stop_threshold | 0x7fffffff00000000 }
    if silence_size >= wrap { silence_size = silence_size | 0x7fffffff00000000 }
} after {
    if !known_boundary { set known_boundary = boundary >> 32 }
    boundary = known_boundary
}
compat SNDRV_PCM_IOCTL_STATUS, SNDRV_PCM_IOCTL_STATUS_EXT after {
    use find_boundary
    appl_ptr = appl_ptr % wrap
    hw_ptr = hw_ptr % wrap
    avail = avail % wrap
}
compat SNDRV_PCM_IOCTL_SYNC_PTR {
    # Of the driver's positions that the caller's stands for, take the nearest to the last one.
    if known_boundary && !(flags & SNDRV_PCM_SYNC_PTR_APPL) {
        refuse EINVAL "beyond the boundary" if c.control.appl_ptr >= known_boundary
        let ahead = last_appl_ptr + known_boundary / 2
        let laps = (max(ahead, c.control.appl_ptr) - c.control.appl_ptr) / known_boundary
        c.control.appl_ptr = c.control.appl_ptr + laps * known_boundary
    }
} after {
    use find_boundary
    set last_appl_ptr = c.control.appl_ptr
    c.control.appl_ptr = c.control.appl_ptr % wrap
    s.status.hw_ptr = s.status.hw_ptr % wrap
}

# A stream that holds no samples can be closed, and set up again later.
state stopped reusable
state running
on read, write, SNDRV_PCM_IOCTL_*_FRAMES, SNDRV_PCM_IOCTL_START: enter running
on SNDRV_PCM_IOCTL_DROP, SNDRV_PCM_IOCTL_DRAIN, SNDRV_PCM_IOCTL_PREPARE, SNDRV_PCM_IOCTL_HW_FREE,
    SNDRV_PCM_IOCTL_HW_PARAMS: enter stopped
on SNDRV_PCM_IOCTL_LINK: refuse ENOSYS "a link would not outlast the close"
on departure: close

on SNDRV_PCM_IOCTL_USER_PVERSION, SNDRV_PCM_IOCTL_TTSTAMP: replay
on SNDRV_PCM_IOCTL_HW_PARAMS: replay
on SNDRV_PCM_IOCTL_SW_PARAMS: replay
on SNDRV_PCM_IOCTL_PREPARE: replay
on SNDRV_PCM_IOCTL_HW_FREE: forget SNDRV_PCM_IOCTL_HW_PARAMS
on SNDRV_PCM_IOCTL_HW_FREE, SNDRV_PCM_IOCTL_HW_PARAMS: forget SNDRV_PCM_IOCTL_SW_PARAMS
on SNDRV_PCM_IOCTL_HW_FREE, SNDRV_PCM_IOCTL_HW_PARAMS, SNDRV_PCM_IOCTL_DROP, SNDRV_PCM_IOCTL_DRAIN:
    forget SNDRV_PCM_IOCTL_PREPARE
