# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Raw HID reports: drivers/hid/hidraw.c.
spec hidraw
shim hidraw
include <linux/hidraw.h>
include "recent.h"

match subsystem hidraw name hidraw[0-9]*
allow read, write
data bytes

attribute device/report_descriptor, device/uevent

# The daemon uses the device's event nodes to keep the guest's keystrokes from the host, and to see
# the hotkey chord.
related device/input/input*/event*

queries HIDIOCGRAW*, HIDIOCGRDESC*, HIDIOCREVOKE

# Identity
ioctl HIDIOCGRAWINFO: out struct hidraw_devinfo
ioctl HIDIOCGRAWNAME(len), HIDIOCGRAWPHYS(len), HIDIOCGRAWUNIQ(len): out bytes[len] up_to_result
ioctl HIDIOCGRDESCSIZE: out int

# The driver reads `size`, and fills at most that much.
ioctl HIDIOCGRDESC: inout struct hidraw_report_descriptor

# Reports. The first byte is the report's number.
ioctl HIDIOCGFEATURE(len), HIDIOCGINPUT(len), HIDIOCGOUTPUT(len): inout bytes[len] up_to_result
ioctl HIDIOCSFEATURE(len), HIDIOCSINPUT(len), HIDIOCSOUTPUT(len): in bytes[len] misdeclared

# This open file
ioctl HIDIOCREVOKE: value

# A request and its answer must stay with one guest, and a security key can be slow to answer.
state idle reusable
state talking reusable after 2000 ms
on read, write, HIDIOC?FEATURE, HIDIOC?INPUT, HIDIOC?OUTPUT: enter talking
on departure: close
on read: waits
on HIDIOCGRAW*, HIDIOCGRDESC*: free
on HIDIOCREVOKE: replay
