/* SPDX-License-Identifier: GPL-2.0 */
/* Differences in virtio, and in the subsystems that the shims register devices with. */
#ifndef _DEVFILE_COMPAT_DEVICE_H
#define _DEVFILE_COMPAT_DEVICE_H

#include <linux/device.h>
#include <linux/slab.h>
#include <linux/virtio_config.h>

/* The first 64 feature bits that a device offers. */
static inline u64 devfile_offered_features(struct virtio_device *vdev)
{
#if DEVFILE_HAS_VIRTIO_GET_FEATURES
	u64 features[ARRAY_SIZE(vdev->features_array)];

	/* Here a transport may lack get_features(). */
	virtio_get_features(vdev, features);
	return features[0];
#else
	return vdev->config->get_features(vdev);
#endif
}

#if !DEVFILE_HAS_VIRTQUEUE_INFO
#define virtqueue_info devfile_virtqueue_info
struct virtqueue_info {
	const char *name;
	vq_callback_t *callback;
};

static inline int devfile_find_vqs(struct virtio_device *vdev, unsigned int count,
				   struct virtqueue **vqs, const struct virtqueue_info *info,
				   struct irq_affinity *affinity)
{
	vq_callback_t **callbacks = kcalloc(count, sizeof(*callbacks), GFP_KERNEL);
	const char **names = kcalloc(count, sizeof(*names), GFP_KERNEL);
	int err = -ENOMEM;

	if (callbacks && names) {
		for (unsigned int i = 0; i < count; i++) {
			callbacks[i] = info[i].callback;
			names[i] = info[i].name;
		}
		err = virtio_find_vqs(vdev, count, vqs, callbacks, names, affinity);
	}
	kfree(names);
	kfree(callbacks);
	return err;
}

#define virtio_find_vqs devfile_find_vqs
#endif

/* Without this flag, a kernel that has it walks the ports of a driver that has none. */
#if DEVFILE_HAS_TTY_NO_WORKQUEUE
#define DEVFILE_TTY_NO_PORTS		TTY_DRIVER_NO_WORKQUEUE
#else
#define DEVFILE_TTY_NO_PORTS		0
#endif

/* The types of the result and of the count in tty_operations.write(). */
#if DEVFILE_HAS_TTY_WRITE_SIZE_T
#define devfile_tty_ssize_t		ssize_t
#define devfile_tty_size_t		size_t
#else
#define devfile_tty_ssize_t		int
#define devfile_tty_size_t		int
#endif

#if !DEVFILE_HAS_SPI_ALLOC_HOST
#define spi_alloc_host			spi_alloc_master
#endif

#if DEVFILE_HAS_SND_CTL_DEV_POINTER
#define devfile_sound_control(card)	((card)->ctl_dev)
#else
#define devfile_sound_control(card)	(&(card)->ctl_dev)
#endif

#if !DEVFILE_HAS_SND_DEVICE_ALLOC
#include <sound/core.h>

static inline void devfile_sound_device_free(struct device *dev)
{
	kfree(dev);
}

#define snd_device_alloc devfile_snd_device_alloc
static inline int snd_device_alloc(struct device **dev, struct snd_card *card)
{
	*dev = kzalloc(sizeof(**dev), GFP_KERNEL);
	if (!*dev)
		return -ENOMEM;
	snd_device_initialize(*dev, card);
	(*dev)->release = devfile_sound_device_free;
	return 0;
}
#endif

#if DEVFILE_HAS_GPIO_DEVICE_TO_DEVICE
#define devfile_gpio_device(chip)	gpio_device_to_device((chip)->gpiodev)
#else
/*
 * struct gpio_device is private to gpiolib. Its struct device lies so near its start that no
 * other struct device fits before it, so the address identifies it.
 */
static inline int devfile_is_gpio_device(struct device *dev, void *gpiodev)
{
	return (unsigned long)dev - (unsigned long)gpiodev < sizeof(*dev);
}

static inline struct device *devfile_find_gpio_device(struct device *parent, void *gpiodev)
{
	struct device *dev = device_find_child(parent, gpiodev, devfile_is_gpio_device);

	/* The chip keeps the device alive. */
	put_device(dev);
	return dev;
}

#define devfile_gpio_device(chip)	devfile_find_gpio_device((chip)->parent, (chip)->gpiodev)
#endif

#endif /* _DEVFILE_COMPAT_DEVICE_H */
