// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * Models of kernel functions, reduced to the effects that matter for a spec. A call of NAME, or of
 * NAME_noprof, runs model_NAME instead. Trailing parameters that do not matter are omitted. No
 * model fails, because a call that fails early accesses no more than a call that succeeds.
 */

typedef unsigned long size_t;

/* The intrinsics, which symex/intrinsics.rs implements. */
int __devfile_read(void *to, const void *from, size_t len);
int __devfile_write(void *to, const void *from, size_t len);
void *__devfile_allocate(size_t len);
void __devfile_free(const void *object);
void __devfile_move(void *to, const void *from, size_t len);
void __devfile_fill(void *to, int byte, size_t len);
void *__devfile_take_descriptor(int fd);
int __devfile_new_descriptor(void);
long __devfile_pin(void);
long __devfile_unknown(void);

#define READS(name) \
	size_t model_##name(void *to, void *from, size_t len) { return __devfile_read(to, from, len); }
READS(copy_from_user) READS(_copy_from_user) READS(__copy_from_user) READS(raw_copy_from_user)
READS(__copy_from_user_inatomic) READS(copy_from_user_nofault) READS(copy_from_user_toio)

#define WRITES(name) \
	size_t model_##name(void *to, void *from, size_t len) { return __devfile_write(to, from, len); }
WRITES(copy_to_user) WRITES(_copy_to_user) WRITES(__copy_to_user) WRITES(raw_copy_to_user)
WRITES(__copy_to_user_inatomic) WRITES(copy_to_user_nofault) WRITES(copy_to_user_fromio)

size_t model_clear_user(void *to, size_t len) { return __devfile_write(to, 0, len); }
size_t model___clear_user(void *to, size_t len) { return __devfile_write(to, 0, len); }
int model_check_zeroed_user(void *from, size_t len) { return !__devfile_read(0, from, len); }

int model_copy_struct_from_user(void *to, size_t known, void *from, size_t len)
{
	__devfile_read(0, from, len);
	__devfile_fill(to, 0, known);
	return __devfile_read(to, from, len < known ? len : known);
}

long model_strncpy_from_user(void *to, void *from, long most)
{
	__devfile_read(to, from, most);
	return __devfile_unknown();
}

long model_strnlen_user(void *from, long most) { return model_strncpy_from_user(0, from, most); }

static void *duplicate(void *from, size_t len)
{
	void *copy = __devfile_allocate(len);

	__devfile_read(copy, from, len);
	return copy;
}

#define DUPLICATES(name) void *model_##name(void *from, size_t len) { return duplicate(from, len); }
DUPLICATES(memdup_user) DUPLICATES(vmemdup_user) DUPLICATES(memdup_user_nul) DUPLICATES(strndup_user)
void *model_memdup_array_user(void *from, size_t n, size_t size) { return duplicate(from, n * size); }
void *model_vmemdup_array_user(void *from, size_t n, size_t size) { return duplicate(from, n * size); }

/* Functions that give a driver access to the caller's memory without a copy. */
#define PINS(name) long model_##name(void) { return __devfile_pin(); }
PINS(get_user_pages) PINS(get_user_pages_fast) PINS(get_user_pages_unlocked)
PINS(get_user_pages_remote) PINS(get_user_pages_fast_only) PINS(pin_user_pages)
PINS(pin_user_pages_fast) PINS(pin_user_pages_unlocked) PINS(pin_user_pages_remote)
PINS(import_ubuf) PINS(import_iovec) PINS(iov_iter_init) PINS(iov_iter_ubuf)
PINS(find_vma) PINS(vma_lookup) PINS(vm_mmap) PINS(vm_munmap) PINS(hmm_range_fault)
PINS(mmu_interval_notifier_insert) PINS(access_process_vm)

