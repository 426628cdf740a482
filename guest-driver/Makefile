# SPDX-License-Identifier: GPL-2.0

KDIR ?= /lib/modules/$(shell uname -r)/build
RELEASE = $(shell cut -d '"' -f 2 $(KDIR)/include/generated/utsrelease.h)

modules modules_install clean:
	$(MAKE) -C $(KDIR) M=$(CURDIR) $@

# modules_install runs depmod only beside a System.map, which packaged headers lack.
install: modules_install
	PATH="$$PATH:/sbin" depmod $(if $(INSTALL_MOD_PATH),-b $(INSTALL_MOD_PATH)) $(RELEASE)
	install -D -m 644 -t $(INSTALL_MOD_PATH)/etc/udev/rules.d 10-virtio-devfile.rules

.PHONY: modules modules_install clean install
