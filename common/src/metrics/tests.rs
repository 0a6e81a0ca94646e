use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, timeout};

use super::*;

#[test]
fn a_counter_keeps_its_name_and_loses_only_unwanted_series() {
    let failures = Counter::new("fail_count", ["resource", "operation"], "Failures.");
    let exporter = Exporter::new(&[&failures], Some("n1")).unwrap();
    assert_eq!(failures.count_error(["kept", "write"], Err::<(), _>("no")), Err("no"));
    assert_eq!(failures.count_error(["kept", "write"], Ok::<_, ()>(1)), Ok(1));
    failures.add(["gone", "kept"], 5);
    failures.retain("resource", |resource| resource == "kept");
    let expected = "# HELP fail_count Failures.\n# TYPE fail_count counter\n\
        fail_count{operation=\"write\",resource=\"kept\",node=\"n1\"} 1\n";
    assert_eq!(exporter.render().unwrap(), expected);
}

#[test]
fn an_invalid_name_is_refused() {
    let error = Exporter::new(&[&Gauge::new("a b", [], "Help.")], None).err().unwrap();
    assert!(error.to_string().contains("invalid metric a b"), "{error}");
}

static READINGS: Gauge<0> = Gauge::new("readings", [], "Readings.");

struct Slow(Arc<AtomicU32>);

impl Source for Slow {
    async fn refresh(&mut self) {
        READINGS.set([], self.0.fetch_add(1, Ordering::Relaxed) + 1);
        sleep(Duration::from_millis(200)).await;
    }
}

async fn ask(address: SocketAddrV4) -> TcpStream {
    loop {
        if let Ok(mut stream) = TcpStream::connect(address).await {
            stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
            return stream;
        }
        sleep(Duration::from_millis(50)).await;
    }
}

#[tokio::test]
async fn a_busy_port_is_waited_for_and_scrapes_share_readings() {
    let holder = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, holder.local_addr().unwrap().port());
    let readings = Arc::new(AtomicU32::new(0));
    let exporter = Exporter::new(&[&READINGS], None).unwrap();
    tokio::spawn(exporter.serve_at(address, Slow(Arc::clone(&readings))));
    tokio::task::yield_now().await;
    drop(holder);

    let scrape_until_refreshed = async {
        let (started, mut text) = (Instant::now(), String::new());
        drop(ask(address).await);
        while readings.load(Ordering::Relaxed) < 2 {
            text.clear();
            // One caller hangs up, and one stays.
            drop(ask(address).await);
            ask(address).await.read_to_string(&mut text).await.unwrap();
            assert!(text.contains("text/plain; version=0.0.4") && text.contains("\nreadings "), "{text}");
            sleep(Duration::from_millis(20)).await;
        }
        started.elapsed()
    };
    let waited = timeout(Duration::from_secs(60), scrape_until_refreshed).await.unwrap();
    assert!(waited >= Duration::from_secs(2), "a second reading came after {waited:?}");
}
