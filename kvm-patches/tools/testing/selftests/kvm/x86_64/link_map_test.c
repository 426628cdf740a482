// SPDX-License-Identifier: GPL-2.0-only
/*
 * Tests for KVM_LINK_MAP: mapping the server's pages, and every way of revoking
 * them.
 */
#include <fcntl.h>
#include <sys/resource.h>

#include "link_util.h"

#define WINDOW		LINK_PAGE(LINK_PAGES)
#define EXTRA		LINK_PAGE(2 * LINK_PAGES)
#define NOWHERE		LINK_PAGE(LINK_SPAN - 1)
#define WINDOW_PAGES	3
#define WINDOW_SIZE	(WINDOW_PAGES * PAGE_SIZE)
/* The last page of the BIOS: memory without a refcount that every PC has. */
#define BIOS_PAGE	0xff000

static const struct kvm_link_run scattered[] = {
	{ LINK_PAGE(9), PAGE_SIZE },
	{ LINK_PAGE(4), 2 * PAGE_SIZE },
};

FIXTURE(link) {
	struct link_vm client, server;
	int link;
	char *window;
};

static void set_up(struct _test_data_link *self)
{
	int i;

	link_vm_create(&self->client, 0);
	link_vm_create(&self->server, KVM_LINK_PORT_SERVER);
	self->link = link_connect(&self->server, &self->client);
	TEST_ASSERT(self->link >= 0, "cannot connect: %d", self->link);
	self->window = mmap(NULL, WINDOW_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
			    -1, 0);
	vm_set_user_memory_region(self->client.vm, LINK_SLOT + 1, 0, WINDOW, WINDOW_SIZE,
				  self->window);
	for (i = 1; i < LINK_PAGES; i++)
		*(long *)link_hva(&self->server, LINK_PAGE(i)) = i;
}

FIXTURE_SETUP(link)
{
	set_up(self);
}

FIXTURE_TEARDOWN(link)
{
	link_vm_destroy(&self->client);
	link_vm_destroy(&self->server);
}

static int map(int link, const struct kvm_link_run *runs, u32 nr_runs, u32 flags)
{
	struct kvm_link_map_args args = { (unsigned long)runs, nr_runs, flags };

	return link_ioctl(link, KVM_LINK_MAP, &args);
}

static int map_one(int link, u64 gpa, u64 len)
{
	return map(link, &(struct kvm_link_run){ gpa, len }, 1, KVM_LINK_MAP_WRITE);
}

/* Closes @fd, so that the VMA holds the only reference to the map. */
static void mmap_window(struct _test_data_link *self, int fd, size_t len)
{
	TEST_ASSERT(fd >= 0, "cannot map: %d", fd);
	TEST_ASSERT_EQ(mmap(self->window, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd,
			    0), (void *)self->window);
	close(fd);
}

static void mmap_scattered(struct _test_data_link *self)
{
	mmap_window(self, map(self->link, scattered, 2, KVM_LINK_MAP_WRITE), WINDOW_SIZE);
}

