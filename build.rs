//! Records when the binary was built: a time that has surely passed, whatever a device's clock says.

use std::time::{SystemTime, UNIX_EPOCH};

fn main() {
    println!("cargo::rerun-if-env-changed=SOURCE_DATE_EPOCH");
    println!("cargo::rerun-if-changed=Cargo.lock");
    let pinned = std::env::var("SOURCE_DATE_EPOCH").ok().and_then(|text| text.parse::<u64>().ok());
    let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs());
    println!("cargo::rustc-env=FLEET_BUILD_TIME={}", pinned.unwrap_or(now));
    if has_packed_relocations() {
        println!("cargo::rustc-link-arg-bin=fleet-agent=-Wl,-z,pack-relative-relocs");
    }
}

/// They save the agent 200 KB of file and of memory, but only glibc 2.36 and later can load them.
fn has_packed_relocations() -> bool {
    let answer = std::process::Command::new("getconf").arg("GNU_LIBC_VERSION").output();
    let version = answer
        .map(|answer| String::from_utf8_lossy(&answer.stdout).into_owned())
        .unwrap_or_default();
    let minor = version.trim().strip_prefix("glibc 2.").and_then(|minor| minor.parse::<u32>().ok());
    std::env::var("HOST") == std::env::var("TARGET") && minor >= Some(36)
}
