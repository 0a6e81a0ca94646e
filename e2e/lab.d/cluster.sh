# shellcheck shell=bash
# The kind cluster, the Azure fake that is its network, and the chart.

STOCK_NODE_IMAGE=${LAB_NODE_IMAGE:-kindest/node:v$KUBERNETES_VERSION}

has_cgroup_v2() { [[ -e /sys/fs/cgroup/cgroup.controllers ]]; }

# The user's Docker where it has BuildKit and can get kind's stock image, else our own.
choose_engine() {
  local engine=${LAB_ENGINE:-own}
  if [[ -z ${LAB_ENGINE:-} ]] && {
    command docker info && command docker buildx version &&
      { command docker image inspect "$STOCK_NODE_IMAGE" || command docker pull "$STOCK_NODE_IMAGE"; }
  } >/dev/null 2>&1; then
    engine=host
  fi
  case $engine in
    own)
      ! has_cgroup_v2 ||
        die "this machine has cgroup v2, so the lab needs a running Docker with buildx that can pull $STOCK_NODE_IMAGE"
      ;;
    host)
      # Checked before anything is made, because cleaning up after a failure goes by these names.
      if command docker network inspect "$DOCKER_NETWORK" >/dev/null 2>&1 ||
        command docker container inspect "$CLUSTER-control-plane" >/dev/null 2>&1; then
        die "your Docker already has a lab, or a kind cluster named $CLUSTER: remove it first (e2e/lab down)"
      fi
      ;;
    *) die "LAB_ENGINE must be own or host, not $engine" ;;
  esac
  echo "$engine"
}

# kind names its nodes in the order of its configuration: workers first, then gateway nodes.
node_name() { if (($1 == 1)); then echo "$CLUSTER-worker"; else echo "$CLUSTER-worker$1"; fi; }

# write_info POOL GATEWAY-NODES WORKERS
write_info() {
  local index names=()
  for ((index = 1; index <= $2 + $3; index++)); do names+=("$(node_name "$index")"); done
  "$BINARIES/fake-azure" describe --pool "$1" --gateway-nodes "$2" >"$STATE/azure.json"
  jq --argjson workers "$3" --arg namespace "$NAMESPACE" --arg release "$RELEASE" --arg image "$TEST_IMAGE" \
    '.info + {gatewayNodes: $ARGS.positional[$workers:], workers: $ARGS.positional[:$workers],
      namespace: $namespace, release: $release, testImage: $image}' \
    "$STATE/azure.json" --args "${names[@]}" >"$STATE/info.pending"
}

kind_configuration() {
  cat <<YAML
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
networking: {disableDefaultCNI: true, kubeProxyMode: nftables, podSubnet: $POD_CIDR}
# The first is on by default from Kubernetes 1.36. The second lets what a test kills come back soon.
featureGates: {MutatingAdmissionPolicy: true, KubeletCrashLoopBackOffMax: true}
runtimeConfig: {admissionregistration.k8s.io/v1beta1: "true"}
YAML
  [[ $(<"$STATE/engine") == host ]] || cat "$LAB_SOURCE/node/kubeadm-patches.yaml"
  printf 'nodes: '
  jq -c --slurpfile azure "$STATE/azure.json" '. as $info |
    [{role: "control-plane"}, (.workers[] | {role: "worker"}), ($azure[0].providerIds[] | {
      role: "worker",
      labels: {"kubeegressgateway.azure.com/mode": "true", "kubernetes.azure.com/agentpool": $info.nodepoolName},
      kubeadmConfigPatches: [{kind: "JoinConfiguration", nodeRegistration: {
        kubeletExtraArgs: {"provider-id": .},
        taints: [{key: "kubeegressgateway.azure.com/mode", value: "true", effect: "NoSchedule"}]
      }} | tojson]
    })]' "$STATE/info.pending"
}

create_cluster() {
  local image=$STOCK_NODE_IMAGE tar
  if [[ $(<"$STATE/engine") == own ]]; then
    image=$REGISTRY/node:1
    tar=$(node_root)
    import_image "$image" 'ENTRYPOINT ["/usr/bin/tini", "--", "/usr/local/bin/node-init"]' <"$tar"
  fi
  docker network create --subnet "$VNET_CIDR" --ip-range "$NODE_CIDR" --gateway "$DOCKER_GATEWAY_IP" \
    "$DOCKER_NETWORK" >/dev/null
  kind_configuration >"$STATE/kind.yaml"
  say "creating the kind cluster"
  quietly beside_engine timeout 600 kind create cluster --name "$CLUSTER" --image "$image" --config "$STATE/kind.yaml"
  wait_for 120 kubectl wait nodes --all --for='jsonpath={.spec.podCIDR}' --timeout=30s
}

# The hardware behind the fake's VMs: one entry for each node's container.
write_machines() {
  local nodes
  kubectl get nodes -o json >"$STATE/nodes.json"
  mapfile -t nodes < <(jq -r '.items[].metadata.name' "$STATE/nodes.json")
  docker inspect "${nodes[@]}" | jq --slurpfile nodes "$STATE/nodes.json" --slurpfile info "$STATE/info.pending" \
    --arg network "$DOCKER_NETWORK" '
    map((.Name[1:]) as $name | .NetworkSettings.Networks[$network] | {
      name: $name, address: .IPAddress, mac: .MacAddress,
      podCidr: ($nodes[0].items[] | select(.metadata.name == $name) | .spec.podCIDR),
      gatewayIndex: ($info[0].gatewayNodes | index($name))
    })' >"$STATE/machines.json"
}

