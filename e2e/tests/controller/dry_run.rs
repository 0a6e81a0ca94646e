//! The dry run, `kubectl egress check` and `plan`.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixListener;

use egress_e2e::cloud::{DenyAssignment, items, text};
use egress_e2e::seed::{self, Pool, PoolKind};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cluster::*;
use crate::plugin::*;

/// The API server proxies to no loopback address. So, as on AKS, it reaches pods through a tunnel
/// server, which here takes every connection to this port on loopback.
pub fn tunnel_to(port: u16, folder: &TempDir) -> String {
    let (socket, file) = (folder.path().join("tunnel"), folder.path().join("egress.json"));
    let listener = UnixListener::bind(&socket).unwrap();
    std::thread::spawn(move || {
        for mut caller in listener.incoming().flatten() {
            let mut reader = BufReader::new(caller.try_clone().unwrap());
            reader.by_ref().lines().map_while(Result::ok).find(String::is_empty);
            let Ok(mut pod) = TcpStream::connect((Ipv4Addr::LOCALHOST, port)) else { continue };
            caller.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            let mut replies = pod.try_clone().unwrap();
            std::thread::spawn(move || (std::io::copy(&mut reader, &mut pod), pod.shutdown(Shutdown::Both)));
            std::thread::spawn(move || {
                (std::io::copy(&mut replies, &mut caller), caller.shutdown(Shutdown::Both))
            });
        }
    });
    let connection = json!({"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": socket}}});
    let configuration = json!({
        "apiVersion": "apiserver.k8s.io/v1beta1", "kind": "EgressSelectorConfiguration",
        "egressSelections": [{"name": "cluster", "connection": connection}],
    });
    std::fs::write(&file, configuration.to_string()).unwrap();
    format!("--egress-selector-config-file={}", file.display())
}

pub fn once(cluster: &Cluster, more: &[&str]) -> Answer {
    let mut command = cluster.command(binary("egress-controller"));
    command
        .envs([
            ("AZURE_AUTHORITY_HOST", &cluster.azure),
            ("AZURE_POD_IDENTITY_AUTHORITY_HOST", &cluster.azure),
        ])
        .args(["--cloud-config=azure.json", "--azure-ca-file=ca.pem", "--dry-run", "--once"])
        .env("MY_POD_NAMESPACE", SYSTEM);
    Answer::of(command.args(more).output().unwrap())
}

/// Labelled as on AKS, where a gateway pool has to stay out of the cluster's own load balancers.
fn gateway_node(name: &str, provider_id: &str) -> Value {
    let labels = json!({
        "kubernetes.azure.com/mode": "gateway", "node.kubernetes.io/exclude-from-external-load-balancers": "true",
    });
    json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels},
        "spec": {"providerID": provider_id},
    })
}

/// Takes the status fields that kube-egress-gateway lacks out of the definitions, and so out of the objects.
fn forget_our_fields(cluster: &Cluster) {
    let theirs = ["egressIpPrefix", "gatewayServerProfile", "frontendIp", "serverPort", "gatewayVMProfiles"];
    for plural in ["staticgatewayconfigurations", "gatewaylbconfigurations", "gatewayvmconfigurations"] {
        let mut definition = cluster.get(&format!("crd/{plural}.egressgateway.kubernetes.azure.com"));
        let fields = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties";
        definition
            .pointer_mut(fields)
            .unwrap()
            .as_object_mut()
            .unwrap()
            .retain(|field, _| theirs.contains(&field.as_str()));
        cluster.try_kubectl(&["replace", "-f", "-"], &definition.to_string()).unwrap();
        eventually(|| {
            let object = cluster.get(&format!("{plural}/gw"));
            require(object["status"]["conditions"].is_null(), object)
        });
    }
}

