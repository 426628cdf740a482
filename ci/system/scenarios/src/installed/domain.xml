<!-- SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause -->
<domain type='qemu'>
  <name>guest</name>
  <metadata>
    <other:note xmlns:other='urn:other'>kept</other:note>
  </metadata>
  <memory unit='MiB'>768</memory>
  <!-- With only one possible CPU, QEMU's emulator does not make locked instructions atomic. -->
  <vcpu current='1'>2</vcpu>
  <os>
    <type arch='x86_64' machine='@MACHINE@'>hvm</type>
    <kernel>/var/lib/libvirt/boot/kernel</kernel>
    <initrd>/var/lib/libvirt/boot/initramfs</initrd>
    <cmdline>@KERNEL_ARGS@</cmdline>
  </os>
  <features>
    <acpi/>
  </features>
  <devices>
    <emulator>/usr/bin/qemu-system-x86_64</emulator>
    <disk type='file'>
      <source file='/srv/root.img'><seclabel model='dac' relabel='no'/></source>
      <target dev='vda' bus='virtio'/>
      <readonly/>
    </disk>
    <disk type='file'>
      <source file='/srv/payload.img'><seclabel model='dac' relabel='no'/></source>
      <target dev='vdb' bus='virtio'/>
      <readonly/>
    </disk>
    <serial type='file'>
      <source path='/var/log/libvirt/qemu/console.log' append='on'/>
    </serial>
    <controller type='usb' model='qemu-xhci'/>
    <interface type='user'>
      <model type='virtio'/>
    </interface>
    <graphics type='vnc'>
      <listen type='socket'/>
    </graphics>
  </devices>
</domain>
