#!/bin/bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Runs a command as the server, then as its client, whose output this prints. They meet over TCP
# on this machine's loopback. $SERVER_OPTION and $CLIENT_OPTION go to one of them each.
set -euo pipefail
ip link set lo up
"$@" ${SERVER_OPTION:+"$SERVER_OPTION"} > "$WORK/server.out" &
server=$!
until ss -Hltn 'sport = :18515' | grep -q .; do
    kill -0 $server
    sleep 0.2
done
"$@" ${CLIENT_OPTION:+"$CLIENT_OPTION"} 127.0.0.1
wait $server
