/*
 * virtio-devfile: testing whether a vCPU can access a range of host memory
 *
 * Before Linux 6.13, KVM refuses a page of RAM that has no reference count of
 * its own, such as most pages of a sound card's buffer.  User space can access
 * those pages, and nothing in /proc identifies them.  So the only test is to
 * let KVM map the range, in a scratch VM.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/units.h"
#include "hw/virtio/virtio-devfile-probe.h"
#include "system/kvm.h"

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#endif

#ifdef HOST_X86_64
#include <sys/ioctl.h>
#include <linux/kvm.h>

#define CODE_SLOT   0
#define PROBED_SLOT 1
#define PROBED_GPA  (1 * GiB)
#define MAX_PROBED  (1 * GiB)

/* 32-bit code that reads a byte from each of %ecx pages, starting at %esi. */
static const uint8_t read_pages[] = {
    0x8a, 0x06,                         /* 1: mov (%esi), %al */
    0x81, 0xc6, 0x00, 0x10, 0x00, 0x00, /*    add $4096, %esi */
    0xe2, 0xf6,                         /*    loop 1b */
    0xf4,                               /*    hlt */
};

static struct {
    int vm;
    int vcpu;
    struct kvm_run *run;
    bool can_pre_fault;
} scratch;

static bool set_slot(uint32_t slot, uint64_t gpa, void *addr, uint64_t len)
{
    struct kvm_userspace_memory_region region = {
        .slot = slot,
        .guest_phys_addr = gpa,
        .memory_size = len,
        .userspace_addr = (uintptr_t)addr,
    };

    return !ioctl(scratch.vm, KVM_SET_USER_MEMORY_REGION, &region);
}

static bool enter_protected_mode(void)
{
    struct kvm_segment flat = {
        .limit = UINT32_MAX, .present = 1, .s = 1, .db = 1, .g = 1,
    };
    struct kvm_sregs sregs;

    if (ioctl(scratch.vcpu, KVM_GET_SREGS, &sregs)) {
        return false;
    }
    sregs.cs = sregs.ds = sregs.ss = flat;
    sregs.cs.type = 11; /* execute, read, accessed */
    sregs.ds.type = sregs.ss.type = 3; /* read, write, accessed */
    sregs.cr0 |= 1;
    return !ioctl(scratch.vcpu, KVM_SET_SREGS, &sregs);
}

/* Creating a VM is slow, so the scratch VM is kept until QEMU exits. */
static bool make_scratch_vm(void)
{
    static uint8_t code[4096] QEMU_ALIGNED(4096);
    int kvm = qemu_open_old("/dev/kvm", O_RDWR);

    if (kvm < 0) {
        return false;
    }
    scratch.vm = RETRY_ON_EINTR(ioctl(kvm, KVM_CREATE_VM, 0));
    qemu_close(kvm);
    if (scratch.vm < 0) {
        return false;
    }
    scratch.vcpu = ioctl(scratch.vm, KVM_CREATE_VCPU, 0);
    if (scratch.vcpu < 0) {
        return false;
    }
    scratch.run = mmap(NULL, sizeof(*scratch.run), PROT_READ, MAP_SHARED,
                       scratch.vcpu, 0);
    scratch.can_pre_fault =
        ioctl(scratch.vm, KVM_CHECK_EXTENSION, KVM_CAP_PRE_FAULT_MEMORY) > 0;
    memcpy(code, read_pages, sizeof(read_pages));
    return scratch.run != MAP_FAILED &&
           set_slot(CODE_SLOT, 0, code, sizeof(code)) && enter_protected_mode();
}

static bool run_in_vm(struct kvm_regs regs)
{
    regs.rflags = 2;
    return !ioctl(scratch.vcpu, KVM_SET_REGS, &regs) &&
           !RETRY_ON_EINTR(ioctl(scratch.vcpu, KVM_RUN, 0)) &&
           scratch.run->exit_reason == KVM_EXIT_HLT;
}

static bool read_in_vm(uint64_t len)
{
    return run_in_vm((struct kvm_regs) {
        .rsi = PROBED_GPA, .rcx = len / 4096,
    });
}

/* Needs Linux 6.11.  Maps the pages without reading them: safer for MMIO. */
static bool pre_fault(uint64_t len)
{
    struct kvm_pre_fault_memory range = { .gpa = PROBED_GPA, .size = len };
    struct kvm_regs at_hlt = { .rip = sizeof(read_pages) - 1 };

    /*
     * Deleting a memslot leaves the vCPU with an obsolete MMU root, on which
     * Linux 6.12 retries the fault for ever.  Running just the hlt instruction
     * loads a new root.
     */
    if (!run_in_vm(at_hlt)) {
        return false;
    }
    while (range.size) {
        if (RETRY_ON_EINTR(ioctl(scratch.vcpu, KVM_PRE_FAULT_MEMORY, &range))) {
            return false;
        }
    }
    return true;
}

static bool kvm_can_map(uint8_t *addr, uint64_t len)
{
    static bool tried, made;
    bool ok = true;

    if (!tried) {
        tried = true;
        made = make_scratch_vm();
        if (!made) {
            warn_report("virtio-devfile: cannot make a VM to try mappings in: "
                        "%s", strerror(errno));
        }
    }
    for (uint64_t done = 0; made && ok && done < len; done += MAX_PROBED) {
        uint64_t part = MIN(len - done, MAX_PROBED);

        ok = set_slot(PROBED_SLOT, PROBED_GPA, addr + done, part) &&
             (scratch.can_pre_fault ? pre_fault(part) : read_in_vm(part));
        set_slot(PROBED_SLOT, PROBED_GPA, NULL, 0);
    }
    return ok;
}
#else
static bool kvm_can_map(uint8_t *addr, uint64_t len)
{
    return true;
}
#endif

DevfileProbe devfile_probe(void *addr, uint64_t len)
{
    if (!madvise(addr, len, MADV_POPULATE_READ)) {
        return DEVFILE_PROBE_PAGES;
    }
    /* EINVAL: a PFN mapping, or Linux before 5.14. */
    if (errno != EINVAL || (kvm_enabled() && !kvm_can_map(addr, len))) {
        return DEVFILE_PROBE_BAD;
    }
    return DEVFILE_PROBE_PFNS;
}
