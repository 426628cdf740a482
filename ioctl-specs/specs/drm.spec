# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Card and render nodes, and leases: the table in drivers/gpu/drm/drm_ioctl.c.
#
# drm_ioctl() takes a struct's size from the number, and copies it back even if the call fails.
spec drm
shim drm
include "drm_uapi.h"
include <time.h>

match subsystem drm name card[0-9]*
match subsystem drm name renderD[0-9]*
allow read, mmap
# Most display engines do not snoop the CPU's cache, so their drivers map buffers write-combining.
mmap: cache write_combining
# These put a buffer on the screen, or say that one on the screen has changed.
mmap: copy at DRM_IOCTL_MODE_SETCRTC, DRM_IOCTL_MODE_SETPLANE, DRM_IOCTL_MODE_PAGE_FLIP
mmap: copy at DRM_IOCTL_MODE_CURSOR*, DRM_IOCTL_MODE_ATOMIC, DRM_IOCTL_MODE_OBJ_SETPROPERTY
mmap: copy at DRM_IOCTL_MODE_DIRTYFB
sharing concurrent for name renderD[0-9]*

# A card brings its render node along. A render node does not bring its card, because that would
# hand over the display.
related device/drm/renderD*

queries DRM_IOCTL_VERSION, DRM_IOCTL_GET_UNIQUE, DRM_IOCTL_GET_CAP

data union drm_core_event after {
    if base.type in (DRM_EVENT_VBLANK, DRM_EVENT_FLIP_COMPLETE) {
        vblank.tv_sec: seconds CLOCK_MONOTONIC
    } else if base.type == DRM_EVENT_CRTC_SEQUENCE {
        crtc.time_ns: time CLOCK_MONOTONIC
    }
}

# The device and this open file
ioctl DRM_IOCTL_VERSION: inout struct drm_version any_size always {
    name: inout bytes[name_len]
    date: inout bytes[date_len]
    desc: inout bytes[desc_len]
}
ioctl DRM_IOCTL_GET_UNIQUE: inout struct drm_unique any_size always {
    unique: inout bytes[unique_len]
}
ioctl DRM_IOCTL_SET_VERSION: inout struct drm_set_version any_size always
ioctl DRM_IOCTL_GET_CAP: inout struct drm_get_cap any_size always
ioctl DRM_IOCTL_SET_CLIENT_CAP: in struct drm_set_client_cap any_size
ioctl DRM_IOCTL_GET_STATS: out struct drm_stats any_size
ioctl DRM_IOCTL_FINISH: in struct drm_lock any_size

# Authentication
ioctl DRM_IOCTL_SET_MASTER, DRM_IOCTL_DROP_MASTER: none
ioctl DRM_IOCTL_GET_MAGIC: out struct drm_auth any_size
ioctl DRM_IOCTL_AUTH_MAGIC: in struct drm_auth any_size
ioctl DRM_IOCTL_GET_CLIENT: inout struct drm_client after { pid: clear }    # hides the daemon's pid

# Buffers
ioctl DRM_IOCTL_MODE_CREATE_DUMB: inout struct drm_mode_create_dumb any_size always
ioctl DRM_IOCTL_MODE_MAP_DUMB: inout struct drm_mode_map_dumb any_size always
ioctl DRM_IOCTL_MODE_DESTROY_DUMB: inout struct drm_mode_destroy_dumb any_size
ioctl DRM_IOCTL_GEM_CLOSE: in struct drm_gem_close any_size
ioctl DRM_IOCTL_GEM_FLINK: inout struct drm_gem_flink any_size
ioctl DRM_IOCTL_GEM_OPEN: inout struct drm_gem_open any_size
ioctl DRM_IOCTL_PRIME_HANDLE_TO_FD: inout struct drm_prime_handle any_size { fd: fd out dmabuf }
ioctl DRM_IOCTL_PRIME_FD_TO_HANDLE: inout struct drm_prime_handle any_size { fd: fd in }

