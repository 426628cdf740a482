# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Serial ports and pty slaves: drivers/tty/tty_io.c, tty_ioctl.c and serial/serial_core.c.
spec tty
shim tty
include <linux/serial.h>
include <linux/termios.h>

# This excludes tty, console, ptmx and tty1, which stand for terminals of the daemon's machine.
match subsystem tty name tty[A-Z]*
match subsystem tty name rfcomm[0-9]*
match major 136..143

allow read, write, stream, async_owner
data bytes

attribute device/port_number, device/uevent

# When an FTDI adapter or an 8250 UART passes on the bytes that it has received.
setting device/latency_timer, device/event_char, rx_trig_bytes

queries TCGET*, TIOCG*, TIOCMGET, TIOCMIWAIT, TIOCSERGETLSR, TIOCOUTQ, FIONREAD

# The guest's VFS answers FIONBIO, FIOASYNC, FIOCLEX, FIONCLEX and FIOQSIZE.

# Settings
ioctl TCGETS, TIOCGLCKTRMIOS: out struct termios
ioctl TCSETS, TCSETSW, TCSETSF: in struct termios
ioctl TCGETS2: out struct termios2
ioctl TCSETS2, TCSETSW2, TCSETSF2: in struct termios2
ioctl TCGETA: out struct termio
ioctl TCSETA, TCSETAW, TCSETAF: in struct termio
ioctl TIOCGWINSZ: out struct winsize
ioctl TIOCSWINSZ: in struct winsize
ioctl TIOCGSOFTCAR, TIOCGETD, TIOCGEXCL: out int
ioctl TIOCSSOFTCAR: in int
ioctl TIOCEXCL, TIOCNXCL: none

# Queues and breaks
ioctl FIONREAD, TIOCOUTQ: out int
ioctl TCFLSH, TCXONC, TCSBRK, TCSBRKP: value
ioctl TIOCSBRK, TIOCCBRK: none

# Modem lines
ioctl TIOCMGET: out int
ioctl TIOCMSET, TIOCMBIS, TIOCMBIC: in int
ioctl TIOCMIWAIT: value
ioctl TIOCGICOUNT: out struct serial_icounter_struct

# The UART
ioctl TIOCSERGETLSR: out unsigned int
ioctl TIOCGRS485: out struct serial_rs485
ioctl TIOCSRS485: inout struct serial_rs485
ioctl TIOCGISO7816: out struct serial_iso7816
ioctl TIOCSISO7816: inout struct serial_iso7816
ioctl TIOCGSERIAL: out struct serial_struct { iomem_base: opaque }

# uart_set_info() changes the port, address or IRQ only with a capability that the engine lacks.
ioctl TIOCSSERIAL: in struct serial_struct { iomem_base: opaque }

# The guest's shim gives the following calls to its own tty.
ioctl TIOCSTI: refuse EPERM "types into a terminal of the daemon's machine"
ioctl TIOCCONS: refuse EPERM "takes over the console of the daemon's machine"
ioctl TIOCSETD: refuse EPERM "attaches network and input drivers on the daemon's machine"
ioctl TIOCVHANGUP, TIOCSLCKTRMIOS, TIOCSERCONFIG:
    refuse EPERM "would use the daemon's privilege"
ioctl TIOCSCTTY: refuse EPERM "would give the daemon a controlling terminal"
ioctl TIOCGPGRP, TIOCSPGRP, TIOCGSID, TIOCNOTTY:
    refuse ENOTTY "the real port is nobody's controlling terminal"
ioctl TIOCGDEV: refuse ENOTTY "the device number means nothing in the guest"
ioctl TIOCGPTN, TIOCSPTLCK, TIOCGPTLCK, TIOCPKT, TIOCGPKT, TIOCSIG:
    refuse ENOTTY "for pty masters"
ioctl TIOCGPTPEER: refuse EIO "for pty masters"
ioctl TIOCLINUX: refuse ENOTTY "for virtual consoles"
ioctl TCGETX, TCSETX, TCSETXF, TCSETXW,
    TIOCSERGWILD, TIOCSERSWILD, TIOCSERGSTRUCT, TIOCSERGETMULTI, TIOCSERSETMULTI:
    refuse ENOTTY "no longer in Linux"

# A guest keeps the port until it has been quiet for long enough that no reply is on its way.
state quiet reusable
state talking reusable after 500 ms
on read, write, TIOCSBRK, TCSBRKP, TIOCMSET, TIOCMBI?: enter talking
on read, TIOCMIWAIT: waits

# The port stays open, as closing it would drop DTR. TCSBRK with 1 is tcdrain().
on departure: call TCSBRK 1
on departure: call TIOCCBRK
on departure: call TIOCNXCL
on arrival: call TCFLSH TCIFLUSH

on TIOCSSERIAL: save TIOCGSERIAL for TIOCSSERIAL
on TCSETS*, TCSETA*, TIOCSSOFTCAR: save TCGETS2 for TCSETS2
on TIOCSRS485: save TIOCGRS485 for TIOCSRS485
on TIOCSISO7816: save TIOCGISO7816 for TIOCSISO7816
on TIOCSWINSZ: save TIOCGWINSZ for TIOCSWINSZ
on TIOCMSET, TIOCMBI?: save TIOCMGET for TIOCMSET
on TIOCEXCL: replay
on TIOCNXCL: forget TIOCEXCL
