//! Connections that last. They run from the worker, because kubectl exec needs the API server.

use std::net::Ipv4Addr;

use egress_e2e::cloud::{items, text};

use crate::lab::*;
use crate::nodes::*;

/// To the partner's echo port, so each word travels both ways.
pub struct Stream<'a> {
    test: &'a Test,
    files: String,
}

impl Stream<'_> {
    #[track_caller]
    pub fn echoes(&self) {
        let word = uuid::Uuid::new_v4();
        on(self.test.worker(), &format!("echo {word} >>{}.in", self.files));
        let heard = self.await_output(&format!("{word}|reset"));
        assert!(!heard.contains("reset"), "{heard}");
    }

    pub fn await_reset(&self) {
        self.await_output("Connection reset by peer");
    }

    fn await_output(&self, pattern: &str) -> String {
        eventually(|| try_on(self.test.worker(), &format!("grep -E '{pattern}' {}.out", self.files)))
    }
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        let _ = try_on(self.test.worker(), &format!("kill $(cat {}.pids)", self.files));
    }
}

impl Test {
    /// Starts a script in a pod's network, and does not wait for it.
    pub fn start_in(&self, namespace: &str, script: &str) {
        lab(&[
            "run",
            "docker",
            "exec",
            "-d",
            self.worker(),
            "ip",
            "netns",
            "exec",
            namespace,
            "bash",
            "-c",
            script,
        ]);
    }

    pub fn stream(&self, pod: &str) -> Stream<'_> {
        let files = format!("/tmp/stream-{}", uuid::Uuid::new_v4());
        let script = format!(
            "touch {files}.in; exec 3<>/dev/tcp/{}/7; cat <&3 &>{files}.out & reader=$!
            tail -n +1 -f {files}.in >&3 & echo $reader $! >{files}.pids; exec 3<&-; wait",
            self.partner
        );
        self.start_in(&self.namespace_of(pod), &script);
        let stream = Stream { test: self, files };
        stream.echoes();
        stream
    }

    /// Where the partner sees a new connection from a network namespace of the worker come from.
    pub fn try_seen_from_namespace(&self, namespace: &str) -> Result<Ipv4Addr, String> {
        let request = format!(
            r#"exec 3<>/dev/tcp/{}/80; printf "GET / HTTP/1.0\r\n\r\n" >&3; tail -1 <&3"#,
            self.partner
        );
        let reply =
            try_on(self.worker(), &format!("ip netns exec {namespace} timeout 3 bash -ec '{request}'"))?;
        reply.parse().map_err(|_| reply)
    }

    /// The node of the gateway `gw` that has this public address.
    pub fn node_with(&self, address: Ipv4Addr) -> String {
        let gateway = self.get("sgc/gw");
        let node =
            items(&gateway["status"]["nodes"]).iter().find(|node| node["publicIp"] == address.to_string());
        text(&node.unwrap()["name"]).to_owned()
    }

    pub fn node_of(&self, pod: &str) -> String {
        self.node_with(self.seen_from(pod, self.partner))
    }
}
