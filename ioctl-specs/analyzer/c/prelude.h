/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/* Included before each source file, to replace the macros that are implemented in assembly. */

#include <linux/uaccess.h>
#if __has_include(<linux/nospec.h>)
#include <linux/nospec.h>
#endif

int __devfile_read(void *to, const volatile void *from, unsigned long len);
int __devfile_write(volatile void *to, const void *from, unsigned long len);

#undef get_user
#define get_user(x, ptr) ({						\
	__typeof__(((void)0, *(ptr))) __devfile_value;			\
	__devfile_read(&__devfile_value, (ptr), sizeof(*(ptr)));	\
	(x) = __devfile_value;						\
	0;								\
})

#undef put_user
#define put_user(x, ptr) ({						\
	__typeof__(*(ptr)) __devfile_value = (x);			\
	__devfile_write((ptr), &__devfile_value, sizeof(*(ptr)));	\
	0;								\
})

#undef __get_user
#define __get_user(x, ptr) get_user(x, ptr)
#undef __put_user
#define __put_user(x, ptr) put_user(x, ptr)
#undef unsafe_get_user
#define unsafe_get_user(x, ptr, fault) get_user(x, ptr)
#undef unsafe_put_user
#define unsafe_put_user(x, ptr, fault) put_user(x, ptr)
#undef unsafe_copy_to_user
#define unsafe_copy_to_user(to, from, len, fault) __devfile_write(to, from, len)
#undef access_ok
#define access_ok(ptr, len) ((void)(ptr), (void)(len), 1)
#undef user_access_begin
#define user_access_begin(ptr, len) access_ok(ptr, len)
#undef untagged_addr
#define untagged_addr(address) (address)
#undef array_index_nospec
#define array_index_nospec(index, size) (index)
