//! The load balancer's health probe.
//!
//! A process of its own answers it, from files that the agent keeps. Tunnels outlive the agent, and
//! so must the answer, or the load balancer would move their traffic whenever the agent stopped.

use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::fchown;
use std::path::PathBuf;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;

/// Emptied when the node restarts, as the kernel's state is.
const FOLDER: &str = "/var/run/static-egress/gateways";
/// The chart runs `egress-gateway-probe` as this user.
const PROBE_USER: u32 = 65532;

/// A folder with a file, named as in its probe's path, for each tunnel that the node serves. The file stays empty until
/// the load balancer has been told.
#[derive(Clone)]
pub struct ProbeFiles(PathBuf);

impl Default for ProbeFiles {
    fn default() -> Self {
        Self(FOLDER.into())
    }
}

impl ProbeFiles {
    /// A gateway that is not in `serving` is taken off unless `keep` says otherwise.
    pub fn publish(&self, serving: &BTreeSet<&str>, keep: impl Fn(&str) -> bool) -> io::Result<()> {
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            if !entry.file_name().to_str().is_some_and(|probe| serving.contains(probe) || keep(probe)) {
                fs::remove_file(entry.path())?;
            }
        }
        for path in serving.iter().filter_map(|probe| self.path(probe)) {
            fchown(File::options().append(true).create(true).open(path)?, Some(PROBE_USER), None)?;
        }
        Ok(())
    }

    pub fn has(&self, probe: &str) -> bool {
        self.path(probe).is_some_and(|path| path.exists())
    }

    pub fn was_probed(&self, probe: &str) -> bool {
        self.path(probe).and_then(|path| path.metadata().ok()).is_some_and(|file| file.len() > 0)
    }

    pub fn routes(self) -> Router {
        let answer =
            async |State(probe_files): State<Self>, Path(probe): Path<String>| probe_files.answer(&probe);
        Router::new()
            .route(&egress_common::names::probe_path("{*probe}"), get(answer))
            .route("/healthz", get(async || "ok"))
            .with_state(self)
    }

    fn answer(&self, probe: &str) -> StatusCode {
        let Some(path) = self.path(probe) else {
            return StatusCode::BAD_REQUEST;
        };
        let Ok(file) = path.metadata() else {
            return StatusCode::SERVICE_UNAVAILABLE;
        };
        let mark = || OpenOptions::new().write(true).open(&path)?.write_all(b"probed\n");
        if file.len() == 0
            && let Err(error) = mark()
        {
            tracing::warn!(%error, "cannot tell the agent about a probe");
        }
        StatusCode::OK
    }

    /// Anyone on the network may ask, so nothing else becomes a path.
    fn path(&self, probe: &str) -> Option<PathBuf> {
        let is_plain =
            !probe.is_empty() && probe.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        is_plain.then(|| self.0.join(probe))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_for_exactly_the_gateways_that_have_a_file() {
        let folder = tempfile::tempdir().unwrap();
        let probe_files = ProbeFiles(folder.path().to_owned());
        probe_files.publish(&["a", "b", "c"].into(), |_| false).unwrap();
        assert!(!probe_files.was_probed("a"));
        assert_eq!(probe_files.answer("a"), StatusCode::OK);

        probe_files.publish(&["a"].into(), |probe| probe == "b").unwrap();
        assert!(probe_files.was_probed("a"));
        let answers = ["a", "b", "c", "a/b", "..", ""].map(|probe| probe_files.answer(probe).as_u16());
        assert_eq!(answers, [200, 200, 503, 400, 400, 400]);
    }
}
