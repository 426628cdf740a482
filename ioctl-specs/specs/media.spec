# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Media controller nodes: drivers/media/mc/mc-device.c.
spec media
shim media
include <linux/media.h>

match subsystem media name media[0-9]*
attribute model

queries MEDIA_IOC_DEVICE_INFO, MEDIA_IOC_ENUM_*, MEDIA_IOC_G_TOPOLOGY

ioctl MEDIA_IOC_DEVICE_INFO: inout struct media_device_info
ioctl MEDIA_IOC_SETUP_LINK: inout struct media_link_desc
ioctl MEDIA_IOC_REQUEST_ALLOC: inout int { self: fd out media_request }

# MEDIA_IOC_ENUM_LINKS does not say how long its arrays are: the caller knows that from an earlier
# MEDIA_IOC_ENUM_ENTITIES. A generous bound would grant the driver the memory after the arrays.
variable entity_id
variable nr_pads
variable nr_links
ioctl MEDIA_IOC_ENUM_ENTITIES: inout struct media_entity_desc after {
    set nr_pads = pads
    set nr_links = links
    remember entity_id = id
    dev: device
}
ioctl MEDIA_IOC_ENUM_LINKS: inout struct media_links_enum {
    if !null(pads) || !null(links) { look_up entity_id = entity with MEDIA_IOC_ENUM_ENTITIES }
    pads: out struct media_pad_desc[nr_pads]
    links: out struct media_link_desc[nr_links]
}

# If an array is NULL, its count may hold any value.
ioctl MEDIA_IOC_G_TOPOLOGY: inout struct media_v2_topology {
    if !null(ptr_entities) { ptr_entities: inout struct media_v2_entity[num_entities] }
    if !null(ptr_interfaces) { ptr_interfaces: inout struct media_v2_interface[num_interfaces] }
    if !null(ptr_pads) { ptr_pads: inout struct media_v2_pad[num_pads] }
    if !null(ptr_links) { ptr_links: inout struct media_v2_link[num_links] }
} after {
    each ptr_interfaces {
        if position() < num_interfaces { devnode: device }
    }
}
