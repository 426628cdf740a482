// SPDX-License-Identifier: GPL-2.0
/*
 * Replaces a node in /dev that leads to the wrong cdev.
 *
 * Some subsystems choose a device number and create its node in one step, so a shim can override
 * the number only afterwards. An inode keeps the cdev that its first open found, and the VFS has
 * no way to reset that. A node that was opened in between would never lead to this driver, so it
 * is unlinked and created again.
 */
#include <linux/fs_struct.h>
#include <linux/mount.h>
#include <linux/namei.h>
#include <linux/slab.h>

#include "shim.h"

static int devfile_devtmpfs_unlink(const struct path *node)
{
	struct dentry *parent = dget_parent(node->dentry);
	int err = mnt_want_write(node->mnt);

	if (!err) {
		inode_lock_nested(d_inode(parent), I_MUTEX_PARENT);
		if (node->dentry->d_parent != parent || d_unhashed(node->dentry))
			err = -ENOENT;
		else
			err = vfs_unlink(&nop_mnt_idmap, d_inode(parent), node->dentry, NULL);
		inode_unlock(d_inode(parent));
		mnt_drop_write(node->mnt);
	}
	dput(parent);
	return err;
}

static int devfile_devtmpfs_mknod(const char *name, const struct inode *old)
{
	struct dentry *dentry;
	struct path parent;
	int err;

	dentry = kern_path_create(AT_FDCWD, name, &parent, 0);
	if (IS_ERR(dentry))
		return PTR_ERR(dentry);
	err = vfs_mknod(&nop_mnt_idmap, d_inode(parent.dentry), dentry, old->i_mode, old->i_rdev);
	/* When a device goes, devtmpfs removes its node only if i_private has devtmpfs's mark. */
	if (!err)
		d_inode(dentry)->i_private = old->i_private;
	done_path_create(&parent, dentry);
	return err;
}

static int devfile_devtmpfs_claim(const struct cdev *cdev, const char *name, dev_t devt)
{
	const struct cdev *found;
	struct inode *inode;
	struct path node;
	int err = 0;

	if (kern_path(name, 0, &node))
		return 0;
	inode = d_inode(node.dentry);
	found = S_ISCHR(inode->i_mode) ? READ_ONCE(inode->i_cdev) : NULL;
	if (found && found != cdev && inode->i_rdev == devt)
		err = devfile_devtmpfs_unlink(&node) ?: devfile_devtmpfs_mknod(name, inode);
	path_put(&node);
	return err;
}

/**
 * devfile_cdev_claim_node() - make sure that a device's node leads to a cdev
 * @cdev: has just taken over the device's number
 * @directory: below /dev, as "snd/"
 * @dev: the device, which udev has yet to handle
 */
void devfile_cdev_claim_node(const struct cdev *cdev, const char *directory, struct device *dev)
{
	char *name = kasprintf(GFP_KERNEL, "/dev/%s%s", directory, dev_name(dev));
	int err = 0;

	if (!name)
		return;
	scoped_with_init_fs() {
		err = devfile_devtmpfs_claim(cdev, name, dev->devt);
	}
	if (err)
		dev_warn(dev, "cannot replace %s (%pe): plug the device in again\n", name,
			 ERR_PTR(err));
	kfree(name);
}
EXPORT_SYMBOL_GPL(devfile_cdev_claim_node);
