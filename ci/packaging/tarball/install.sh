#!/bin/sh
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Installs the guest driver through DKMS, for each kernel that has headers. An earlier version is
# removed only once this one has been built.
set -eu
umask 022
PATH=$PATH:/usr/sbin:/sbin

name=virtio-devfile
here=$(dirname "$(readlink -f "$0")")
# The version ends in a hash of the sources, so two versions never share a directory.
version=$(sed -n 's/^PACKAGE_VERSION="\(.*\)"$/\1/p' "$here/dkms.conf")
running=$(uname -r)
rules=/etc/udev/rules.d

die() {
    echo "install.sh: $*" >&2
    exit 1
}

have() { command -v "$1" >/dev/null; }

prerequisites() {
    if have apt-get; then
        echo "run: apt-get install dkms linux-headers-$running"
    elif have dnf; then
        echo "run: dnf install dkms kernel-devel-$running (RHEL has dkms in EPEL)"
    elif have zypper; then
        echo "run: zypper install dkms kernel-${running##*-}-devel"
    elif have pacman; then
        echo "run: pacman -S dkms linux-headers"
    else
        echo "install DKMS and the headers of Linux $running"
    fi
}

# DKMS 2 prints "NAME, VERSION", and DKMS 3 "NAME/VERSION".
known_versions() { dkms status -m $name | sed -n "s|^${name}[/,] *\([^,:]*\).*|\1|p" | sort -u; }

has_state() { dkms status -m $name -v "$version" -k "$1" | grep -qE ": ($2)"; }

remove() {
    dkms remove -m $name -v "$1" --all
    rm -rf "/usr/src/$name-$1"
}

build() {
    has_state "$1" 'built|installed' || dkms build -m $name -v "$version" -k "$1" || {
        echo "install.sh: the driver cannot be built for Linux $1" >&2
        grep -so 'error: .*' "/var/lib/dkms/$name/$version/build/make.log" | sort -u | head -n 5 >&2
        return 1
    }
}

uninstall() {
    for each in $(known_versions); do
        remove "$each"
    done
    rm -f $rules/*-virtio-devfile.rules /etc/systemd/system/*.d/virtio-devfile.conf
    echo "The driver is removed. If it is loaded, it stays so until the next boot."
}

give_up() {
    dkms status -m $name -v "$version" | grep -q ': installed' || remove "$version"
    die "nothing was changed, since $*"
}

# Sets $built to the kernels for which the build has succeeded.
build_all() {
    set -- /lib/modules/*/build/Makefile
    [ -e "$1" ] || die "no kernel has its headers installed: $(prerequisites)"
    if ! known_versions | grep -qxF "$version"; then
        [ "$here" = "/usr/src/$name-$version" ] || cp -RT "$here" "/usr/src/$name-$version"
        dkms add -m $name -v "$version"
    fi
    built=
    for makefile; do
        kernel=${makefile#/lib/modules/}
        kernel=${kernel%%/*}
        if build "$kernel"; then
            built="$built $kernel"
        elif [ "$kernel" = "$running" ]; then
            give_up "the running kernel would have no driver"
        fi
    done
    [ -n "$built" ] || give_up "no kernel would have a driver"
    for modules in /lib/modules/*/kernel; do
        kernel=$(basename "${modules%/*}")
        case "$built " in *" $kernel "*) continue ;; esac
        if dkms status -m $name -k "$kernel" | grep -vF "$version," | grep -q ': installed'; then
            give_up "Linux $kernel would lose its driver: install its headers, or first run with --uninstall"
        fi
    done
}

install_built() {
    for each in $(known_versions); do
        [ "$each" = "$version" ] || remove "$each"
    done
    for kernel in $built; do
        has_state "$kernel" installed || dkms install -m $name -v "$version" -k "$kernel"
    done
    cd "/usr/src/$name-$version"
    install -D -m 644 -t $rules ./*-virtio-devfile.rules
    for file in systemd/*/*.conf; do
        install -D -m 644 "$file" "/etc/systemd/system/${file#*/}"
    done
}

load() {
    echo "The driver is installed for Linux$built."
    # Without udev this is a chroot or a container, whose kernel is not ours to change.
    if [ ! -S /run/udev/control ]; then
        echo "It loads at the next boot."
    elif ! has_state "$running" installed; then
        echo "For the running kernel, repeat this command after you $(prerequisites)"
    elif [ -d /sys/module/virtio_devfile ]; then
        echo "The one that is loaded now stays until the next boot."
    else
        udevadm control --reload
        modprobe virtio_devfile || die "it does not load: with Secure Boot, enrol DKMS's key with mokutil"
        echo "It is loaded."
    fi
}

case $* in
'' | --uninstall) ;;
*) die "usage: install.sh [--uninstall]" ;;
esac
[ "$(id -u)" = 0 ] || die "run this as root"
have dkms || die "DKMS is not installed: $(prerequisites)"
for each in $(known_versions); do
    [ -e "/usr/src/$name-$each/install.sh" ] ||
        die "version $each was installed in another way: first remove the package $name-dkms"
done

if [ "$*" = --uninstall ]; then
    uninstall
else
    build_all
    install_built
    load
fi
