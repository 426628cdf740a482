# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Video nodes: drivers/media/v4l2-core/v4l2-ioctl.c and videobuf2.
spec v4l2
shim v4l2
include <linux/usb/video.h>
include <linux/uvcvideo.h>
include <linux/videodev2.h>
include <time.h>
include "recent.h"

match subsystem video4linux name video[0-9]*
match subsystem video4linux name vbi[0-9]*
match subsystem video4linux name radio[0-9]*
match subsystem video4linux name swradio[0-9]*
match subsystem video4linux name v4l-touch[0-9]*
allow read, write, mmap
data bytes
mmap: copy at VIDIOC_QBUF, VIDIOC_PREPARE_BUF, VIDIOC_DQBUF, VIDIOC_STREAMON, VIDIOC_STREAMOFF

attribute name, index, dev
# Of these media nodes, the daemon takes the one whose graph has this node, and the graph's others.
related device/media*

queries VIDIOC_QUERYCAP, VIDIOC_QUERY*CTRL, VIDIOC_QUERYMENU, VIDIOC_ENUM*
# Not VIDIOC_G_ENC_INDEX, which consumes entries that a recording program may be waiting for.
queries VIDIOC_G_[!E]*, VIDIOC_G_EDID, VIDIOC_G_EXT_CTRLS
queries VIDIOC_TRY_*, VIDIOC_CROPCAP, VIDIOC_DV_TIMINGS_CAP, VIDIOC_*EVENT

# The device
ioctl VIDIOC_QUERYCAP: out struct v4l2_capability
ioctl VIDIOC_G_PRIORITY: out __u32
ioctl VIDIOC_S_PRIORITY: in __u32
ioctl VIDIOC_LOG_STATUS: none
ioctl VIDIOC_DBG_G_CHIP_INFO: inout struct v4l2_dbg_chip_info
ioctl VIDIOC_DBG_G_REGISTER, VIDIOC_DBG_S_REGISTER:
    refuse ENOTTY "raw register access would use the daemon's privilege"

# Formats
ioctl VIDIOC_ENUM_FMT: inout struct v4l2_fmtdesc
ioctl VIDIOC_ENUM_FRAMESIZES: inout struct v4l2_frmsizeenum
ioctl VIDIOC_ENUM_FRAMEINTERVALS: inout struct v4l2_frmivalenum
ioctl VIDIOC_G_FMT, VIDIOC_S_FMT, VIDIOC_TRY_FMT: inout struct v4l2_format {
    if type in (V4L2_BUF_TYPE_VIDEO_OVERLAY, V4L2_BUF_TYPE_VIDEO_OUTPUT_OVERLAY) {
        # v4l_s_fmt() sets both pointers to NULL. An older kernel that follows them gets a fault.
        fmt.win.clips: in bytes[0]
        fmt.win.bitmap: in bytes[0]
    } else {
        fmt.win: opaque
    }
} after {
    if type in (V4L2_BUF_TYPE_VIDEO_OVERLAY, V4L2_BUF_TYPE_VIDEO_OUTPUT_OVERLAY) {
        fmt.win.clips: clear
        fmt.win.bitmap: clear
    }
}
ioctl VIDIOC_G_PARM, VIDIOC_S_PARM: inout struct v4l2_streamparm
ioctl VIDIOC_CROPCAP: inout struct v4l2_cropcap
ioctl VIDIOC_G_CROP: inout struct v4l2_crop
ioctl VIDIOC_S_CROP: in struct v4l2_crop
ioctl VIDIOC_G_SELECTION, VIDIOC_S_SELECTION: inout struct v4l2_selection
ioctl VIDIOC_G_SLICED_VBI_CAP: inout struct v4l2_sliced_vbi_cap

# Overlays. v4l_s_fbuf() ignores `base`, and older kernels that used it required a capability.
ioctl VIDIOC_G_FBUF: out struct v4l2_framebuffer { base: opaque }
ioctl VIDIOC_S_FBUF: in struct v4l2_framebuffer { base: opaque }
ioctl VIDIOC_OVERLAY: in int

