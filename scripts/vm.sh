#!/usr/bin/env bash
# Makes the kernel and the disk that tests/vm boots, and the qemu that boots them, in target/tools.
# All comes from the mirror that apt uses.
# Usage: vm.sh arm64|amd64
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PATH:/usr/sbin:/sbin
arch=$1 qemu=$PWD/target/tools/qemu
out=$PWD/target/tools/vm-$arch
cmp -s "$0" "$out/made-by" && exit 0
((EUID == 0)) || exec sudo "$0" "$@"

# shellcheck disable=SC2016 # apt's own placeholder
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
root=$work/root

# Unpacked, since installing it can remove a newer qemu-utils.
if ! cmp -s "$0" "$qemu/made-by"; then
    rm -rf "$qemu"
    wanted=(qemu-system-arm qemu-system-x86)
    mapfile -t lacking < <(apt-get install -s --no-install-recommends "${wanted[@]}" | awk '$1 == "Inst" { print $2 }')
    (cd "$work" && apt-get download -qq -o APT::Sandbox::User=root "${wanted[@]}" qemu-system-{common,data} seabios "${lacking[@]}")
    for package in "$work"/*.deb; do dpkg-deb -x "$package" "$work/qemu"; done
    cat >"$work/qemu/run" <<'END'
#!/bin/sh
# Usage: run arm64|amd64 DISK KERNEL-ARGUMENTS [QEMU-ARGUMENTS...]
usr=$(dirname "$0")/usr boot=$(dirname "$0")/../vm-$1 arch=$1 disk=$2 arguments=$3
shift 3
case $arch in
arm64) console=ttyAMA0 && set -- "$usr/bin/qemu-system-aarch64" -M virt -cpu cortex-a53 "$@" ;;
amd64) console=ttyS0 && set -- "$usr/bin/qemu-system-x86_64" -M q35 -cpu Nehalem -L "$usr/share/seabios" "$@" ;;
esac
libraries=$(echo "$usr"/lib/*-linux-gnu)
export LD_LIBRARY_PATH="$libraries:$usr/../${libraries#"$usr/"}" QEMU_MODULE_DIR="$libraries/qemu"
# With norandmaps, qemu need not translate a library anew for each process.
exec "$@" -L "$usr/share/qemu" -accel tcg -m 512 -nodefaults -display none -no-reboot -kernel "$boot/kernel" -initrd "$boot/initrd" \
    -drive "file=$disk,format=raw,if=none,id=card,cache=unsafe" -device virtio-blk-pci,drive=card \
    -append "console=$console panic=-1 mitigations=off norandmaps net.ifnames=0 quiet $arguments"
END
    chmod +x "$work/qemu/run"
    cp "$0" "$work/qemu/made-by"
    mkdir -p "${qemu%/*}"
    mv "$work/qemu" "$qemu"
fi

echo "Making a Debian 12 machine for $arch in $out. Under emulation that takes some minutes."
packages=systemd,systemd-sysv,dbus,udev,kmod,udhcpc,iproute2,procps,openssh-server,sudo,ca-certificates
packages+=,podman,crun,catatonit,netavark,aardvark-dns,iptables
debootstrap --foreign --arch "$arch" --variant=minbase --include="$packages" bookworm "$root" "$mirror" >/dev/null
[[ ! -L $root/proc ]] || rm "$root/proc"
mkdir -p "$root/proc"

mkdir -p "$work/lists/partial" "$work/kernel"
echo "deb $mirror bookworm main" >"$work/sources.list"
apt=(-qq -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=- -o "Dir::State::Lists=$work/lists"
    -o Dir::State::Status=/dev/null -o Dir::Cache=- -o APT::Sandbox::User=root
    -o "APT::Architecture=$arch" -o "APT::Architectures::=$arch")
apt-get "${apt[@]}" update
kernel=$(apt-cache "${apt[@]:1}" depends "linux-image-cloud-$arch" | awk '/Depends/ { print $2 }')
(cd "$work/kernel" && apt-get "${apt[@]}" download "$kernel" busybox-static)
for package in "$work"/kernel/*.deb; do dpkg-deb -x "$package" "$work/kernel"; done
cp -r "$work/kernel/lib/modules" "$root/usr/lib/"

cat >"$root/etc/systemd/system/dhcp.service" <<'END'
[Unit]
StartLimitIntervalSec=0

[Service]
ExecStartPre=ip link set eth0 up
ExecStart=udhcpc -f -i eth0 -T 1 -A 1
# Until eth0 is there. On a busy host, systemd would give up waiting for it.
Restart=always
RestartSec=1

[Install]
WantedBy=multi-user.target
END
install /dev/stdin "$root/first-boot" <<'END'
#!/bin/sh -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
echo force-unsafe-io >/etc/dpkg/dpkg.cfg.d/quick
/debootstrap/debootstrap --second-stage
depmod
useradd -m -s /bin/sh -p '*' pi
echo 'pi ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/pi
echo raspberrypi >/etc/hostname
printf '127.0.0.1 localhost raspberrypi\n' >/etc/hosts
systemctl enable dhcp.service
systemctl disable podman.socket podman.service podman-restart.service podman-auto-update.timer podman-auto-update.service
systemctl mask apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_reap.service fstrim.timer getty.target
rm /first-boot /etc/dpkg/dpkg.cfg.d/quick /var/cache/apt/archives/*.deb
: >/etc/resolv.conf
: >/etc/apt/sources.list
sync
echo "The machine is made."
END

rm -rf "$out"
mkdir -p "$out"
cp "$work"/kernel/boot/vmlinuz-* "$out/kernel"
cp "$work/kernel/bin/busybox" "$out"
# The kernel could boot from NVMe with no initrd, but qemu 7.2's NVMe stalls now and then.
mkdir -p "$work"/initrd/{dev,root}
cp "$out/busybox" "$work/initrd"
find "$work/kernel/lib/modules" -regex '.*/virtio\(_ring\|_pci.*\|_blk\)?\.ko' -exec cp -t "$work/initrd" {} +
install /dev/stdin "$work/initrd/init" <<'END'
#!/busybox sh
for name in virtio virtio_ring virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci virtio_blk; do
    [ ! -e $name.ko ] || /busybox insmod $name.ko
done
/busybox mount -t devtmpfs none /dev
/busybox mount -t ext4 /dev/vda /root
/busybox mount --move /dev /root/dev
exec /busybox switch_root /root "${first:-/sbin/init}"
END
(cd "$work/initrd" && find . | busybox cpio -o -H newc >"$out/initrd" 2>/dev/null)
mkfs.ext4 -q -d "$root" "$out/disk" 2G
"$qemu/run" "$arch" "$out/disk" first=/first-boot -serial "file:$out/first-boot.log"
grep -q "The machine is made." "$out/first-boot.log" || {
    echo "The first boot failed; see $out/first-boot.log." >&2
    exit 1
}
cp "$0" "$out/made-by"
