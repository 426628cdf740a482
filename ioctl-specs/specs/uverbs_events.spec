# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# A completion channel, or a context's asynchronous events. Both hand back the caller's own numbers.
spec uverbs_events
allow read
