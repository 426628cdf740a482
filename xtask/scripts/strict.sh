# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# shellcheck shell=bash
# Comes before each of the harness's scripts. It ends the script at the first command that fails,
# also within a pipe or a $(...), unless the script tests that command's status.
set -o errexit -o errtrace -o pipefail
shopt -s inherit_errexit

give_up() {
    echo "status ${*:2} from: $BASH_COMMAND" >&2
    # errexit alone misses a $(...) that is another command's argument.
    [ "$BASH_SUBSHELL" = 0 ] || kill -USR2 $$
    exit "$1"
}
trap 'give_up $? "${PIPESTATUS[@]}"' ERR