# Buffers. A key is (type, index, plane). The plane number VIDEO_MAX_PLANES stands for the buffer's
# request descriptor.
rules classify {
    let multiplanar = type in (V4L2_BUF_TYPE_VIDEO_CAPTURE_MPLANE, V4L2_BUF_TYPE_VIDEO_OUTPUT_MPLANE)
    let output = type in (V4L2_BUF_TYPE_VIDEO_OUTPUT, V4L2_BUF_TYPE_VIDEO_OUTPUT_MPLANE,
        V4L2_BUF_TYPE_VBI_OUTPUT, V4L2_BUF_TYPE_SLICED_VBI_OUTPUT,
        V4L2_BUF_TYPE_SDR_OUTPUT, V4L2_BUF_TYPE_META_OUTPUT)
}

# The next two sets of rules apply both to a v4l2_plane and to a single-planar v4l2_buffer.
rules give_plane {
    if memory == V4L2_MEMORY_DMABUF {
        m.fd: fd in as (type, index, plane)
    } else if memory != V4L2_MEMORY_USERPTR {
        m: opaque
    } else if output {
        m.userptr: in bytes[length] kept as (type, index, plane)
    } else {
        m.userptr: out bytes[length] kept as (type, index, plane)
    }
}
rules describe_plane {
    if memory == V4L2_MEMORY_DMABUF {
        m.fd: recall (type, index, plane)
    } else if memory == V4L2_MEMORY_USERPTR {
        m.userptr: recall (type, index, plane)
        if dequeued && !output { sync bytesused of (type, index, plane) }
    }
}

# What __fill_v4l2_buffer() writes.
rules describe_buffer {
    use classify
    if multiplanar {
        let planes = length
        each m.planes {
            let plane = position()
            if plane < planes { use describe_plane }
        }
    } else {
        let plane = 0
        use describe_plane
    }
    if flags & V4L2_BUF_FLAG_REQUEST_FD { request_fd: recall (type, index, VIDEO_MAX_PLANES) }

    # Timestamps of other types come from the caller, and a buffer that was never filled has none.
    if flags & V4L2_BUF_FLAG_TIMESTAMP_MASK == V4L2_BUF_FLAG_TIMESTAMP_MONOTONIC &&
        (timestamp.tv_sec || timestamp.tv_usec) {
        timestamp: time CLOCK_MONOTONIC
    }
}

# The array of planes is as in check_array_args(). QUERYBUF and DQBUF read nothing else of `m`.
rules room_for_planes {
    if type in (V4L2_BUF_TYPE_VIDEO_CAPTURE_MPLANE, V4L2_BUF_TYPE_VIDEO_OUTPUT_MPLANE) && length {
        refuse EINVAL "too many planes" if length > VIDEO_MAX_PLANES
        m.planes: inout struct v4l2_plane[length]
    } else {
        m: opaque
    }
}
ioctl VIDIOC_QUERYBUF: inout struct v4l2_buffer { use room_for_planes } after {
    let dequeued = 0
    use describe_buffer
}
ioctl VIDIOC_DQBUF: inout struct v4l2_buffer { use room_for_planes } after {
    let dequeued = 1
    use describe_buffer
}

ioctl VIDIOC_QBUF, VIDIOC_PREPARE_BUF: inout struct v4l2_buffer {
    use classify
    if !multiplanar {
        let plane = 0
        use give_plane
    } else if length {
        refuse EINVAL "too many planes" if length > VIDEO_MAX_PLANES
        m.planes: inout struct v4l2_plane[length] {
            let plane = position()
            use give_plane
        }
    } else {
        m: opaque
    }
    if flags & V4L2_BUF_FLAG_REQUEST_FD { request_fd: fd in as (type, index, VIDEO_MAX_PLANES) }
} after {
    let dequeued = 0
    use describe_buffer
}

# vb2_core_reqbufs() frees all of a queue's buffers, whatever the new count.
ioctl VIDIOC_REQBUFS: inout struct v4l2_requestbuffers after { forget (type) }
ioctl VIDIOC_REMOVE_BUFS: inout struct v4l2_remove_buffers after {
    if count { forget (type, index .. index + count - 1) }
}
ioctl VIDIOC_CREATE_BUFS: inout struct v4l2_create_buffers {
    refuse EINVAL "an overlay has no buffers" if
        format.type in (V4L2_BUF_TYPE_VIDEO_OVERLAY, V4L2_BUF_TYPE_VIDEO_OUTPUT_OVERLAY)
    format.fmt.win: opaque
}
ioctl VIDIOC_EXPBUF: inout struct v4l2_exportbuffer { fd: fd out dmabuf }
ioctl VIDIOC_STREAMON, VIDIOC_STREAMOFF: in int

