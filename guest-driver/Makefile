# SPDX-License-Identifier: GPL-2.0

KDIR ?= /lib/modules/$(shell uname -r)/build
RELEASE = $(shell cut -d '"' -f 2 $(KDIR)/include/generated/utsrelease.h)
# Debian's kernels have their modules compressed, but their headers do not bring xz along.
UNLESS_XZ = $(if $(shell command -v xz),,CONFIG_MODULE_COMPRESS_XZ=)

modules clean:
	$(MAKE) -C $(KDIR) M=$(CURDIR) $@

modules_install:
	$(MAKE) -C $(KDIR) M=$(CURDIR) $(UNLESS_XZ) $@

# modules_install runs depmod only beside a System.map, which packaged headers lack.
install: modules_install
	PATH="$$PATH:/sbin" depmod $(if $(INSTALL_MOD_PATH),-b $(INSTALL_MOD_PATH)) $(RELEASE)
	install -D -m 644 -t $(INSTALL_MOD_PATH)/etc/udev/rules.d *-virtio-devfile.rules
	for file in systemd/*/*.conf; do \
		install -D -m 644 $$file $(INSTALL_MOD_PATH)/etc/systemd/system/$${file#*/} || exit; \
	done

.PHONY: modules modules_install clean install
