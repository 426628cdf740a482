// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
// kept_memory.c as a 32-bit program with a 64-bit time_t, for which some structs differ again.
#define _FILE_OFFSET_BITS 64
#define _TIME_BITS 64

#include "kept_memory.c"
