// SPDX-License-Identifier: GPL-2.0
/*
 * A driver that treats mappings as a GPU's does. Each open file has one buffer, which it can move
 * to other pages or revoke. ci/system/programs/test_buffers.h has the
 * same numbers.
 */
#include <linux/crc32.h>
#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/sizes.h>
#include <linux/slab.h>

#define TEST_MOVE	_IO('t', 0)	/* argument: whether the new pages are one allocation */
#define TEST_REVOKE	_IO('t', 1)
#define TEST_FILL	_IO('t', 2)	/* argument: the byte to fill the buffer with */
#define TEST_CRC	_IO('t', 3)	/* returns the low 31 bits of the buffer's CRC-32 */
#define TEST_NONBLOCK	_IO('t', 4)	/* returns whether the file has O_NONBLOCK */

/* The offset chooses the kind of mapping. */
enum test_kind { TEST_PFNS, TEST_PAGES, TEST_FIRST_PAGE_THROUGHOUT };
#define TEST_KIND_PAGES	(SZ_1G / PAGE_SIZE)

#define TEST_ORDER	6
#define TEST_NR_PAGES	(1 << TEST_ORDER)

/*
 * With @whole, the pages are one allocation that, as in TTM, is not compound. So only the first
 * page has a reference count.
 */
struct test_memory {
	bool whole;
	struct page *pages[TEST_NR_PAGES];
};

struct test_buffer {
	struct mutex lock;	/* protects the rest */
	struct test_memory *memory;
	bool revoked;
};

static struct test_memory *test_memory_alloc(bool whole)
{
	struct test_memory *memory = kzalloc(sizeof(*memory), GFP_KERNEL);
	struct page *first = NULL;
	int i;

	if (memory && whole)
		first = alloc_pages(GFP_KERNEL | __GFP_ZERO, TEST_ORDER);
	if (!memory || (whole && !first)) {
		kfree(memory);
		return NULL;
	}
	memory->whole = whole;
	/*
	 * Allocate from the top down, so that neighbours in the buffer are seldom neighbours in
	 * RAM.
	 */
	for (i = TEST_NR_PAGES - 1; i >= 0; i--)
		memory->pages[i] = whole ? first + i :
					   alloc_page(GFP_KERNEL | __GFP_ZERO | __GFP_NOFAIL);
	return memory;
}

static void test_memory_free(struct test_memory *memory)
{
	int i;

	/* Poison the pages, so that a test that still has one mapped sees that it is stale. */
	for (i = 0; i < TEST_NR_PAGES; i++)
		memset(page_address(memory->pages[i]), 0xdd, PAGE_SIZE);
	if (memory->whole)
		__free_pages(memory->pages[0], TEST_ORDER);
	for (i = 0; i < TEST_NR_PAGES && !memory->whole; i++)
		put_page(memory->pages[i]);
	kfree(memory);
}

static vm_fault_t test_fault(struct vm_fault *vmf)
{
	struct test_buffer *buffer = vmf->vma->vm_file->private_data;
	enum test_kind kind = vmf->pgoff / TEST_KIND_PAGES;
	pgoff_t index = kind == TEST_FIRST_PAGE_THROUGHOUT ? 0 : vmf->pgoff % TEST_KIND_PAGES;

	guard(mutex)(&buffer->lock);
	if (buffer->revoked || index >= TEST_NR_PAGES)
		return VM_FAULT_SIGBUS;
	if (kind == TEST_PAGES)
		return vmf_insert_page(vmf->vma, vmf->address, buffer->memory->pages[index]);
	return vmf_insert_pfn(vmf->vma, vmf->address, page_to_pfn(buffer->memory->pages[index]));
}

static const struct vm_operations_struct test_vm_ops = {
	.fault = test_fault,
};

static int test_mmap(struct file *file, struct vm_area_struct *vma)
{
	bool pages = vma->vm_pgoff / TEST_KIND_PAGES == TEST_PAGES;

	if (!(vma->vm_flags & VM_MAYSHARE))
		return -EINVAL;
	vm_flags_set(vma, VM_DONTEXPAND | (pages ? VM_MIXEDMAP : VM_IO | VM_PFNMAP));
	vma->vm_ops = &test_vm_ops;
	return 0;
}

static long test_move(struct file *file, bool whole)
{
	struct test_buffer *buffer = file->private_data;
	struct test_memory *memory = test_memory_alloc(whole);
	int i;

	if (!memory)
		return -ENOMEM;
	unmap_mapping_range(file->f_mapping, 0, 0, true);
	for (i = 0; i < TEST_NR_PAGES; i++)
		copy_page(page_address(memory->pages[i]), page_address(buffer->memory->pages[i]));
	swap(buffer->memory, memory);
	test_memory_free(memory);
	return 0;
}

static long test_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	struct test_buffer *buffer = file->private_data;
	u32 crc = ~0;
	int i;

	guard(mutex)(&buffer->lock);
	switch (cmd) {
	case TEST_MOVE:
		return test_move(file, arg);
	case TEST_REVOKE:
		buffer->revoked = true;
		unmap_mapping_range(file->f_mapping, 0, 0, true);
		return 0;
	case TEST_FILL:
		for (i = 0; i < TEST_NR_PAGES; i++)
			memset(page_address(buffer->memory->pages[i]), arg, PAGE_SIZE);
		return 0;
	case TEST_CRC:
		for (i = 0; i < TEST_NR_PAGES; i++)
			crc = crc32_le(crc, page_address(buffer->memory->pages[i]), PAGE_SIZE);
		return ~crc & INT_MAX;
	case TEST_NONBLOCK:
		return !!(file->f_flags & O_NONBLOCK);
	default:
		return -ENOTTY;
	}
}

static int test_open(struct inode *inode, struct file *file)
{
	struct test_buffer *buffer = kzalloc(sizeof(*buffer), GFP_KERNEL);

	if (!buffer)
		return -ENOMEM;
	buffer->memory = test_memory_alloc(false);
	if (!buffer->memory) {
		kfree(buffer);
		return -ENOMEM;
	}
	mutex_init(&buffer->lock);
	file->private_data = buffer;
	return 0;
}

static int test_release(struct inode *inode, struct file *file)
{
	struct test_buffer *buffer = file->private_data;

	test_memory_free(buffer->memory);
	kfree(buffer);
	return 0;
}

static const struct file_operations test_fops = {
	.owner = THIS_MODULE,
	.open = test_open,
	.release = test_release,
	.mmap = test_mmap,
	.unlocked_ioctl = test_ioctl,
};

/* The two nodes behave alike. There are two so that each can have a different spec. */
static struct miscdevice test_nodes[] = {
	{ .minor = MISC_DYNAMIC_MINOR, .name = "test_buffers", .fops = &test_fops },
	{ .minor = MISC_DYNAMIC_MINOR, .name = "test_copied", .fops = &test_fops },
};

static int __init test_buffers_init(void)
{
	int err = misc_register(&test_nodes[0]);

	if (err)
		return err;
	err = misc_register(&test_nodes[1]);
	if (err)
		misc_deregister(&test_nodes[0]);
	return err;
}

static void __exit test_buffers_exit(void)
{
	misc_deregister(&test_nodes[1]);
	misc_deregister(&test_nodes[0]);
}

module_init(test_buffers_init);
module_exit(test_buffers_exit);
MODULE_DESCRIPTION("Buffers that move, for tests of mappings");
MODULE_LICENSE("GPL");
