//! A pod, and an agent that drives it with whatever a test says of the cluster.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use egress_datapath::Netns;
use egress_datapath::dns::Config;
use egress_datapath::pod::{Driver, Environment, NetworkSpec, PodNetns};
use egress_datapath::probe::Doubts;
use egress_model::names::NameRules;
use egress_model::pod::{
    Destinations, Egress, EgressPlan, EgressRule, Entries, GatewayEndpoints, GatewayRef, Inputs, Mode,
    Reports, Tunnel, TunnelId, TunnelStatus,
};
use egress_model::wireguard::Peer;
use egress_model::{Lookup, Ranges};

use super::{CLUSTER_DNS, OUTSIDE, PATIENCE, SILENCE, connect, proxy_client, seen_from, udp};

/// How often an agent looks at what the test says.
const POLLING: Duration = Duration::from_millis(100);

pub struct Pod {
    pub netns: Netns,
    pub sandbox: PodNetns,
    pub spec: NetworkSpec,
    pub id: String,
    pub port: u16,
}

/// The name of the rig's gateway on that port.
pub fn gateway_named(port: u16) -> GatewayRef {
    GatewayRef::new("test", &port.to_string())
}

/// The gateway on that port, for these ranges and names.
pub fn only(port: u16, listed: &[&str]) -> EgressRule {
    EgressRule { gateway: gateway_named(port), destinations: Destinations::Only(entries(listed)) }
}

/// The gateway on that port, for the rest.
pub fn all_but(port: u16, excluded: &[&str]) -> EgressRule {
    EgressRule { gateway: gateway_named(port), destinations: Destinations::AllBut(entries(excluded)) }
}

fn entries(listed: &[&str]) -> Entries {
    let (ranges, names) = listed.iter().partition::<Vec<&str>, _>(|entry| entry.contains('/'));
    Entries {
        ranges: ranges.into_iter().map(|range| range.parse().unwrap()).collect(),
        names: names.into_iter().map(|name| name.parse().unwrap()).collect(),
    }
}

/// A gateway that can be reached only through its load balancer.
pub fn only_at(peer: Peer) -> GatewayEndpoints {
    let Peer { public_key, endpoint: balancer } = peer;
    GatewayEndpoints {
        public_key,
        balancer,
        nodes: Vec::new(),
        may_bypass_balancer: false,
        sticky_ports: Default::default(),
        reports: Reports::new(),
    }
}

impl Pod {
    pub fn plan(&mut self) -> &mut EgressPlan {
        &mut self.spec.egress.plan
    }

    fn gateway(&self) -> GatewayRef {
        self.spec.egress.plan.gateways().next().unwrap().clone()
    }

    /// The active tunnel of its first gateway.
    pub fn tunnel(&self) -> TunnelId {
        self.spec.egress.active(&self.gateway()).unwrap().0
    }

    pub fn peer(&self) -> Option<Peer> {
        self.spec.egress.active(&self.gateway()).unwrap().1
    }

    pub fn set_peer(&mut self, peer: Option<Peer>) {
        self.spec.egress.tunnels.insert(self.tunnel(), Tunnel::Active { gateway: self.gateway(), peer });
    }

    pub fn set_tunnelled(&mut self, ranges: Ranges) {
        self.plan().rules[0].destinations = Destinations::Only(ranges.iter().copied().collect());
    }

    pub fn add_direct(&mut self, range: impl Into<ipnet::IpNet>) {
        self.plan().direct = self.plan().direct.with(range);
    }

    /// Brings the netns to the spec, and waits until each active tunnel's peer has answered.
    pub async fn converge(&self) {
        self.sandbox.converge(&self.spec).await.unwrap();
        let egress = &self.spec.egress;
        let peer = |gateway: &GatewayRef| {
            Some((gateway.clone(), Lookup::Found(only_at(egress.active(gateway)?.1?))))
        };
        if let Some(gateways) = egress.plan.gateways().map(peer).collect() {
            let inputs = Inputs { plan: egress.plan.clone(), gateways };
            TestAgent::new(self, || inputs.clone()).connect().await;
        }
    }

    /// Spares a test the 15 s that WireGuard takes to notice that the gateway lost its session.
    pub async fn reconnect(&self) {
        let mut spec = self.spec.clone();
        spec.egress.tunnels.insert(self.tunnel(), Tunnel::Active { gateway: self.gateway(), peer: None });
        self.sandbox.converge(&spec).await.unwrap();
        self.converge().await;
    }

    /// One datagram, which may well be refused or lost.
    pub async fn send_to(&self, host: Ipv4Addr) {
        let _ = udp(&self.netns, Ipv4Addr::UNSPECIFIED).await.send_to(b"probe", (host, 9)).await;
    }

    pub async fn seen_from(&self, host: Ipv4Addr) -> io::Result<IpAddr> {
        seen_from(&self.netns, host.into()).await
    }

