// SPDX-License-Identifier: GPL-2.0
/*
 * The session queue. Closing never waits for the relay: the session lingers,
 * with its holds, until STOP is answered, and the next START waits for that.
 */
#include <linux/scatterlist.h>

#include "link.h"

static void link_send(struct link_device *link, struct link_message *message, u16 op)
{
	struct scatterlist request[2], reply, *sgs[] = { request, &reply };
	u32 nr_runs = message == &link->start && !link->closed ? link->arena.nr_runs : 0;

	lockdep_assert_held(&link->lock);
	message->busy = true;
	message->request.id = cpu_to_le64(++link->last_id);
	message->request.op = cpu_to_le16(op);
	message->reply.result = 0;
	sg_init_table(request, nr_runs ? 2 : 1);
	sg_set_buf(request, &message->request, sizeof(message->request) + sizeof(message->token));
	if (nr_runs) {
		message->token = cpu_to_le32(nr_runs);
		sg_set_buf(&request[1], link->arena.runs, nr_runs * sizeof(*link->arena.runs));
	}
	sg_init_one(&reply, &message->reply, sizeof(message->reply));
	/*
	 * The ring always has room. If it is broken, the reset that follows ends the wait instead
	 * of an answer.
	 */
	if (!link->closed && !virtqueue_add_sgs(link->vq, sgs, 1, 1, message, GFP_ATOMIC))
		virtqueue_kick(link->vq);
}

static void link_session_free(struct work_struct *work)
{
	struct link_session *session = container_of(work, struct link_session, free_work);

	link_holds_exit(&session->holds);
	link_device_put(session->link);
	kfree(session);
}

static void link_stopped(struct link_device *link)
{
	if (link->stopping)
		queue_work(link_wq, &link->stopping->free_work);
	link->stopping = NULL;
}

static long link_start_result(struct link_device *link, unsigned int used)
{
	s64 result = le64_to_cpu(link->start.reply.result);

	if (used != sizeof(link->start.reply) || !result || result < -EHWPOISON)
		return -EIO;
	if (result > 0 && (result > min_t(u64, link->arena.len, INT_MAX) || !PAGE_ALIGNED(result)))
		return -EIO;
	return result;
}

static void link_answered(struct link_device *link, struct link_message *message, unsigned int used)
{
	struct link_session *session = link->open;

	message->busy = false;
	if (message == &link->stop) {
		link_stopped(link);
		return;
	}
	/* If the open session has not started, the answer belongs to an earlier session. */
	if (message == &link->revoke || !session || !session->started)
		return;

	if (message == &link->watch) {
		session->over = true;
		return;
	}
	session->result = link_start_result(link, used);
	if (session->result > 0)
		link_send(link, &link->watch, VIRTIO_DEVFILE_LINK_OP_WAIT);
	else
		session->over = true;
}

void link_session_interrupt(struct virtqueue *vq)
{
	struct link_device *link = vq->vdev->priv;
	struct link_message *message;
	unsigned int used;

	scoped_guard(spinlock_irqsave, &link->lock) {
		while ((message = virtqueue_get_buf(vq, &used)))
			link_answered(link, message, used);
	}
	wake_up_all(&link->wait);
}

void link_session_after_reset(struct link_device *link)
{
	spin_lock_irq(&link->lock);
	link->reset = true;
	link_stopped(link);
	spin_unlock_irq(&link->lock);
	wake_up_all(&link->wait);
}

struct link_session *link_session_open(struct link_device *link)
{
	struct link_session *session = kzalloc(sizeof(*session), GFP_KERNEL);
	bool busy;

	if (!session)
		return ERR_PTR(-ENOMEM);
	session->link = link;
	link_holds_init(&session->holds);
	INIT_WORK(&session->free_work, link_session_free);

	spin_lock_irq(&link->lock);
	busy = link->open;
	if (!busy)
		link->open = session;
	spin_unlock_irq(&link->lock);
	if (busy) {
		kfree(session);
		return ERR_PTR(-EBUSY);
	}
	kref_get(&link->kref);
	return session;
}

/*
 * Sends START if the previous session's messages are all answered. Returns whether there is a
 * @result.
 */
static bool link_session_try_start(struct link_session *session, long *result)
{
	struct link_device *link = session->link;

	spin_lock_irq(&link->lock);
	if (!session->started && link->epoch.up && !link->ending &&
	    !link->start.busy && !link->watch.busy && !link->stop.busy) {
		session->started = true;
		link_send(link, &link->start, VIRTIO_DEVFILE_LINK_OP_START);
	}
	*result = link->closed ? -ENODEV : session->result;
	spin_unlock_irq(&link->lock);
	return *result;
}

/* Starts the session. A repeated call, as after a signal, waits for the same START. */
long link_session_start(struct link_session *session)
{
	long result;

	if (wait_event_interruptible(session->link->wait, link_session_try_start(session, &result)))
		return -ERESTARTSYS;
	return result;
}

/* Returns 0 unless the session has started. */
size_t link_session_arena_size(struct link_session *session)
{
	long result;

	spin_lock_irq(&session->link->lock);
	result = session->result;
	spin_unlock_irq(&session->link->lock);
	return max(result, 0L);
}

bool link_session_is_over(struct link_session *session)
{
	bool over;

	spin_lock_irq(&session->link->lock);
	over = session->over || session->link->ending;
	spin_unlock_irq(&session->link->lock);
	return over;
}

/* Sends STOP, once. Returns true when none of the session's pages can be in a window any more. */
static bool link_session_stop(struct link_session *session)
{
	struct link_device *link = session->link;

	lockdep_assert_held(&link->lock);
	if (!session->started || link->reset)
		return true;
	if (!session->stopped)
		link_send(link, &link->stop, VIRTIO_DEVFILE_LINK_OP_STOP);
	session->stopped = true;
	session->over = true;
	return !link->stop.busy;
}

static bool link_session_try_halt(struct link_session *session)
{
	bool stopped;

	spin_lock_irq(&session->link->lock);
	stopped = link_session_stop(session);
	spin_unlock_irq(&session->link->lock);
	return stopped;
}

/* Ends the session and, unlike link_session_close(), waits for the relay. */
void link_session_halt(struct link_session *session)
{
	wait_event_idle(session->link->wait, link_session_try_halt(session));
}

/*
 * Sends REVOKE once the message is free, and stores its id in @id. Returns whether the pages have
 * left the guest's window.
 */
static bool link_session_try_revoke(struct link_session *session, u32 token, __le64 *id)
{
	struct link_device *link = session->link;
	struct link_message *message = &link->revoke;
	bool left = false;

	spin_lock_irq(&link->lock);
	if (link->reset) {
		left = true;
	} else if (*id) {
		left = !message->busy || message->request.id != *id;
	} else if (!message->busy) {
		message->token = cpu_to_le32(token);
		link_send(link, message, VIRTIO_DEVFILE_LINK_OP_REVOKE);
		*id = message->request.id;
	}
	spin_unlock_irq(&link->lock);
	return left;
}

/* Returns once the pages of the hold with this token are in no window. */
void link_session_revoke(struct link_session *session, u32 token)
{
	__le64 id = 0;

	wait_event_idle(session->link->wait, link_session_try_revoke(session, token, &id));
}

/* The caller must hold its own reference to the link, since the session may be freed at once. */
void link_session_close(struct link_session *session)
{
	struct link_device *link = session->link;

	spin_lock_irq(&link->lock);
	link->open = NULL;
	if (link_session_stop(session))
		queue_work(link_wq, &session->free_work);
	else
		link->stopping = session;
	spin_unlock_irq(&link->lock);
}
