//! Writes what containers print. A terminal gets it as harmless text, and a pipe byte for byte.

use crate::protocol::command::Piece;
use crate::protocol::names::DeviceId;
use crate::sys::signals::Signals;
use crate::sys::text;
use anyhow::Result;
use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use tokio::sync::{mpsc, oneshot};

/// A longer line is broken, so that a container can't make us hold it all.
const MAX_LINE_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Style {
    /// Each line starts with its pod, and with its device too.
    pub pod: bool,
    pub device: bool,
    /// Standard error goes with standard output.
    pub merged: bool,
    /// Even a terminal gets the bytes.
    pub raw: bool,
}

/// Without colours, and with any other control character spelt out.
fn harmless(bytes: &[u8]) -> String {
    let whole = String::from_utf8_lossy(bytes).replace("\r\n", "\n");
    let mut out = String::new();
    let mut rest = &whole[..];
    while let Some(at) = rest.find(text::is_unprintable) {
        let (plain, from) = rest.split_at(at);
        let (odd, after) = from.split_at(from.ceil_char_boundary(1));
        let colour = from.strip_prefix("\x1b[").and_then(|code| {
            code.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';').strip_prefix('m')
        });
        out += plain;
        match odd {
            "\n" | "\t" => out += odd,
            _ if colour.is_none() => out += &text::escape(odd),
            _ => {}
        }
        rest = colour.unwrap_or(after);
    }
    out + rest
}

struct Printer {
    style: Style,
    /// The unfinished line, or character, of each device, pod and stream.
    held: BTreeMap<(DeviceId, String, bool), Vec<u8>>,
}

impl Printer {
    fn write(
        &self,
        (device, pod, stderr): &(DeviceId, String, bool),
        bytes: &[u8],
    ) -> io::Result<()> {
        let Style { merged, raw, .. } = self.style;
        let source = [
            self.style.device.then_some(device.as_str()),
            Some(pod.strip_suffix("/0").unwrap_or(pod)).filter(|pod| !pod.is_empty()),
        ];
        let prefix = format!(
            "[{}] ",
            text::escape(&source.into_iter().flatten().collect::<Vec<_>>().join(" "))
        );
        let prefixed: Vec<u8>;
        let bytes = if self.style.pod {
            let lines = bytes.split_inclusive(|byte| *byte == b'\n');
            prefixed = lines
                .flat_map(|line| {
                    [prefix.as_bytes(), line.strip_suffix(b"\n").unwrap_or(line), b"\n"]
                })
                .collect::<Vec<_>>()
                .concat();
            &prefixed
        } else {
            bytes
        };
        let (is_terminal, out): (_, &mut dyn Write) = match *stderr && !merged {
            true => (io::stderr().is_terminal(), &mut io::stderr()),
            false => (io::stdout().is_terminal(), &mut io::stdout()),
        };
        if is_terminal && !raw {
            out.write_all(harmless(bytes).as_bytes())
        } else {
            out.write_all(bytes)
        }?;
        out.flush()
    }

    fn take(&mut self, device: DeviceId, Piece { pod, stderr, data }: Piece) -> io::Result<()> {
        let source = (device, pod, stderr);
        let mut bytes = self.held.remove(&source).unwrap_or_default();
        bytes.extend(data.0);
        let whole = match str::from_utf8(&bytes) {
            _ if bytes.len() > MAX_LINE_BYTES || self.style.raw => bytes.len(),
            _ if self.style.pod => {
                bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1)
            }
            Err(error) if error.error_len().is_none() => error.valid_up_to(),
            _ => bytes.len(),
        };
        self.write(&source, &bytes[..whole])?;
        // Pod names come from the device, so the number of unfinished lines needs a limit.
        if whole < bytes.len() && self.held.len() < 10_000 {
            self.held.insert(source, bytes.split_off(whole));
            return Ok(());
        }
        self.write(&source, &bytes[whole..])
    }
}

/// Prints a device's standard output and standard error, each line after its name.
pub(super) fn print_lines(device: &DeviceId, output: &[Vec<u8>; 2]) -> io::Result<()> {
    let style = Style { pod: true, device: true, ..Style::default() };
    let printer = Printer { style, held: BTreeMap::new() };
    [false, true].into_iter().zip(output).try_for_each(|(stderr, bytes)| {
        printer.write(&(device.clone(), String::new(), stderr), bytes)
    })
}

/// Prints all that `work` sends. At a signal or a closed pipe, `work` finds its sender closed, and the
/// flag tells of the signal.
pub(crate) async fn run<T>(
    style: Style,
    work: impl AsyncFnOnce(mpsc::Sender<(DeviceId, Piece)>) -> Result<T>,
) -> Result<(T, bool)> {
    let (sender, mut pieces) = mpsc::channel(1);
    let (forward, mut forwarded) = mpsc::channel::<(DeviceId, Piece)>(1);
    let (tell, told) = oneshot::channel();
    // A reader that stalls must not keep us from telling the device that we are still here.
    std::thread::spawn(move || {
        let mut printer = Printer { style, held: BTreeMap::new() };
        let printed = std::iter::from_fn(|| forwarded.blocking_recv())
            .try_for_each(|(device, piece)| printer.take(device, piece));
        drop(tell.send(printed.and_then(|()| {
            printer.held.iter().try_for_each(|(source, rest)| printer.write(source, rest))
        })));
    });
    let mut signals = Signals::catch()?;
    let printing = async {
        let pass_on = async move {
            while let Some(piece) =
                tokio::select! { piece = pieces.recv() => piece, () = forward.closed() => None }
            {
                let _ = forward.send(piece).await;
            }
            drop((pieces, forward));
            told.await
        };
        tokio::select! {
            printed = pass_on => Some(printed),
            _ = signals.next() => None,
        }
    };
    let (outcome, printed) = tokio::join!(work(sender), printing);
    match printed {
        Some(Ok(Err(error))) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        printed => Ok((outcome?, printed.is_none())),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_terminal_gets_no_control_character_but_tabs_and_line_ends() {
        let shown = super::harmless(b"\x1b[1;32mok\x1b[0m\ta\r\n\x1b]0;title\x07\x1b[2J\xff");
        assert!(
            shown.starts_with("ok\ta\n") && shown.contains("]0;title") && shown.contains("[2J"),
            "{shown}"
        );
        assert!(!shown.contains(|c: char| c.is_control() && !"\t\n".contains(c)));
    }
}
