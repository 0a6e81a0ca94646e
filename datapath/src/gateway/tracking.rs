//! The settings of connection tracking on a gateway node, and what follows from them.

use std::fs;
use std::path::Path;

use anyhow::Context;

use crate::Netns;
use crate::conntrack::{Connection, DefaultEvents, TCP, TIME_WAIT_SECONDS, UDP};

const SETTINGS: &str = "/proc/sys/net/netfilter";
/// As Azure's NAT gateway keeps an idle mapping.
const UDP_SECONDS: u32 = 240;
/// An entry takes about 400 bytes, so a full table takes a twentieth of the memory.
const KIBIBYTES_FOR_AN_ENTRY: u32 = 8;
/// Azure tracks no more flows for one machine.
const MOST_ENTRIES: u32 = 1 << 20;

/// Traffic flows without them, so a failure fails no tunnel.
pub(super) async fn set_timeouts(namespace: &Netns) {
    let timeouts = [
        ("udp_timeout", UDP_SECONDS),
        ("udp_timeout_stream", UDP_SECONDS),
        ("tcp_timeout_time_wait", TIME_WAIT_SECONDS),
    ];
    let set_all = move || {
        timeouts.into_iter().try_for_each(|(name, seconds)| set(name, seconds))?;
        // By default only one refused datagram a second would be answered.
        fs::write("/proc/sys/net/ipv4/icmp_ratelimit", "0").context("cannot set icmp_ratelimit")
    };
    if let Err(error) = namespace.run(set_all).await {
        tracing::warn!("idle UDP flows may be forgotten early: {error:#}");
    }
}

/// Leaves the events to our rules, once they are in force and if they ask for any. By itself the kernel would prepare a report
/// of each change of a connection's state too, even with no listener for those.
pub(super) async fn choose_events(namespace: &Netns, rules_ask: bool) {
    let choose = move || {
        let events = DefaultEvents::open()?;
        if events.are_on()? == rules_ask {
            events.set(!rules_ask)?;
        }
        Ok(())
    };
    if let Err(error) = namespace.run(choose).await {
        tracing::debug!("cannot set nf_conntrack_events: {error:#}");
    }
}

/// For the thread's namespace.
pub(super) fn set(name: &str, value: u32) -> anyhow::Result<()> {
    write(Path::new(SETTINGS), name, value)
}

/// How many entries each namespace may have.
pub(super) fn table_size() -> anyhow::Result<u32> {
    read(Path::new(SETTINGS), "max")
}

/// Raises the table's size to suit the machine's memory, and returns it if it did. It is one setting for all namespaces,
/// which only the first may change. `proc` is where procfs is.
pub fn size_table(proc: &Path) -> anyhow::Result<Option<u32>> {
    let (memory, folder) = (fs::read_to_string(proc.join("meminfo"))?, proc.join("sys/net/netfilter"));
    let total = memory.split_whitespace().skip_while(|word| *word != "MemTotal:").nth(1);
    let kibibytes: u64 = total.context("meminfo has no MemTotal")?.parse()?;
    let wanted = (kibibytes / u64::from(KIBIBYTES_FOR_AN_ENTRY)).min(MOST_ENTRIES.into()) as u32;
    let mut is_raised = false;
    for name in ["max", "buckets"] {
        // A size of 0 is no limit.
        if (1..wanted).contains(&read(&folder, name)?) {
            write(&folder, name, wanted)?;
            is_raised = true;
        }
    }
    Ok(is_raised.then_some(wanted))
}

/// Whether a drain waits for it. A pod's own table forgets an idle UDP flow sooner, and the pod then moves it.
pub(super) fn holds_a_drain(connection: &Connection) -> bool {
    let idle = UDP_SECONDS.saturating_sub(connection.seconds_left.unwrap_or(UDP_SECONDS));
    connection.is_open && (connection.protocol != UDP || idle < if connection.is_assured { 120 } else { 30 })
}

/// When its last packet came, in microseconds and at most a second late. The table keeps an entry long after that, for
/// a time that its state tells.
pub(super) fn last_packet(connection: &Connection, now: i64) -> i64 {
    let seen = connection.removed.unwrap_or(now);
    let timeout = match (connection.protocol, connection.tcp_state) {
        (TCP, Some(1 | 4)) => 120,
        (TCP, Some(2 | 5)) => 60,
        (TCP, Some(6)) => 30,
        (TCP, Some(7)) => TIME_WAIT_SECONDS,
        (TCP, Some(8)) => 10,
        (UDP, _) => UDP_SECONDS,
        (1, _) => 30,
        _ => 0,
    };
    let idle = timeout.saturating_sub(connection.seconds_left.map_or(0, |seconds| seconds.saturating_add(1)));
    (seen - i64::from(idle) * 1_000_000).max(connection.started.unwrap_or_default())
}

fn read(folder: &Path, name: &str) -> anyhow::Result<u32> {
    let text = fs::read_to_string(folder.join(format!("nf_conntrack_{name}")));
    Ok(text.with_context(|| format!("cannot read nf_conntrack_{name}"))?.trim().parse()?)
}

fn write(folder: &Path, name: &str, value: u32) -> anyhow::Result<()> {
    fs::write(folder.join(format!("nf_conntrack_{name}")), value.to_string())
        .with_context(|| format!("cannot set nf_conntrack_{name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_grows_with_the_memory_up_to_azures_limit_and_never_shrinks() {
        for (gibibytes, before, after) in
            [(4, 131_072, 524_288), (64, 262_144, 1_048_576), (4, 2_000_000, 2_000_000), (4, 0, 0)]
        {
            let proc = tempfile::tempdir().unwrap();
            let folder = proc.path().join("sys/net/netfilter");
            fs::create_dir_all(&folder).unwrap();
            fs::write(
                proc.path().join("meminfo"),
                format!("MemTotal:  {} kB\nMemFree: 1 kB\n", gibibytes << 20),
            )
            .unwrap();
            ["max", "buckets"].into_iter().for_each(|name| write(&folder, name, before).unwrap());
            assert_eq!(size_table(proc.path()).unwrap(), (after != before).then_some(after));
            assert_eq!(["max", "buckets"].map(|name| read(&folder, name).unwrap()), [after; 2]);
        }
    }
}