# Sync objects
rules wait_without_deadline {
    refuse EOPNOTSUPP "a deadline is on the guest's clock: poll, or wait for ever" if
        timeout_nsec && !(timeout_nsec >> 62)
}
ioctl DRM_IOCTL_SYNCOBJ_CREATE: inout struct drm_syncobj_create any_size
ioctl DRM_IOCTL_SYNCOBJ_DESTROY: inout struct drm_syncobj_destroy any_size
ioctl DRM_IOCTL_SYNCOBJ_TRANSFER: inout struct drm_syncobj_transfer any_size
ioctl DRM_IOCTL_SYNCOBJ_HANDLE_TO_FD: inout struct drm_syncobj_handle any_size {
    if flags & DRM_SYNCOBJ_HANDLE_TO_FD_FLAGS_EXPORT_SYNC_FILE {
        fd: fd out sync_file
    } else {
        fd: fd out syncobj
    }
}
ioctl DRM_IOCTL_SYNCOBJ_FD_TO_HANDLE: inout struct drm_syncobj_handle any_size { fd: fd in }
ioctl DRM_IOCTL_SYNCOBJ_RESET, DRM_IOCTL_SYNCOBJ_SIGNAL: inout struct drm_syncobj_array any_size {
    handles: in __u32[count_handles]
}
ioctl DRM_IOCTL_SYNCOBJ_TIMELINE_SIGNAL: inout struct drm_syncobj_timeline_array any_size {
    handles: in __u32[count_handles]
    points: in __u64[count_handles]
}
ioctl DRM_IOCTL_SYNCOBJ_QUERY: inout struct drm_syncobj_timeline_array any_size {
    handles: in __u32[count_handles]
    points: out __u64[count_handles]
}
ioctl DRM_IOCTL_SYNCOBJ_WAIT: inout struct drm_syncobj_wait any_size {
    use wait_without_deadline
    handles: in __u32[count_handles]
}
ioctl DRM_IOCTL_SYNCOBJ_TIMELINE_WAIT: inout struct drm_syncobj_timeline_wait any_size {
    use wait_without_deadline
    handles: in __u32[count_handles]
    points: in __u64[count_handles]
}
optional ioctl DRM_IOCTL_SYNCOBJ_EVENTFD:
    refuse EINVAL "the driver cannot signal an eventfd of the guest's"

# The display's objects. Each array is filled as far as its count allows, or not at all.
ioctl DRM_IOCTL_MODE_GETRESOURCES: inout struct drm_mode_card_res any_size always {
    fb_id_ptr: inout __u32[count_fbs]
    crtc_id_ptr: inout __u32[count_crtcs]
    connector_id_ptr: inout __u32[count_connectors]
    encoder_id_ptr: inout __u32[count_encoders]
}
ioctl DRM_IOCTL_MODE_GETPLANERESOURCES: inout struct drm_mode_get_plane_res any_size always {
    plane_id_ptr: inout __u32[count_planes]
}
ioctl DRM_IOCTL_MODE_GETCONNECTOR: inout struct drm_mode_get_connector any_size always {
    encoders_ptr: inout __u32[count_encoders]
    modes_ptr: inout struct drm_mode_modeinfo[count_modes]
    props_ptr: inout __u32[count_props]
    prop_values_ptr: inout __u64[count_props]
}
ioctl DRM_IOCTL_MODE_GETPLANE: inout struct drm_mode_get_plane any_size always {
    format_type_ptr: inout __u32[count_format_types]
}
ioctl DRM_IOCTL_MODE_GETENCODER: inout struct drm_mode_get_encoder any_size
ioctl DRM_IOCTL_MODE_GETCRTC: inout struct drm_mode_crtc any_size { set_connectors_ptr: opaque }

# Framebuffers
ioctl DRM_IOCTL_MODE_ADDFB, DRM_IOCTL_MODE_GETFB: inout struct drm_mode_fb_cmd any_size
ioctl DRM_IOCTL_MODE_ADDFB2, DRM_IOCTL_MODE_GETFB2: inout struct drm_mode_fb_cmd2 any_size
ioctl DRM_IOCTL_MODE_RMFB: inout unsigned int any_size
optional ioctl DRM_IOCTL_MODE_CLOSEFB: inout struct drm_mode_closefb any_size
ioctl DRM_IOCTL_MODE_DIRTYFB: inout struct drm_mode_fb_dirty_cmd any_size {
    refuse EINVAL "too many clips" if num_clips > DRM_MODE_FB_DIRTY_MAX_CLIPS
    clips_ptr: in struct drm_clip_rect[num_clips]
}

