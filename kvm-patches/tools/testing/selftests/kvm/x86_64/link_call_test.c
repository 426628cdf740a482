// SPDX-License-Identifier: GPL-2.0-only
/* Tests for KVM_HC_LINK: its operations, and the calls that it must refuse. */
#include <linux/bitmap.h>
#include <linux/virtio_ring.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include "apic.h"
#include "link_util.h"

#define QUEUE_SIZE	2048
/* Addresses in the client. */
#define DESC		LINK_PAGE(1)
#define AVAIL		LINK_PAGE(9)
#define USED		LINK_PAGE(11)
#define TABLE		LINK_PAGE(16)
/* REQUEST and REPLY each cross a page boundary. */
#define REQUEST		(LINK_PAGE(20) - 3)
#define REPLY		(LINK_PAGE(22) - 5)
#define BULK		LINK_PAGE(128)
#define BULK_SIZE	(KVM_LINK_MAX_CALL_PAGES * PAGE_SIZE)
#define ROM		LINK_PAGE(LINK_PAGES)
#define NOWHERE		LINK_PAGE(LINK_SPAN - 1)
/* Addresses in the server. */
#define CALL		LINK_PAGE(1)
#define BUFFER		LINK_PAGE(2)

#define NEXT		VRING_DESC_F_NEXT
#define WRITE		VRING_DESC_F_WRITE
#define INDIRECT	VRING_DESC_F_INDIRECT

#define REQUEST_TEXT	"0123456789"
#define REQUEST_LEN	10
#define REPLY_LEN	16

FIXTURE(link) {
	struct link_vm client, server;
	int link, kick, call, irq;
	struct vring_desc *desc;
	struct vring_avail *avail;
	struct vring_used *used;
	struct kvm_link_call *args;
	char *buffer, *reply;
};

static int start_queue(struct _test_data_link *self, u16 index, u64 avail, u16 next_avail)
{
	struct kvm_link_queue_args args = {
		.desc = DESC, .avail = avail, .used = USED, .index = index, .size = QUEUE_SIZE,
		.next_avail = next_avail, .kick_fd = self->kick, .call_fd = self->call,
	};

	return link_ioctl(self->link, KVM_LINK_START_QUEUE, &args);
}

static bool signalled(int fd)
{
	eventfd_t count;

	return !eventfd_read(fd, &count);
}

FIXTURE_SETUP(link)
{
	struct kvm_link_irq_args irq = {};
	int i;

	link_vm_create(&self->client, KVM_LINK_PORT_LOG_DIRTY);
	link_vm_create(&self->server, KVM_LINK_PORT_SERVER);
	self->link = link_connect(&self->server, &self->client);
	ASSERT_GE(self->link, 0);
	self->kick = eventfd(0, EFD_NONBLOCK);
	self->call = eventfd(0, EFD_NONBLOCK);
	self->irq = eventfd(0, EFD_NONBLOCK);
	irq.fd = self->irq;
	ASSERT_EQ(link_ioctl(self->link, KVM_LINK_SET_IRQ, &irq), 0);
	ASSERT_EQ(start_queue(self, 0, AVAIL, 0), 0);
	ASSERT_TRUE(signalled(self->call));
	ASSERT_TRUE(signalled(self->irq));

	self->desc = link_hva(&self->client, DESC);
	self->avail = link_hva(&self->client, AVAIL);
	self->used = link_hva(&self->client, USED);
	self->reply = link_hva(&self->client, REPLY);
	self->args = link_hva(&self->server, CALL);
	self->buffer = link_hva(&self->server, BUFFER);
	memcpy(link_hva(&self->client, REQUEST), REQUEST_TEXT "secret", REQUEST_LEN + 6);
	self->desc[0] = (struct vring_desc){ REQUEST, 4, NEXT, 1 };
	self->desc[1] = (struct vring_desc){ REQUEST + 4, REQUEST_LEN - 4, NEXT, 2 };
	self->desc[2] = (struct vring_desc){ REPLY, REPLY_LEN, WRITE };
	for (i = 0; i < 2 * KVM_LINK_MAX_CALL_PAGES; i++)
		self->args->pages[i] = BUFFER + i * PAGE_SIZE;
}

FIXTURE_TEARDOWN(link)
{
	link_vm_destroy(&self->client);
	link_vm_destroy(&self->server);
}

