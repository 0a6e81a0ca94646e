//! What of gotatun's log must not be written.

use std::fmt::Debug;

use tracing::field::Field;
use tracing::{Event, Metadata};
use tracing_subscriber::layer::{Context, Filter};

/// gotatun stops a device's tasks one by one, and the last may notice that the first has gone. A real
/// failure of the link has a message of its own.
const FALSE_ALARMS: [&str; 2] = [
    r#"Unexpected error on tun interface: Custom { kind: UnexpectedEof, error: "channel closed" }"#,
    r#"task "handle_outgoing" errored"#,
];

pub struct LogFilter;

impl<S> Filter<S> for LogFilter {
    /// gotatun logs configuration requests whole, and they carry private keys.
    fn enabled(&self, metadata: &Metadata<'_>, _: &Context<'_, S>) -> bool {
        !metadata.target().starts_with("gotatun::device::uapi")
    }

    fn event_enabled(&self, event: &Event<'_>, _: &Context<'_, S>) -> bool {
        let mut is_false_alarm = false;
        event.record(&mut |_: &Field, value: &dyn Debug| {
            let text = format!("{value:?}");
            is_false_alarm |= FALSE_ALARMS.iter().any(|alarm| text.starts_with(alarm));
        });
        !is_false_alarm
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, ErrorKind};

    use tracing_subscriber::prelude::*;

    use super::*;

    #[test]
    fn keys_and_false_alarms_are_left_out_and_real_failures_are_not() {
        let (reader, writer) = io::pipe().unwrap();
        let lines = tracing_subscriber::fmt::layer().with_writer(std::sync::Mutex::new(writer));
        tracing::subscriber::with_default(
            tracing_subscriber::registry().with(lines.with_filter(LogFilter)),
            || {
                tracing::error!(target: "gotatun::device::uapi", "private_key=00");
                for text in ["channel closed", "on fire"] {
                    let error = io::Error::new(ErrorKind::UnexpectedEof, text);
                    tracing::error!("Unexpected error on tun interface: {error:?}");
                }
                for task in ["handle_outgoing", "handle_incoming"] {
                    tracing::error!("task {task:?} errored: true");
                }
            },
        );
        let log = io::read_to_string(reader).unwrap();
        assert!(
            log.lines().count() == 2 && log.contains("on fire") && log.contains("handle_incoming"),
            "{log}"
        );
    }
}
