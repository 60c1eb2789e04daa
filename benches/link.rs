//! A slow link between two network namespaces. Not every kernel has `netem`, so packets cross
//! through this process, between two TUN devices.

use crate::harness::*;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};
use tun_rs::{DeviceBuilder, SyncDevice};

/// The gateway's side, and the device's.
pub const ADDRESSES: [&str; 2] = ["192.0.2.1", "192.0.2.2"];
const ONE_WAY: Duration = Duration::from_millis(50);
/// What waits for a limited link beyond this is dropped.
const QUEUE: Duration = Duration::from_millis(200);

pub struct Link {
    sides: [Namespace; 2],
}

impl Link {
    pub fn new(megabits: Option<f64>) -> Self {
        let link = Self { sides: [Namespace::new(), Namespace::new()] };
        let [near, far] = [0, 1].map(|side| {
            link.at(side, || {
                let device = DeviceBuilder::new()
                    .name("slow")
                    .ipv4(ADDRESSES[side], 24, None)
                    .mtu(1500)
                    .build_sync()
                    .unwrap();
                run(&mut command("ip", &["link", "set", "slow", "txqueuelen", "20000"])).ok();
                Arc::new(device)
            })
        });
        carry(near.clone(), far.clone(), megabits);
        carry(far, near, megabits);
        link
    }

    pub fn at<T: Send>(&self, side: usize, work: impl FnOnce() -> T + Send) -> T {
        self.sides[side].enter(work)
    }
}

fn carry(from: Arc<SyncDevice>, to: Arc<SyncDevice>, megabits: Option<f64>) {
    let (send, flying) = mpsc::channel();
    thread::spawn(move || {
        let (mut buffer, mut free_at) = ([0; 1500], Instant::now());
        while let Ok(length) = from.recv(&mut buffer) {
            let now = Instant::now();
            if free_at < now + QUEUE {
                free_at = free_at.max(now)
                    + seconds(megabits.map_or(0.0, |rate| length as f64 * 8e-6 / rate));
                send.send((free_at + ONE_WAY, buffer[..length].to_vec())).unwrap();
            }
        }
    });
    thread::spawn(move || {
        for (arrival, packet) in flying {
            thread::sleep(Instant::saturating_duration_since(&arrival, Instant::now()));
            let _ = to.send(&packet);
        }
    });
}
