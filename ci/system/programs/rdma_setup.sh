#!/bin/bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Makes rxe0 on a dummy interface, so that its only traffic is with itself.
set -euo pipefail
modprobe -a dummy rdma_rxe rdma_ucm
ip link set lo up
ip link add rdma0 mtu 9000 type dummy
ip address add 192.0.2.1/24 dev rdma0
ip link set rdma0 up
rdma link add rxe0 type rxe netdev rdma0
