/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/* expect() prints the outcome of a call, and ends the program if it is not the expected one. */
#include "test.h"

/* For a call that must fail, `expected` is the negative errno. */
static inline void expect(const char *label, long result, long expected)
{
	if (result == -1) {
		result = -errno;
		printf("%s: %s\n", label, strerrorname_np(errno));
	} else {
		printf("%s: %ld\n", label, result);
	}
	if (result != expected) {
		fprintf(stderr, "%s: got %ld, expected %ld\n", label, result, expected);
		exit(1);
	}
}
