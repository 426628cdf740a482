/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/* An imaginary driver's UAPI, with one ioctl for each construct of the language. */
#include <linux/ioctl.h>
#include <linux/time_types.h>
#include <linux/types.h>

#define T_READ		0x1
#define T_MAX		4
#define T_LOW		(-2)
#define T_WIDE		0x100000001ULL

enum t_kind { T_NONE = -1, T_NUMBER, T_TEXT, T_WORDS };

struct t_message { __u16 flags; __u16 len; __u8 *data; };
struct t_transfer { struct t_message *messages; __u32 count; };
struct t_fill { __u64 ids; __u32 count; __u32 pad; };
struct t_sum { __u32 count; __u32 pad; __u64 counts; __u64 values; };
struct t_gather { __u32 count; struct t_message *messages; void *reply; };
struct t_tagged {
	enum t_kind kind;
	__u32 len;
	union { __u64 number; char *text; __u32 *words; };
};
struct t_grid { __u32 unit; struct { __u32 len; void *data; } cells[2]; char *names[2][3]; };
struct t_versioned { __u32 len; __u32 flags; void *data; };
struct t_cookie { void *user_data; __u32 VALUE; };
struct t_operands { __u64 a; __u64 b; __s8 small; __u8 op; void *data; };
struct t_chain { struct t_chain *next; };
struct t_flexible { __u32 count; __u32 items[]; };
struct t_bits { unsigned int flag:1; };
struct t_share { __s32 in; __s32 out; __u32 slot; };
struct t_lent { __u64 address; __u32 len; __u32 used; };
struct t_lend { __u32 group; __u32 count; struct t_lent *parts; };
struct t_release { __u32 group; __u32 first; __u32 last; };
struct t_stamps {
	struct __kernel_old_timeval coarse;
	struct __kernel_timespec fine;
	__u64 ns;
	void *secret;
};
struct t_card { __s32 card; __u32 seconds; __u32 microseconds; };
struct t_port { __u32 id; __u32 count; struct { __u32 major; __u32 minor; } node; };
struct t_record { __u32 stamped; __u32 pad; __u64 ns; };

struct t_kind_of { __u32 id; __u32 kind; };
struct t_values { __u32 id; __u32 scale; union { long longs[2]; long long wides[2]; } u; };
struct t_shapes { __u32 kind; union { struct { void *data; __u32 len; } far; __u32 near[3]; } u; };
struct t_tailed { long first; __u32 count; __u8 items[]; };
struct t_timed { __u32 id; struct __kernel_old_timeval time; __u8 flag:1; };

struct t_aligned { __u64 a; __u32 b; __u32 c; };
struct t_padded { __u32 a; __u64 b; };
struct t_tail_padded { __u64 a; __u32 b; };
struct t_packed { __u32 a; __u64 b; } __attribute__((packed));
struct t_long { unsigned long a; };
struct t_old_uid { __kernel_uid_t a; };

#define T_PLAIN		0x5401
#define T_REGISTER	9
#define T_NOTHING	_IO('t', 0)
#define T_VALUE		_IOW('t', 1, int)
#define T_WRONG		_IOW('t', 2, int)
#define T_NAME(len)	_IOC(_IOC_READ, 't', 3, len)
#define T_TRANSFER	_IOW('t', 4, struct t_transfer)
#define T_FILL		_IOWR('t', 5, struct t_fill)
#define T_SUM		_IOW('t', 6, struct t_sum)
#define T_GATHER	_IOW('t', 7, struct t_gather)
#define T_TAGGED	_IOW('t', 8, struct t_tagged)
#define T_GRID		_IOW('t', 9, struct t_grid)
#define T_VERSIONED	_IOWR('t', 10, struct t_versioned)
#define T_COOKIE	_IOW('t', 11, struct t_cookie)
#define T_CALCULATE	_IOW('t', 12, struct t_operands)
#define T_FORBIDDEN	_IO('t', 13)
#define T_SHARE		_IOWR('t', 14, struct t_share)
#define T_MANY(len)	_IOC(_IOC_WRITE, 't', 15, len)
#define T_LEND		_IOW('t', 16, struct t_lend)
#define T_RETURN	_IOWR('t', 17, struct t_lend)
#define T_RELEASE	_IOW('t', 18, struct t_release)
#define T_STAMPS	_IOR('t', 19, struct t_stamps)
#define T_CLOCK		_IO('t', 20)
#define T_CARD		_IOWR('t', 21, struct t_card)
#define T_FRAME_SIZE	_IO('t', 22)
#define T_FRAMES	_IOW('t', 23, struct t_fill)
#define T_CHECKED	_IO('t', 24)
#define T_ITEMS		_IOWR('t', 25, struct t_flexible)
#define T_JOIN		_IO('t', 26)
#define T_PORT		_IOWR('t', 30, struct t_port)
#define T_PORT_IDS	_IOW('t', 31, struct t_fill)
#define T_AXIS(n)	_IOR('t', 0x20 + (n), __u32)
#define T_KIND_OF	_IOWR('t', 0x30, struct t_kind_of)
#define T_VALUES	_IOWR('t', 0x31, struct t_values)
#define T_MESSAGES(len)	_IOC(_IOC_WRITE, 't', 0x32, len)
#define T_TAILED	_IOWR('t', 0x33, struct t_tailed)
