#!/bin/bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Runs a command as the server, then again as the client, and prints the client's output. The two
# connect over TCP on the loopback interface. $SERVER_OPTION is added for the server, and
# $CLIENT_OPTION for the client.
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