#[test]
fn before_a_takeover_a_dry_run_shows_no_changes_and_makes_none() {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
    let tunnel = TempDir::new().unwrap();
    let cluster = Cluster::start_with(1, &tunnel_to(port, &tunnel));
    let controller = cluster.controller(&[], &[]);
    cluster.apply(&[on_the_pool("gw")]);
    let provisioned = cluster.await_provisioned("gw");
    let prefix = text(&provisioned["status"]["egressIpPrefix"]);
    drop(controller);
    cluster.apply(&[gateway_node("gateway", &cluster.pool.provider_id(0))]);
    forget_our_fields(&cluster);

    assert!(cluster.helm(&["--set=dryRun=true"]).unwrap_err().contains("would remove the agents"));
    cluster.run("helm", &["uninstall", "test", "-n", SYSTEM, "--no-hooks"], "").unwrap();
    cluster
        .egress("check")
        .assert(2, &["Not checked: identity, roles", "not installed", "[GatewayNodeNotTainted]"]);
    cluster.egress("plan").assert(2, &["dryRun=true"]);

    assert!(cluster.helm(&["--set=dryRun=true", "--skip-crds"]).unwrap().contains("This is a dry run"));
    let installed = cluster.run("helm", &["get", "all", "test", "-n", SYSTEM], "").unwrap();
    let kinds: BTreeSet<_> = installed.lines().filter_map(|line| line.strip_prefix("kind: ")).collect();
    let expected =
        "ClusterRole ClusterRoleBinding ConfigMap Deployment Role RoleBinding Secret ServiceAccount";
    assert_eq!(kinds, expected.split(' ').collect());
    for verbs in installed.lines().filter_map(|line| line.trim().strip_prefix("verbs: ")) {
        assert_eq!(verbs, "[list, watch]");
    }
    assert!(installed.contains("- --dry-run=true"));
    cluster.egress("plan").assert(2, &["no controller is ready"]);

    cluster.kubectl(&["create", "deployment", "kube-egress-gateway-controller-manager", "--image=a"]);
    cluster.egress("check").assert(2, &["it takes no Lease, ours is in egress-system. [TwoControllers]"]);

    let port_flag = format!("--review-bind-port={port}");
    cluster.play_component("controller", "worker", &[&port_flag]);
    let pod = ["pod/controller", "-n", SYSTEM, "--subresource=status"];
    cluster.patch(&pod, json!({"status": {"podIP": "10.244.0.2"}}));
    let uid = cluster.try_get(&pod).unwrap()["metadata"]["uid"].clone();
    let versions = || {
        let columns = "--output=custom-columns=:.metadata.name,:.metadata.resourceVersion";
        [["sgc,gwlb,gwvm,events", "-n=default"], ["secrets,configmaps,leases,pods", &format!("-n={SYSTEM}")]]
            .map(|[kinds, namespace]| cluster.kubectl(&["get", kinds, namespace, columns]))
    };
    let (before, writes) = (versions(), cluster.writes());
    // One has the chart's rights, and one has every right, so that RBAC is not what holds it back.
    let _answering = cluster.controller(&["--dry-run=true", &port_flag], &[("MY_POD_UID", text(&uid))]);
    let unbound = cluster.controller(&["--dry-run", "--leader-elect"], &[("KUBECONFIG", "admin")]);
    eventually(|| require(unbound.log().contains("dry run"), unbound.log()));
    let mut stranger =
        eventually(|| TcpStream::connect((Ipv4Addr::LOCALHOST, port)).map_err(|error| error.to_string()));

    let (calls, mut reply) = (cluster.calls(), String::new());
    stranger.write_all(b"GET /review HTTP/1.0\r\nx-pod-uid: a-guess\r\n\r\n").unwrap();
    stranger.read_to_string(&mut reply).unwrap();
    assert!(reply.contains(" 403 ") && cluster.calls() == calls, "{reply}");

    let plan = cluster.egress("plan");
    assert_eq!((plan.status, plan.text.as_str()), (0, "No changes.\n"), "{}", plan.error);
    // Callers that come during the pause share one review.
    let cost = cluster.calls() - calls;
    let checks = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| cluster.egress("check"))).map(|caller| caller.join().unwrap())
    });
    assert!(cluster.calls() - calls <= 3 * cost);
    checks[0].assert(
        1,
        &[
            &format!("It keeps {prefix}."),
            "It keeps its key.",
            "[DefinitionsOutdated]",
            "FAILED    lasting prefixes",
            "Failed: 1.",
        ],
    );

    cluster.edit_instance(|list| list.truncate(1));
    let name = text(&provisioned["status"]["azureNames"]["ipConfiguration"]);
    let repair = format!("/virtualMachines/0\n    for default/gw\n    + ipConfigurations {name}");
    cluster.egress("plan").assert(1, &["update /subscriptions/", &repair, "Changes: 1."]);
    once(&cluster, &["--secret-namespace=default"]).assert(1, &["[KeyWouldChange]", SYSTEM, &repair]);
    assert_eq!((versions(), cluster.writes()), (before, writes));
}

