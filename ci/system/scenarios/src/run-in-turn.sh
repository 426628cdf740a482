#!/bin/sh
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Makes the native runs of comparisons as one process tree, so that a tracer attaches once.
# Each takes five arguments: its name, its devices, and its before, peer and run scripts,
# which begin with strict.sh.
run() {
    export DEVICES="$1"
    bash -c "$2" || return
    if [ -z "$3" ]; then
        bash -c "$4"
        return
    fi
    rm -f "$WORK/to-peer" "$WORK/from-peer"
    mkfifo "$WORK/to-peer" "$WORK/from-peer"
    bash -c "$3" <"$WORK/to-peer" >"$WORK/from-peer" &
    exec 8>"$WORK/to-peer" 9<"$WORK/from-peer"
    read -r _ <&9 && bash -c "$4" 8>&- 9<&-
    result=$?
    exec 8>&-
    cat <&9
    wait $! && return $result
}

status=0
while [ $# -gt 0 ]; do
    if ! (run "$2" "$3" "$4" "$5") >/dev/null </dev/null; then
        echo "$1 failed" >&2
        status=1
    fi
    shift 5
done
exit $status
