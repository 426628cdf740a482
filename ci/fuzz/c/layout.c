// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* Fails the build when a structure that src/guest_driver/ffi.rs mirrors has changed. */
#include <stddef.h>

#include "spec/spec.h"

#define REPEATED(type, size, last, offset)						\
	_Static_assert(sizeof(struct type) == (size) &&					\
		       offsetof(struct type, last) == (offset),				\
		       "struct " #type " has changed: update src/guest_driver/ffi.rs and this file")

REPEATED(devfile_spec, 88, nr_sync_points, 80);
REPEATED(devfile_buffer, 24, slot, 20);
REPEATED(devfile_reference, 56, key, 48);
REPEATED(devfile_action, 56, len, 48);
REPEATED(devfile_walk, 136, site, 134);
REPEATED(devfile_after, 48, variables, 16);
