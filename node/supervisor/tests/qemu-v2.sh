#!/usr/bin/env bash
# Runs the tests of the fence on pure cgroup v2, in an emulated machine with Debian's kernel and two NUMA nodes: first
# the supervisor's, and then those of the real `peerq`. Arguments, if any, are filters that replace the default ones.
set -euo pipefail
cd "$(dirname "$0")/../../.."

skip() {
    echo "skipping the cgroup v2 tests: they need $1" >&2
    [ -z "${CI:-}" ]
    exit
}

[ "$(uname -m)" = x86_64 ] && command -v apt-get >/dev/null || skip "Debian on x86-64"
if ! command -v qemu-system-x86_64 >/dev/null || ! command -v cpio >/dev/null; then
    [ "$(id -u)" = 0 ] || skip "qemu-system-x86 and cpio, or root to install them"
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends qemu-system-x86 cpio >/dev/null
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The kernel and busybox are unpacked, not installed.
cache=${CARGO_TARGET_DIR:-target}/qemu-v2
if [ ! -e "$cache/vmlinuz" ]; then
    [ "$(id -u)" != 0 ] || apt-get update -qq
    kernel=$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ { print $2; exit }')
    (cd "$work" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$kernel" busybox-static)
    for package in "$work"/*.deb; do dpkg-deb -x "$package" "$work/unpacked"; done
    mkdir -p "$cache"
    cp "$(find "$work/unpacked" -type f -path '*bin/busybox')" "$cache/busybox"
    cp "$work"/unpacked/boot/vmlinuz-* "$cache/vmlinuz"
fi

cargo test --workspace --test supervisor --test end_to_end --no-run --message-format json-render-diagnostics \
    >"$work/built"
built() { sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' "$work/built" | grep "$1"; }

root=$work/root
mkdir -p "$root"/{bin,usr/bin,dev,etc,proc,sys,tmp}
cp "$cache/busybox" "$root/bin/"
# Busybox's shell runs its own applets whatever the PATH, so the tests get real shells.
cp -L /bin/bash /bin/sh "$root/bin/"
cc -shared -fPIC -pthread -O1 -Wl,-z,nodelete -o "$root/nvml.so" node/gpu/stand-in/nvml.c -ldl
# The tests know the programs that they run by their paths.
supervisor_tests=$(built /deps/supervisor-)
peerq_tests=$(built /deps/end_to_end-)
programs=("$supervisor_tests" "$peerq_tests" "$(built '/supervisor-under-test$')" "$(built '/peerq$')")
for program in "${programs[@]}"; do
    mkdir -p "$root$(dirname "$program")"
    strip -o "$root$program" "$program"
done
ldd "${programs[@]}" /bin/bash /bin/sh | grep -o '/[^ :]*\.so[^ :]*' | sort -u | xargs cp -L --parents -t "$root"
printf 'root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n' >"$root/etc/passwd"
printf 'root:x:0:\nnogroup:x:65534:\n' >"$root/etc/group"

# Left out: one test needs a disk, and two the v1 freezer.
left_out='--skip page_cache --skip cannot_be_killed'
supervisor_filters=${*:-bursts:: fence:: leases:: lifetime:: running::a_job running::a_limit}
peerq_filters=${*:-gpus::fence:: gpus::limits:: gpus::matching::a_jobs_cores}
cat >"$root/init" <<INIT
#!/bin/sh
/bin/busybox --install -s /usr/bin
export PATH=/bin:/usr/bin CI=true STAND_IN_LIBRARY=/nvml.so
# Mounts can be made private only under a root that is itself a mount.
if [ ! -e /moved ]; then
    mkdir /new && mount -t tmpfs root /new && : >/new/moved
    for entry in /*; do [ \$entry = /new ] || cp -a \$entry /new/; done
    exec switch_root /new /init
fi
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
mount -t cgroup2 cgroup /sys/fs/cgroup
mkdir /dev/shm
mount -t tmpfs shm /dev/shm
ip link set lo up
run() { "\$@" --include-ignored --test-threads 1 --color never $left_out; }
run $supervisor_tests $supervisor_filters && run $peerq_tests $peerq_filters
echo "tests ended with status \$?"
reboot -f
INIT
chmod -R a+rX "$root"
chmod +x "$root/init"
(cd "$root" && find . | cpio --quiet -o -H newc -R 0:0) >"$work/initramfs"

timeout 900 qemu-system-x86_64 -accel tcg -cpu max -smp 2,sockets=2 -m 1024 -nodefaults -display none -nic none \
    -object memory-backend-ram,id=m0,size=512M -numa node,cpus=0,memdev=m0 \
    -object memory-backend-ram,id=m1,size=512M -numa node,cpus=1,memdev=m1 -no-reboot \
    -serial stdio -kernel "$cache/vmlinuz" -initrd "$work/initramfs" \
    -append 'console=ttyS0 loglevel=1 panic=-1 cgroup_no_v1=all' </dev/null | tee "$work/serial"
grep -q '^tests ended with status 0' "$work/serial"
# A filter that matches nothing must not pass.
[ "$(grep -c 'ok\. [1-9][0-9]* passed' "$work/serial")" -ge $(($# > 0 ? 1 : 2)) ]
