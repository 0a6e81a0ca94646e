//! The log of the userspace engine's binary.

use std::io::Read;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use egress_datapath::gateway::{Intent, Node};
use egress_datapath::{Backend, BackendChoice, WireGuard};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::rig::*;

const SOCKET: &str = "/run/wireguard/own";

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn devices_come_and_go_without_a_word() {
    if backend() == Backend::Kernel {
        return;
    }
    run(async |rig| {
        let mut command = Command::new(
            std::env::current_exe().unwrap().parent().unwrap().with_file_name("egress-wireguard"),
        );
        command.args(["--socket", SOCKET]).env_remove("RUST_LOG").stderr(Stdio::piped());
        let mut engine = Running(rig.gateway.host.run(move || Ok(command.spawn()?)).await.unwrap());
        let mut log = engine.0.stderr.take().unwrap();
        eventually("it listens", async || Path::new(SOCKET).exists()).await;
        let node = Node {
            host: rig.gateway.host.clone(),
            namespace_path: rig.gateway.namespace_path.clone(),
            wireguard: WireGuard { choice: BackendChoice::Userspace, engine_socket: SOCKET.into() },
        };
        let intent = rig.intent.borrow().clone();
        assert!(node.converge(&intent).await.unwrap().failed.is_empty());

        // One goes as a pod's does: behind the engine's back, with packets under way in both directions.
        let flow = Flow::open(rig, &rig.steered_pod(PORT_A).await).await;
        let process = Pid::from_raw(engine.0.id().try_into().unwrap());
        kill(process, Signal::SIGSTOP).unwrap();
        flow.client.send_to(b"late", flow.server.local_addr().unwrap()).await.unwrap();
        flow.server.send_to(b"late", flow.seen_as).await.unwrap();
        ip(&rig.inner(), "link delete wg-6000").await;
        kill(process, Signal::SIGCONT).unwrap();
        eventually("it is swept up", async || !Path::new("/run/wireguard/wg-6000.sock").exists()).await;
        node.converge(&Intent::default()).await.unwrap();

        drop(engine);
        let mut said = String::new();
        log.read_to_string(&mut said).unwrap();
        assert_eq!(said, "");
    });
}
