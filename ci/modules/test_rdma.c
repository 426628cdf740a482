// SPDX-License-Identifier: GPL-2.0
/*
 * An RDMA device that is named like one of rxe's, but has another driver. It supports only the
 * creation of user contexts.
 */
#include <linux/module.h>
#include <rdma/ib_verbs.h>

struct test_rdma {
	struct ib_device ibdev;
};

struct test_rdma_context {
	struct ib_ucontext ibucontext;
};

static struct test_rdma *test_rdma;

static int test_rdma_query_device(struct ib_device *ibdev, struct ib_device_attr *attr,
				  struct ib_udata *udata)
{
	return 0;
}

static int test_rdma_query_port(struct ib_device *ibdev, u32 port, struct ib_port_attr *attr)
{
	attr->state = IB_PORT_DOWN;
	return 0;
}

static int test_rdma_port_immutable(struct ib_device *ibdev, u32 port,
				    struct ib_port_immutable *immutable)
{
	immutable->core_cap_flags = RDMA_CORE_CAP_PROT_ROCE_UDP_ENCAP;
	return 0;
}

static int test_rdma_alloc_context(struct ib_ucontext *context, struct ib_udata *udata)
{
	return 0;
}

static void test_rdma_free_context(struct ib_ucontext *context)
{
}

static const struct ib_device_ops test_rdma_ops = {
	.owner = THIS_MODULE,
	.driver_id = RDMA_DRIVER_SIW,
	.query_device = test_rdma_query_device,
	.query_port = test_rdma_query_port,
	.get_port_immutable = test_rdma_port_immutable,
	.alloc_ucontext = test_rdma_alloc_context,
	.dealloc_ucontext = test_rdma_free_context,
	INIT_RDMA_OBJ_SIZE(ib_ucontext, test_rdma_context, ibucontext),
};

static int __init test_rdma_init(void)
{
	int err;

	test_rdma = ib_alloc_device(test_rdma, ibdev);
	if (!test_rdma)
		return -ENOMEM;
	ib_set_device_ops(&test_rdma->ibdev, &test_rdma_ops);
	test_rdma->ibdev.node_type = RDMA_NODE_IB_CA;
	test_rdma->ibdev.phys_port_cnt = 1;
	err = ib_register_device(&test_rdma->ibdev, "rxe_in_name", NULL);
	if (err)
		ib_dealloc_device(&test_rdma->ibdev);
	return err;
}

static void __exit test_rdma_exit(void)
{
	ib_unregister_device(&test_rdma->ibdev);
	ib_dealloc_device(&test_rdma->ibdev);
}

module_init(test_rdma_init);
module_exit(test_rdma_exit);
MODULE_DESCRIPTION("An RDMA device for virtio-devfile's tests");
MODULE_LICENSE("GPL");
