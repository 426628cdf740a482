// SPDX-License-Identifier: GPL-2.0
/*
 * The shim for taps: an Ethernet interface. While it is up, a thread keeps the
 * real file open, so that nobody waits for the back end under the RTNL.
 */
#include <linux/etherdevice.h>
#include <linux/ethtool.h>
#include <linux/if_tun.h>
#include <linux/kthread.h>
#include <linux/sched/signal.h>
#include <linux/virtio_net.h>

#include "net.h"

#define DEVFILE_NET_RETRY_DELAY	HZ
#define DEVFILE_NET_OFFLOADS	(TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6 | TUN_F_TSO_ECN)
#define DEVFILE_NET_FEATURES \
	(NETIF_F_SG | NETIF_F_HW_CSUM | NETIF_F_TSO | NETIF_F_TSO6 | NETIF_F_TSO_ECN)

/* Returns once the interface is going down, or the file has failed. */
static int devfile_net_connect(struct devfile_net *net)
{
	struct file *file = devfile_kernel_open_as(net->identity, O_RDWR);
	int err, header_size = sizeof(struct virtio_net_hdr);

	if (IS_ERR(file))
		return PTR_ERR(file);
	err = devfile_kernel_ioctl(file, TUNSETVNETHDRSZ, &header_size);
	if (err >= 0)
		err = devfile_kernel_ioctl_value(file, TUNSETOFFLOAD, DEVFILE_NET_OFFLOADS);
	if (err >= 0)
		err = devfile_net_start(net, devfile_kernel_handle(file));
	if (!err) {
		wait_for_completion_interruptible(&net->failed);
		devfile_net_stop(net);
	}
	devfile_kernel_close(file);
	return err;
}

static int devfile_net_run(void *data)
{
	struct devfile_net *net = data;
	int err, reported = 0;

	allow_kernel_signal(SIGKILL);
	while (netif_running(net->netdev)) {
		err = devfile_net_connect(net);
		if (err && err != reported && err != -ENODEV && !signal_pending(current))
			netdev_warn(net->netdev, "no link: cannot use %s: %pe\n",
				    net->identity->source, ERR_PTR(err));
		reported = err;
		schedule_timeout_interruptible(DEVFILE_NET_RETRY_DELAY);
	}
	return 0;
}

static int devfile_net_open(struct net_device *netdev)
{
	struct devfile_net *net = netdev_priv(netdev);
	struct task_struct *task = kthread_create(devfile_net_run, net, "devfile-%s", netdev->name);

	if (IS_ERR(task))
		return PTR_ERR(task);
	netif_stop_queue(netdev);
	net->task = get_task_struct(task);
	wake_up_process(task);
	return 0;
}

/* SIGKILL stops the thread even while it waits for a back end that does not answer. */
static int devfile_net_close(struct net_device *netdev)
{
	struct devfile_net *net = netdev_priv(netdev);

	send_sig(SIGKILL, net->task, 1);
	kthread_stop_put(net->task);
	return 0;
}

static const struct net_device_ops devfile_netdev_ops = {
	.ndo_open = devfile_net_open,
	.ndo_stop = devfile_net_close,
	.ndo_start_xmit = devfile_net_xmit,
	.ndo_set_mac_address = eth_mac_addr,
	.ndo_validate_addr = eth_validate_addr,
};

static void devfile_net_get_drvinfo(struct net_device *netdev, struct ethtool_drvinfo *info)
{
	struct devfile_net *net = netdev_priv(netdev);

	strscpy(info->driver, KBUILD_MODNAME);
	strscpy(info->bus_info, net->identity->source);
}

static const struct ethtool_ops devfile_ethtool_ops = {
	.get_drvinfo = devfile_net_get_drvinfo,
	.get_link = ethtool_op_get_link,
};

static bool devfile_net_read_address(const struct devfile_identity *identity, const char *path,
				     u8 *address)
{
	char text[3 * ETH_ALEN];

	return mac_pton(devfile_identity_text(identity, path, text, sizeof(text)), address) &&
	       is_valid_ether_addr(address);
}

/*
 * A macvtap gets only the frames for its own address, so use that. A tap's address belongs to the
 * host's end of the link, so derive a different one from it.
 */
static void devfile_net_set_address(struct net_device *netdev,
				    const struct devfile_identity *identity)
{
	u8 address[ETH_ALEN] __aligned(2);

	if (devfile_net_read_address(identity, "device/address", address)) {
		eth_hw_addr_set(netdev, address);
	} else if (devfile_net_read_address(identity, "address", address)) {
		address[0] = (address[0] | 0x02) ^ 0x04;
		eth_hw_addr_set(netdev, address);
	} else {
		eth_hw_addr_random(netdev);
	}
}

static int devfile_net_add(struct devfile_identity *identity)
{
	u32 mtu = devfile_identity_number(identity, "device/mtu", 10, ETH_MAX_MTU) ?:
		  devfile_identity_number(identity, "mtu", 10, ETH_MAX_MTU);
	struct net_device *netdev;
	struct devfile_net *net;
	int err;

	if (devfile_aio_max_len(identity) < DEVFILE_NET_BATCH)
		return -EMSGSIZE;
	netdev = alloc_netdev(sizeof(*net), "fwd%d", NET_NAME_ENUM, ether_setup);
	if (!netdev)
		return -ENOMEM;
	net = netdev_priv(netdev);
	net->identity = identity;
	net->netdev = netdev;
	init_completion(&net->failed);
	netif_napi_add(netdev, &net->napi, devfile_net_poll);

	netdev->netdev_ops = &devfile_netdev_ops;
	netdev->ethtool_ops = &devfile_ethtool_ops;
	netdev->hw_features = DEVFILE_NET_FEATURES;
	netdev->vlan_features = DEVFILE_NET_FEATURES;
	netdev->features = DEVFILE_NET_FEATURES | NETIF_F_RXCSUM;
	if (mtu >= ETH_MIN_MTU) {
		netdev->mtu = mtu;
		netdev->max_mtu = mtu;
	}
	devfile_net_set_address(netdev, identity);
	netif_carrier_off(netdev);

	err = register_netdev(netdev);
	if (err) {
		free_netdev(netdev);
		return err;
	}
	identity->dev = &netdev->dev;
	identity->directory = NULL;
	return 0;
}

static void devfile_net_remove(struct devfile_identity *identity)
{
	struct net_device *netdev = to_net_dev(identity->dev);

	unregister_netdev(netdev);
	free_netdev(netdev);
}

static struct devfile_shim devfile_net_shim = {
	.name = "net",
	.add = devfile_net_add,
	.remove = devfile_net_remove,
};

module_driver(devfile_net_shim, devfile_shim_register, devfile_shim_unregister);
MODULE_ALIAS_DEVFILE_SHIM("net");
MODULE_DESCRIPTION("virtio-devfile shim for network interfaces");
MODULE_LICENSE("GPL");
