/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Helpers for the link tests.  Each of the two VMs runs one command from the
 * host at a time, and has its test data at LINK_GPA, which is identity mapped.
 */
#ifndef SELFTEST_KVM_LINK_UTIL_H
#define SELFTEST_KVM_LINK_UTIL_H

#include <linux/kvm_link.h>
#include <linux/kvm_para.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include "kselftest_harness.h"
#include "kvm_util.h"
#include "processor.h"

#define LINK_ID		7
#define LINK_SLOT	10
#define LINK_GPA	0xc0000000ul
#define LINK_PAGES	256
/*
 * Pages in each VM's page tables.  Initially only the first LINK_PAGES have a
 * memslot.
 */
#define LINK_SPAN	(4 * LINK_PAGES)
#define LINK_PAGE(n)	(LINK_GPA + (n) * PAGE_SIZE)

enum link_cmd_kind { LINK_HYPERCALL, LINK_PEEK, LINK_POKE };

/* A command for the guest, in LINK_PAGE(0). */
struct link_cmd {
	u64 kind;
	u64 address;
	long value;
};

struct link_vm {
	struct kvm_vm *vm;
	struct kvm_vcpu *vcpu;
	char *ram;
	int port;
};

static inline void link_guest(void)
{
	struct link_cmd *cmd = (void *)LINK_GPA;

	for (;;) {
		u64 address = READ_ONCE(cmd->address);

		switch (READ_ONCE(cmd->kind)) {
		case LINK_HYPERCALL:
			WRITE_ONCE(cmd->value, kvm_hypercall(KVM_HC_LINK, address, 0, 0, 0));
			break;
		case LINK_PEEK:
			WRITE_ONCE(cmd->value, READ_ONCE(*(long *)address));
			break;
		case LINK_POKE:
			WRITE_ONCE(*(long *)address, READ_ONCE(cmd->value));
			break;
		}
		GUEST_SYNC(0);
	}
}

static inline void *link_hva(struct link_vm *vm, u64 gpa)
{
	return vm->ram + (gpa - LINK_GPA);
}

static inline long link_guest_do(struct link_vm *vm, u64 kind, u64 address, long value)
{
	struct link_cmd *cmd = link_hva(vm, LINK_GPA);

	*cmd = (struct link_cmd){ kind, address, value };
	vcpu_run(vm->vcpu);
	TEST_ASSERT_KVM_EXIT_REASON(vm->vcpu, KVM_EXIT_IO);
	return cmd->value;
}

/* Returns a negative errno, as the hypercall does. */
#define link_ioctl(fd, cmd, arg) ({ int r = ioctl(fd, cmd, arg); r < 0 ? -errno : r; })

static inline int link_port(struct link_vm *vm, u32 flags, u32 id)
{
	struct kvm_link_port_args args = { .flags = flags, .id = id };

	return link_ioctl(vm->vm->fd, KVM_CREATE_LINK_PORT, &args);
}

static inline void link_vm_create(struct link_vm *vm, u32 flags)
{
	vm->vm = vm_create_with_one_vcpu(&vm->vcpu, link_guest);
	vm->ram = mmap(NULL, LINK_PAGES * PAGE_SIZE, PROT_READ | PROT_WRITE,
		       MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	TEST_ASSERT(vm->ram != MAP_FAILED, "mmap() failed");
	vm_set_user_memory_region(vm->vm, LINK_SLOT, 0, LINK_GPA, LINK_PAGES * PAGE_SIZE, vm->ram);
	virt_map(vm->vm, LINK_GPA, LINK_GPA, LINK_SPAN);
	vm->port = link_port(vm, flags, LINK_ID);
	TEST_ASSERT(vm->port >= 0, "cannot create a port: %d", vm->port);
}

/* Leaves the port open, as a broker that had been given the port would. */
static inline void link_vm_destroy(struct link_vm *vm)
{
	if (vm->vm)
		kvm_vm_free(vm->vm);
	vm->vm = NULL;
}

static inline int link_connect(struct link_vm *server, struct link_vm *client)
{
	return link_ioctl(server->port, KVM_LINK_CONNECT, client->port);
}

static inline struct kvm_link_stats link_stats(int link)
{
	struct kvm_link_stats stats;

	TEST_ASSERT_EQ(link_ioctl(link, KVM_LINK_GET_STATS, &stats), 0);
	return stats;
}

#endif /* SELFTEST_KVM_LINK_UTIL_H */
