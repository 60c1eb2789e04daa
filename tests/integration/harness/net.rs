use super::DEADLINE;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

/// A port that stays this process's own, even while its server is down. It lies below the range
/// that the kernel hands out, and a lock file keeps other test processes off it.
pub fn free_port() -> u16 {
    std::iter::repeat_with(|| fastrand::u16(20_000..24_000)).find(|port| claim(*port)).unwrap()
}

/// Three in a row, with those that their nodes use between themselves.
pub fn free_ports_for_cluster() -> Vec<u16> {
    let mut tries =
        std::iter::repeat_with(free_port).map(|first| vec![first, first + 1, first + 2]);
    tries
        .find(|ports| {
            ports[1..].iter().copied().chain(ports.iter().map(|port| port + 2000)).all(claim)
        })
        .unwrap()
}

fn claim(port: u16) -> bool {
    static HELD: Mutex<Vec<File>> = Mutex::new(Vec::new());
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("ports");
    std::fs::create_dir_all(&folder).unwrap();
    let lock = File::create(folder.join(port.to_string())).unwrap();
    // Only a refusal will do. A run that was killed leaves rules that forward its ports to nowhere.
    let is_free = lock.try_lock().is_ok()
        && TcpStream::connect_timeout(&([127, 0, 0, 1], port).into(), DEADLINE / 90)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused);
    HELD.lock().unwrap().extend(is_free.then_some(lock));
    is_free
}

/// The status and body of a GET on loopback.
pub fn http_get(port: u16, path: &str) -> Option<(u16, String)> {
    // A connection that was forwarded to a container just as that went hangs for minutes.
    let mut stream =
        TcpStream::connect_timeout(&([127, 0, 0, 1], port).into(), DEADLINE / 90).ok()?;
    stream.set_read_timeout(Some(DEADLINE / 10)).unwrap();
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").as_bytes()).ok()?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).ok()?;
    let (head, body) = answer.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned()))
}

/// A TCP relay that can go silent without closing anything, as a NAT or a modem does.
pub struct Relay {
    pub port: u16,
    state: Arc<RelayState>,
}

#[derive(Default)]
struct RelayState {
    accepted: AtomicUsize,
    /// Connections numbered below this one forward nothing.
    silent_below: AtomicUsize,
    /// What is read at once is dropped if it holds this.
    unwanted: Option<&'static str>,
    dropped: AtomicUsize,
    /// In both directions.
    bytes: AtomicUsize,
    /// A connection is closed when that count passes one of these.
    cuts: Mutex<Vec<usize>>,
}

impl Relay {
    pub fn to(target: u16) -> Self {
        Self::start(target, RelayState::default())
    }

    /// Loses the operations of plain NATS that hold `unwanted`, and no others.
    pub fn losing(target: u16, unwanted: &'static str) -> Self {
        Self::start(target, RelayState { unwanted: Some(unwanted), ..Default::default() })
    }

    fn start(target: u16, state: RelayState) -> Self {
        let port = free_port();
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let state = Arc::new(state);
        let shared = state.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let number = shared.accepted.fetch_add(1, SeqCst);
                let Ok(far) = TcpStream::connect(("127.0.0.1", target)) else { continue };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let (from, to, shared) =
                        (from.try_clone().unwrap(), to.try_clone().unwrap(), shared.clone());
                    thread::spawn(move || forward(from, to, number, &shared));
                }
            }
        });
        Self { port, state }
    }

    pub fn connections(&self) -> usize {
        self.state.accepted.load(SeqCst)
    }

    pub fn dropped(&self) -> usize {
        self.state.dropped.load(SeqCst)
    }

    pub fn bytes(&self) -> usize {
        self.state.bytes.load(SeqCst)
    }

    /// Closes the connection after each of these many bytes from now.
    pub fn cut_after(&self, counts: impl IntoIterator<Item = usize>) {
        self.state
            .cuts
            .lock()
            .unwrap()
            .extend(counts.into_iter().map(|count| self.bytes() + count));
    }

    /// Stops forwarding, for new connections too.
    pub fn go_silent(&self) {
        self.state.silent_below.store(usize::MAX, SeqCst);
    }

    /// Lets new connections through. The old ones stay dead.
    pub fn heal(&self) {
        self.state.silent_below.store(self.connections(), SeqCst);
    }
}

/// One operation of NATS with its payload, or nothing at the end.
fn read_operation(from: &mut BufReader<TcpStream>) -> io::Result<Vec<u8>> {
    let mut line = String::new();
    from.read_line(&mut line)?;
    let size = match Vec::from_iter(line.split_whitespace())[..] {
        ["PUB" | "HPUB" | "MSG" | "HMSG", .., size] => size.parse::<u64>().unwrap() + 2,
        _ => 0,
    };
    let mut operation = line.into_bytes();
    from.take(size).read_to_end(&mut operation)?;
    Ok(operation)
}

fn forward(
    from: TcpStream,
    mut to: TcpStream,
    number: usize,
    state: &RelayState,
) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut from = BufReader::with_capacity(16384, from);
    loop {
        let piece = match state.unwanted {
            Some(_) => read_operation(&mut from),
            None => from.fill_buf().map(<[u8]>::to_vec).inspect(|piece| from.consume(piece.len())),
        };
        let piece = piece.unwrap_or_default();
        let length = piece.len();
        let is_unwanted = |text| String::from_utf8_lossy(&piece).contains(text);
        match (number < state.silent_below.load(SeqCst), length) {
            (true, _) => {
                thread::sleep(DEADLINE * 2);
                return Ok(());
            }
            (false, 0) => return to.shutdown(Shutdown::Write),
            (false, _) if state.unwanted.is_some_and(is_unwanted) => {
                state.dropped.fetch_add(1, SeqCst);
            }
            (false, _) => {
                to.write_all(&piece)?;
                let bytes = state.bytes.fetch_add(length, SeqCst) + length;
                if state.cuts.lock().unwrap().extract_if(.., |cut| *cut <= bytes).count() > 0 {
                    return from
                        .get_ref()
                        .shutdown(Shutdown::Both)
                        .and(to.shutdown(Shutdown::Both));
                }
            }
        }
    }
}
