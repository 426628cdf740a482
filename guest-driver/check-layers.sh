#!/bin/sh
# SPDX-License-Identifier: GPL-2.0
# Fails if a folder includes a header, or names a function or variable, of a folder that it may
# not use. The argument is the tree to check; by default, the one that holds this script.
#
# The layers of virtio_devfile.ko, from the lowest up. Each may use those before it.
#   include/  the wire protocol, kernel compatibility, and inline code shared with link/
#   spec/     verifies compiled specs and walks them; also builds in user space
#   virtio/   one virtio device: its queues, calls, windows and clocks
#   node/     the state of a node and of its open files
#   mm/       mmap: mappings in windows, and shadows
#   fops/     the file operations, for programs and for shims
#   sysfs/    makes nodes appear in /dev and /sys, through shims
#   driver/   module init, probe and remove, and the control and event queues
#
# The other modules:
#   link/     virtio_devfile_link.ko, for a driver VM; uses only include/
#   shims/    one module for each device class; uses only the headers in $public
set -eu
layers='include spec virtio node mm fops sysfs driver'
public='node/identity.h fops/kernel_io.h fops/async_io.h sysfs/shim.h sysfs/stub_device.h'

cd "${1:-$(dirname "$0")}"
# shellcheck disable=SC2016 # The dollar signs are awk's.
find . -name '*.[ch]' ! -name '*.mod.c' -exec awk -v layers="$layers" -v public=" $public " '
function may_use(user, owner) {
    if (user == owner || owner == "include")
        return 1
    return (user in rank) && (owner in rank) && rank[owner] < rank[user]
}
function fail(where, what) {
    print where ": " what
    failed = 1
}
BEGIN { for (i = split(layers, list); i; i--) rank[list[i]] = i }
FNR == 1 {
    split(FILENAME, path, "/")
    folder = path[2]
    if (!(folder in rank) && folder != "link" && folder != "shims")
        fail(FILENAME, "is in no layer")
}
/^#include "/ {
    split($0, quoted, "\"")
    header = quoted[2]
    if (sub(/^\.\.\//, "", header)) {
        split(header, path, "/")
        if (!may_use(folder, path[1]) && !(folder == "shims" && index(public, " " header " ")))
            fail(FILENAME ":" FNR, folder "/ may not include " header)
    } else if (header ~ /\//) {
        fail(FILENAME ":" FNR, "name the header as NAME.h or ../FOLDER/NAME.h")
    }
}
/^[ \t]*(\/\*|\* )/ { next }
# A definition that other files can link to starts in the first column.
FILENAME ~ /\.c$/ && /^[a-z]/ && !/^(static|extern|struct [a-z_]+;)/ && !/\);$/ {
    name = $0
    if (sub(/(\(| =|;).*/, "", name) && sub(/.*[ *]/, "", name))
        defined_in[name] = folder
}
/^EXPORT_SYMBOL/ { split($0, word, /[()]/); exported[word[2]] = 1 }
{
    code = $0
    gsub(/\/\*.*\*\/|struct [a-z0-9_]+/, "", code)
    for (i = split(code, word, /[^A-Za-z0-9_]+/); i; i--)
        if (word[i] ~ /^(devfile|link)_/)
            used_at[folder, word[i]] = FILENAME ":" FNR
}
END {
    for (use in used_at) {
        split(use, part, SUBSEP)
        folder = part[1]
        name = part[2]
        if ((name in defined_in) && !may_use(folder, defined_in[name]) &&
            !(folder == "shims" && (name in exported)))
            fail(used_at[use], folder "/ may not use " name ", of " defined_in[name] "/")
    }
    exit failed
}' {} +
