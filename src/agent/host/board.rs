//! What only the board's firmware knows: its model, and whether its power sags.

use crate::sys::kernel::read_value;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// A weak supply sags under load and recovers, so one sighting keeps the condition up this long.
const REMEMBER: Duration = Duration::from_mins(10);

pub(super) fn model(root: &Path) -> Option<String> {
    let sources = ["sys/firmware/devicetree/base/model", "sys/class/dmi/id/product_name"];
    sources.iter().find_map(|source| read_value(root.join(source)))
}

/// A Raspberry Pi's undervoltage alarm. Other boards have none.
pub(super) struct PowerSupply {
    sensors: PathBuf,
    last_alarm: Option<Instant>,
}

impl PowerSupply {
    pub(super) fn new(root: &Path) -> Self {
        Self { sensors: root.join("sys/class/hwmon"), last_alarm: None }
    }

    pub(super) fn check(&mut self, now: Instant) -> Option<String> {
        // Looked up each time: the driver may load after the agent starts.
        let mut sensors = fs::read_dir(&self.sensors).into_iter().flatten().flatten();
        let says =
            |sensor: &Path, file, value| read_value(sensor.join(file)).is_some_and(|v| v == value);
        if sensors
            .any(|s| says(&s.path(), "name", "rpi_volt") && says(&s.path(), "in0_lcrit_alarm", "1"))
        {
            self.last_alarm = Some(now);
        }
        let recent = self.last_alarm.is_some_and(|at| now - at < REMEMBER);
        recent.then(|| {
            "the supply voltage dropped too low; use a better power supply or cable".into()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::kernel::tests::tree;

    #[test]
    fn a_pi_has_a_model_and_remembers_a_sag() {
        const ALARM: &str = "sys/class/hwmon/hwmon1/in0_lcrit_alarm";
        let root = tree(&[
            ("sys/firmware/devicetree/base/model", "Raspberry Pi 4 Model B Rev 1.4\0"),
            ("sys/class/hwmon/hwmon0/name", "cpu_thermal\n"),
            ("sys/class/hwmon/hwmon1/name", "rpi_volt\n"),
        ]);
        assert_eq!(model(root.path()).unwrap(), "Raspberry Pi 4 Model B Rev 1.4");
        let (mut power, start) = (PowerSupply::new(root.path()), Instant::now());
        let raised = [(0, "0"), (1, "1"), (5, "0"), (12, "0")].map(|(minute, alarm)| {
            fs::write(root.path().join(ALARM), alarm).unwrap();
            power.check(start + Duration::from_mins(minute)).is_some()
        });
        assert_eq!(raised, [false, true, true, false]);
    }
}