# Controls
ioctl VIDIOC_QUERYCTRL: inout struct v4l2_queryctrl
ioctl VIDIOC_QUERY_EXT_CTRL: inout struct v4l2_query_ext_ctrl
ioctl VIDIOC_QUERYMENU: inout struct v4l2_querymenu
ioctl VIDIOC_G_CTRL, VIDIOC_S_CTRL: inout struct v4l2_control
ioctl VIDIOC_G_EXT_CTRLS, VIDIOC_S_EXT_CTRLS, VIDIOC_TRY_EXT_CTRLS:
    inout struct v4l2_ext_controls always {
    refuse EINVAL "too many controls" if count > V4L2_CID_MAX_CTRLS
    if which == V4L2_CTRL_WHICH_REQUEST_VAL { request_fd: fd in }
    controls: inout struct v4l2_ext_control[count] always {
        # v4l2-ctrls-api.c copies at most `size` bytes. The API requires 0 for a plain value.
        if size {
            escape v4l2_payloads
            ptr: inout bytes[size] always
        } else {
            ptr: opaque
        }
    }
}

# A USB camera's vendor controls: drivers/media/usb/uvc/uvc_v4l2.c.
ioctl UVCIOC_CTRL_QUERY: inout struct uvc_xu_control_query {
    if query == UVC_SET_CUR { data: in bytes[size] } else { data: out bytes[size] }
}
ioctl UVCIOC_CTRL_MAP: inout struct uvc_xu_control_mapping {
    if v4l2_type == V4L2_CTRL_TYPE_MENU {
        # UVC_MAX_CONTROL_MENU_ENTRIES, which is private to the driver.
        refuse EINVAL "too many entries" if menu_count > 32
        menu_info: in struct uvc_menu_info[menu_count]
    } else {
        menu_info: opaque
    }
}

# Events
ioctl VIDIOC_SUBSCRIBE_EVENT, VIDIOC_UNSUBSCRIBE_EVENT: in struct v4l2_event_subscription
ioctl VIDIOC_DQEVENT: out struct v4l2_event after { timestamp: time CLOCK_MONOTONIC }

# Inputs and outputs
ioctl VIDIOC_ENUMINPUT: inout struct v4l2_input
ioctl VIDIOC_ENUMOUTPUT: inout struct v4l2_output
ioctl VIDIOC_G_INPUT, VIDIOC_G_OUTPUT: out int
ioctl VIDIOC_S_INPUT, VIDIOC_S_OUTPUT: inout int
ioctl VIDIOC_ENUMAUDIO: inout struct v4l2_audio
ioctl VIDIOC_G_AUDIO: out struct v4l2_audio
ioctl VIDIOC_S_AUDIO: in struct v4l2_audio
ioctl VIDIOC_ENUMAUDOUT: inout struct v4l2_audioout
ioctl VIDIOC_G_AUDOUT: out struct v4l2_audioout
ioctl VIDIOC_S_AUDOUT: in struct v4l2_audioout

# Standards and timings
ioctl VIDIOC_ENUMSTD: inout struct v4l2_standard
ioctl VIDIOC_G_STD, VIDIOC_QUERYSTD: out v4l2_std_id
ioctl VIDIOC_S_STD: in v4l2_std_id
ioctl VIDIOC_G_DV_TIMINGS, VIDIOC_S_DV_TIMINGS: inout struct v4l2_dv_timings
ioctl VIDIOC_QUERY_DV_TIMINGS: inout struct v4l2_dv_timings always
ioctl VIDIOC_ENUM_DV_TIMINGS: inout struct v4l2_enum_dv_timings
ioctl VIDIOC_DV_TIMINGS_CAP: inout struct v4l2_dv_timings_cap
ioctl VIDIOC_G_EDID, VIDIOC_S_EDID: inout struct v4l2_edid always {
    # The header names neither 256 nor 128. Both are from check_array_args().
    refuse EINVAL "too many blocks" if blocks > 256
    edid: inout bytes[blocks * 128] always
}

