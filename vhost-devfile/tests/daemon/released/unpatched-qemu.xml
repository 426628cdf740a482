<domain type='qemu'>
  <name>guest</name>
  <os>
    <type arch='x86_64' machine='pc'>hvm</type>
  </os>
  <devices>
    <emulator>/usr/bin/qemu-system-x86_64</emulator>
  </devices>
  <uuid>11111111-2222-3333-4444-555555555555</uuid>
  <memoryBacking>
    <source type='memfd'/>
    <access mode='shared'/>
  </memoryBacking>
  <metadata>
    <devfile:forward xmlns:devfile="urn:virtio-devfile:libvirt" version="1">
      <devfile:device path="/dev/ttyUSB0"/>
      <devfile:device path="/dev/zero"/>
      <devfile:unpatched-qemu/>
      <devfile:changed setting="memory-source" to="memfd"/>
      <devfile:changed setting="memory-access" to="shared"/>
    </devfile:forward>
  </metadata>
  <qemu:commandline xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
    <qemu:arg value='-chardev'/>
    <qemu:arg value='socket,id=virtio-devfile-socket,path=/run/virtio-devfile/11111111-2222-3333-4444-555555555555.sock'/>
    <qemu:arg value='-device'/>
    <qemu:arg value='vhost-user-test-device-pci,virtio-id=37,num_vqs=3,vq_size=512,config_size=16,id=virtio-devfile,chardev=virtio-devfile-socket,bus=pci.0,addr=0x1f.0'/>
  </qemu:commandline>
</domain>