    pub async fn reaches(&self, host: Ipv4Addr) -> bool {
        connect(&self.netns, host.into(), 80, SILENCE).await.is_ok()
    }

    pub async fn open_echo(&self) -> tokio::net::TcpStream {
        connect(&self.netns, OUTSIDE.into(), 7, PATIENCE).await.unwrap()
    }
}

/// Runs the pod agent's loop for one pod, and shows a test what it does.
pub struct TestAgent<'a> {
    id: String,
    netns: PodNetns,
    inputs: Box<dyn Fn() -> Inputs + 'a>,
    doubts: Option<Doubts>,
    stored: RefCell<NetworkSpec>,
    /// As it was when the netns last converged.
    converged: RefCell<Egress>,
    /// Of its first gateway.
    pub status: Cell<TunnelStatus>,
    pub has_its_names: Cell<bool>,
    pub was_ever_stalled: Cell<bool>,
    pub failovers: Cell<u64>,
    /// How many runs have got the netns to converge.
    pub starts: Cell<u64>,
}

impl<'a> TestAgent<'a> {
    pub fn new(pod: &Pod, inputs: impl Fn() -> Inputs + 'a) -> Self {
        Self {
            id: pod.id.clone(),
            netns: pod.sandbox.clone(),
            inputs: Box::new(inputs),
            doubts: None,
            stored: RefCell::new(pod.spec.clone()),
            converged: RefCell::new(pod.spec.egress.clone()),
            status: Cell::new(TunnelStatus::Pending),
            has_its_names: Cell::default(),
            was_ever_stalled: Cell::default(),
            failovers: Cell::default(),
            starts: Cell::default(),
        }
    }

    pub fn with_probes(self, doubts: Doubts) -> Self {
        Self { doubts: Some(doubts), ..self }
    }

    pub fn egress(&self) -> Egress {
        self.converged.borrow().clone()
    }

    /// As an ADD does.
    pub async fn connect(&self) {
        let spec = self.stored.borrow().clone();
        Driver::connect(self.netns.clone(), spec, self.doubts.clone(), &mut Polling::new(self))
            .await
            .unwrap();
        self.converged.replace(self.stored.borrow().egress.clone());
    }

    /// A driver with only what was last stored, for a test that takes the loop's steps itself.
    pub async fn start(&self) -> (Driver, impl Environment) {
        let spec = self.stored.borrow().clone();
        let driver = Driver::new(self.netns.clone(), spec, Mode::Running, self.doubts.clone()).await;
        (driver.unwrap(), Polling::new(self))
    }

    /// Starts with only what was last stored, and never returns.
    pub async fn run(&self) {
        let (mut driver, mut agent) = self.start().await;
        let starts = self.starts.get() + 1;
        loop {
            driver.reconcile(&mut agent).await;
            assert_eq!(driver.failure(), None);
            if driver.is_converged() {
                self.converged.replace(driver.egress().clone());
                self.starts.set(starts);
                let gateway = driver.egress().plan.gateways().next();
                self.status.set(gateway.map_or(TunnelStatus::NoPeer, |gateway| driver.status(gateway)));
            }
            self.was_ever_stalled
                .set(self.was_ever_stalled.get() || self.status.get() == TunnelStatus::Stalled);
            self.has_its_names.set(driver.has_its_names());
            self.failovers.set(self.failovers.get() + driver.take_failovers());
            driver.wait(&mut agent).await;
        }
    }
}

/// Wakes the driver only for a real change, so that a deadline that it forgets fails a test.
struct Polling<'a, 'b> {
    agent: &'a TestAgent<'b>,
    given: Inputs,
    ticks: tokio::time::Interval,
}

impl<'a, 'b> Polling<'a, 'b> {
    fn new(agent: &'a TestAgent<'b>) -> Self {
        Self { agent, given: Inputs::default(), ticks: tokio::time::interval(POLLING) }
    }
}

impl Environment for Polling<'_, '_> {
    fn inputs(&mut self, _: &Egress) -> Inputs {
        self.given = (self.agent.inputs)();
        self.given.clone()
    }

    async fn changed(&mut self) {
        while (self.agent.inputs)() == self.given {
            self.ticks.tick().await;
        }
    }

    async fn save(&mut self, spec: &NetworkSpec) {
        self.agent.stored.replace(spec.clone());
    }

    async fn set_names(&mut self, rules: &NameRules) -> anyhow::Result<()> {
        let id = &self.agent.id;
        if rules.is_empty() {
            return proxy_client().forget(id).await;
        }
        let config = Config {
            netns: format!("/run/netns/{id}").into(),
            namespace: "test".to_owned(),
            name: id.clone(),
            address: self.agent.stored.borrow().address,
            servers: vec![CLUSTER_DNS.into()],
            rules: rules.clone(),
        };
        proxy_client().configure(id, &config).await
    }
}