/* Functions that look up or create descriptors. */
#define TAKES(name) void *model_##name(int fd) { return __devfile_take_descriptor(fd); }
TAKES(fget) TAKES(fget_raw) TAKES(__fdget) TAKES(__fdget_raw) TAKES(__fdget_pos) TAKES(close_fd)
TAKES(fdget) TAKES(fdget_raw) TAKES(fdget_pos)
/* These could be analysed from the kernel's source, but installed headers do not include it. */
TAKES(eventfd_ctx_fdget) TAKES(eventfd_fget) TAKES(dma_buf_get) TAKES(sync_file_get_fence)
TAKES(sockfd_lookup) TAKES(pidfd_get_pid) TAKES(bpf_prog_get) TAKES(perf_event_get)

#define MAKES(name) int model_##name(void) { return __devfile_new_descriptor(); }
MAKES(get_unused_fd_flags) MAKES(anon_inode_getfd) MAKES(anon_inode_create_getfd) MAKES(dma_buf_fd)
MAKES(receive_fd)
void model_fd_install(void) {}
void model_put_unused_fd(void) {}

/* Functions that allocate, free and copy kernel memory. */
#define ALLOCATES(name) void *model_##name(size_t len) { return __devfile_allocate(len); }
ALLOCATES(kmalloc) ALLOCATES(__kmalloc) ALLOCATES(kmalloc_node) ALLOCATES(kvmalloc)
ALLOCATES(kvmalloc_node) ALLOCATES(__kvmalloc_node) ALLOCATES(vmalloc)

/*
 * The allocators above may or may not zero the memory, depending on their flags, so its contents
 * count as unknown. Only kzalloc() and vzalloc() are modelled as zeroing.
 */
void *model_kzalloc(size_t len)
{
	void *object = __devfile_allocate(len);

	__devfile_fill(object, 0, len);
	return object;
}

#define ALLOCATES_ARRAY(name) \
	void *model_##name(size_t n, size_t size) { return __devfile_allocate(n * size); }
ALLOCATES_ARRAY(kmalloc_array) ALLOCATES_ARRAY(kcalloc) ALLOCATES_ARRAY(kvmalloc_array)
ALLOCATES_ARRAY(kvmalloc_array_node) ALLOCATES_ARRAY(kvcalloc) ALLOCATES_ARRAY(vmalloc_array)
ALLOCATES_ARRAY(vcalloc)
void *model_vzalloc(size_t len) { return model_kzalloc(len); }
void *model_kmem_cache_alloc(void) { return __devfile_allocate(__devfile_unknown()); }

void *model_kmemdup(void *from, size_t len)
{
	void *copy = __devfile_allocate(len);

	__devfile_move(copy, from, len);
	return copy;
}

#define FREES(name) void model_##name(void *object) { __devfile_free(object); }
FREES(kfree) FREES(kvfree) FREES(vfree) FREES(kfree_sensitive)

#define MOVES(name) \
	void *model_##name(void *to, void *from, size_t len) { __devfile_move(to, from, len); return to; }
MOVES(memcpy) MOVES(__memcpy) MOVES(__builtin_memcpy) MOVES(memmove) MOVES(__builtin_memmove)

#define FILLS(name) \
	void *model_##name(void *to, int byte, size_t len) { __devfile_fill(to, byte, len); return to; }
FILLS(memset) FILLS(__builtin_memset)

/* These only inspect bytes, and never treat any of them as an address. */
#define INSPECTS(name) long model_##name(void) { return __devfile_unknown(); }
INSPECTS(memcmp) INSPECTS(memchr) INSPECTS(memchr_inv) INSPECTS(strcmp) INSPECTS(strncmp)
INSPECTS(strlen) INSPECTS(strnlen) INSPECTS(print_hex_dump)

/* Arithmetic. */
size_t model_size_add(size_t a, size_t b) { return a + b; }
size_t model_size_mul(size_t a, size_t b) { return a * b; }

/* A spec describes calls with the 64-bit ABI. */
int model_in_compat_syscall(void) { return 0; }
int model_in_32bit_syscall(void) { return 0; }
int model_in_x32_syscall(void) { return 0; }
