//! A device id from the hardware, so that one image can be flashed to many devices.
//!
//! Only sources that every user can read count. DMI serials are root's alone, so they would give
//! `sudo fleet-agent check` one id and the service another.

use crate::protocol::names::DeviceId;
use crate::sys::digest;
use crate::sys::kernel::read_value;
use std::fs;
use std::path::Path;

/// `root` is `/` outside tests.
pub(super) fn derive(root: &Path) -> Option<DeviceId> {
    let id = board_serial(root).or_else(|| network_card(root)).or_else(|| machine_id(root))?;
    id.parse().ok()
}

fn board_serial(root: &Path) -> Option<String> {
    let device_tree = read_value(root.join("sys/firmware/devicetree/base/serial-number"));
    let cpuinfo = read_value(root.join("proc/cpuinfo")).and_then(|text| {
        let line = text.lines().find(|line| line.starts_with("Serial"))?;
        Some(line.split_once(':')?.1.to_owned())
    });
    let serial = [device_tree, cpuinfo].iter().flatten().find_map(|serial| distinctive(serial))?;
    // The end of a long serial is the part that varies.
    Some(format!("board-{}", &serial[serial.len().saturating_sub(57)..]))
}

/// The factory address of a physical card. Wired before wireless and built-in before USB, so that
/// plugging in a dongle changes nothing.
fn network_card(root: &Path) -> Option<String> {
    let cards = fs::read_dir(root.join("sys/class/net")).ok()?.filter_map(|entry| {
        let card = entry.ok()?.path();
        let bus = fs::canonicalize(card.join("device")).ok()?;
        read_value(card.join("addr_assign_type")).filter(|kind| kind == "0")?;
        let address = distinctive(&read_value(card.join("address"))?)?;
        Some((bus.to_string_lossy().contains("/usb"), card.join("wireless").exists(), address))
    });
    cards.min().map(|(_, _, address)| format!("mac-{address}"))
}

/// Hashed, since machine-id(5) asks that it stay off the network.
fn machine_id(root: &Path) -> Option<String> {
    let id = read_value(root.join("etc/machine-id")).filter(|id| id.len() == 32)?;
    Some(format!("host-{}", digest::short(format!("fleet-agent {id}").as_bytes(), 16)))
}

/// The letters and digits of `raw`, unless it is a filler that many boards share.
fn distinctive(raw: &str) -> Option<String> {
    let mut plain = raw.to_ascii_lowercase();
    plain.retain(|c| c.is_ascii_alphanumeric());
    let repeated = plain.bytes().all(|byte| plain.as_bytes().first() == Some(&byte));
    let counting = "0123456789abcdef".contains(&plain) || plain == "1234567890";
    (plain.len() >= 6 && !repeated && !counting).then_some(plain)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::kernel::tests::tree;

    const IMAGE: (&str, &str) = ("etc/machine-id", "0f1e2d3c4b5a69780f1e2d3c4b5a6978\n");

    fn id(files: &[(&str, &str)]) -> Option<String> {
        derive(tree(files).path()).map(|id| id.to_string())
    }

    #[test]
    fn boards_flashed_with_one_image_get_their_own_ids() {
        let serial = ("sys/firmware/devicetree/base/serial-number", "10000000A1B2C3D4\0");
        assert_eq!(id(&[IMAGE, serial]).unwrap(), "board-10000000a1b2c3d4");
        let cpuinfo = ("proc/cpuinfo", "Hardware\t: BCM2835\nSerial\t\t: 00000000deadbeef\n");
        assert_eq!(id(&[IMAGE, cpuinfo]).unwrap(), "board-00000000deadbeef");
    }

    #[test]
    fn without_a_real_serial_the_wired_card_names_the_device() {
        let files = [
            IMAGE,
            ("proc/cpuinfo", "Serial\t\t: 0000000000000000\n"),
            ("sys/class/net/podman0/address", "00:00:00:00:00:01\n"),
            ("sys/class/net/podman0/addr_assign_type", "0\n"),
            ("sys/class/net/wlan0/device/uevent", ""),
            ("sys/class/net/wlan0/wireless/x", ""),
            ("sys/class/net/wlan0/address", "00:11:22:33:44:55\n"),
            ("sys/class/net/wlan0/addr_assign_type", "0\n"),
            ("sys/class/net/eth0/device/uevent", ""),
            ("sys/class/net/eth0/address", "52:54:00:ab:cd:ef\n"),
            ("sys/class/net/eth0/addr_assign_type", "0\n"),
        ];
        assert_eq!(id(&files).unwrap(), "mac-525400abcdef");
    }

    #[test]
    fn the_machine_id_comes_last_and_is_not_revealed() {
        assert_eq!(id(&[IMAGE]).unwrap(), "host-68967aecebbaf76b");
        assert_eq!(id(&[("etc/machine-id", "uninitialized\n")]), None);
    }
}
