// SPDX-License-Identifier: GPL-2.0
/*
 * Takes pages away from mappings: when the real driver wants them back, when QEMU reports a
 * fault, and when the device stops.
 */
#include "mapping.h"
#include "revoke.h"

#define DEVFILE_RETRY_DELAY	(HZ / 10)

/* Call with the windows locked. Returns NULL if no mapping starts there. */
static struct devfile_mapping *devfile_mapping_at(struct devfile_windows *windows, u32 window,
						  u64 offset)
{
	if (window >= ARRAY_SIZE(windows->window))
		return NULL;
	return xa_load(&windows->window[window].mappings, PHYS_PFN(offset));
}

static void devfile_revoked_answered(struct devfile_call *call)
{
	const struct virtio_devfile_munmap *listed = devfile_call_results(call);
	size_t count = devfile_call_results_len(call) / sizeof(*listed);
	struct devfile_windows *windows = &call->dev->windows;

	/* The device has stopped, or the back end does not use REVOKED. Do not ask again. */
	if (devfile_call_result(call, 0))
		return;
	for (; count; count--, listed++) {
		struct devfile_mapping *mapping;

		guard(rwsem_write)(&windows->lock);
		mapping = devfile_mapping_at(windows, le32_to_cpu(listed->window),
					     le64_to_cpu(listed->window_offset));
		if (mapping)
			devfile_mapping_zap(mapping);
	}
	queue_delayed_work(devfile_wq, &windows->revoked_work, 0);
}

/* Each REVOKED also tells the host that the mappings in the last answer have been given up. */
static void devfile_revoked_work(struct work_struct *work)
{
	struct devfile_device *dev = container_of(work, struct devfile_device,
						  windows.revoked_work.work);
	struct devfile_call *call;

	call = devfile_call_alloc(dev, VIRTIO_DEVFILE_OP_REVOKED, 0,
				  VIRTIO_DEVFILE_MAX_REVOKED * sizeof(struct virtio_devfile_munmap));
	if (!call) {
		queue_delayed_work(devfile_wq, &dev->windows.revoked_work, DEVFILE_RETRY_DELAY);
		return;
	}
	call->destructor = devfile_revoked_answered;
	devfile_call_post(call);
}

static void devfile_set_dma_windows(struct devfile_windows *windows, unsigned long reachable)
{
	bool fewer = false;
	unsigned int id;

	for (id = 0; id < ARRAY_SIZE(windows->window); id++) {
		fewer |= windows->window[id].dma && !test_bit(id, &reachable);
		WRITE_ONCE(windows->window[id].dma, test_bit(id, &reachable));
	}
	/*
	 * Zap all mappings, so that they fault their pages in again as bare page frames, which
	 * cannot be pinned for DMA.
	 */
	if (fewer)
		unmap_mapping_range(windows->inode->i_mapping, 0, 0, false);
}

/* Returns the mapping that QEMU reports, with a reference, or NULL. */
static struct devfile_mapping *devfile_find_faulty(struct devfile_windows *windows, u64 fault)
{
	u32 window = fault & VIRTIO_DEVFILE_FAULT_RO ? VIRTIO_DEVFILE_WINDOW_RO :
						       VIRTIO_DEVFILE_WINDOW_RW;
	struct devfile_mapping *mapping = devfile_mapping_at(windows, window, fault);

	if (!(fault & VIRTIO_DEVFILE_FAULT_PENDING) || !mapping)
		return NULL;
	WRITE_ONCE(mapping->faulty, true);
	if (fault & VIRTIO_DEVFILE_FAULT_LOST)
		devfile_mapping_sigbus(mapping);
	return refcount_inc_not_zero(&mapping->refs) ? mapping : NULL;
}

void devfile_window_state_work(struct work_struct *work)
{
	struct devfile_device *dev = container_of(work, struct devfile_device, windows.state_work);
	struct devfile_windows *windows = &dev->windows;
	struct virtio_devfile_window_state state;
	struct devfile_mapping *mapping = NULL;

	if (!virtio_has_feature(dev->vdev, VIRTIO_DEVFILE_F_WINDOW_STATE))
		return;
	/* Under the lock, so that no other mapping takes the place of the one that is reported. */
	down_write(&windows->lock);
	if (!windows->gone) {
		virtio_cread_bytes(dev->vdev, VIRTIO_DEVFILE_CONFIG_WINDOW_STATE, &state,
				   sizeof(state));
		devfile_set_dma_windows(windows, le32_to_cpu(state.dma_windows));
		mapping = devfile_find_faulty(windows, le64_to_cpu(state.fault));
	}
	up_write(&windows->lock);

	/* QEMU reports the next faulty mapping once this one has left the window. */
	if (mapping) {
		devfile_mapping_queue(mapping, DEVFILE_EVICT);
		devfile_mapping_put(mapping);
	}
}

void devfile_revoke_init(struct devfile_windows *windows)
{
	INIT_DELAYED_WORK(&windows->revoked_work, devfile_revoked_work);
	INIT_WORK(&windows->state_work, devfile_window_state_work);
}

/*
 * Takes the pages from all mappings permanently. unmap_mapping_range() handles a concurrent fork
 * or mremap as it does for truncation.
 */
void devfile_windows_revoke(struct devfile_windows *windows)
{
	struct devfile_mapping *mapping;
	unsigned long first;
	unsigned int id;

	guard(rwsem_write)(&windows->lock);
	WRITE_ONCE(windows->gone, true);
	unmap_mapping_range(windows->inode->i_mapping, 0, 0, false);

	/*
	 * Stop tracking the pages that nobody has pinned. The next epoch reuses the same window
	 * pages, and a pin that it takes must not count for this epoch's mappings.
	 */
	for (id = 0; id < ARRAY_SIZE(windows->window); id++)
		xa_for_each(&windows->window[id].mappings, first, mapping)
			mapping->paged = devfile_mapping_in_use(mapping);
}