static void offer(struct _test_data_link *self, u16 head)
{
	self->avail->ring[self->avail->idx % QUEUE_SIZE] = head;
	self->avail->idx++;
}

static long call_from(struct link_vm *vm, const struct kvm_link_call *args)
{
	struct kvm_link_call *call = link_hva(vm, CALL);

	*call = *args;
	call->port = args->port ?: LINK_ID;
	return link_guest_do(vm, LINK_HYPERCALL, CALL, 0);
}

#define call(OP, ...) \
	call_from(&self->server, &(struct kvm_link_call){ .op = KVM_LINK_OP_##OP, __VA_ARGS__ })

static u64 take(struct _test_data_link *self, u16 head)
{
	offer(self, head);
	TEST_ASSERT_EQ(call(TAKE), KVM_LINK_TAKEN);
	return self->args->grant;
}

static bool is_zero(const char *bytes, size_t len)
{
	return !bytes[0] && !memcmp(bytes, bytes + 1, len - 1);
}

TEST_F(link, round_trip)
{
	u64 grant;

	EXPECT_EQ(call(TAKE), 0);
	offer(self, 0);
	ASSERT_EQ(call(TAKE, .len = 64), KVM_LINK_TAKEN);
	grant = self->args->grant;
	EXPECT_EQ(self->args->readable, REQUEST_LEN);
	EXPECT_EQ(self->args->writable, REPLY_LEN);
	EXPECT_STREQ(self->buffer, REQUEST_TEXT);

	EXPECT_EQ(call(READ, .grant = grant, .offset = 3, .len = 4), 0);
	EXPECT_STREQ(self->buffer, "3456456789");
	EXPECT_EQ(call(WRITE, .grant = grant, .offset = 2, .len = 6), 0);
	EXPECT_EQ(self->used->idx, 0);
	EXPECT_EQ(call(COMPLETE, .grant = grant, .len = 2, .used = 8), 0);
	EXPECT_STREQ(self->reply, "34345645");
	EXPECT_EQ(self->used->idx, 1);
	EXPECT_EQ(self->used->ring[0].id, 0);
	EXPECT_EQ(self->used->ring[0].len, 8);
	EXPECT_TRUE(signalled(self->call));

	self->avail->flags = VRING_AVAIL_F_NO_INTERRUPT;
	EXPECT_EQ(call(COMPLETE, .grant = take(self, 2)), 0);
	EXPECT_EQ(self->used->ring[1].id, 2);
	EXPECT_FALSE(signalled(self->call));
}

TEST_F(link, indirect_table)
{
	memcpy(link_hva(&self->client, TABLE), self->desc, 3 * sizeof(*self->desc));
	self->desc[3] = (struct vring_desc){ TABLE, 3 * sizeof(*self->desc), INDIRECT };
	EXPECT_EQ(call(READ, .grant = take(self, 3), .len = REQUEST_LEN), 0);
	EXPECT_STREQ(self->buffer, REQUEST_TEXT);
}

TEST_F(link, bounds_and_direction)
{
	u64 grant = take(self, 0);

	memcpy(self->reply, "old", 3);
	EXPECT_EQ(call(READ, .grant = grant, .len = REQUEST_LEN + 1), -ERANGE);
	EXPECT_EQ(call(READ, .grant = grant, .offset = REQUEST_LEN, .len = 1), -ERANGE);
	EXPECT_TRUE(is_zero(self->buffer, PAGE_SIZE));
	EXPECT_EQ(call(WRITE, .grant = grant, .len = REPLY_LEN + 1), -ERANGE);
	/* An offset of -1 would wrap around into the readable part. */
	EXPECT_EQ(call(WRITE, .grant = grant, .offset = -1, .len = 1), -ERANGE);
	EXPECT_EQ(call(COMPLETE, .grant = grant, .used = REPLY_LEN + 1), -ERANGE);
	EXPECT_STREQ(self->reply, "old");
	EXPECT_STREQ(link_hva(&self->client, REQUEST), REQUEST_TEXT "secret");

	EXPECT_EQ(call(READ, .grant = take(self, 2), .len = 1), -ERANGE);
	self->desc[1].flags = 0;
	EXPECT_EQ(call(WRITE, .grant = take(self, 1), .len = 1), -ERANGE);
}

TEST_F(link, chain_is_read_once)
{
	u64 grant = take(self, 0);

	self->desc[1].addr = REQUEST + REQUEST_LEN;
	EXPECT_EQ(call(READ, .grant = grant, .len = REQUEST_LEN), 0);
	EXPECT_STREQ(self->buffer, REQUEST_TEXT);
}

TEST_F(link, grant_ends_with_completion)
{
	u64 grant = take(self, 0);

	ASSERT_EQ(call(COMPLETE, .grant = grant), 0);
	EXPECT_EQ(call(READ, .grant = grant, .len = 1), -ENOENT);
	/* The id stays invalid after another chain has reused its slot. */
	take(self, 0);
	EXPECT_EQ(call(WRITE, .grant = grant, .len = 1), -ENOENT);
	EXPECT_EQ(call(COMPLETE, .grant = grant), -ENOENT);
	EXPECT_EQ(self->used->idx, 1);
}

TEST_F(link, grant_ends_with_the_link)
{
	u64 grant = take(self, 0);

	close(self->link);
	EXPECT_EQ(call(READ, .grant = grant, .len = 1), -ENODEV);
	self->link = link_connect(&self->server, &self->client);
	ASSERT_EQ(start_queue(self, 0, AVAIL, 1), 0);
	EXPECT_EQ(call(READ, .grant = grant, .len = 1), -ENOENT);

	grant = take(self, 0);
	link_vm_destroy(&self->client);
	EXPECT_EQ(call(READ, .grant = grant, .len = 1), -ENODEV);
	EXPECT_EQ(link_connect(&self->server, &self->client), -ENODEV);
}

TEST_F(link, stopped_queue_is_left_alone)
{
	u64 grant = take(self, 0);

	offer(self, 2);
	ASSERT_EQ(link_ioctl(self->link, KVM_LINK_STOP_QUEUE, 0), 1);
	EXPECT_EQ(call(TAKE), 0);
	EXPECT_EQ(call(WRITE, .grant = grant, .len = 1), -EAGAIN);
	EXPECT_EQ(call(COMPLETE, .grant = grant), -EAGAIN);
	ASSERT_EQ(start_queue(self, 0, AVAIL, 1), 0);
	EXPECT_EQ(call(COMPLETE, .grant = grant), 0);
	EXPECT_EQ(self->used->idx, 1);
	EXPECT_EQ(call(TAKE), KVM_LINK_TAKEN);
}

/* Checks that exactly the pages of @gpas are dirty in the client, and clears the log. */
static void assert_dirty(struct _test_data_link *self, const u64 *gpas, int nr_gpas)
{
	DECLARE_BITMAP(expected, LINK_PAGES) = {};
	DECLARE_BITMAP(dirty, LINK_PAGES);
	int i;

	for (i = 0; i < nr_gpas; i++)
		__set_bit((gpas[i] - LINK_GPA) / PAGE_SIZE, expected);
	kvm_vm_get_dirty_log(self->client.vm, LINK_SLOT, dirty);
	for (i = 0; i < LINK_PAGES; i++)
		TEST_ASSERT(test_bit(i, dirty) == test_bit(i, expected), "page %d is wrong", i);
}

TEST_F(link, exactly_the_written_pages_are_logged)
{
	u64 grant = take(self, 0);

	vm_set_user_memory_region(self->client.vm, LINK_SLOT, KVM_MEM_LOG_DIRTY_PAGES, LINK_GPA,
				  LINK_PAGES * PAGE_SIZE, self->client.ram);
	ASSERT_EQ(call(READ, .grant = grant, .len = REQUEST_LEN), 0);
	assert_dirty(self, NULL, 0);
	ASSERT_EQ(call(WRITE, .grant = grant, .len = REPLY_LEN), 0);
	assert_dirty(self, (u64[]){ REPLY, REPLY + REPLY_LEN - 1 }, 2);
	ASSERT_EQ(call(COMPLETE, .grant = grant, .len = 1, .used = REPLY_LEN), 0);
	assert_dirty(self, (u64[]){ REPLY, USED }, 2);
}

TEST(dirty_ring_cannot_be_logged_to)
{
	struct link_vm client = { .vm = vm_create_barebones() };

	vm_enable_dirty_ring(client.vm, 4096 * sizeof(struct kvm_dirty_gfn));
	EXPECT_EQ(link_port(&client, KVM_LINK_PORT_LOG_DIRTY, 0), -EOPNOTSUPP);
	link_vm_destroy(&client);
}

struct writer {
	struct link_vm vm;
	u64 grant;
	long error;
};

static void *write_until_refused(void *arg)
{
	struct writer *writer = arg;
	struct kvm_link_call args = {
		.op = KVM_LINK_OP_WRITE, .grant = writer->grant, .len = BULK_SIZE,
	};

	do {
		writer->error = call_from(&writer->vm, &args);
	} while (!writer->error);
	return NULL;
}

/*
 * Calls @end while another thread is copying, and checks that no byte of the
 * client changes after @end returns.  Returns the error that stopped the
 * copies.
 */
static long race(struct _test_data_link *self,
		 void (*end)(struct _test_data_link *self, u64 grant))
{
	char *bulk = link_hva(&self->client, BULK);
	struct writer writer = { self->server };
	pthread_t thread;

	self->desc[3] = (struct vring_desc){ BULK, BULK_SIZE, WRITE };
	memset(self->buffer, 1, BULK_SIZE);
	writer.grant = take(self, 3);
	pthread_create(&thread, NULL, write_until_refused, &writer);
	while (!READ_ONCE(bulk[BULK_SIZE - 1]))
		sched_yield();
	end(self, writer.grant);
	memset(bulk, 0, BULK_SIZE);
	pthread_join(thread, NULL);
	TEST_ASSERT(is_zero(bulk, BULK_SIZE), "a copy has outlasted its grant");
	return writer.error;
}

static void end_by_revoking(struct _test_data_link *self, u64 grant)
{
	TEST_ASSERT_EQ(link_ioctl(self->client.port, KVM_LINK_REVOKE, 0), 0);
}

TEST_F(link, copy_races_revocation)
{
	EXPECT_EQ(race(self, end_by_revoking), -ENODEV);
}

static void guest_complete(u64 gpa)
{
	GUEST_SYNC(kvm_hypercall(KVM_HC_LINK, gpa, 0, 0, 0));
}

static void end_by_completing(struct _test_data_link *self, u64 grant)
{
	struct kvm_vcpu *second = vm_vcpu_add(self->server.vm, 1, guest_complete);
	struct kvm_link_call *args = link_hva(&self->server, BULK);

	*args = (struct kvm_link_call){ LINK_ID, KVM_LINK_OP_COMPLETE, .grant = grant };
	vcpu_args_set(second, 1, BULK);
	vcpu_run(second);
	TEST_ASSERT_EQ(self->used->idx, 1);
}

TEST_F(link, copy_races_completion)
{
	EXPECT_EQ(race(self, end_by_completing), -ENOENT);
}

TEST_F(link, only_the_linked_server)
{
	struct kvm_link_call args = { .op = KVM_LINK_OP_TAKE };
	struct link_vm other;

	offer(self, 0);
	link_vm_create(&other, KVM_LINK_PORT_SERVER);
	EXPECT_EQ(call_from(&other, &args), -ENODEV);
	EXPECT_EQ(call(TAKE, .port = LINK_ID + 1), -ENODEV);
	EXPECT_EQ(call_from(&self->client, &args), -ENODEV);
	EXPECT_EQ(link_stats(self->link).requests, 0);

	EXPECT_EQ(link_connect(&other, &self->client), -EBUSY);
	EXPECT_EQ(link_connect(&other, &self->server), -EINVAL);
	EXPECT_EQ(link_ioctl(other.port, KVM_LINK_CONNECT, self->kick), -EBADF);
	EXPECT_EQ(link_ioctl(other.port, KVM_LINK_CONNECT, link_port(&other, 0, 0)), -EINVAL);
	link_vm_destroy(&other);
}

static void allow_user(struct kvm_vm *vm, u64 table, int level)
{
	u64 *pte = addr_gpa2hva(vm, table);
	int i;

	for (i = 0; i < 512; i++) {
		if (!(pte[i] & PTE_PRESENT_MASK))
			continue;
		pte[i] |= PTE_USER_MASK;
		if (level > PG_LEVEL_4K)
			allow_user(vm, PTE_GET_PA(pte[i]), level - 1);
	}
}

TEST_F(link, not_from_user_mode)
{
	struct kvm_vcpu *vcpu = self->server.vcpu;
	struct kvm_sregs sregs;
	struct kvm_regs regs;

	allow_user(self->server.vm, self->server.vm->pgd, PG_LEVEL_512G);
	vcpu_sregs_get(vcpu, &sregs);
	sregs.cs.dpl = 3;
	sregs.cs.selector |= 3;
	sregs.ss = sregs.ds;
	sregs.ss.dpl = 3;
	sregs.ss.selector |= 3;
	vcpu_sregs_set(vcpu, &sregs);
	vcpu_regs_get(vcpu, &regs);
	/* IOPL 3, for the ucall. */
	regs.rflags |= 3 << 12;
	vcpu_regs_set(vcpu, &regs);

	offer(self, 0);
	EXPECT_EQ(call(TAKE), -KVM_EPERM);
	EXPECT_EQ(link_stats(self->link).requests, 0);
}

TEST_F(link, bad_calls)
{
	u64 grant = take(self, 0);

	EXPECT_EQ(link_guest_do(&self->server, LINK_HYPERCALL, NOWHERE, 0), -EFAULT);
	EXPECT_EQ(call(COMPLETE + 1, .grant = grant), -EINVAL);
	EXPECT_EQ(call(TAKE, .channel = KVM_LINK_MAX_CHANNELS), -EINVAL);
	EXPECT_EQ(call(TAKE, .flags = 2), -EINVAL);
	self->args->pages[0] = NOWHERE;
	EXPECT_EQ(call(READ, .grant = grant, .len = 1), -EFAULT);
	EXPECT_EQ(start_queue(self, 0, AVAIL, 0), -EBUSY);
	EXPECT_EQ(start_queue(self, 1, AVAIL - 1, 0), -EINVAL);
	EXPECT_EQ(start_queue(self, KVM_LINK_MAX_QUEUES, AVAIL, 0), -EINVAL);
}

TEST_F(link, work_is_bounded)
{
	int i;

	EXPECT_EQ(call(TAKE, .poll_ns = KVM_LINK_MAX_POLL_NS + 1), -EINVAL);
	self->desc[3] = (struct vring_desc){ BULK, BULK_SIZE + 1, WRITE };
	EXPECT_EQ(call(WRITE, .grant = take(self, 3), .len = BULK_SIZE + 1), -E2BIG);

	for (i = 1; i < KVM_LINK_MAX_GRANTS; i++)
		take(self, 0);
	offer(self, 0);
	EXPECT_EQ(call(TAKE), -EBUSY);
}

TEST_F(link, descriptors_in_flight_are_bounded)
{
	struct vring_desc *table = link_hva(&self->client, BULK);
	long taken = 0;
	int i;

	for (i = 0; i < KVM_LINK_MAX_CHAIN; i++)
		table[i] = (struct vring_desc){ REQUEST, 1, NEXT, i + 1 };
	table[i - 1].flags = 0;
	self->desc[3] = (struct vring_desc){ BULK, i * sizeof(*table), INDIRECT };
	do {
		offer(self, 3);
	} while (call(TAKE) == KVM_LINK_TAKEN && ++taken <= 128);
	EXPECT_EQ(taken, 128);
}

TEST_F(link, malformed_chain_grants_nothing)
{
	const struct vring_desc chains[][2] = {
		{ { REQUEST, 1, NEXT, 3 } },
		{ { REQUEST, 1, NEXT, QUEUE_SIZE } },
		{ { REPLY, 1, WRITE | NEXT, 4 }, { REQUEST, 1 } },
		{ { REQUEST, 2, NEXT, 4 }, { REPLY, -1u, WRITE } },
		{ { -1ull, 2 } },
		{ { NOWHERE, 16, INDIRECT } },
		{ { DESC + 2 * 16, 0, INDIRECT } },
		{ { DESC + 4 * 16, 16, INDIRECT }, { DESC + 2 * 16, 16, INDIRECT } },
	};
	int i;

	for (i = 0; i < ARRAY_SIZE(chains); i++) {
		u64 grant;

		memcpy(&self->desc[3], chains[i], sizeof(chains[i]));
		grant = take(self, 3);
		EXPECT_EQ(self->args->readable | self->args->writable, 0)
			TH_LOG("chain %d", i);
		EXPECT_EQ(call(COMPLETE, .grant = grant), 0);
	}
	EXPECT_EQ(call(READ, .grant = take(self, 0), .len = 1), 0);
}

TEST_F(link, only_memory_that_the_client_can_reach)
{
	vm_set_user_memory_region(self->client.vm, LINK_SLOT + 1, KVM_MEM_READONLY, ROM, PAGE_SIZE,
				  link_hva(&self->client, BULK));
	self->desc[3] = (struct vring_desc){ ROM, 1, WRITE };
	self->desc[4] = (struct vring_desc){ NOWHERE, 1 };
	EXPECT_EQ(call(WRITE, .grant = take(self, 3), .len = 1), -EFAULT);
	EXPECT_EQ(call(READ, .grant = take(self, 4), .len = 1), -EFAULT);
}

TEST_F(link, broken_ring_stops_only_itself)
{
	struct vring_avail *overrun = link_hva(&self->client, TABLE);

	overrun->idx = QUEUE_SIZE + 1;
	ASSERT_EQ(start_queue(self, 1, TABLE, 0), 0);
	ASSERT_EQ(start_queue(self, 2, NOWHERE, 0), 0);
	EXPECT_EQ(call(TAKE), 0);
	EXPECT_EQ(link_stats(self->link).broken_queues, 2);
	overrun->idx = 1;
	EXPECT_EQ(call(TAKE), 0);
	EXPECT_EQ(call(READ, .grant = take(self, 0), .len = 1), 0);
}

TEST_F(link, polling_needs_no_kick_and_one_hypercall)
{
	u64 before;

	EXPECT_EQ(call(COMPLETE, .grant = take(self, 0), .flags = KVM_LINK_CALL_QUIET), 0);
	EXPECT_EQ(self->used->flags, VRING_USED_F_NO_NOTIFY);
	before = link_stats(self->link).hypercalls;
	EXPECT_EQ(call(TAKE, .poll_ns = KVM_LINK_MAX_POLL_NS), 0);
	EXPECT_EQ(link_stats(self->link).hypercalls, before + 1);
	EXPECT_EQ(self->used->flags, 0);

	offer(self, 0);
	offer(self, 2);
	EXPECT_EQ(call(TAKE, .poll_ns = 1000), KVM_LINK_TAKEN | KVM_LINK_MORE);
}

TEST_F(link, kick_becomes_an_interrupt)
{
	struct kvm_irq_routing *routing = kvm_gsi_routing_create();
	struct kvm_ioeventfd kick = { .addr = NOWHERE, .fd = self->kick };
	struct kvm_irqfd irqfd = { .fd = self->irq, .gsi = 32 };
	const int vector = 0x40;
	struct kvm_lapic_state apic;
	u32 *irr = (u32 *)&apic.regs[APIC_IRR + vector / 32 * 16];

	vm_ioctl(self->client.vm, KVM_IOEVENTFD, &kick);
	link_guest_do(&self->client, LINK_POKE, NOWHERE, 0);
	/* Without an irqfd, the eventfd is signalled from a workqueue. */
	while (!signalled(self->irq))
		sched_yield();

	routing->entries[routing->nr++] = (struct kvm_irq_routing_entry){
		.gsi = irqfd.gsi, .type = KVM_IRQ_ROUTING_MSI,
		.u.msi = { .address_lo = APIC_DEFAULT_GPA, .data = vector },
	};
	kvm_gsi_routing_write(self->server.vm, routing);
	vm_ioctl(self->server.vm, KVM_IRQFD, &irqfd);
	vcpu_ioctl(self->server.vcpu, KVM_GET_LAPIC, &apic);
	*(u32 *)&apic.regs[APIC_SPIV] |= APIC_SPIV_APIC_ENABLED;
	vcpu_ioctl(self->server.vcpu, KVM_SET_LAPIC, &apic);
	ASSERT_EQ(*irr, 0);

	link_guest_do(&self->client, LINK_POKE, NOWHERE, 0);
	vcpu_ioctl(self->server.vcpu, KVM_GET_LAPIC, &apic);
	EXPECT_EQ(*irr, 1 << vector % 32);
	EXPECT_EQ(link_stats(self->link).kicks, 2);
}

TEST_F(link, interrupt_is_not_a_kick)
{
	struct kvm_link_irq_args irq = { .fd = self->kick };

	ASSERT_EQ(link_ioctl(self->link, KVM_LINK_SET_IRQ, &irq), 0);
	/* Replacing the eventfd flushes the work that the first call queued. */
	ASSERT_EQ(link_ioctl(self->link, KVM_LINK_SET_IRQ, &irq), 0);
	EXPECT_EQ(link_stats(self->link).kicks, 2);
}

int main(int argc, char *argv[])
{
	TEST_REQUIRE(kvm_has_cap(KVM_CAP_LINK));
	return test_harness_run(argc, argv);
}
