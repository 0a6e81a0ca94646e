# shellcheck shell=bash
# Nodes as virtual machines. Each joins the cluster as a container, which is quicker, and then starts again
# under QEMU with the same disk and addresses.

VMS=$STATE/vms

# move_nodes_into_vms KERNEL-VERSION NODE...
move_nodes_into_vms() {
  local kernel node moves=() move
  kernel=$(debian_kernel "$1")
  mkdir -p "$VMS"
  ssh-keygen -q -t ed25519 -N '' -f "$VMS/key"
  pack_initrd "$kernel" virtio_pci virtio_blk virtio_net virtio_rng ext4 crc32c_generic >"$VMS/initrd" <<'INIT'
mkdir -p /dev /new
mount -t devtmpfs dev /dev
mount -t ext4 /dev/vda /new
exec switch_root /new /usr/local/bin/vm-init
INIT
  jq -r '.[] | "Host \(.name)\n  HostName \(.address)"' "$STATE/machines.json" >"$VMS/ssh_config"
  cat >>"$VMS/ssh_config" <<CONFIG
Host *
  User root
  IdentityFile "$VMS/key"
  UserKnownHostsFile "$VMS/known_hosts"
  StrictHostKeyChecking accept-new
  BatchMode yes
  ConnectTimeout 20
  LogLevel ERROR
  ControlMaster auto
  ControlPath /run/ssh-%n
  ControlPersist yes
CONFIG
  for node in "${@:2}"; do
    (make_disk "$kernel" "$node"; boot_vm "$kernel" "$node") &
    moves+=($!)
  done
  for move in "${moves[@]}"; do wait "$move"; done
  ln -s "$DEBS/usr/bin/docker" "$STATE/bin/docker.real"
  cp "$LAB_SOURCE/docker-into-vms" "$STATE/bin/docker"
  for node in "${@:2}"; do
    wait_for 600 runs_kernel "$node" "$(ls "$kernel/lib/modules")"
  done
}

runs_kernel() { [[ $(kubectl get node "$1" -o 'jsonpath={.status.nodeInfo.kernelVersion}') == "$2" ]]; }

machine_field() { jq -r --arg name "$1" ".[] | select(.name == \$name).$2" "$STATE/machines.json"; }

# make_disk KERNEL-FOLDER NODE
make_disk() {
  local root=$VMS/$2/root volume
  mkdir -p "$root"
  volume=$(docker inspect "$2" | jq -r '.[0].Mounts[] | select(.Destination == "/var").Source')
  docker kill "$2" >/dev/null
  docker export "$2" | tar -C "$root" -x --anchored --exclude=.dockerenv --exclude='var/*' --exclude='usr/local/bin/kube[ac]*'
  cp -al "$STATE$volume/." "$root/var/"
  tar -C "$1/lib" -c --exclude=sound --exclude='drivers/'{gpu,media,scsi,staging,usb,net/ethernet,net/wireless} modules |
    tar -C "$root/usr/lib" -x
  install -Dm600 "$VMS/key.pub" "$root/root/.ssh/authorized_keys"
  mkdir -p "$root/etc/dropbear"
  echo "$2" >"$root/etc/hostname"
  echo 'nameserver 127.0.0.1' >"$root/etc/resolv.conf"
  jq -r '"127.0.0.1 localhost", (.[] | "\(.address) \(.name)")' "$STATE/machines.json" >"$root/etc/hosts"
  printf 'link set lo up\nlink set eth0 up\naddress add %s/%s dev eth0\n' "$(machine_field "$2" address)" "${VNET_CIDR#*/}" \
    >"$root/etc/lab-interfaces"
  quietly mkfs.ext4 -q -O ^has_journal,^orphan_file -E lazy_itable_init=0 -d "$root" "$VMS/$2/disk" 8G
  rm -rf "$root"
}

# boot_vm KERNEL-FOLDER NODE
boot_vm() {
  local address tap bridge
  address=$(machine_field "$2" address)
  tap=vm${address#*.*.}
  bridge=br-$(docker network inspect --format '{{slice .Id 0 12}}' "$DOCKER_NETWORK")
  beside_engine ip tuntap add "$tap" mode tap
  beside_engine ip link set "$tap" master "$bridge" up
  # QEMU translates a program again for each address that it is loaded at, hence norandmaps.
  beside_engine qemu-system-x86_64 -daemonize -nodefaults -no-user-config -display none -no-reboot \
    -accel tcg -cpu qemu64 -m 2048 -kernel "$1/vmlinuz" -initrd "$VMS/initrd" \
    -append 'console=ttyS0 quiet panic=-1 mitigations=off norandmaps no_timer_check cryptomgr.notests net.ifnames=0 apparmor=0' \
    -drive "file=$VMS/$2/disk,format=raw,if=virtio,cache=unsafe" -device virtio-rng-pci \
    -netdev "tap,id=eth0,ifname=$tap,script=no,downscript=no,vnet_hdr=off" \
    -device "virtio-net-pci,netdev=eth0,romfile=,mac=$(machine_field "$2" mac)" -serial "file:$VMS/$2/console"
}
