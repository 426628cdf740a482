/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Differences between kernels. Kbuild includes this header in every source file, and those are
 * written for Linux 6.12.
 *
 * Distributions backport features, so the headers in compat/ test DEVFILE_HAS_*, which
 * compat/features.sh finds out at build time. A replacement that takes a name of the kernel's is a
 * macro, defined after the kernel's header has been included, so that the two cannot clash.
 */
#ifndef _DEVFILE_COMPAT_H
#define _DEVFILE_COMPAT_H

#include "arch.h"

#include <compat/features.h>

/* Gives its further arguments if the kernel has the feature, as in IF_HAS(CONST_CLASS, const). */
#define IF_HAS(feature, ...)		__PASTE(DEVFILE_IF_, DEVFILE_HAS_##feature)(__VA_ARGS__)
#define DEVFILE_IF_0(...)
#define DEVFILE_IF_1(...)		__VA_ARGS__

#include <compat/core.h>
#include <compat/guard.h>
#include <compat/mm.h>
#include <compat/fs.h>
#include <compat/device.h>
#include <compat/block.h>

#endif /* _DEVFILE_COMPAT_H */
