# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# One queue of a macvtap or a tap: drivers/net/tap.c and tun.c. Each read and write is a frame
# behind a struct virtio_net_hdr.
spec tap
shim net
include <linux/if_tun.h>

match subsystem macvtap
match subsystem net
# A macvtap has the first two attributes, and a tap the last two.
attribute device/address, device/mtu, address, mtu

allow read, write
data bytes

ioctl TUNSETOFFLOAD: value
ioctl TUNSETVNETHDRSZ: in int

ioctl TUNSETIFF, TUNSETQUEUE: refuse EPERM "the host chooses the interface"
ioctl TUNSETPERSIST, TUNSETOWNER, TUNSETGROUP, TUNSETLINK, TUNSETIFINDEX, TUNSETCARRIER:
    refuse EPERM "would change the interface for the daemon's machine"
optional ioctl TUNSETNOCSUM, TUNSETDEBUG, TUNGETFEATURES, TUNSETTXFILTER, TUNGETIFF, TUNGETSNDBUF,
    TUNSETSNDBUF, TUNATTACHFILTER, TUNDETACHFILTER, TUNGETVNETHDRSZ, TUNGETFILTER, TUNSETVNETLE,
    TUNGETVNETLE, TUNSETVNETBE, TUNGETVNETBE, TUNSETSTEERINGEBPF, TUNSETFILTEREBPF, TUNGETDEVNETNS:
    refuse EINVAL "the shim has no use for it"

sharing exclusive
state idle reusable
on departure: never
on read: waits
on TUNSETOFFLOAD, TUNSETVNETHDRSZ: replay
on TUNSETOFFLOAD, TUNSETVNETHDRSZ: repeatable
