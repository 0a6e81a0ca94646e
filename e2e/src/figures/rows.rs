//! What is measured, against what, and what it must reach. docs/performance.md has the methods.

use super::Target::{self, AddsUnder, AtLeast, AtMost, Under};

pub const EMULATED: &str = " in QEMU";

pub struct Row {
    pub title: String,
    /// Of its samples.
    pub name: String,
    pub unit: Option<&'static str>,
    pub percentile: usize,
    /// Its title, and the name of its samples.
    pub baseline: Option<(&'static str, String)>,
    pub target: Option<Target>,
    /// Its figure is the standard error of its ratio.
    pub is_error: bool,
}

fn median(title: &str, name: &str, unit: &'static str) -> Row {
    let (title, name) = (title.to_owned(), name.to_owned());
    Row { title, name, unit: Some(unit), percentile: 50, baseline: None, target: None, is_error: false }
}

fn worst(title: &str, name: &str, unit: &'static str) -> Row {
    median(title, name, unit).at(100)
}

impl Row {
    fn at(self, percentile: usize) -> Self {
        Self { percentile, ..self }
    }

    fn beside(self, title: &'static str, name: &str) -> Self {
        Self { baseline: Some((title, name.to_owned())), ..self }
    }

    fn must(self, target: Target) -> Self {
        Self { target: Some(target), ..self }
    }
}

pub fn all() -> Vec<Row> {
    let kernel = streams("kernel", "Kernel WireGuard");
    let emulated = streams("emulated-kernel", &format!("Kernel WireGuard{EMULATED}"))
        .map(|row| Row { unit: None, ..row });
    let engine = streams("userspace", "Userspace engine");
    let streams = kernel.into_iter().chain(emulated).chain(engine);
    availability()
        .into_iter()
        .chain(pods())
        .chain(streams)
        .chain(traffic())
        .chain(destinations())
        .chain(flows())
        .chain(scale())
        .chain(large_cluster())
        .chain(memory())
        .chain(large_inputs())
        .collect()
}

fn availability() -> Vec<Row> {
    let failover = |title| {
        median(title, "failover-direct", "ms")
            .beside("kube-egress-gateway's design", "failover-baseline")
            .must(AtMost(1.0 / 15.0))
    };
    let in_vms = |title| {
        median(title, "emulated-failover-direct", "ms")
            .beside("kube-egress-gateway's design", "emulated-failover-baseline")
    };
    vec![
        failover("Failover, median"),
        failover("Failover, p95").at(95),
        median("Failover, p95, in time", "failover-direct", "ms").at(95).must(Under(300.0)),
        median("Failover through the load balancer", "failover-balancer", "ms"),
        median("Failover of a worker with 100 pods, p95", "failover-many", "ms").at(95).must(Under(400.0)),
        worst("Failover of a worker with 100 pods, last pod", "failover-many", "ms"),
        worst("Failover of the pod that is connecting there, slowest", "failover-among-many", "ms")
            .must(Under(400.0)),
        in_vms("Failover on kernel WireGuard in emulated nodes, median"),
        in_vms("Failover on kernel WireGuard in emulated nodes, p95").at(95),
        median("An idle worker's probes with 10 gateways on a pool", "probes-10", "packets a second")
            .beside("1 gateway", "probes-1")
            .must(AtMost(1.5)),
        median("Idle pod agent with 100 pods", "idle-with-probing", "% of a core")
            .beside("probing off", "idle-without-probing")
            .must(AddsUnder(1.0)),
        worst("A gateway edit reaches 100 pods, slowest", "edit", "ms").must(Under(500.0)),
        worst("A change of annotation, slowest", "annotation", "ms").must(Under(2000.0)),
        worst("A pruned gateway's pods work again, slowest", "pruned-gateway", "s")
            .beside("a new gateway", "new-gateway")
            .must(Under(10.0)),
    ]
}

fn pods() -> Vec<Row> {
    let start = |title| median(title, "start-unguarded", "ms").beside("a plain pod", "start-plain");
    vec![
        start("Pod creation to first connection, median").must(AtMost(1.1)),
        start("Pod creation to first connection, p99").at(99),
        median("The same with the guard, median", "start-gateway", "ms")
            .beside("without it", "start-unguarded"),
        // A lost SYN is sent again after a second.
        worst("A pod's first TCP handshake, slowest", "first-connection-gateway", "ms").must(Under(1000.0)),
        median("The plugin's ADD for a plain pod", "add-egress-cni", "ms")
            .beside("the cluster's CNI", "add-ptp")
            .must(AtMost(0.2)),
    ]
}

fn streams(backend: &str, title: &str) -> [Row; 6] {
    let row = |what: &str, name: &str, unit| {
        median(&format!("{title}: {what}"), &format!("{backend}-{name}-gateway"), unit)
            .beside("a bare tunnel", &format!("{backend}-{name}-bare"))
    };
    [
        row("TCP throughput", "throughput", "Gbit/s").must(AtLeast(0.95)),
        Row { is_error: true, ..row("error of that ratio", "throughput", "%").must(Under(1.5)) },
        row("small packets", "packets", "a second").must(AtLeast(0.9)),
        row("new connections", "connections", "a second").must(AtLeast(0.9)),
        row("CPU per GB", "cpu", "s"),
        row("round trip", "round-trip", "µs"),
    ]
}

fn traffic() -> Vec<Row> {
    vec![
        median("Userspace engine: a bare tunnel's throughput", "userspace-throughput-bare", "Gbit/s")
            .beside("wireguard-go", "userspace-throughput-go"),
        median("New connections with 100 gateways on the node", "userspace-connections-100", "a second")
            .beside("1 gateway", "userspace-connections-1")
            .must(AtLeast(0.95)),
    ]
}

fn destinations() -> Vec<Row> {
    let lookup = |title, name| median(title, name, "ms").at(99).beside("a plain pod", "lookup-plain");
    vec![
        median("A pod's start with 4 gateways", "start-four-gateways", "ms")
            .beside("1 gateway", "start-one-gateway")
            .must(AtMost(1.15)),
        median(
            "Throughput with 16 gateways and 10,000 learned addresses",
            "userspace-throughput-sixteen",
            "Gbit/s",
        )
        .beside("1 gateway", "userspace-throughput-one")
        .must(AtLeast(0.95)),
        lookup("A lookup of a known name, p99", "lookup-known").must(AddsUnder(1.0)),
        lookup("A lookup that teaches a new address, p99", "lookup-new").must(AddsUnder(5.0)),
        median("Failover of one of 4 gateways", "failover-of-four", "ms")
            .beside("a pod's only gateway", "failover-only")
            .must(AtMost(1.1)),
        worst("Lost on its other gateways meanwhile", "lost-beside-failover", "packets").must(Under(1.0)),
    ]
}

fn flows() -> Vec<Row> {
    let cost = |title, name: &str, unit| {
        median(title, &format!("{name}-recording-on"), unit)
            .beside("both off", &format!("{name}-recording-off"))
            .must(AtLeast(0.95))
    };
    vec![
        cost("New connections with recording and fairness", "connections", "a second"),
        median("Error of that ratio", "connections-recording-error", "%").must(Under(1.5)),
        cost("Throughput with recording and fairness", "throughput", "Gbit/s"),
        worst("Lost at that rate", "records-lost", "records").must(Under(1.0)),
        worst("A search of a million records, slowest", "search-million", "s").must(Under(2.0)),
        worst("Gateway agent with 200,000 open connections", "gateway-agent-memory-connections", "MiB")
            .must(Under(96.0)),
        median("A neighbour connects beside a flood", "neighbour-connects", "times")
            .beside("its attempts", "neighbour-tries")
            .must(AtLeast(0.99)),
    ]
}

fn scale() -> Vec<Row> {
    vec![
        median("Provisioning 10 gateways on 8 instances", "provision-10", "s")
            .beside("1 on 1", "provision-1")
            .must(AtMost(1.5)),
        median("Provisioning 100 gateways over 5 pools", "provision-100", "s")
            .beside("10 on 1 pool", "provision-10")
            .must(AtMost(3.0)),
        median("A gateway agent's cold start with 10,000 pods", "cold-start-10000", "s")
            .beside("1,000", "cold-start-1000")
            .must(AtMost(12.0)),
        median("Adding one pod beside 10,000", "add-beside-10000", "ms")
            .beside("100", "add-beside-100")
            .must(AtMost(2.0)),
        median("Written to the API server for 1,000 pods", "written-1000", "MB").must(Under(5.0)),
        // Twice as much is linear, and four times quadratic.
        median("Growth of those writes", "written-1000", "MB")
            .beside("500 pods", "written-500")
            .must(AtMost(2.5)),
    ]
}

fn large_cluster() -> Vec<Row> {
    let changes = [("Adding", "add"), ("Removing", "remove")].into_iter().flat_map(|(doing, name)| {
        [("10,000", 10_000), ("50,000", 50_000)].map(|(many, pods)| {
            median(&format!("{doing} one pod beside {many}, p95"), &format!("{name}-beside-{pods}"), "ms")
                .at(95)
                .beside("100", &format!("{name}-beside-100"))
                .must(AtMost(1.5))
        })
    });
    let others = [
        worst("Gateway agent with 50,000 pods", "gateway-agent-memory-50000", "MiB").must(Under(128.0)),
        median("That agent when idle", "gateway-agent-idle-50000", "% of a core").must(Under(2.0)),
        median(
            "Packets in and out of a gateway node for 5,000 idle workers",
            "probe-packets-5000",
            "a second",
        )
        .beside("500", "probe-packets-500")
        .must(Under(5000.0)),
        median("Its userspace engine meanwhile", "probe-cpu-5000", "% of a core")
            .beside("500", "probe-cpu-500")
            .must(Under(5.0)),
        median("A gateway pod's admission in a namespace of 1,000 pods", "admission-1000", "ms")
            .beside("10", "admission-10")
            .must(AtMost(1.2)),
        median("Sent to each worker when a node joins 5,000", "join-bytes-5000", "bytes")
            .beside("500", "join-bytes-500")
            .must(Under(1000.0)),
        worst("Sent to a worker for 10,000 policies of other namespaces", "foreign-policy-events", "events")
            .must(Under(1.0)),
        worst(
            "Pod agent with 5,000 namespaces, 10,000 policies and 500 gateways",
            "pod-agent-memory-namespaces-5000",
            "MiB",
        )
        .beside("a tenth of each", "pod-agent-memory-namespaces-500")
        .must(Under(24.0)),
    ];
    changes.chain(others).collect()
}

fn memory() -> Vec<Row> {
    let peak = |title, name| worst(title, name, "MiB");
    vec![
        peak("Controller with 100 gateways", "controller-memory-100").must(Under(64.0)),
        peak("Gateway agent with 10,000 pods", "gateway-agent-memory-10000").must(Under(64.0)),
        peak("Pod agent with 10,000 pods on other nodes", "pod-agent-memory-10000").must(Under(24.0)),
        peak("Growth of that pod agent", "pod-agent-memory-10000")
            .beside("no pods", "pod-agent-memory-0")
            .must(AtMost(1.1)),
        peak("Pod agent with 100 pods of its own", "pod-agent-memory-full"),
        peak("Userspace engine on that worker", "worker-engine-memory"),
        peak("Userspace engine on a gateway node with 10,000 pods", "gateway-engine-memory-10000"),
    ]
}

fn large_inputs() -> Vec<Row> {
    let (ranges, policy) = ("100 pods with 8,192 ranges", "50 pods with a policy of 16,000 entries");
    vec![
        median(&format!("Starting {ranges}"), "ranges-8192-time", "s")
            .beside("819", "ranges-819-time")
            .must(AtMost(10.0)),
        worst(&format!("Pod agent and nft, {ranges}"), "ranges-8192-memory", "MiB")
            .beside("819", "ranges-819-memory")
            .must(Under(128.0)),
        median(&format!("Starting {policy}"), "policy-5000-time", "s")
            .beside("1,600", "policy-500-time")
            .must(AtMost(10.0)),
        worst(&format!("Pod agent and nft, {policy}"), "policy-5000-memory", "MiB")
            .beside("1,600", "policy-500-memory")
            .must(Under(128.0)),
    ]
}
