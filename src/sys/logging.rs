//! Log lines on standard error, shaped for a terminal, journald or a collector.

use super::{clock, recent_log, text};
use std::fmt;
use std::io::{self, IsTerminal, Write as _};
use std::time::SystemTime;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// journald under systemd, otherwise text
    Auto,
    Text,
    Journald,
    Json,
}

/// Starts logging at the levels in `RUST_LOG`.
pub fn init(format: Format) {
    let setting = std::env::var("RUST_LOG").unwrap_or_default();
    let levels = levels(&setting);
    let lines = Lines {
        format: match format {
            Format::Auto if stderr_is_journal() => Format::Journald,
            other => other,
        },
        colour: io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none(),
    };
    // At `trace` the NATS client prints whole messages, and those can hold secrets.
    let no_payloads = filter_fn(|event| {
        *event.level() != Level::TRACE || !event.target().starts_with("async_nats")
    });
    let understood = levels.is_some();
    let subscriber = tracing_subscriber::registry()
        .with(lines)
        .with(no_payloads)
        .with(quieten_client(levels.unwrap_or_else(info_level)));
    if tracing::subscriber::set_global_default(subscriber).is_ok() && !understood {
        tracing::warn!(
            "RUST_LOG={} is not a level or a list of target=level; logging at info",
            text::quote(&setting)
        );
    }
}

fn info_level() -> Targets {
    Targets::new().with_default(Level::INFO)
}

fn levels(setting: &str) -> Option<Targets> {
    let setting = setting.replace(' ', "");
    if setting.is_empty() {
        return Some(info_level());
    }
    // Without a default, a misspelt level would count as a target and silence everything.
    let levels: Targets = setting.parse().ok()?;
    let default = levels.default_level().unwrap_or(LevelFilter::INFO);
    Some(levels.with_default(default))
}

/// The NATS client logs every retry as an error, so it speaks only when asked for by name.
fn quieten_client(levels: Targets) -> Targets {
    if levels.iter().any(|(target, _)| target.starts_with("async_nats")) {
        return levels;
    }
    levels.with_target("async_nats", LevelFilter::OFF)
}

/// `JOURNAL_STREAM` is inherited, so it counts only if it names our own standard error.
fn stderr_is_journal() -> bool {
    let (Ok(stream), Ok(stat)) = (std::env::var("JOURNAL_STREAM"), rustix::fs::fstat(io::stderr()))
    else {
        return false;
    };
    stream == format!("{}:{}", stat.st_dev, stat.st_ino)
}

struct Lines {
    format: Format,
    colour: bool,
}

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut fields = Fields::default();
        event.record(&mut fields);
        let level = *event.metadata().level();
        recent_log::add(&Self { format: Format::Text, colour: false }.render(level, "", &fields));
        let mut line = self.render(level, event.metadata().target(), &fields);
        line.push('\n');
        // A closed or full log is no reason to stop.
        let _ = io::stderr().write_all(line.as_bytes());
    }
}

impl Lines {
    fn render(&self, level: Level, target: &str, fields: &Fields) -> String {
        let time = clock::rfc3339_millis(SystemTime::now());
        let (priority, colour) = match level {
            Level::ERROR => (3, 31),
            Level::WARN => (4, 33),
            Level::INFO => (6, 32),
            _ => (7, 34),
        };
        match self.format {
            Format::Json => {
                let level = level.as_str().to_lowercase();
                let mut object = serde_json::json!({
                    "time": time, "level": level, "target": target, "message": fields.message,
                });
                for (name, value) in &fields.others {
                    object[name] = value.as_str().into();
                }
                text::escape_json(&object.to_string())
            }
            Format::Journald => format!("<{priority}>{fields}"),
            _ if self.colour => {
                format!("\x1b[2m{time}\x1b[0m \x1b[{colour}m{level:>5}\x1b[0m {fields}")
            }
            _ => format!("{time} {level:>5} {fields}"),
        }
    }
}

#[derive(Default)]
struct Fields {
    message: String,
    others: Vec<(&'static str, String)>,
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "message" => self.message = format!("{value:?}"),
            name => self.others.push((name, format!("{value:?}"))),
        }
    }
}

impl fmt::Display for Fields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::escape(&self.message))?;
        self.others
            .iter()
            .try_for_each(|(name, value)| write!(f, " {name}={}", text::escape(value)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_level_does_not_silence_the_log() {
        assert!(levels("verbose").unwrap().would_enable("fleet_agent", &Level::INFO));
        assert!(!levels("warn").unwrap().would_enable("fleet_agent", &Level::INFO));
        assert!(levels("fleet_agent=loud").is_none());
    }

    #[test]
    fn journald_gets_a_priority_and_one_line() {
        let fields = Fields { message: "a\nb".into(), others: vec![("code", "disk-low".into())] };
        let lines = Lines { format: Format::Journald, colour: false };
        assert_eq!(lines.render(Level::WARN, "x", &fields), "<4>a\\nb code=disk-low");
    }
}
