# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Without arguments, runs a TCP echo server. With an address, tests that server over one connection.

The client reads a number of bytes from each line of input, and prints the number once that many have been echoed.
"""

import os
import socket
import sys
import threading

PORT = 7007


def echo(connection):
    with connection:
        while data := connection.recv(1 << 20):
            connection.sendall(data)


def serve():
    with socket.create_server(("", PORT)) as server:
        print("ready", flush=True)
        while True:
            threading.Thread(target=echo, args=[server.accept()[0]], daemon=True).start()


def check(address):
    with socket.create_connection((address, PORT)) as connection:
        for line in sys.stdin:
            sent = os.urandom(int(line))
            threading.Thread(target=connection.sendall, args=[sent], daemon=True).start()
            if connection.recv(len(sent), socket.MSG_WAITALL) != sent:
                sys.exit("other bytes have come back")
            print(len(sent), flush=True)


if len(sys.argv) > 1:
    check(sys.argv[1])
else:
    serve()