#[test]
fn checks_find_each_obstacle_and_the_plan_is_what_then_happens() {
    let cluster = Cluster::start(2);
    let vms = Pool { prefix_size: Some(31), ..Pool::new(PoolKind::AvailabilitySet, "vms", 3) };
    vms.create(&mut cluster.cloud.lock()).unwrap();
    cluster.egress("check").assert(1, &["[NoGatewayNodes]", "no controller is ready"]);
    cluster.apply(
        &[0, 1].map(|index| gateway_node(&format!("gateway-{index}"), &cluster.pool.provider_id(index))),
    );
    once(&cluster, &[]).assert(0, &["Signed in", "every action", "A /30 has 4 addresses", "No changes."]);

    // All before there is any gateway.
    let other = seed::network_id("loadBalancers", "kubernetes-internal");
    let frontend = json!({"name": "f", "properties": {"subnet": {"id": seed::subnet_id()}}});
    let properties = json!({"frontendIPConfigurations": [frontend], "backendAddressPools": [{"name": "b"}]});
    seed::put(
        &mut cluster.cloud.lock(),
        &other,
        json!({"sku": {"name": "Standard"}, "properties": properties}),
    )
    .unwrap();
    let join = |pools: Value| {
        cluster.edit_instance(|list| list[0]["properties"]["loadBalancerBackendAddressPools"] = pools)
    };
    join(json!([{"id": format!("{other}/backendAddressPools/b")}]));
    cluster.set_nat_gateway(true);
    cluster.withhold(&["publicIPPrefixes/write", "networkSecurityGroups/join/action"]);
    cluster.apply(&[gateway_node("vm", &vms.provider_id(0))]);
    once(&cluster, &[]).assert(
        1,
        &[
            "[AnotherInternalLoadBalancer]",
            "node.kubernetes.io/exclude-from-external-load-balancers=true",
            "[SubnetHasNatGateway]",
            "lacks Microsoft.Network/publicIPPrefixes/write.",
            "lacks Microsoft.Network/networkSecurityGroups/join/action.",
            "vms: A /31 has 2 addresses, and the pool needs 3. [PrefixTooSmall]",
            "vms: These machines have not joined",
        ],
    );
    cluster.configure(json!({"aadClientSecret": "wrong"}));
    once(&cluster, &[]).assert(1, &["[AuthenticationFailed]", "Not checked"]);
    cluster.configure(json!({}));
    cluster.withhold(&[]);
    cluster.set_nat_gateway(false);
    join(json!([]));

    cluster.apply(&[json!({
        "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "cilium-config"}, "data": {"cni-exclusive": "true"},
    })]);
    cluster.apply(&[json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "worker"}})]);
    cluster.kubectl(&["label", "namespace", SYSTEM, "pod-security.kubernetes.io/enforce=baseline"]);
    let report = cluster.egress("check -o json").json();
    assert_eq!(
        with_outcome(&report["checks"], "failed"),
        [
            "pod security: PrivilegedPodsRefused",
            "agents: AgentNotRunning",
            "agents: NoPodAgent",
            "CNI: CniExclusive",
            "guard: AdmissionNotRunning",
        ]
    );
    assert_eq!(with_outcome(&report["checks"], "unknown"), ["kernel: ", "pod ranges: ", "Azure: "]);

    // A gateway that no controller has seen has no names yet, so only the number of resources can match.
    cluster.kubectl(&["delete", "node/vm"]);
    cluster.apply(&[on_the_pool("gw"), gateway("lost", json!({"gatewayNodepoolName": "none"}))]);
    let planned = |answer: Answer| {
        println!("{}", answer.text);
        let is_change = |line: &&str| line.contains(" /subscriptions/") && !line.starts_with(' ');
        let changes = answer.text.split("\n\n").last().unwrap().lines().filter(is_change);
        changes.map(|line| line.rsplit(' ').next().unwrap().to_lowercase()).collect::<BTreeSet<_>>()
    };
    let written = |since: usize| {
        let cloud = cluster.cloud.lock();
        let writes = cloud.log[since..].iter().filter(|call| call.method != "GET");
        writes.map(|call| call.path.split('?').next().unwrap().to_lowercase()).collect::<BTreeSet<_>>()
    };
    let answer = once(&cluster, &[]);
    answer.assert(1, &["not planned: default/lost", "Incomplete.", "+ prefixLength 30"]);
    let creation = planned(answer);
    assert_eq!((cluster.writes(), items(&cluster.get("gwlb")["items"]).len()), (0, 0));
    let controller = cluster.controller(&[], &[]);
    cluster.await_provisioned("gw");
    drop(controller);
    assert_eq!((creation.len(), creation.difference(&written(0)).count()), (written(0).len(), 1));

    cluster.patch(&["sgc/gw"], json!({"spec": {"publicIpPrefixReclaimPolicy": "Delete"}}));
    cluster.kubectl(&["delete", "sgc", "--all", "--wait=false"]);
    let (removal, calls) = (planned(once(&cluster, &[])), cluster.calls());
    let _controller = cluster.controller(&[], &[]);
    eventually(|| require(items(&cluster.get("sgc")["items"]).is_empty(), "a gateway is left"));
    assert_eq!(removal, written(calls));
}

