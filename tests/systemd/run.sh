#!/usr/bin/env bash
# Tests `peerq install` under real systemd, in an emulated Debian machine that boots twice. `guest.sh` has the checks.
#
#   run.sh [BINARY]       the debug binary by default
#   CGROUPS=v1 run.sh     the hybrid layout of CentOS 7 and Rocky 8, and not pure v2
#   DEB=FILE run.sh       also installs, upgrades and removes this package there
#   EARLIER=FILE run.sh   also upgrades from this binary of format 1
set -euo pipefail
cd "$(dirname "$0")/../.."

skip() {
    echo "skipping the systemd tests: they need $1" >&2
    [ -z "${CI:-}" ]
    exit
}

[ "$(uname -m)" = x86_64 ] && command -v apt-get >/dev/null || skip "Debian on x86-64"
[ "$(id -u)" = 0 ] || skip root
if ! command -v qemu-system-x86_64 >/dev/null || ! command -v mke2fs >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends qemu-system-x86 e2fsprogs >/dev/null
fi

target=${CARGO_TARGET_DIR:-target}
binary=${1:-$target/debug/peerq}
[ $# -gt 0 ] || cargo build --workspace --locked --bin peerq
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The machine's packages are unpacked, not installed. With an empty status, apt fetches all that they depend on.
cache=$target/qemu-systemd
if [ ! -e "$cache/vmlinuz" ]; then
    apt-get update -qq
    mkdir -p "$work/debs/partial" "$cache"/root/usr/{bin,sbin,lib,lib64}
    ln -sfn usr/{bin,sbin,lib,lib64} "$cache/root/"
    apt-get install -y -qq --download-only --no-install-recommends -o APT::Sandbox::User=root \
        -o Dir::State::status=/dev/null -o Dir::Cache::archives="$work/debs" \
        base-files bash coreutils dash dbus diffutils dpkg grep libc-bin libpam-systemd sed systemd util-linux >/dev/null
    for package in "$work"/debs/*.deb; do
        dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink --exclude ./usr/share/locale -C "$cache/root"
    done
    kernel=$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ { print $2; exit }')
    (cd "$work" && apt-get download -qq -o APT::Sandbox::User=root "$kernel")
    dpkg-deb --fsys-tarfile "$work"/linux-image-*.deb | tar -xO --wildcards './boot/vmlinuz-*' >"$work/vmlinuz"
    mv "$work/vmlinuz" "$cache/"
fi

root=$work/root
cp -a "$cache/root" "$root"
mkdir -p "$root"/{usr/local/bin,home/alice,var/log/journal,var/lib/dpkg/{info,updates}}
chown 1000:1000 "$root/home/alice"
: >"$root/var/lib/dpkg/status"
strip -o "$root/root/peerq" "$binary"
[ -z "${DEB:-}" ] || cp "$DEB" "$root/root/peerq.deb"
[ -z "${EARLIER:-}" ] || strip -o "$root/root/earlier" "$EARLIER"
cp tests/systemd/guest.sh "$root/root/"
printf '%s\n' root:x:0:0::/root:/bin/sh alice:x:1000:1000::/home/alice:/bin/sh messagebus:x:101:101::/:/bin/false \
    >"$root/etc/passwd"
printf '%s\n' root:x:0: alice:x:1000: messagebus:x:101: >"$root/etc/group"
echo 0123456789abcdef0123456789abcdef >"$root/etc/machine-id"
echo lab >"$root/etc/hostname"
# Nobody logs in, and without udev the console's getty would wait for its device.
ln -s /dev/null "$root/etc/systemd/system/getty.target"
mkdir -p "$root/etc/systemd/system/multi-user.target.wants"
ln -s ../checks.service "$root/etc/systemd/system/multi-user.target.wants/"
cat >"$root/etc/systemd/system/checks.service" <<UNIT
[Unit]
After=peerq.service
[Service]
ExecStart=/bin/bash /root/guest.sh ${CGROUPS:-v2}
StandardOutput=tty
UNIT
mke2fs -q -t ext4 -d "$root" "$work/disk" 1G >/dev/null

layout=cgroup_no_v1=all
[ "${CGROUPS:-v2}" = v2 ] || layout=systemd.unified_cgroup_hierarchy=0
# The kernel has NVMe and ext4 built in, so it needs no initramfs.
timeout 600 qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 1024 -nodefaults -display none -nic none -serial stdio \
    -drive "file=$work/disk,format=raw,if=none,id=disk,cache=unsafe" -device nvme,drive=disk,serial=1 \
    -kernel "$cache/vmlinuz" -append "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet loglevel=1 $layout" \
    </dev/null | tee "$work/serial"
grep -q '^all checks passed' "$work/serial"
