#!/bin/bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# v4l2_compliance.sh NODE EXPORTER: prints the verdict of each of v4l2-compliance's tests.
# vivid fails some of these tests natively too, so the exit status of v4l2-compliance is ignored.
set -euo pipefail
report=$(v4l2-compliance --device "$1" --expbuf-device "$2" --streaming=3 --no-progress 2>&1) || true
echo "$report" >&2
for test in VIDIOC_EXPBUF Requests 'USERPTR (select)' 'DMABUF (select)'; do
    grep -qx "	test $test: OK" <<<"$report"
done
echo "$report" | sed -n 's|/dev/video[0-9]*|NODE|; /^	test /p'
