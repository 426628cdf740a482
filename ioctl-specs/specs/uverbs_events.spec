# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# A completion channel, or a context's asynchronous events. Both return only handles that the caller
# chose, so what is read needs no translation.
spec uverbs_events
allow read
