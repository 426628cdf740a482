// SPDX-License-Identifier: GPL-2.0
/* Turns a disk's requests into calls on its real file. */
#include "block.h"
#include "block_status.h"

/* The queue depth. Each request in flight takes an engine thread and a buffer. */
#define DEVFILE_DISK_DEPTH	32
#define DEVFILE_DISK_RETRY_MS	10

struct devfile_request {
	struct devfile_aio *io;
	s64 result;
	struct scatterlist sg[DEVFILE_DISK_SEGMENTS];
};

static void devfile_disk_transfer(struct request *rq, u32 handle)
{
	struct devfile_request *request = blk_mq_rq_to_pdu(rq);
	struct devfile_transfer transfer = {
		.handle = handle,
		.write = req_op(rq) == REQ_OP_WRITE,
		.offset = blk_rq_pos(rq) << SECTOR_SHIFT,
		.len = blk_rq_bytes(rq),
		.sg = request->sg,
	};

	if (transfer.write && rq->cmd_flags & REQ_FUA)
		transfer.flags = VIRTIO_DEVFILE_TRANSFER_SYNC;
	devfile_rq_map_sg(rq, request->sg);
	devfile_aio_transfer(request->io, &transfer);
}

static blk_status_t devfile_disk_queue_rq(struct blk_mq_hw_ctx *hctx,
					  const struct blk_mq_queue_data *data)
{
	struct request *rq = data->rq;
	u64 range[2] = { blk_rq_pos(rq) << SECTOR_SHIFT, blk_rq_bytes(rq) };
	struct devfile_request *request = blk_mq_rq_to_pdu(rq);
	struct devfile_disk *disk = hctx->queue->queuedata;
	u32 handle = READ_ONCE(disk->handle);

	blk_mq_start_request(rq);
	switch (req_op(rq)) {
	case REQ_OP_READ:
	case REQ_OP_WRITE:
		if (!blk_rq_bytes(rq))
			return BLK_STS_IOERR;
		devfile_disk_transfer(rq, handle);
		return BLK_STS_OK;
	case REQ_OP_FLUSH:
		devfile_aio_fsync(request->io, handle);
		return BLK_STS_OK;
	case REQ_OP_DISCARD:
		devfile_aio_ioctl(request->io, handle, BLKDISCARD, range, sizeof(range));
		return BLK_STS_OK;
	case REQ_OP_WRITE_ZEROES:
		devfile_aio_ioctl(request->io, handle, BLKZEROOUT, range, sizeof(range));
		return BLK_STS_OK;
	default:
		return BLK_STS_NOTSUPP;
	}
}

static void devfile_disk_done(void *context, s64 result)
{
	struct devfile_request *request = blk_mq_rq_to_pdu(context);

	request->result = result;
	blk_mq_complete_request(context);
}

static u32 devfile_disk_data_len(struct request *rq)
{
	return req_op(rq) == REQ_OP_READ || req_op(rq) == REQ_OP_WRITE ? blk_rq_bytes(rq) : 0;
}

/* ENOMEM comes from a temporary shortage between here and the disk, and is not an I/O error. */
static bool devfile_disk_should_retry(struct request *rq)
{
	struct devfile_request *request = blk_mq_rq_to_pdu(rq);

	return request->result == -ENOMEM && !test_bit(GD_DEAD, &rq->q->disk->state);
}

static void devfile_disk_complete(struct request *rq)
{
	struct devfile_request *request = blk_mq_rq_to_pdu(rq);
	struct request_queue *queue = rq->q;

	if (!devfile_disk_should_retry(rq)) {
		blk_mq_end_request(rq, devfile_disk_status(request->result,
							   devfile_disk_data_len(rq)));
		return;
	}
	/* Hold the queue, since a request that has been requeued no longer keeps it alive. */
	percpu_ref_get(&queue->q_usage_counter);
	blk_mq_requeue_request(rq, false);
	blk_mq_delay_kick_requeue_list(queue, DEVFILE_DISK_RETRY_MS);
	percpu_ref_put(&queue->q_usage_counter);
}

static int devfile_disk_init_request(struct blk_mq_tag_set *tags, struct request *rq,
				     unsigned int hctx_index, devfile_numa_node node)
{
	struct devfile_disk *disk = container_of(tags, struct devfile_disk, tags);
	struct devfile_request *request = blk_mq_rq_to_pdu(rq);

	sg_init_table(request->sg, ARRAY_SIZE(request->sg));
	request->io = devfile_aio_alloc(disk->identity, 0, devfile_disk_done, rq);
	return request->io ? 0 : -ENOMEM;
}

static void devfile_disk_exit_request(struct blk_mq_tag_set *tags, struct request *rq,
				      unsigned int hctx_index)
{
	struct devfile_request *request = blk_mq_rq_to_pdu(rq);

	devfile_aio_free(request->io);
}

/*
 * There is no timeout handler: the back end may use a request's pages until it answers or is
 * reset.
 */
static const struct blk_mq_ops devfile_disk_mq_ops = {
	.queue_rq = devfile_disk_queue_rq,
	.complete = devfile_disk_complete,
	.init_request = devfile_disk_init_request,
	.exit_request = devfile_disk_exit_request,
};

int devfile_disk_alloc_tags(struct devfile_disk *disk)
{
	disk->tags.ops = &devfile_disk_mq_ops;
	disk->tags.nr_hw_queues = 1;
	disk->tags.queue_depth = DEVFILE_DISK_DEPTH;
	disk->tags.cmd_size = sizeof(struct devfile_request);
	disk->tags.numa_node = NUMA_NO_NODE;
	disk->tags.flags = DEVFILE_BLK_MQ_MERGE;
	return blk_mq_alloc_tag_set(&disk->tags);
}
