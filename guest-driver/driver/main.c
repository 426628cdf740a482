// SPDX-License-Identifier: GPL-2.0
/*
 * virtio-devfile: device nodes whose file operations are forwarded over virtio to the real
 * device. This file is the module's init and exit. check-layers.sh lists the layers, and
 * docs/internals/protocol.md describes the protocol.
 */
#include <linux/module.h>

#include "../sysfs/sysfs.h"
#include "driver.h"

static int __init devfile_init(void)
{
	int err;

	err = devfile_windowfs_init();
	if (err)
		return err;
	err = devfile_nodes_init();
	if (err)
		goto err_windowfs;
	err = devfile_plain_init();
	if (err)
		goto err_nodes;
	devfile_wq = alloc_workqueue(KBUILD_MODNAME, WQ_UNBOUND, 0);
	if (!devfile_wq) {
		err = -ENOMEM;
		goto err_plain;
	}
	err = devfile_driver_init();
	if (err)
		goto err_wq;
	return 0;

err_wq:
	destroy_workqueue(devfile_wq);
err_plain:
	devfile_plain_exit();
err_nodes:
	devfile_nodes_exit();
err_windowfs:
	devfile_windowfs_exit();
	return err;
}

static void __exit devfile_exit(void)
{
	devfile_driver_exit();
	destroy_workqueue(devfile_wq);
	devfile_plain_exit();
	devfile_nodes_exit();
	devfile_windowfs_exit();
}

module_init(devfile_init);
module_exit(devfile_exit);
MODULE_DESCRIPTION("Device nodes forwarded over virtio");
MODULE_LICENSE("GPL");