static void clear_window(struct _test_data_link *self)
{
	mmap(self->window, WINDOW_SIZE, PROT_READ | PROT_WRITE,
	     MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

static long peek(struct _test_data_link *self, int page)
{
	return link_guest_do(&self->client, LINK_PEEK, WINDOW + page * PAGE_SIZE, 0);
}

static long pinned_kib(void)
{
	FILE *status = fopen("/proc/self/status", "r");
	char line[256];
	long kib = -1;

	while (fgets(line, sizeof(line), status) && sscanf(line, "VmPin: %ld", &kib) != 1)
		;
	fclose(status);
	return kib;
}

TEST_F(link, shared_until_unmapped)
{
	mmap_scattered(self);
	EXPECT_EQ(peek(self, 0), 9);
	EXPECT_EQ(peek(self, 1), 4);
	EXPECT_EQ(peek(self, 2), 5);
	link_guest_do(&self->client, LINK_POKE, WINDOW, 77);
	EXPECT_EQ(link_guest_do(&self->server, LINK_PEEK, LINK_PAGE(9), 0), 77);
	EXPECT_EQ(pinned_kib(), WINDOW_SIZE / 1024);

	clear_window(self);
	EXPECT_EQ(peek(self, 0), 0);
	EXPECT_EQ(link_stats(self->link).mapped_pages, 0);
	EXPECT_EQ(pinned_kib(), 0);
}

TEST_F(link, part_of_a_huge_page)
{
	const size_t size = 2 << 20;
	char *huge = aligned_alloc(size, size);

	memset(huge, 1, size);
	if (madvise(huge, size, MADV_COLLAPSE))
		SKIP(return, "no transparent huge pages");
	vm_set_user_memory_region(self->server.vm, LINK_SLOT + 1, 0, EXTRA, size, huge);
	mmap_window(self, map_one(self->link, EXTRA + 3 * PAGE_SIZE, PAGE_SIZE), PAGE_SIZE);
	EXPECT_EQ(peek(self, 0), 0x0101010101010101);
}

TEST_F(link, access)
{
	int fd = map(self->link, scattered, 2, 0);
	long *view = mmap(NULL, WINDOW_SIZE, PROT_READ, MAP_SHARED, fd, 0);

	ASSERT_NE(view, MAP_FAILED);
	EXPECT_EQ(*view, 9);
	EXPECT_EQ(mprotect(view, WINDOW_SIZE, PROT_READ | PROT_WRITE), -1);
	EXPECT_EQ(mmap(NULL, WINDOW_SIZE, PROT_WRITE, MAP_SHARED, fd, 0), MAP_FAILED);
	EXPECT_EQ(mmap(NULL, WINDOW_SIZE, PROT_READ, MAP_PRIVATE, fd, 0), MAP_FAILED);
	EXPECT_EQ(mmap(NULL, WINDOW_SIZE, PROT_READ, MAP_SHARED, fd, PAGE_SIZE), MAP_FAILED);
}

TEST_F(link, only_what_the_server_can_write)
{
	/*
	 * The page after this slot is mapped in the process, but is not the
	 * server's.
	 */
	vm_set_user_memory_region(self->server.vm, LINK_SLOT + 1, 0, EXTRA, PAGE_SIZE,
				  self->client.ram);
	vm_set_user_memory_region(self->server.vm, LINK_SLOT + 2, KVM_MEM_READONLY, WINDOW,
				  PAGE_SIZE, self->client.ram);
	EXPECT_EQ(map_one(self->link, EXTRA, 2 * PAGE_SIZE), -EFAULT);
	EXPECT_EQ(map_one(self->link, WINDOW, PAGE_SIZE), -EFAULT);
	EXPECT_EQ(map_one(self->link, NOWHERE, PAGE_SIZE), -EFAULT);
	EXPECT_EQ(map_one(self->link, LINK_GPA + 1, PAGE_SIZE), -EINVAL);
	EXPECT_EQ(map_one(self->link, LINK_GPA, 0), -EINVAL);
	EXPECT_EQ(map_one(self->link, LINK_GPA, -PAGE_SIZE), -ENOMEM);
	EXPECT_EQ(pinned_kib(), 0);
}

TEST_F(link, one_client_at_a_time)
{
	struct link_vm other;
	int link, again;

	link_vm_create(&other, 0);
	link = link_ioctl(link_port(&self->server, KVM_LINK_PORT_SERVER, LINK_ID + 1),
			  KVM_LINK_CONNECT, other.port);
	ASSERT_GE(link, 0);
	/* An alias of the same host page at another gpa must be refused too. */
	vm_set_user_memory_region(self->server.vm, LINK_SLOT + 1, 0, EXTRA, PAGE_SIZE,
				  link_hva(&self->server, LINK_PAGE(9)));

	mmap_scattered(self);
	again = map_one(self->link, LINK_PAGE(9), PAGE_SIZE);
	ASSERT_GE(again, 0);
	EXPECT_EQ(map_one(link, LINK_PAGE(8), 2 * PAGE_SIZE), -EBUSY);
	EXPECT_GE(map_one(self->link, LINK_PAGE(8), PAGE_SIZE), 0);
	clear_window(self);
	EXPECT_EQ(map_one(link, EXTRA, PAGE_SIZE), -EBUSY);
	close(again);
	EXPECT_GE(map_one(link, EXTRA, PAGE_SIZE), 0);
	link_vm_destroy(&other);
}

TEST_F(link, pins_count_against_the_servers_limit)
{
	struct rlimit limit = { WINDOW_SIZE, WINDOW_SIZE };
	uid_t user = geteuid();
	int link;

	ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
	/* Root would have CAP_IPC_LOCK. */
	if (!user)
		ASSERT_EQ(seteuid(65534), 0);
	close(self->link);
	link = link_ioctl(link_port(&self->server, KVM_LINK_PORT_SERVER, LINK_ID),
			  KVM_LINK_CONNECT, self->client.port);
	ASSERT_EQ(seteuid(user), 0);
	EXPECT_GE(map(link, scattered, 2, 0), 0);
	EXPECT_EQ(map_one(link, LINK_PAGE(1), PAGE_SIZE), -ENOMEM);
}

enum ending { REVOKE_CLIENT, REVOKE_SERVER, CLOSE_LINK, END_SERVER, END_CLIENT, UNMAP, NR_ENDINGS };

static void end(struct _test_data_link *self, enum ending how)
{
	if (how == REVOKE_CLIENT)
		ioctl(self->client.port, KVM_LINK_REVOKE);
	else if (how == REVOKE_SERVER)
		ioctl(self->server.port, KVM_LINK_REVOKE);
	else if (how == CLOSE_LINK)
		close(self->link);
	else if (how == END_SERVER)
		link_vm_destroy(&self->server);
	else if (how == END_CLIENT)
		link_vm_destroy(&self->client);
	else
		clear_window(self);
}

/*
 * Tries every ordered pair of endings first, followed by the remaining endings.
 */
TEST_F_TIMEOUT(link, pages_vanish_in_any_order, 600)
{
	int first, second, i;

	for (first = 0; first < NR_ENDINGS; first++) {
		for (second = 0; second < NR_ENDINGS; second++) {
			struct _test_data_link round;

			if (first == second)
				continue;
			set_up(&round);
			mmap_scattered(&round);
			ASSERT_EQ(peek(&round, 0), 9);

			end(&round, first);
			EXPECT_EQ(pinned_kib(), 0);
			EXPECT_EQ(*(long *)round.window, 0);
			if (round.client.vm) {
				EXPECT_EQ(peek(&round, 0), 0);
				link_guest_do(&round.client, LINK_POKE, WINDOW, 77);
			}
			EXPECT_EQ(*(long *)link_hva(&round.server, LINK_PAGE(9)), 9);

			for (i = 0; i < NR_ENDINGS; i++) {
				if ((second + i) % NR_ENDINGS != first)
					end(&round, (second + i) % NR_ENDINGS);
			}
			close(round.client.port);
			close(round.server.port);
		}
	}
}

TEST_F(link, device_memory_goes_with_the_servers_mapping)
{
	int mem = open("/dev/mem", O_RDWR | O_SYNC);
	long *io = mmap(NULL, PAGE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, mem, BIOS_PAGE);
	const int reset_vector = 0xff0;

	if (io == MAP_FAILED)
		SKIP(return, "cannot map /dev/mem");
	vm_set_user_memory_region(self->server.vm, LINK_SLOT + 1, 0, EXTRA, PAGE_SIZE, io);
	mmap_window(self, map_one(self->link, EXTRA, PAGE_SIZE), PAGE_SIZE);
	ASSERT_NE(io[reset_vector / 8], 0);
	EXPECT_EQ(link_guest_do(&self->client, LINK_PEEK, WINDOW + reset_vector, 0),
		  io[reset_vector / 8]);
	EXPECT_EQ(pinned_kib(), 0);

	munmap(io, PAGE_SIZE);
	EXPECT_EQ(link_guest_do(&self->client, LINK_PEEK, WINDOW + reset_vector, 0), 0);
}

TEST_F(link, no_map_of_a_map)
{
	mmap_scattered(self);
	vm_set_user_memory_region(self->server.vm, LINK_SLOT + 1, 0, EXTRA, PAGE_SIZE,
				  self->window);
	EXPECT_EQ(map_one(self->link, EXTRA, PAGE_SIZE), -EFAULT);
}

int main(int argc, char *argv[])
{
	TEST_REQUIRE(kvm_has_cap(KVM_CAP_LINK));
	return test_harness_run(argc, argv);
}
