//! Traffic that is timed. The clients block, and run in a pod's namespace.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use egress_datapath::Netns;

use super::OUTSIDE;

const SINK_PORT: u16 = 9;
const TURN: Duration = Duration::from_secs(1);
const ROUND_TRIPS: usize = 300;
const CLIENTS: usize = 4;
const SMALL_BYTES: usize = 64;
/// Then the sender waits for an answer. One that never waited would mostly measure how fast packets are dropped.
const BURST: usize = 32;
const BUFFER_BYTES: usize = 128 << 10;

/// How much was done, and in what time.
#[derive(Clone, Copy, Default)]
pub struct Work {
    pub amount: f64,
    pub time: Duration,
}

impl Work {
    pub fn a_second(self) -> f64 {
        self.amount / self.time.as_secs_f64()
    }
}

impl std::ops::AddAssign for Work {
    fn add_assign(&mut self, more: Self) {
        self.amount += more.amount;
        self.time += more.time;
    }
}

pub async fn serve(netns: &Netns) {
    let sink = netns.run(|| Ok(TcpListener::bind((OUTSIDE, SINK_PORT))?)).await.unwrap();
    std::thread::spawn(move || {
        let mut buffer = vec![0; BUFFER_BYTES];
        for mut stream in sink.incoming().map_while(Result::ok) {
            while stream.read(&mut buffer).is_ok_and(|length| length > 0) {}
        }
    });
    let sink = netns.run(|| Ok(UdpSocket::bind((OUTSIDE, SINK_PORT))?)).await.unwrap();
    std::thread::spawn(move || {
        let mut packet = [0; SMALL_BYTES];
        while let Ok((_, from)) = sink.recv_from(&mut packet) {
            if packet[0] != 0 {
                let _ = sink.send_to(&packet, from);
            }
        }
    });
}

/// Of the whole machine, because the kernel's work belongs to no process.
fn busy_seconds() -> f64 {
    let uptime = std::fs::read_to_string("/proc/uptime").unwrap();
    let (elapsed, idle) = uptime.trim().split_once(' ').unwrap();
    let cores = std::fs::read_to_string("/proc/stat").unwrap().matches("\ncpu").count();
    elapsed.parse::<f64>().unwrap() * cores as f64 - idle.parse::<f64>().unwrap()
}

/// Gbit/s, and seconds of CPU for each GB.
pub fn upload() -> anyhow::Result<(f64, f64)> {
    let (busy, gigabits) = (busy_seconds(), upload_for(TURN)?);
    Ok((gigabits.a_second(), (busy_seconds() - busy) / (gigabits.amount / 8.0)))
}

/// In gigabits.
pub fn upload_for(turn: Duration) -> anyhow::Result<Work> {
    let (mut stream, buffer) = (TcpStream::connect((OUTSIDE, SINK_PORT))?, vec![0; BUFFER_BYTES]);
    let (start, mut bytes) = (Instant::now(), 0);
    while start.elapsed() < turn {
        bytes += stream.write(&buffer)?;
    }
    stream.shutdown(Shutdown::Write)?;
    stream.read_to_end(&mut Vec::new())?;
    Ok(Work { amount: bytes as f64 * 8.0 / 1e9, time: start.elapsed() })
}

pub fn round_trip_microseconds() -> anyhow::Result<f64> {
    let mut stream = TcpStream::connect((OUTSIDE, 7))?;
    let mut times = Vec::new();
    for _ in 0..ROUND_TRIPS {
        let start = Instant::now();
        stream.write_all(b"?")?;
        stream.read_exact(&mut [0])?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[ROUND_TRIPS / 2].as_secs_f64() * 1e6)
}

pub fn connections_a_second() -> anyhow::Result<f64> {
    Ok(connect_for(TURN).a_second())
}

pub fn connect_for(turn: Duration) -> Work {
    repeat(turn, || || _ = TcpStream::connect((OUTSIDE, 80)).unwrap().read_to_end(&mut Vec::new()).unwrap())
}

pub fn small_packets_a_second() -> anyhow::Result<f64> {
    let bursts = repeat(TURN, || {
        let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
        socket.connect((OUTSIDE, SINK_PORT)).and_then(|()| socket.set_read_timeout(Some(TURN))).unwrap();
        move || {
            for number in 1..=BURST {
                socket.send(&[u8::from(number == BURST); SMALL_BYTES]).unwrap();
            }
            // A loss spoils the turn.
            let _ = socket.recv(&mut [0; SMALL_BYTES]);
        }
    });
    Ok(bursts.a_second() * BURST as f64)
}

/// Each client makes its own action, and repeats it for one turn.
fn repeat<F: FnMut()>(turn: Duration, make_action: impl Fn() -> F + Sync) -> Work {
    let start = Instant::now();
    let client = || std::iter::repeat_with(make_action()).take_while(|()| start.elapsed() < turn).count() + 1;
    let done: usize = std::thread::scope(|scope| {
        [(); CLIENTS].map(|()| scope.spawn(client)).map(|client| client.join().unwrap()).iter().sum()
    });
    Work { amount: done as f64, time: start.elapsed() }
}
