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
variable last_entity
variable last_pads
variable last_links
ioctl MEDIA_IOC_ENUM_ENTITIES: inout struct media_entity_desc after {
    set last_entity = id
    set last_pads = pads
    set last_links = links
}
ioctl MEDIA_IOC_ENUM_LINKS: inout struct media_links_enum {
    refuse ENOTTY "only the lengths for the last entity are known" if
        entity != last_entity && (!null(pads) || !null(links))
    pads: inout struct media_pad_desc[last_pads]
    links: inout struct media_link_desc[last_links]
}

# If an array is NULL, its count may hold any value.
ioctl MEDIA_IOC_G_TOPOLOGY: inout struct media_v2_topology {
    if !null(ptr_entities) { ptr_entities: inout struct media_v2_entity[num_entities] }
    if !null(ptr_interfaces) { ptr_interfaces: inout struct media_v2_interface[num_interfaces] }
    if !null(ptr_pads) { ptr_pads: inout struct media_v2_pad[num_pads] }
    if !null(ptr_links) { ptr_links: inout struct media_v2_link[num_links] }
}
