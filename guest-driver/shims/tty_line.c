// SPDX-License-Identifier: GPL-2.0
/* Chooses the name and number of a port: ttyUSBn, ttyACMn or ttyDFn. */
#include <linux/fs.h>
#include <linux/kmod.h>
#include <linux/module.h>

#include "tty_line.h"
#include "usb_minor.h"

#define DEVFILE_TTY_LINES	1000
/* Neither usbserial nor cdc_acm counts this high. */
#define DEVFILE_TTY_FIRST_UNSHARED	512
#define DEVFILE_TTY_RESERVE_TRIES	3
/*
 * A number stays reserved this long after its port has gone. A port that resets, or whose daemon
 * restarts, then comes back at once and under the same name.
 */
#define DEVFILE_TTY_SPARE_TIME	(10 * HZ)
#define DEVFILE_TTY_SPARE	XA_MARK_1

/* A port keeps the real node's prefix if that is one of these. The last family takes all others. */
static struct devfile_tty_family devfile_tty_families[] = {
	{ "ttyUSB", DEVFILE_USB_SERIAL_MAJOR, true },
	{ "ttyACM", DEVFILE_ACM_MAJOR, true },
	{ "ttyDF" },
};

#define DEVFILE_TTY_OTHERS	(&devfile_tty_families[ARRAY_SIZE(devfile_tty_families) - 1])

/* Protects the families. */
static DEFINE_MUTEX(devfile_tty_lines_lock);
/* That function is in a module of its own, since a guest may lack the USB modules that it needs. */
static typeof(&devfile_usb_minor_reserve) devfile_tty_reserver;

struct devfile_tty_family *devfile_tty_family(const char *source)
{
	struct devfile_tty_family *family = devfile_tty_families;

	while (family != DEVFILE_TTY_OTHERS && !str_has_prefix(source, family->prefix))
		family++;
	return family;
}

static int devfile_tty_line_reserve(struct devfile_tty_family *family)
{
	unsigned int tries = DEVFILE_TTY_RESERVE_TRIES;
	struct tty_struct *tty;
	int err;

	if (!devfile_tty_reserver)
		return -EOPNOTSUPP;
	do {
		tty = devfile_tty_reserver(family->major);
	} while (tty == ERR_PTR(-EBUSY) && --tries);
	if (IS_ERR(tty))
		return PTR_ERR(tty);

	err = xa_insert(&family->lines, tty->index, tty, GFP_KERNEL);
	if (!err)
		return tty->index;
	tty_kclose(tty);
	return err;
}

/* Returns a number for a new port, or an errno. */
int devfile_tty_line_get(struct devfile_tty_family *family)
{
	unsigned long spare = 0;
	u32 line, first = 0;
	int ret;

	guard(mutex)(&devfile_tty_lines_lock);
	if (xa_find(&family->lines, &spare, ULONG_MAX, DEVFILE_TTY_SPARE)) {
		xa_clear_mark(&family->lines, spare, DEVFILE_TTY_SPARE);
		return spare;
	}
	if (family->shared) {
		ret = devfile_tty_line_reserve(family);
		if (ret >= 0)
			return ret;
		if (ret == -EOPNOTSUPP) {
			family->shared = false;
		} else {
			pr_warn(KBUILD_MODNAME ": cannot reserve a low %s number: %pe\n",
				family->prefix, ERR_PTR(ret));
			first = DEVFILE_TTY_FIRST_UNSHARED;
		}
	}
	ret = xa_alloc(&family->lines, &line, xa_mk_value(0),
		       XA_LIMIT(first, DEVFILE_TTY_LINES - 1), GFP_KERNEL);
	return ret ?: line;
}

static void devfile_tty_free_spares(struct work_struct *work)
{
	struct devfile_tty_family *family;
	struct tty_struct *tty;
	unsigned long line;

	guard(mutex)(&devfile_tty_lines_lock);
	for (family = devfile_tty_families; family != DEVFILE_TTY_OTHERS; family++) {
		xa_for_each_marked(&family->lines, line, tty, DEVFILE_TTY_SPARE) {
			xa_erase(&family->lines, line);
			tty_kclose(tty);
		}
	}
}

static DECLARE_DELAYED_WORK(devfile_tty_spares_work, devfile_tty_free_spares);

void devfile_tty_line_put(struct devfile_tty_family *family, unsigned int line)
{
	guard(mutex)(&devfile_tty_lines_lock);
	if (xa_is_value(xa_load(&family->lines, line))) {
		xa_erase(&family->lines, line);
		return;
	}
	xa_set_mark(&family->lines, line, DEVFILE_TTY_SPARE);
	mod_delayed_work(system_long_wq, &devfile_tty_spares_work, DEVFILE_TTY_SPARE_TIME);
}

int __init devfile_tty_lines_init(void)
{
	unsigned int i;
	dev_t first;
	int err;

	for (i = 0; i < ARRAY_SIZE(devfile_tty_families); i++)
		xa_init_flags(&devfile_tty_families[i].lines, XA_FLAGS_ALLOC);
	err = alloc_chrdev_region(&first, 0, DEVFILE_TTY_LINES, DEVFILE_TTY_OTHERS->prefix);
	if (err)
		return err;
	DEVFILE_TTY_OTHERS->major = MAJOR(first);
	/* Load that module now, so that the name of a port does not decide what is loaded. */
	devfile_tty_reserver = symbol_request(devfile_usb_minor_reserve);
	return 0;
}

/* Every number has been put back. */
void devfile_tty_lines_exit(void)
{
	cancel_delayed_work_sync(&devfile_tty_spares_work);
	devfile_tty_free_spares(NULL);
	if (devfile_tty_reserver)
		symbol_put(devfile_usb_minor_reserve);
	unregister_chrdev_region(MKDEV(DEVFILE_TTY_OTHERS->major, 0), DEVFILE_TTY_LINES);
}
