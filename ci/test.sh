#!/bin/sh
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Runs every lint and test. xtask installs and builds whatever they need.
set -eu
cd "$(dirname "$0")/.."
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
# Fails if Cargo.lock is out of date. The cargo commands that follow would silently update it.
cargo fetch --locked
exec cargo xtask test "$@"
