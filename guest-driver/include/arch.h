/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Refuses a kernel whose ABI the specs and the protocol do not describe. Arguments, ioctl numbers
 * and results cross unconverted, so such a guest would get wrong data and no error.
 */
#ifndef _DEVFILE_ARCH_H
#define _DEVFILE_ARCH_H

#include <asm/errno.h>
#include <asm/ioctl.h>

#if defined(CONFIG_CPU_BIG_ENDIAN)
#error "virtio-devfile needs a little-endian kernel: it does not swap the bytes of arguments"
#elif !defined(CONFIG_64BIT)
#error "virtio-devfile needs a 64-bit kernel: its specs have 64-bit pointers and longs"
#elif _IOC_SIZEBITS != 14 || _IOC_NONE != 0 || _IOC_WRITE != 1
#error "virtio-devfile needs the generic encoding of ioctl numbers, which this architecture lacks"
#elif EAGAIN != 11 || EOPNOTSUPP != 95
#error "virtio-devfile needs the generic errno values, which this architecture lacks"
#elif !defined(CONFIG_X86_64) && !defined(CONFIG_ARM64)
#error "virtio-devfile needs x86-64 or arm64: its specs have only their layouts of structs"
#elif defined(CONFIG_ARM64) && !defined(CONFIG_ARM64_4K_PAGES)
#error "virtio-devfile needs a kernel with 4 KiB pages: it maps and pins memory in those"
#endif

/* Specs have the 32-bit layouts of i386 alone. Those of x32 and of 32-bit Arm are different. */
#ifdef CONFIG_X86_64
#define devfile_caller_is_i386()	in_ia32_syscall()
#else
#define devfile_caller_is_i386()	false
#endif

#endif /* _DEVFILE_ARCH_H */