# Legacy mode setting
ioctl DRM_IOCTL_MODE_SETCRTC: inout struct drm_mode_crtc any_size {
    set_connectors_ptr: in __u32[count_connectors]
}
ioctl DRM_IOCTL_MODE_SETPLANE: inout struct drm_mode_set_plane any_size
ioctl DRM_IOCTL_MODE_PAGE_FLIP: inout struct drm_mode_crtc_page_flip any_size { user_data: opaque }
ioctl DRM_IOCTL_MODE_CURSOR: inout struct drm_mode_cursor any_size
ioctl DRM_IOCTL_MODE_CURSOR2: inout struct drm_mode_cursor2 any_size
ioctl DRM_IOCTL_MODE_GETGAMMA: inout struct drm_mode_crtc_lut any_size {
    red: out __u16[gamma_size]
    green: out __u16[gamma_size]
    blue: out __u16[gamma_size]
}
ioctl DRM_IOCTL_MODE_SETGAMMA: inout struct drm_mode_crtc_lut any_size {
    red: in __u16[gamma_size]
    green: in __u16[gamma_size]
    blue: in __u16[gamma_size]
}
ioctl DRM_IOCTL_MODE_ATTACHMODE, DRM_IOCTL_MODE_DETACHMODE: inout struct drm_mode_mode_cmd any_size

# Properties. Some take an address or a descriptor as their value, and only a property's name tells
# which, hence the escape.
ioctl DRM_IOCTL_MODE_GETPROPERTY: inout struct drm_mode_get_property any_size always {
    values_ptr: inout __u64[count_values]
    enum_blob_ptr: inout struct drm_mode_property_enum[count_enum_blobs]
}
ioctl DRM_IOCTL_MODE_OBJ_GETPROPERTIES: inout struct drm_mode_obj_get_properties any_size always {
    props_ptr: inout __u32[count_props]
    prop_values_ptr: inout __u64[count_props]
}
ioctl DRM_IOCTL_MODE_SETPROPERTY: inout struct drm_mode_connector_set_property any_size {
    escape drm_properties
}
ioctl DRM_IOCTL_MODE_OBJ_SETPROPERTY: inout struct drm_mode_obj_set_property any_size {
    escape drm_properties
}
ioctl DRM_IOCTL_MODE_ATOMIC: inout struct drm_mode_atomic any_size {
    objs_ptr: in __u32[count_objs]
    count_props_ptr: in __u32[count_objs]
    props_ptr: in __u32[sum(count_props_ptr)]
    prop_values_ptr: in __u64[sum(count_props_ptr)]
    user_data: opaque
    escape drm_properties
}
ioctl DRM_IOCTL_MODE_GETPROPBLOB: inout struct drm_mode_get_blob any_size {
    data: inout bytes[length]
}
ioctl DRM_IOCTL_MODE_CREATEPROPBLOB: inout struct drm_mode_create_blob any_size {
    data: in bytes[length]
}
ioctl DRM_IOCTL_MODE_DESTROYPROPBLOB: inout struct drm_mode_destroy_blob any_size

# Vertical blanks. An interrupted wait returns with its sequence number made absolute for the retry,
# hence `always`.
ioctl DRM_IOCTL_WAIT_VBLANK: inout union drm_wait_vblank always after {
    if !(request.type & _DRM_VBLANK_EVENT) && (reply.tval_sec || reply.tval_usec) {
        reply.tval_sec: seconds CLOCK_MONOTONIC
    }
}
ioctl DRM_IOCTL_CRTC_GET_SEQUENCE: inout struct drm_crtc_get_sequence any_size after {
    if sequence_ns { sequence_ns: time CLOCK_MONOTONIC }
}
ioctl DRM_IOCTL_CRTC_QUEUE_SEQUENCE: inout struct drm_crtc_queue_sequence any_size {
    user_data: opaque
}

# Leases
ioctl DRM_IOCTL_MODE_CREATE_LEASE: inout struct drm_mode_create_lease any_size {
    object_ids: in __u32[object_count]
    fd: fd out drm
}
ioctl DRM_IOCTL_MODE_LIST_LESSEES: inout struct drm_mode_list_lessees any_size {
    lessees_ptr: inout __u32[count_lessees]
}
ioctl DRM_IOCTL_MODE_GET_LEASE: inout struct drm_mode_get_lease any_size {
    objects_ptr: inout __u32[count_objects]
}
ioctl DRM_IOCTL_MODE_REVOKE_LEASE: inout struct drm_mode_revoke_lease any_size