#[test]
fn checks_name_lockdown_routes_and_a_plan_that_stops_traffic() {
    let cluster = Cluster::start(1);
    Pool::new(PoolKind::Uniform, "other", 1).create(&mut cluster.cloud.lock()).unwrap();
    cluster.apply(&[gateway_node("gateway", &cluster.pool.provider_id(0)), on_the_pool("gw")]);
    let controller = cluster.controller(&["--prefix-resource-group", seed::PREFIX_GROUP], &[]);
    cluster.await_provisioned("gw");
    drop(controller);
    once(&cluster, &[]).assert(0, &["No deny assignment", "No route table", "No changes."]);

    let lock = |excluded: &str| {
        let lockdown = DenyAssignment::lockdown(seed::group_id(seed::GROUP));
        let exclude_principals = vec![excluded.to_owned()];
        cluster.cloud.lock().directory.deny_assignments =
            vec![DenyAssignment { exclude_principals, ..lockdown }];
    };
    lock("the control plane");
    once(&cluster, &[])
        .assert(1, &["[DenyAssignmentAuthorizationFailed]", "--nrg-lockdown-restriction-level Unrestricted"]);
    lock(seed::CLIENT_ID);

    let route = |destination| {
        seed::set_routes(&mut cluster.cloud.lock(), &[(destination, "VirtualAppliance")]).unwrap()
    };
    route("0.0.0.0/0");
    once(&cluster, &[]).assert(1, &["[SubnetHasDefaultRoute]", "[TrafficWouldStop]"]);
    route("203.0.113.0/24");
    once(&cluster, &[]).assert(0, &["[RoutedElsewhere]", "No deny assignment"]);

    cluster.withhold(&["routeTables/read", "denyAssignments/read", "/operations/read"]);
    once(&cluster, &[]).assert(
        1,
        &[
            "[RouteTableUnreadable]",
            "denyAssignments/read",
            "lacks Microsoft.Compute/locations/operations/read.",
        ],
    );
    cluster.withhold(&[]);

    cluster.patch(&["sgc/gw"], json!({"spec": {"gatewayNodepoolName": "other"}}));
    let moving = once(&cluster, &[]);
    moving.assert(1, &["have not joined", "+ ipConfigurations"]);
    assert!(!moving.text.contains("- ipConfigurations") && !moving.text.contains("TrafficWouldStop"));
}