# Tuners and modulators
ioctl VIDIOC_G_TUNER: inout struct v4l2_tuner
ioctl VIDIOC_S_TUNER: in struct v4l2_tuner
ioctl VIDIOC_G_MODULATOR: inout struct v4l2_modulator
ioctl VIDIOC_S_MODULATOR: in struct v4l2_modulator
ioctl VIDIOC_G_FREQUENCY: inout struct v4l2_frequency
ioctl VIDIOC_S_FREQUENCY: in struct v4l2_frequency
ioctl VIDIOC_ENUM_FREQ_BANDS: inout struct v4l2_frequency_band
ioctl VIDIOC_S_HW_FREQ_SEEK: in struct v4l2_hw_freq_seek

# Codecs
ioctl VIDIOC_G_JPEGCOMP: out struct v4l2_jpegcompression
ioctl VIDIOC_S_JPEGCOMP: in struct v4l2_jpegcompression
ioctl VIDIOC_G_ENC_INDEX: out struct v4l2_enc_idx
ioctl VIDIOC_ENCODER_CMD, VIDIOC_TRY_ENCODER_CMD: inout struct v4l2_encoder_cmd
ioctl VIDIOC_DECODER_CMD, VIDIOC_TRY_DECODER_CMD: inout struct v4l2_decoder_cmd

# videobuf2 gives the queue to the file that has buffers. `read` allocates buffers of its own, and
# keeps them until the file is closed.
state idle reusable
state buffers
state reading
on VIDIOC_REQBUFS, VIDIOC_CREATE_BUFS: enter buffers if count
on VIDIOC_REQBUFS in buffers: enter idle if !count
on read, write, VIDIOC_OVERLAY in idle: enter reading

# The calls that udev and device listings make. The other enumerations depend on the chosen input.
on open, VIDIOC_QUERYCAP, VIDIOC_ENUMINPUT, VIDIOC_ENUMOUTPUT: free
on VIDIOC_DQEVENT: waits
# A file that stayed open would get events about the other guests' controls.
on departure: close

# The order matters for restoring: each of these settings can reset those below it.
on VIDIOC_S_INPUT: save VIDIOC_G_INPUT for VIDIOC_S_INPUT
on VIDIOC_S_OUTPUT: save VIDIOC_G_OUTPUT for VIDIOC_S_OUTPUT
on VIDIOC_S_AUDIO: save VIDIOC_G_AUDIO for VIDIOC_S_AUDIO
on VIDIOC_S_STD: save VIDIOC_G_STD for VIDIOC_S_STD
on VIDIOC_S_DV_TIMINGS: save VIDIOC_G_DV_TIMINGS for VIDIOC_S_DV_TIMINGS
on VIDIOC_S_FREQUENCY: save VIDIOC_G_FREQUENCY for VIDIOC_S_FREQUENCY by tuner
on VIDIOC_S_FMT: save VIDIOC_G_FMT for VIDIOC_S_FMT by type
on VIDIOC_S_CROP: save VIDIOC_G_CROP for VIDIOC_S_CROP by type
on VIDIOC_S_SELECTION: save VIDIOC_G_SELECTION for VIDIOC_S_SELECTION by type, target
on VIDIOC_S_PARM: save VIDIOC_G_PARM for VIDIOC_S_PARM by type
on VIDIOC_S_JPEGCOMP: save VIDIOC_G_JPEGCOMP for VIDIOC_S_JPEGCOMP
# uvc_ctrl_is_accessible() refuses a control that an automatic mode has made inactive.
on VIDIOC_S_CTRL: optional save VIDIOC_G_CTRL for VIDIOC_S_CTRL by id
on VIDIOC_S_EXT_CTRLS: optional save VIDIOC_G_EXT_CTRLS for VIDIOC_S_EXT_CTRLS by controls.id

on VIDIOC_S_PRIORITY: replay
on VIDIOC_SUBSCRIBE_EVENT: replay by type, id
on VIDIOC_UNSUBSCRIBE_EVENT: forget VIDIOC_SUBSCRIBE_EVENT by type, id
on VIDIOC_UNSUBSCRIBE_EVENT: forget VIDIOC_SUBSCRIBE_EVENT if !type
