#!/bin/bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Runs in the VMs' root. Compiles each NAME.c below here to NAME and NAME-32. They are static, so
# that they also run on the host.
set -euo pipefail
find . -name '*.c' | while read -r source; do
    set -- -O2 -Wall -Wextra -Werror -D_GNU_SOURCE -pthread -static "$source"
    case $source in
    */compat_*) ;; # This one is about 32-bit callers alone.
    *) gcc -m64 "$@" -o "${source%.c}" ;;
    esac
    gcc -m32 "$@" -o "${source%.c}-32"
done
chmod -R 755 .
