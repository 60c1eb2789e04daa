//! Health problems. One code names a problem in the log, `/readyz`, DeviceInfo and
//! `docs/troubleshooting.md`.

use serde::{Deserialize, Serialize};

/// A problem as it travels. The code is text, so that readers pass on ones they don't know.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    pub code: String,
    #[serde(default)]
    pub message: String,
}

#[cfg(feature = "operator")]
impl Condition {
    /// None for a code of a newer agent, or one that is about a workload's host.
    pub(crate) fn known_code(&self) -> Option<Code> {
        Code::ALL.iter().copied().find(|code| code.as_str() == self.code)
    }

    /// Whether `name` is in the list that ends the message, as in `…: a, b`. On the wire,
    /// `plan-behind` has no other field for the deployments that it is about.
    pub(crate) fn lists(&self, name: &str) -> bool {
        self.message.rsplit(": ").next().is_some_and(|list| list.split(", ").any(|one| one == name))
    }
}

macro_rules! codes {
    ($($name:ident = $text:literal, $fails:literal;)*) => {
        /// The problems that this version can have.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Code { $($name),* }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$name),*];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$name => $text),* }
            }

            /// Whether the agent can't do its job meanwhile. The others are warnings.
            pub fn fails_readiness(self) -> bool {
                match self { $(Self::$name => $fails),* }
            }
        }
    };
}

codes! {
    NatsUnreachable = "nats-unreachable", true;
    NatsTlsFailed = "nats-tls-failed", true;
    NatsAuthRejected = "nats-auth-rejected", true;
    NatsPermissionDenied = "nats-permission-denied", true;
    NatsPermissionLimited = "nats-permission-limited", false;
    CredentialsUnreadable = "credentials-unreadable", true;
    EnrollFailed = "enroll-failed", true;
    CertificateExpiring = "certificate-expiring", false;
    SignatureInvalid = "signature-invalid", false;
    ClockBehind = "clock-behind", false;
    ConfigInvalid = "config-invalid", false;
    HealthListenFailed = "health-listen-failed", false;
    TunnelUnreachable = "tunnel-unreachable", true;
    TunnelTlsFailed = "tunnel-tls-failed", true;
    TunnelRejected = "tunnel-rejected", true;
    TunnelIdentityUnreadable = "tunnel-identity-unreadable", true;
    RuntimeUnavailable = "runtime-unavailable", true;
    PlanInvalid = "plan-invalid", false;
    PlanBehind = "plan-behind", false;
    PlanUnreadable = "plan-unreadable", false;
    UpgradeInvalid = "upgrade-invalid", false;
    StateUnreadable = "state-unreadable", false;
    StateUnwritable = "state-unwritable", false;
    DiskLow = "disk-low", false;
    DiskReadOnly = "disk-read-only", false;
    Undervoltage = "undervoltage", false;
}

macro_rules! host_codes {
    ($($name:ident = $text:literal, $remedy:literal;)*) => {
        /// What is wrong with a workload or its host, and the agent can't mend. All are warnings.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) enum HostCode { $($name),* }

        impl HostCode {
            pub(crate) const ALL: &[Self] = &[$(Self::$name),*];

            pub(crate) fn as_str(self) -> &'static str {
                match self { $(Self::$name => $text),* }
            }

            pub(crate) fn remedy(self) -> &'static str {
                match self { $(Self::$name => $remedy),* }
            }
        }
    };
}

host_codes! {
    ImageDamaged = "image-damaged", "let the device reach the registry. If a running container has the same layer, `fleetctl drain` the device until this clears";
    DownloadFailed = "download-failed", "`fleetctl apply` the deployment again, which stores its images anew";
    ImportInvalid = "import-invalid", "`fleet-agent import` a sound file, or delete `import` in the state folder";
    StorageFull = "storage-full", "free some space, use a smaller image, or fit a larger card";
    PortTaken = "port-taken", "free the port, or publish another";
    AddressClash = "address-clash", "give the network another `subnet`, or none";
    NetworkForbidden = "network-forbidden", "add `host-network` to `allow` in the device's config, or give the network another name";
    DeviceMissing = "device-missing", "plug the device in, or mend its path under `devices`";
    CgroupMissing = "cgroup-missing", "on a Raspberry Pi, add `cgroup_enable=memory` to the one line of /boot/firmware/cmdline.txt, and reboot. Elsewhere, take `cgroup_disable` off the kernel's command line. Rootless podman needs cgroup v2, with the controller delegated";
    RepairFailed = "repair-failed", "find what keeps changing the firewall, or what the message names; `fleetctl delete pod` makes the container anew";
    WorkloadFailing = "workload-failing", "`fleetctl describe pod` and `fleetctl logs` tell why, and `fleetctl rollout undo` goes back a version";
    ReportCut = "report-cut", "run fewer deployments or containers on this device";
    HelperUnavailable = "helper-unavailable", "`systemctl start fleet-agent-helper.socket`, or run the agent as root";
    HostDrift = "host-drift", "see what the message names on the device, or apply a `[host]` that has it as it is now";
    ScheduleWaiting = "schedule-waiting", "let NTP through, or set `trust_clock` on a device whose clock is good without it";
    LogsNotKept = "logs-not-kept", "run `fleetctl init` again, and `fleetctl apply` the deployment as an admin. If the stream is full, lower a `rate`";
}

impl HostCode {
    /// Short enough for a heartbeat.
    pub(crate) const MEMORY_REMEDY: &str =
        "on a Raspberry Pi, add cgroup_enable=memory to cmdline.txt, and reboot";
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_troubleshooting_page_has_a_row_for_every_code() {
        let page = include_str!("../../docs/troubleshooting.md");
        for code in Code::ALL {
            let readiness = if code.fails_readiness() { "503" } else { "200" };
            let row = format!("| `{}` | {readiness} |", code.as_str());
            assert!(page.contains(&row), "missing: {row}");
        }
        for code in HostCode::ALL {
            let row =
                page.lines().find(|row| row.starts_with(&format!("| `{}` | 200 |", code.as_str())));
            let remedy = code.remedy().to_lowercase();
            assert!(row.is_some_and(|row| row.to_lowercase().contains(&remedy)), "{code:?}");
        }
    }
}