# EINVAL is what drm_ioctl() gives for a number that it lacks, and what programs test for.
ioctl DRM_PRIVATE(0, DRM_COMMAND_BASE..DRM_LAST_COMMAND, size),
    DRM_PRIVATE(1, DRM_COMMAND_BASE..DRM_LAST_COMMAND, size),
    DRM_PRIVATE(2, DRM_COMMAND_BASE..DRM_LAST_COMMAND, size),
    DRM_PRIVATE(3, DRM_COMMAND_BASE..DRM_LAST_COMMAND, size):
    refuse EINVAL "each driver gives these numbers its own meaning"
ioctl DRM_UNKNOWN(DRM_FIRST_UNKNOWN.._IOC_NRMASK, size):
    refuse EINVAL "newer than this spec, or than the headers that it was built with"

ioctl DRM_IOCTL_IRQ_BUSID, DRM_IOCTL_SET_UNIQUE, DRM_IOCTL_MODESET_CTL, DRM_IOCTL_CONTROL,
    DRM_IOCTL_BLOCK, DRM_IOCTL_UNBLOCK, DRM_IOCTL_LOCK, DRM_IOCTL_UNLOCK,
    DRM_IOCTL_GET_MAP, DRM_IOCTL_ADD_MAP, DRM_IOCTL_RM_MAP, DRM_IOCTL_SG_ALLOC, DRM_IOCTL_SG_FREE,
    DRM_IOCTL_ADD_BUFS, DRM_IOCTL_MARK_BUFS, DRM_IOCTL_INFO_BUFS, DRM_IOCTL_MAP_BUFS,
    DRM_IOCTL_FREE_BUFS, DRM_IOCTL_DMA, DRM_IOCTL_SET_SAREA_CTX, DRM_IOCTL_GET_SAREA_CTX,
    DRM_IOCTL_ADD_CTX, DRM_IOCTL_RM_CTX, DRM_IOCTL_MOD_CTX, DRM_IOCTL_GET_CTX,
    DRM_IOCTL_SWITCH_CTX, DRM_IOCTL_NEW_CTX, DRM_IOCTL_RES_CTX,
    DRM_IOCTL_ADD_DRAW, DRM_IOCTL_RM_DRAW, DRM_IOCTL_UPDATE_DRAW,
    DRM_IOCTL_AGP_ACQUIRE, DRM_IOCTL_AGP_RELEASE, DRM_IOCTL_AGP_ENABLE, DRM_IOCTL_AGP_INFO,
    DRM_IOCTL_AGP_ALLOC, DRM_IOCTL_AGP_FREE, DRM_IOCTL_AGP_BIND, DRM_IOCTL_AGP_UNBIND:
    refuse EINVAL "for user-space mode setting, which takes physical addresses and has left Linux"

# Flink names, framebuffer ids and magic numbers are valid in every open file of the device. When
# guests share the node, only the guest that created one may use it.
on DRM_IOCTL_GEM_FLINK, DRM_IOCTL_GEM_OPEN: own flink name while handle
on DRM_IOCTL_GEM_CLOSE, DRM_IOCTL_MODE_DESTROY_DUMB: disown flink handle
on DRM_IOCTL_GEM_OPEN: need flink name

# `escape drm_properties` checks the framebuffers that properties name.
on DRM_IOCTL_MODE_ADDFB*: own framebuffer fb_id while fb_id
on DRM_IOCTL_MODE_RMFB: disown framebuffer self
on DRM_IOCTL_MODE_CLOSEFB: disown framebuffer fb_id
on DRM_IOCTL_MODE_GETFB*, DRM_IOCTL_MODE_DIRTYFB, DRM_IOCTL_MODE_SETCRTC, DRM_IOCTL_MODE_SETPLANE,
    DRM_IOCTL_MODE_PAGE_FLIP: need framebuffer fb_id

on DRM_IOCTL_GET_MAGIC: own magic magic while magic
on DRM_IOCTL_AUTH_MAGIC: need magic magic

on read, DRM_IOCTL_WAIT_VBLANK, DRM_IOCTL_SYNCOBJ_*WAIT: waits
