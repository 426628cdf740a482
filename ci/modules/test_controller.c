// SPDX-License-Identifier: GPL-2.0
/*
 * An I2C adapter and an SPI controller with made-up devices, for what the
 * kernel's own stubs cannot do.
 */
#include <linux/i2c.h>
#include <linux/module.h>
#include <linux/platform_device.h>
#include <linux/spi/spi.h>

#define TEST_EEPROM_ADDRESS	0x50
#define TEST_SPI_DEVICES	2
#define TEST_SPI_MAX_HZ		10000000
#define TEST_SPI_FAILING_HZ	13

/*
 * As in a 24C02, a write starts with the position, which wraps. The I2C bus lock protects both
 * variables.
 */
static u8 test_eeprom[256];
static u8 test_eeprom_position;

/* The last byte that each device got. The controller runs one message at a time. */
static u8 test_spi_last[TEST_SPI_DEVICES];

static int test_eeprom_read(struct i2c_msg *msg)
{
	unsigned int i;

	if (msg->flags & I2C_M_RECV_LEN) {
		u8 count = test_eeprom[test_eeprom_position];

		if (!count || count > I2C_SMBUS_BLOCK_MAX)
			return -EPROTO;
		msg->len += count;
	}
	for (i = 0; i < msg->len; i++)
		msg->buf[i] = test_eeprom[test_eeprom_position++];
	return 0;
}

static void test_eeprom_write(const struct i2c_msg *msg)
{
	unsigned int i;

	if (msg->len)
		test_eeprom_position = msg->buf[0];
	for (i = 1; i < msg->len; i++)
		test_eeprom[test_eeprom_position++] = msg->buf[i];
}

static int test_i2c_transfer(struct i2c_adapter *adapter, struct i2c_msg *msgs, int count)
{
	int i, err = 0;

	for (i = 0; i < count && !err; i++) {
		if (msgs[i].addr != TEST_EEPROM_ADDRESS)
			err = -ENXIO;
		else if (msgs[i].flags & I2C_M_RD)
			err = test_eeprom_read(&msgs[i]);
		else
			test_eeprom_write(&msgs[i]);
	}
	return err ?: count;
}

static u32 test_i2c_functionality(struct i2c_adapter *adapter)
{
	return I2C_FUNC_I2C | I2C_FUNC_SMBUS_EMUL_ALL;
}

static const struct i2c_algorithm test_i2c_algorithm = {
	.master_xfer = test_i2c_transfer,
	.functionality = test_i2c_functionality,
};

static struct i2c_adapter test_i2c_adapter = {
	.owner = THIS_MODULE,
	.name = "test controller",
	.algo = &test_i2c_algorithm,
};

/*
 * A device answers each byte with the complement of the one before it, plus its
 * chip select. So what was sent, to whom, and in what order all show in the reply.
 */
static int test_spi_transfer(struct spi_controller *controller, struct spi_device *spi,
			     struct spi_transfer *transfer)
{
	u8 select = spi_get_chipselect(spi, 0);
	const u8 *tx = transfer->tx_buf;
	u8 *rx = transfer->rx_buf;
	unsigned int i;

	if (transfer->speed_hz == TEST_SPI_FAILING_HZ)
		return -EIO;
	for (i = 0; i < transfer->len; i++) {
		u8 answer = ~test_spi_last[select] + select;

		test_spi_last[select] = tx ? tx[i] : 0;
		if (rx)
			rx[i] = answer;
	}
	return 0;
}

static int test_spi_add(struct device *parent)
{
	/* spidev binds only to the parts that it lists. */
	struct spi_board_info info = { .modalias = "dh2228fv", .max_speed_hz = TEST_SPI_MAX_HZ };
	struct spi_controller *controller = devm_spi_alloc_host(parent, 0);
	int err;

	if (!controller)
		return -ENOMEM;
	controller->num_chipselect = TEST_SPI_DEVICES;
	controller->mode_bits = SPI_CPOL | SPI_CPHA | SPI_LSB_FIRST | SPI_TX_DUAL;
	controller->bits_per_word_mask = SPI_BPW_MASK(8) | SPI_BPW_MASK(16);
	controller->max_speed_hz = TEST_SPI_MAX_HZ;
	controller->transfer_one = test_spi_transfer;

	err = devm_spi_register_controller(parent, controller);
	for (; !err && info.chip_select < TEST_SPI_DEVICES; info.chip_select++)
		if (!spi_new_device(controller, &info))
			err = -ENODEV;
	return err;
}

static int __init test_controller_probe(struct platform_device *pdev)
{
	test_i2c_adapter.dev.parent = &pdev->dev;
	return devm_i2c_add_adapter(&pdev->dev, &test_i2c_adapter) ?: test_spi_add(&pdev->dev);
}

static struct platform_driver test_controller_driver = {
	.driver.name = "test-controller",
};

static struct platform_device *test_controller;

static int __init test_controller_init(void)
{
	test_controller = platform_create_bundle(&test_controller_driver, test_controller_probe,
						 NULL, 0, NULL, 0);
	return PTR_ERR_OR_ZERO(test_controller);
}

static void __exit test_controller_exit(void)
{
	platform_device_unregister(test_controller);
	platform_driver_unregister(&test_controller_driver);
}

module_init(test_controller_init);
module_exit(test_controller_exit);
MODULE_DESCRIPTION("I2C adapter and SPI controller for the virtio-devfile tests");
MODULE_LICENSE("GPL");
