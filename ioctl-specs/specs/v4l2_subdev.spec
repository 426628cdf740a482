# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# The sensors, lenses and processing blocks of a camera: drivers/media/v4l2-core/v4l2-subdev.c.
spec v4l2_subdev
shim v4l2_subdev
include <linux/v4l2-subdev.h>
include <linux/videodev2.h>
include <time.h>
include "recent.h"

match subsystem video4linux name v4l-subdev[0-9]*
attribute name, index, dev

queries VIDIOC_SUBDEV_QUERYCAP, VIDIOC_SUBDEV_G_*, VIDIOC_SUBDEV_ENUM*, VIDIOC_SUBDEV_*_CAP
queries VIDIOC_QUERY*CTRL, VIDIOC_QUERYMENU, VIDIOC_G_CTRL, VIDIOC_G_EXT_CTRLS
queries VIDIOC_TRY_EXT_CTRLS, VIDIOC_*EVENT

# The device
ioctl VIDIOC_SUBDEV_QUERYCAP: out struct v4l2_subdev_capability
optional ioctl VIDIOC_SUBDEV_G_CLIENT_CAP: out struct v4l2_subdev_client_capability
optional ioctl VIDIOC_SUBDEV_S_CLIENT_CAP: inout struct v4l2_subdev_client_capability
ioctl VIDIOC_LOG_STATUS: none
ioctl VIDIOC_DBG_G_CHIP_INFO: inout struct v4l2_dbg_chip_info
ioctl VIDIOC_DBG_G_REGISTER, VIDIOC_DBG_S_REGISTER:
    refuse ENOTTY "raw register access would use the daemon's privilege"

# Pads
ioctl VIDIOC_SUBDEV_ENUM_MBUS_CODE: inout struct v4l2_subdev_mbus_code_enum
ioctl VIDIOC_SUBDEV_ENUM_FRAME_SIZE: inout struct v4l2_subdev_frame_size_enum
ioctl VIDIOC_SUBDEV_ENUM_FRAME_INTERVAL: inout struct v4l2_subdev_frame_interval_enum
ioctl VIDIOC_SUBDEV_G_FMT, VIDIOC_SUBDEV_S_FMT: inout struct v4l2_subdev_format
ioctl VIDIOC_SUBDEV_G_FRAME_INTERVAL, VIDIOC_SUBDEV_S_FRAME_INTERVAL:
    inout struct v4l2_subdev_frame_interval
ioctl VIDIOC_SUBDEV_G_CROP, VIDIOC_SUBDEV_S_CROP: inout struct v4l2_subdev_crop
ioctl VIDIOC_SUBDEV_G_SELECTION, VIDIOC_SUBDEV_S_SELECTION: inout struct v4l2_subdev_selection
optional ioctl VIDIOC_SUBDEV_G_ROUTING, VIDIOC_SUBDEV_S_ROUTING:
    inout struct v4l2_subdev_routing always {
    # The limit is that of check_array_args().
    refuse E2BIG "too many routes" if len_routes > 256
    routes: inout struct v4l2_subdev_route[len_routes] always
}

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

# Events
ioctl VIDIOC_SUBSCRIBE_EVENT, VIDIOC_UNSUBSCRIBE_EVENT: in struct v4l2_event_subscription
ioctl VIDIOC_DQEVENT: out struct v4l2_event after { timestamp: time CLOCK_MONOTONIC }

# Standards and timings
ioctl VIDIOC_SUBDEV_ENUMSTD: inout struct v4l2_standard
ioctl VIDIOC_SUBDEV_G_STD, VIDIOC_SUBDEV_QUERYSTD: out v4l2_std_id
ioctl VIDIOC_SUBDEV_S_STD: in v4l2_std_id
ioctl VIDIOC_SUBDEV_G_DV_TIMINGS, VIDIOC_SUBDEV_S_DV_TIMINGS: inout struct v4l2_dv_timings
ioctl VIDIOC_SUBDEV_QUERY_DV_TIMINGS: inout struct v4l2_dv_timings always
ioctl VIDIOC_SUBDEV_ENUM_DV_TIMINGS: inout struct v4l2_enum_dv_timings
ioctl VIDIOC_SUBDEV_DV_TIMINGS_CAP: inout struct v4l2_dv_timings_cap
ioctl VIDIOC_SUBDEV_G_EDID, VIDIOC_SUBDEV_S_EDID: inout struct v4l2_edid always {
    # The header names neither 256 nor 128. Both are from check_array_args().
    refuse EINVAL "too many blocks" if blocks > 256
    edid: inout bytes[blocks * 128] always
}

ioctl VIDIOC_QUERYCAP, VIDIOC_G_PRIORITY, VIDIOC_S_PRIORITY, VIDIOC_ENUM_FMT,
    VIDIOC_ENUM_FRAMESIZES, VIDIOC_ENUM_FRAMEINTERVALS, VIDIOC_G_FMT, VIDIOC_S_FMT, VIDIOC_TRY_FMT,
    VIDIOC_G_PARM, VIDIOC_S_PARM, VIDIOC_CROPCAP, VIDIOC_G_CROP, VIDIOC_S_CROP, VIDIOC_G_SELECTION,
    VIDIOC_S_SELECTION, VIDIOC_G_SLICED_VBI_CAP, VIDIOC_G_FBUF, VIDIOC_S_FBUF, VIDIOC_OVERLAY,
    VIDIOC_QUERYBUF, VIDIOC_DQBUF, VIDIOC_QBUF, VIDIOC_PREPARE_BUF, VIDIOC_REQBUFS,
    VIDIOC_REMOVE_BUFS, VIDIOC_CREATE_BUFS, VIDIOC_EXPBUF, VIDIOC_STREAMON, VIDIOC_STREAMOFF,
    VIDIOC_ENUMINPUT, VIDIOC_ENUMOUTPUT, VIDIOC_G_INPUT, VIDIOC_G_OUTPUT, VIDIOC_S_INPUT,
    VIDIOC_S_OUTPUT, VIDIOC_ENUMAUDIO, VIDIOC_G_AUDIO, VIDIOC_S_AUDIO, VIDIOC_ENUMAUDOUT,
    VIDIOC_G_AUDOUT, VIDIOC_S_AUDOUT, VIDIOC_G_TUNER, VIDIOC_S_TUNER, VIDIOC_G_MODULATOR,
    VIDIOC_S_MODULATOR, VIDIOC_G_FREQUENCY, VIDIOC_S_FREQUENCY, VIDIOC_ENUM_FREQ_BANDS,
    VIDIOC_S_HW_FREQ_SEEK, VIDIOC_G_JPEGCOMP, VIDIOC_S_JPEGCOMP, VIDIOC_G_ENC_INDEX,
    VIDIOC_ENCODER_CMD, VIDIOC_TRY_ENCODER_CMD, VIDIOC_DECODER_CMD, VIDIOC_TRY_DECODER_CMD:
    refuse ENOTTY "only video nodes have it"
