/* SPDX-License-Identifier: GPL-2.0 */
/* Differences in the VFS. */
#ifndef _DEVFILE_COMPAT_FS_H
#define _DEVFILE_COMPAT_FS_H

#include <linux/fs.h>
#include <linux/fs_struct.h>

#if DEVFILE_HAS_FILELOCK_H
#include <linux/filelock.h>
#endif

#if DEVFILE_HAS_FILE_LOCK_CORE
#define devfile_lock_field(lock, name)	((lock)->c.flc_##name)
#else
#define devfile_lock_field(lock, name)	((lock)->fl_##name)
#endif

#if !DEVFILE_HAS_COPY_SPLICE_READ
#define copy_splice_read		generic_file_splice_read
#endif

#if DEVFILE_HAS_START_CREATING_PATH
#define kern_path_create		start_creating_path
#define done_path_create		end_creating_path
#endif

#if !DEVFILE_HAS_MKNOD_IDMAP
#define nop_mnt_idmap			init_user_ns
#elif DEVFILE_HAS_MKNOD_DELEGATION
#define vfs_mknod(...)			vfs_mknod(__VA_ARGS__, NULL)
#endif

/* In recent kernels, a kernel thread has the system's root directory only if it asks for it. */
#ifndef scoped_with_init_fs
#define scoped_with_init_fs()
#endif

#if !DEVFILE_HAS_ANON_INODE_CREATE_GETFILE
#include <linux/anon_inodes.h>
#include <linux/file.h>
#include <linux/module.h>
#include <linux/mount.h>

#define anon_inode_create_getfile devfile_anon_inode_create_getfile
static inline struct file *anon_inode_create_getfile(const char *name,
						     const struct file_operations *fops, void *data,
						     int flags, const struct inode *context)
{
	static const struct file_operations no_fops = { .owner = THIS_MODULE };
	/*
	 * Open a throwaway file, which is the only way to find the mount of anonymous inodes.
	 * That mount is never unmounted.
	 */
	struct file *file = anon_inode_getfile(name, &no_fops, NULL, 0);
	struct vfsmount *mount;
	struct inode *inode;

	if (IS_ERR(file))
		return file;
	mount = file->f_path.mnt;
	fput(file);

	inode = alloc_anon_inode(mount->mnt_sb);
	if (IS_ERR(inode))
		return ERR_CAST(inode);
	file = alloc_file_pseudo(inode, mount, name, flags & (O_ACCMODE | O_NONBLOCK), fops);
	if (IS_ERR(file)) {
		iput(inode);
		return file;
	}
	__module_get(fops->owner);
	file->private_data = data;
	return file;
}
#endif

#endif /* _DEVFILE_COMPAT_FS_H */
