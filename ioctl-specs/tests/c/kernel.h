/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/* User-space definitions of the kernel helpers that the guest's verifier and walker use. */
#include <linux/types.h>
#include <stdbool.h>
#include <string.h>

typedef __u8 u8;
typedef __u16 u16;
typedef __u32 u32;
typedef __u64 u64;
typedef __s32 s32;
typedef __s64 s64;

#define __packed		__attribute__((packed))
#define le16_to_cpu		__le16_to_cpu
#define le32_to_cpu		__le32_to_cpu
#define check_add_overflow	__builtin_add_overflow
#define check_sub_overflow	__builtin_sub_overflow
#define check_mul_overflow	__builtin_mul_overflow
#define ALIGN(x, to)		(((x) + (to) - 1) / (to) * (to))
#define BIT_ULL(n)		(1ULL << (n))
#define div64_u64(a, b)		((a) / (b))
#define min(a, b)		((a) < (b) ? (a) : (b))
#define max(a, b)		((a) > (b) ? (a) : (b))
#define sign_extend64(x, bit)	((s64)((x) << (63 - (bit))) >> (63 - (bit)))
#define READ_ONCE(place)	(place)
#define WRITE_ONCE(at, value)	((at) = (value))
#define cond_resched()
#define U32_MAX			0xffffffffU
