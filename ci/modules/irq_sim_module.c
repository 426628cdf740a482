// SPDX-License-Identifier: GPL-2.0
/* Makes a module of the kernel's interrupt simulator, which gpio-sim needs. */
#include <linux/irq.h>
#include <linux/irqdesc.h>
#include <linux/module.h>

/* The simulator needs irq_to_desc(), which the kernel does not export. */
struct irq_desc *irq_to_desc(unsigned int irq)
{
	struct irq_data *data = irq_get_irq_data(irq);

	return data ? irq_data_to_desc(data) : NULL;
}

MODULE_DESCRIPTION("Interrupt simulator");
MODULE_LICENSE("GPL");
