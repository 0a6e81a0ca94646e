//! Keeps the plugin in effect while other software changes its folders, and tells the scheduler.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use anyhow::ensure;
use egress_common::cache::Cache;
use egress_common::tasks::TASKS;
use kube::runtime::watcher::Config;
use kube::{Api, Client};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::install::Installer;
use super::with_api_deadline;
use crate::node::{InstallState, Marks};

/// For when the node has no inotify watch to spare, and to retry what failed.
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(10);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// This many losses of our file within the window mean that something removes it on sight.
const FIGHT: (usize, Duration) = (5, Duration::from_secs(15));
/// Lets the runtime notice that the configuration has gone, before the binary does.
const REMOVAL_GRACE: Duration = Duration::from_secs(2);

pub struct Keeper {
    installer: Installer,
    events: Option<AsyncFd<Events>>,
    losses: VecDeque<Instant>,
    complaint: Option<String>,
}

struct Events(Inotify);

impl AsRawFd for Events {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

impl Keeper {
    /// Returns after the first attempt, so that a restart never shows a working plugin as missing.
    pub fn start(installer: Installer, mut wanted: watch::Receiver<bool>) -> watch::Receiver<InstallState> {
        let events = watch_folders(&installer)
            .inspect_err(|error| tracing::warn!(%error, "cannot watch the CNI folders; polling them"))
            .ok();
        let mut keeper = Self { installer, events, losses: VecDeque::new(), complaint: None };
        let first = if *wanted.borrow() {
            keeper.install()
        } else {
            wanted.mark_changed();
            if keeper.installer.check().is_ok() { InstallState::InEffect } else { InstallState::Uninstalled }
        };
        let (sender, install_state) = watch::channel(first);
        TASKS.spawn("plugin installation", keeper.run(wanted, sender));
        install_state
    }

    async fn run(mut self, mut wanted: watch::Receiver<bool>, install_state: watch::Sender<InstallState>) {
        loop {
            // A write that fails, as on a full disk, is an event too.
            let pause = if self.complaint.is_some() { RETRY_PAUSE } else { PAUSE };
            sleep(if self.is_fighting() { RECHECK_INTERVAL } else { pause }).await;
            tokio::select! {
                Some(()) = self.folders_changed() => {}
                Ok(()) = wanted.changed() => {}
                () = sleep(RECHECK_INTERVAL) => {}
            }
            let is_wanted = *wanted.borrow_and_update();
            let now = if is_wanted { self.install() } else { self.uninstall().await };
            install_state.send_if_modified(|old| std::mem::replace(old, now) != now);
        }
    }

    fn install(&mut self) -> InstallState {
        let installed = super::metrics::CONFIG_FAILURES.count_error(["install"], self.installer.install());
        self.losses.retain(|time| time.elapsed() < FIGHT.1);
        self.losses.extend(matches!(installed, Ok(true)).then(Instant::now));
        let in_effect = self.installer.check().and_then(|()| {
            ensure!(
                !self.is_fighting(),
                "its configuration keeps being removed; with Cilium, set cni.exclusive=false"
            );
            Ok(())
        });
        let install_state = if in_effect.is_ok() { InstallState::InEffect } else { InstallState::Missing };
        self.complain(installed.and(in_effect));
        install_state
    }

    async fn uninstall(&mut self) -> InstallState {
        let remove = async {
            if self.installer.remove_configuration()? {
                tracing::info!("removing the CNI plugin");
                sleep(REMOVAL_GRACE).await;
            }
            self.installer.remove_binary()
        };
        let removed = super::metrics::CONFIG_FAILURES.count_error(["uninstall"], remove.await);
        self.complain(removed);
        InstallState::Uninstalled
    }

    fn is_fighting(&self) -> bool {
        self.losses.len() >= FIGHT.0
    }

    fn complain(&mut self, outcome: anyhow::Result<()>) {
        let complaint = outcome.err().map(|error| format!("{error:#}"));
        if let Some(new) = complaint.as_ref().filter(|_| complaint != self.complaint) {
            tracing::error!("cannot keep the CNI plugin as it should be: {new}");
        }
        self.complaint = complaint;
    }

    async fn folders_changed(&self) -> Option<()> {
        let mut ready = self.events.as_ref()?.readable().await.ok()?;
        while ready.get_inner().0.read_events().is_ok() {}
        ready.clear_ready();
        Some(())
    }
}

#[expect(deprecated, reason = "the new call is unsafe, and asks only that `Events` owns its descriptor")]
fn watch_folders(installer: &Installer) -> anyhow::Result<AsyncFd<Events>> {
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
    let changes = AddWatchFlags::IN_CLOSE_WRITE
        | AddWatchFlags::IN_MOVE
        | AddWatchFlags::IN_DELETE
        | AddWatchFlags::IN_ATTRIB;
    for folder in installer.folders() {
        inotify.add_watch(folder, changes)?;
    }
    Ok(AsyncFd::new(Events(inotify))?)
}

/// Keeps the node's label and taint in step with the plugin.
pub async fn mark_node(client: Client, name: String, mut install_state: watch::Receiver<InstallState>) {
    let only_ours = Config::default().fields(&format!("metadata.name={name}"));
    let mut nodes = Cache::start(Api::all(client.clone()), only_ours, |node| Some(Marks::of(&node))).await;
    let api = Api::all(client);
    loop {
        let (marks, now) = (nodes.read().valid.values().next().cloned(), *install_state.borrow_and_update());
        if let Some(marks) = marks
            && let Err(error) = with_api_deadline(marks.update(&api, &name, now)).await
        {
            tracing::warn!("{error:#}");
            super::metrics::TAINT_FAILURES.add([], 1);
            sleep(RECHECK_INTERVAL).await;
            continue;
        }
        tokio::select! {
            () = nodes.changed() => {}
            Ok(()) = install_state.changed() => {}
        }
    }
}
