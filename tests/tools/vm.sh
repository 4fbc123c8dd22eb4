#!/bin/bash
# A throwaway Debian guest: systemd as PID 1, and no network.
#   vm.sh build DIR                     (as root)
#   vm.sh run DIR SHARE_DIR 'command'   (runs as root in /share, a throwaway copy)
# DEBIAN=11|12|13 picks the release, for both. For a run, KERNEL=6.1|6.12 picks the kernel,
# CGROUPS=unified|hybrid the layout (Debian 13 has no hybrid), and TIMEOUT limits it (seconds).
# The user "tester" (uid 1000) has a user manager and passwordless sudo.
# Exits with the command's status, or 125 if the guest gave none (see DIR/console.log).
set -euo pipefail
PATH=$PATH:/usr/sbin
release=${DEBIAN:-12}

build() {
    local -a suites=([11]=bullseye [12]=bookworm [13]=trixie)
    local dir=$1 root=$tmp/root series package suite=${suites[release]}
    mkdir -p "$dir"
    apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) main' \
        'Created-By: Packages' 'Origin: Debian' | grep ' bookworm' | sed "s/bookworm/$suite/" |
        sort -u >"$tmp/sources.list"
    mmdebstrap --variant=essential \
        --include=systemd,systemd-sysv,dbus,dbus-user-session,libpam-systemd,python3,sudo,procps \
        --include=make,python3-pytest,python3-psutil,bubblewrap,iproute2,mount,kmod,passwd,iputils-ping \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
        "$suite" "$root" "$tmp/sources.list"

    # Cloud kernels have NVMe and ext4 built in, so they need no initrd. These three are modules.
    for series in 6.1 6.12; do
        package=$(apt-cache pkgnames "linux-image-$series." | grep 'cloud-amd64$' | sort -V | tail -1)
        (cd "$tmp" && apt-get -qq download "$package")
        dpkg-deb -x "$tmp/$package"_*.deb "$tmp/$series"
        cp "$tmp/$series"/boot/vmlinuz-* "$dir/vmlinuz-$series"
        mkdir -p "$root/modules/${package#linux-image-}"
        find "$tmp/$series" \( -name 'tun.ko*' -o -name 'fuse.ko*' -o -name 'overlay.ko*' \) \
            -exec cp -t "$root/modules/${package#linux-image-}" {} +
    done

    chroot "$root" useradd -m -u 1000 -s /bin/bash tester
    install -D /dev/null "$root/var/lib/systemd/linger/tester"
    echo 'tester ALL=(ALL:ALL) NOPASSWD: ALL' >"$root/etc/sudoers.d/tester"
    echo guest >"$root/etc/hostname"
    echo '127.0.0.1 localhost guest' >"$root/etc/hosts"
    : >"$root/etc/resolv.conf"
    mkdir "$root/share"
    # Disks: 1 root, 2 share, 3 command. Serial ports: 0 console, 1 output, 2 status.
    install -m 755 /dev/stdin "$root/usr/local/bin/job" <<'JOB'
#!/bin/bash
exec 3>/dev/ttyS1
stty -opost <&3
for module in /modules/"$(uname -r)"/*; do insmod "$module"; done
chmod 666 /dev/net/tun # as udev would
disk() { echo "/dev/$(grep -lx "$1" /sys/block/nvme*/nsid | cut -d/ -f4)"; }
mount "$(disk 2)" /share && cd /share || exit
bash -c "$(tr -d '\0' <"$(disk 3)")" > >(cat >&3) 2>&1 3>&-
status=$?
timeout 2 tail -s 0.1 --pid=$! -f /dev/null  # let cat finish, unless a stray holds the pipe
stty -opost <&3                              # waits for the port to drain
printf %d $status >/dev/ttyS2
JOB
    cat >"$root/etc/systemd/system/job.service" <<'UNIT'
[Unit]
Requires=multi-user.target user@1000.service
After=multi-user.target user@1000.service
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate
[Service]
ExecStart=/usr/local/bin/job
Environment=HOME=/root LANG=C.UTF-8
IgnoreSIGPIPE=no
KillSignal=SIGKILL
UNIT
    chroot "$root" systemctl -q mask getty.target timers.target e2scrub_reap.service
    # Linux 6.12 names NVMe disks in no fixed order, so the root is a partition with an id.
    mke2fs -q -t ext4 -E offset=1048576 -d "$root" "$tmp/root.img" 1G
    python3 -c 'import struct, sys
table = struct.pack("<I2x4xB3xII48xH", 0xE99C0001, 0x83, 2048, 2**21, 0xAA55)
sys.stdout.buffer.write(bytes(440) + table)' | dd of="$tmp/root.img" conv=notrunc status=none
    truncate -s 1025M "$tmp/root.img"
    mv "$tmp/root.img" "$dir/debian-$release.img"
}

run() {
    local dir=$1 share=$2 kernel=${KERNEL:-6.1} threads=multi disks=() n=0 disk unified=1
    [ "${CGROUPS:-unified}" = unified ] || unified=0
    # With a thread per CPU, QEMU 7.2 can run stale code while the kernel patches itself, and
    # 6.12 panics with "Oops: int3". One thread for both CPUs is about half as fast.
    [ "$kernel" = 6.1 ] || threads=single
    mkdir -m 755 "$tmp/share"
    tar -C "$share" --exclude=.venv --exclude='.*_cache' -c . | tar -C "$tmp/share" -x --no-same-owner
    mke2fs -q -t ext4 -O ^has_journal -d "$tmp/share" "$tmp/share.img" \
        "$(($(du -sm "$tmp/share" | cut -f1) * 2 + 64))M" >/dev/null
    printf %s "$3" | dd of="$tmp/command.img" bs=4096 conv=sync iflag=fullblock status=none
    for disk in "$dir/debian-$release.img" "$tmp/share.img" "$tmp/command.img"; do
        n=$((n + 1))
        disks+=(-drive "file=$disk,format=raw,if=none,id=d$n,snapshot=on" -device "nvme-ns,drive=d$n,nsid=$n")
    done
    timeout --foreground "${TIMEOUT:-900}" qemu-system-x86_64 -accel "tcg,thread=$threads" -nic none \
        -nodefaults -display none -no-reboot -smp 2 -m 2048 -device nvme,serial=vm "${disks[@]}" \
        -kernel "$dir/vmlinuz-$kernel" \
        -append "root=PARTUUID=e99c0001-01 rootwait rw console=ttyS0 quiet panic=-1 systemd.unit=job.service systemd.unified_cgroup_hierarchy=$unified" \
        -serial "file:$dir/console.log" -serial stdio -serial "file:$tmp/status" </dev/null || true
    [ -s "$tmp/status" ] || { echo "vm.sh: no exit status; see $dir/console.log" >&2; exit 125; }
    exit "$(<"$tmp/status")"
}

case ${1:-}:$# in
    build:2 | run:4) ;;
    *) echo "usage: vm.sh build DIR | vm.sh run DIR SHARE_DIR 'command'" >&2; exit 2 ;;
esac
tmp=$(mktemp -d)
trap 'rm -rf --one-file-system "$tmp"' EXIT
"$@"
