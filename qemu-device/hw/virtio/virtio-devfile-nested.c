/*
 * virtio-devfile: window pages that a nested VM may hold
 *
 * With nested VMX, KVM looks up a nested VM's virtual-APIC page and its
 * posted-interrupt descriptor on entry, and holds both until the nested VM
 * exits.  KVM's MMU notifier does not release them.  A guest could use that to
 * keep access to a page that was unmapped from a window, and that a driver VM
 * then reuses.
 *
 * A legitimate hypervisor has both pages in its RAM, so a guest that has either
 * elsewhere is reset.  Reloading the nested state would also release the pages,
 * but loses some of that state.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/error-report.h"
#include "hw/core/cpu.h"
#include "hw/virtio/virtio-devfile-nested.h"
#include "system/accel-blocker.h"
#include "system/address-spaces.h"
#include "system/hostmem.h"
#include "system/kvm.h"
#include "system/runstate.h"

#ifdef HOST_X86_64
#include <sys/ioctl.h>
#include <linux/kvm.h>

/* Offsets in KVM's struct vmcs12, whose layout is migration ABI. */
#define VIRTUAL_APIC_PAGE_ADDR      96
#define POSTED_INTR_DESC_ADDR       112
#define PIN_BASED_VM_EXEC_CONTROL   744
#define CPU_BASED_VM_EXEC_CONTROL   748

#define PIN_BASED_POSTED_INTR       BIT(7)
#define CPU_BASED_TPR_SHADOW        BIT(21)

static bool cpu_has(const char *feature)
{
    return first_cpu &&
           object_property_get_bool(OBJECT(first_cpu), feature, NULL);
}

/*
 * Testing whether @address is in a window would not be enough, because the
 * guest can move the windows' BAR.
 */
static bool is_ram(hwaddr address)
{
    MemoryRegion *mr = memory_region_find(get_system_memory(), address, 1).mr;
    bool found = mr && object_dynamic_cast(memory_region_owner(mr),
                                           TYPE_MEMORY_BACKEND);

    memory_region_unref(mr);
    return found;
}

static bool apic_pages_are_ram(const uint8_t *vmcs12)
{
    uint32_t pin_based = ldl_le_p(vmcs12 + PIN_BASED_VM_EXEC_CONTROL);
    uint32_t cpu_based = ldl_le_p(vmcs12 + CPU_BASED_VM_EXEC_CONTROL);

    return (!(cpu_based & CPU_BASED_TPR_SHADOW) ||
            is_ram(ldq_le_p(vmcs12 + VIRTUAL_APIC_PAGE_ADDR))) &&
           (!(pin_based & PIN_BASED_POSTED_INTR) ||
            is_ram(ldq_le_p(vmcs12 + POSTED_INTR_DESC_ADDR)));
}

static void check_vcpu(CPUState *cpu, run_on_cpu_data unused)
{
    size_t size = sizeof(struct kvm_nested_state) +
                  sizeof(struct kvm_vmx_nested_state_data);
    g_autofree struct kvm_nested_state *state = g_malloc0(size);

    state->size = size;
    if (!ioctl(cpu->kvm_fd, KVM_GET_NESTED_STATE, state) &&
        state->flags & KVM_STATE_NESTED_GUEST_MODE &&
        !apic_pages_are_ram(state->data.vmx[0].vmcs12)) {
        error_report("virtio-devfile: a nested VM has APIC state outside the "
                     "guest's RAM: resetting the guest");
        qemu_system_reset_request(SHUTDOWN_CAUSE_GUEST_RESET);
    }
}

void devfile_nested_check_pages(void)
{
    CPUState *cpu;

    if (!kvm_enabled() || !cpu_has("vmx")) {
        return;
    }
    CPU_FOREACH(cpu) {
        async_run_on_cpu(cpu, check_vcpu, RUN_ON_CPU_NULL);
    }
    /*
     * Inhibiting ioctls waits until each vCPU has left KVM_RUN, and a vCPU runs
     * its queued work before it enters again.  run_on_cpu() is no alternative:
     * it would drop the BQL, even within a reset.
     */
    accel_ioctl_inhibit_begin();
    accel_ioctl_inhibit_end();
}

bool devfile_nested_check_cpu(Error **errp)
{
    /* KVM also holds an enlightened VMCS, and does not report its address. */
    if (cpu_has("vmx") && cpu_has("hv-evmcs")) {
        error_setg(errp, "the guest could keep pages that are taken from it: "
                   "add hv-evmcs=off to -cpu");
        return false;
    }
    return true;
}
#else
void devfile_nested_check_pages(void)
{
}

bool devfile_nested_check_cpu(Error **errp)
{
    return true;
}
#endif
