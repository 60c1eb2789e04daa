use super::{DEADLINE, Nats};
use serde_json::Value;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

/// A bare NATS client, which shares no code with the product and will send any bytes.
pub struct Wire {
    stream: BufReader<TcpStream>,
    received: std::collections::VecDeque<Vec<u8>>,
}

impl Wire {
    pub fn connect(nats: &Nats) -> Self {
        let stream = TcpStream::connect(("127.0.0.1", nats.port)).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream.set_nodelay(true).unwrap();
        let mut wire = Self { stream: BufReader::new(stream), received: Default::default() };
        wire.send(b"CONNECT {\"verbose\":false,\"headers\":true}\r\n");
        wire
    }

    pub fn subscribe(nats: &Nats, subject: &str) -> Self {
        let mut wire = Self::connect(nats);
        wire.send(format!("SUB {subject} 1\r\n").as_bytes());
        wire
    }

    /// Returns once the server has dealt with `bytes`.
    pub fn send(&mut self, bytes: &[u8]) {
        self.stream.get_mut().write_all(&[bytes, b"PING\r\n"].concat()).unwrap();
        while self.read_operation() != "PONG" {}
    }

    pub fn publish(&mut self, subject: &str, body: impl AsRef<[u8]>) {
        self.publish_with(subject.as_bytes(), b"", body.as_ref());
    }

    pub fn publish_with(&mut self, subject: &[u8], headers: &[u8], body: &[u8]) {
        let (verb, sizes) = match headers.len() {
            0 => ("PUB ", format!(" {}\r\n", body.len())),
            size => ("HPUB ", format!(" {size} {}\r\n", size + body.len())),
        };
        self.send(&[verb.as_bytes(), subject, sizes.as_bytes(), headers, body, b"\r\n"].concat());
    }

    fn read_operation(&mut self) -> String {
        let mut line = String::new();
        assert!(self.stream.read_line(&mut line).unwrap() > 0, "the server hung up");
        let words: Vec<&str> = line.split_whitespace().collect();
        match words[0] {
            "PING" => self.stream.get_mut().write_all(b"PONG\r\n").unwrap(),
            "-ERR" => panic!("{line}"),
            verb @ ("MSG" | "HMSG") => {
                let size =
                    |from_end: usize| words[words.len() - from_end].parse::<usize>().unwrap();
                let mut message = vec![0; size(1) + 2];
                self.stream.read_exact(&mut message).unwrap();
                let start = if verb == "HMSG" { size(2) } else { 0 };
                self.received.push_back(message[start..size(1)].to_vec());
            }
            _ => {}
        }
        words[0].to_owned()
    }

    pub fn next(&mut self) -> Value {
        while self.received.is_empty() {
            self.read_operation();
        }
        serde_json::from_slice(&self.received.pop_front().unwrap()).unwrap()
    }

    pub fn next_where(&mut self, holds: impl Fn(&Value) -> bool) -> Value {
        super::wait_for("a matching message", || Some(self.next()).filter(&holds))
    }

    /// Everything that has arrived and wasn't read yet.
    pub fn drain(&mut self) -> Vec<Value> {
        self.send(b"");
        (0..self.received.len()).map(|_| self.next()).collect()
    }
}