# start_fabric POOL
start_fabric() {
  build_from_binaries "$LAB_SOURCE/Dockerfile.azure" "$REGISTRY/azure:lab" fake-azure
  write_machines
  docker run --detach --privileged --name "$FABRIC" --network "$DOCKER_NETWORK" --ip "$FABRIC_IP" \
    "$REGISTRY/azure:lab" serve --pool "$1" --address "$FABRIC_IP" --machines "$(<"$STATE/machines.json")" >/dev/null
  (wait_for 30 fake ca) || { docker logs "$FABRIC" >&2; return 1; }
  fake ca >"$STATE/ca.pem"
}

# As in Azure, a node has no neighbours: all that it sends goes to the fabric. Pods get ptp and
# host-local, and the node masquerades all but local traffic, as AKS's ip-masq-agent does.
connect_nodes() {
  local name cidr
  while read -r name cidr; do
    docker exec -i "$name" sh -e <<SCRIPT
cat >/etc/lab-network <<'NETWORK'
set -e
ip route replace $FABRIC_IP dev eth0
ip route replace $DOCKER_GATEWAY_IP dev eth0
ip route replace default via $FABRIC_IP
ip route delete $VNET_CIDR
iptables -t nat -N IP-MASQ
iptables -t nat -A IP-MASQ -d $VNET_CIDR -j RETURN
iptables -t nat -A IP-MASQ -d $POD_CIDR -j RETURN
iptables -t nat -A IP-MASQ -o eth0 -j MASQUERADE
iptables -t nat -A POSTROUTING -j IP-MASQ
NETWORK
sh /etc/lab-network
echo '{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "ptp",
  "ipam": {"type": "host-local", "subnet": "$cidr", "routes": [{"dst": "0.0.0.0/0"}]}}]}' >/etc/cni/net.d/lab.tmp
# containerd ignores a file moved in from another directory.
mv /etc/cni/net.d/lab.tmp /etc/cni/net.d/10-lab.conflist
SCRIPT
  done < <(jq -r '.[] | "\(.name) \(.podCidr)"' "$STATE/machines.json")
}

load_images() {
  local node imports=() import
  docker save -o "$STATE/product.tar" "$REGISTRY"/static-egress-{controller,agent}:lab
  pack_test_image "$STATE/test.tar"
  for node in $(jq -r '.[].name' "$STATE/machines.json"); do
    for import in product test; do
      quietly docker exec -i "$node" ctr -n k8s.io images import - <"$STATE/$import.tar" &
      imports+=($!)
    done
  done
  for import in "${imports[@]}"; do wait "$import"; done
  rm "$STATE"/{product,test}.tar
}

kernel_has_wireguard() { docker exec "$FABRIC" sh -c 'ip link add probe type wireguard && ip link delete probe' 2>/dev/null; }

# install_chart [HELM-ARGUMENT]...
install_chart() {
  local userspace=true
  ! kernel_has_wireguard || userspace=false
  jq --arg registry "$REGISTRY" --arg fake "https://$FABRIC_IP" --rawfile ca "$STATE/ca.pem" --argjson userspace "$userspace" '{
    common: {imageRepository: $registry, imageTag: "lab"},
    config: {azureCloudConfig: (.cloudConfig + {resourceManagerEndpoint: $fake}), caBundle: $ca},
    userspaceWireguard: {enabled: $userspace},
    gatewayControllerManager: {
      nodeSelector: {"node-role.kubernetes.io/control-plane": ""},
      tolerations: [{key: "node-role.kubernetes.io/control-plane", operator: "Exists"}],
      extraEnv: [{name: "AZURE_AUTHORITY_HOST", value: $fake}, {name: "AZURE_POD_IDENTITY_AUTHORITY_HOST", value: $fake}]
    }
  }' "$STATE/azure.json" >"$STATE/values.json"
  quietly kubectl wait nodes --all --for=condition=Ready --timeout=180s
  if ! quietly helm upgrade --install "$RELEASE" "$ROOT/charts/static-egress" --namespace "$NAMESPACE" \
    --create-namespace --values "$STATE/values.json" --wait --timeout 240s "$@"; then
    kubectl get pods --namespace "$NAMESPACE" -o wide >&2
    kubectl logs --namespace "$NAMESPACE" --selector "app.kubernetes.io/instance=$RELEASE" --prefix >&2
    return 1
  fi
}

remove_from_host_engine() {
  docker rm --force "$FABRIC" >/dev/null 2>&1 || true
  quietly kind delete cluster --name "$CLUSTER"
  docker network rm "$DOCKER_NETWORK" >/dev/null 2>&1 || true
  docker rmi "$RUNTIME_IMAGE" "$REGISTRY"/{azure,static-egress-controller,static-egress-agent}:lab >/dev/null 2>&1 || true
}
