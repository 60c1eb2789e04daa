//! What becomes of each key of the Compose specification. The readers see to the honoured ones, and
//! the others are noted or refused here.
//!
//! A row is a place in the file, where `*` is any name and a list stands for its items, and some keys.

use crate::config::document::{Field, Problem, Value};
use crate::sys::text;

pub(super) const HONOURED: &[(&str, &str)] = &[
    ("", "version name include services networks volumes secrets configs"),
    ("include", "path env_file project_directory"),
    (
        "services.*",
        "annotations blkio_config build cap_add cap_drop cgroup cgroup_parent command configs \
         container_name cpu_period cpu_quota cpu_shares cpus cpuset depends_on deploy \
         device_cgroup_rules devices dns dns_opt dns_search domainname entrypoint env_file \
         environment expose extends extra_hosts gpus group_add healthcheck hostname image init ipc \
         label_file labels links logging mac_address mem_limit mem_reservation memswap_limit \
         network_mode networks oom_score_adj pid pids_limit ports privileged profiles pull_policy \
         read_only restart runtime scale secrets security_opt shm_size stdin_open \
         stop_grace_period stop_signal sysctls tmpfs tty ulimits user userns_mode uts volumes \
         volumes_from working_dir",
    ),
    (
        "services.*.blkio_config",
        "weight weight_device device_read_bps device_read_iops device_write_bps device_write_iops",
    ),
    ("services.*.blkio_config.weight_device", "path weight"),
    ("services.*.blkio_config.device_read_bps", "path rate"),
    ("services.*.blkio_config.device_read_iops", "path rate"),
    ("services.*.blkio_config.device_write_bps", "path rate"),
    ("services.*.blkio_config.device_write_iops", "path rate"),
    (
        "services.*.build",
        "context dockerfile dockerfile_inline args target labels no_cache no_cache_filter pull \
         network extra_hosts shm_size ulimits additional_contexts secrets ssh",
    ),
    ("services.*.build.secrets", "source target"),
    ("services.*.build.ulimits.*", "soft hard"),
    ("services.*.configs", "source target mode"),
    ("services.*.depends_on.*", "condition required restart"),
    ("services.*.deploy", "mode replicas resources restart_policy"),
    ("services.*.deploy.resources", "limits reservations"),
    ("services.*.deploy.resources.limits", "cpus memory pids"),
    ("services.*.deploy.resources.reservations", "memory devices"),
    ("services.*.deploy.resources.reservations.devices", "capabilities count device_ids driver"),
    ("services.*.deploy.restart_policy", "condition"),
    ("services.*.devices", "source target permissions"),
    ("services.*.env_file", "path required format"),
    ("services.*.extends", "service file"),
    ("services.*.gpus", "capabilities count device_ids driver"),
    ("services.*.healthcheck", "test interval timeout retries start_period disable"),
    ("services.*.logging", "driver options"),
    ("services.*.networks.*", "aliases ipv4_address ipv6_address mac_address interface_name"),
    ("services.*.ports", "target published host_ip protocol mode name app_protocol"),
    ("services.*.secrets", "source target"),
    ("services.*.ulimits.*", "soft hard"),
    ("services.*.volumes", "type source target read_only consistency bind volume tmpfs"),
    ("services.*.volumes.bind", "create_host_path propagation recursive selinux"),
    ("services.*.volumes.tmpfs", "size mode"),
    ("services.*.volumes.volume", "nocopy subpath"),
    (
        "networks.*",
        "name external driver driver_opts internal attachable enable_ipv4 enable_ipv6 ipam",
    ),
    ("networks.*.external", "name"),
    ("networks.*.ipam", "driver config"),
    ("networks.*.ipam.config", "subnet gateway ip_range"),
    ("volumes.*", "name external driver driver_opts"),
    ("volumes.*.external", "name"),
    ("secrets.*", "name external"),
    ("secrets.*.external", "name"),
    ("configs.*", "name file content environment"),
];

const NO_LABELS: &str = "only containers get labels";
const READABLE: &str = "any user in the container can read the file";
const OWN_PLATFORM: &str = "each device gets the build for its own processor";

/// With why they are ignored.
pub(super) const NOTED: &[(&str, &str, &str)] = &[
    ("services.*", "attach develop", "it is for working on one's own machine"),
    ("services.*", "cpu_count cpu_percent credential_spec isolation", "it is for Windows"),
    ("services.*", "mem_swappiness oom_kill_disable", "cgroup v2 has no such setting"),
    ("services.*", "platform", OWN_PLATFORM),
    ("services.*", "pull_refresh_after", "each apply looks the image up"),
    ("services.*.build", "platforms", OWN_PLATFORM),
    ("services.*.build", "cache_from cache_to", "the builder's own cache is used"),
    ("services.*.build", "tags provenance sbom", "only the image itself goes to devices"),
    ("services.*.build", "isolation", "it is for Windows"),
    ("services.*.build.secrets", "uid gid mode", "the Dockerfile's --mount sets these"),
    ("services.*.configs", "uid gid", READABLE),
    ("services.*.deploy", "endpoint_mode labels placement", "it is for Swarm"),
    ("services.*.deploy", "rollback_config update_config", "rollouts and probation do this"),
    ("services.*.deploy.resources.reservations", "cpus generic_resources", "it is for Swarm"),
    (
        "services.*.deploy.restart_policy",
        "delay max_attempts window",
        "restarts back off, and never end",
    ),
    ("services.*.healthcheck", "start_interval", "checks come quickly until one passes"),
    (
        "services.*.networks.*",
        "priority",
        "podman joins all networks at once, and it only picks the one for mac_address",
    ),
    ("services.*.secrets", "uid gid mode", READABLE),
    ("services.*.volumes.volume", "labels", NO_LABELS),
    ("networks.*", "labels", NO_LABELS),
    ("volumes.*", "labels", NO_LABELS),
    ("secrets.*", "labels", NO_LABELS),
    ("configs.*", "labels", NO_LABELS),
];

/// Their reader notes them, since it has more to say.
pub(super) const NOTED_LATER: &[(&str, &str)] = &[("secrets.*", "file environment")];

const NO_MODELS: &str = "run the model's server as a service";
const NO_PLUGINS: &str = "remove it, and set the value with `fleetctl secret set`";
const NO_GPU_OPTIONS: &str = "remove it, and set that in the device's CDI file";

/// With what to write instead.
pub(super) const REFUSED: &[(&str, &str, &str)] = &[
    ("", "models", NO_MODELS),
    ("services.*", "models", NO_MODELS),
    ("services.*", "provider", "run what it provides as a service with an image"),
    (
        "services.*",
        "cpu_rt_period cpu_rt_runtime",
        "use cap_add: [SYS_NICE] and ulimits: { rtprio: 99 }",
    ),
    ("services.*", "external_links", "put both on a network with a name, and use aliases"),
    ("services.*", "pre_start post_start", "make it a service, and order the two with depends_on"),
    ("services.*", "pre_stop", "have the entrypoint do it when it gets stop_signal"),
    ("services.*", "storage_opt", "use read_only, with a tmpfs of that size"),
    ("services.*", "use_api_socket", "mount /run/podman/podman.sock under volumes"),
    (
        "services.*.build",
        "entitlements privileged",
        "build the image yourself, and name it in image",
    ),
    ("services.*.deploy.resources.reservations.devices", "options", NO_GPU_OPTIONS),
    ("services.*.gpus", "options", NO_GPU_OPTIONS),
    ("services.*.networks.*", "driver_opts", "set these under sysctls"),
    ("services.*.networks.*", "gw_priority", "make the other networks internal"),
    ("services.*.networks.*", "link_local_ips", "use ipv4_address or ipv6_address"),
    ("services.*.volumes", "image", "copy those files into the service's own image"),
    ("networks.*.ipam", "options", "remove it, and give the subnet under config"),
    ("networks.*.ipam.config", "aux_addresses", "give an ip_range that leaves them out"),
    ("secrets.*", "driver driver_opts template_driver", NO_PLUGINS),
    ("configs.*", "external", "give its file or its content"),
    ("configs.*", "template_driver", "write it under content, where ${var.NAME} is filled in"),
];

fn known(place: &str) -> Vec<&'static str> {
    let explained = NOTED.iter().chain(REFUSED).map(|(at, keys, _)| (*at, *keys));
    let rows = HONOURED.iter().chain(NOTED_LATER).copied().chain(explained);
    rows.filter(|(at, _)| *at == place).flat_map(|(_, keys)| keys.split(' ')).collect()
}

fn words(rows: &[(&str, &str, &'static str)], place: &str, key: &str) -> Option<&'static str> {
    let is_its = |row: &&(&str, &str, _)| row.0 == place && row.1.split(' ').any(|one| one == key);
    rows.iter().find(is_its).map(|row| row.2)
}

fn asks_nothing(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Scalar(text) => matches!(text.as_str(), "" | "false" | "0"),
        Value::List(items) => items.is_empty(),
        Value::Table(entries) => entries.is_empty(),
    }
}

/// Goes through all under `field`, which stands at `place`, but for the keys that `is_unread` names.
pub(super) fn check(
    field: &Field<'_>,
    place: &str,
    is_unread: &dyn Fn(&str) -> bool,
    notes: &mut Vec<Problem>,
) {
    let (known, any) = (known(place), format!("{place}.*"));
    let has_names = known.is_empty();
    if has_names && self::known(&any).is_empty() {
        return;
    }
    let tables = Vec::from_iter(field.list().iter().filter(|one| one.is_table()).map(Field::map));
    let mut unknown = 0;
    for (key, value) in tables.iter().flat_map(|table| table.entries()) {
        let inner = if place.is_empty() { key.to_owned() } else { format!("{place}.{key}") };
        if has_names {
            check(&value, &any, is_unread, notes);
        } else if key.starts_with("x-") {
            continue;
        } else if let Some(why) = words(NOTED, place, key) {
            let note = value.node.place.problem(format!("{key} is ignored; {why}"));
            notes.extend((!asks_nothing(&value.node.value)).then_some(note));
        } else if let Some(fix) = words(REFUSED, place, key) {
            if !asks_nothing(&value.node.value) {
                value.fail::<()>(format_args!("this key is not supported; {fix}"));
            }
        } else if !known.contains(&key) {
            let meant = text::closest(key, known.iter().copied());
            let meant = meant.filter(|meant| strsim::osa_distance(key, meant) <= 2);
            let fix =
                meant.map_or("remove it".into(), |meant| format!("did you mean \"{meant}\"?"));
            value.fail::<()>(format_args!("Compose has no such key; {fix}"));
            unknown += 1;
            if unknown == 100 {
                return;
            }
        } else if !is_unread(&inner) {
            check(&value, &inner, is_unread, notes);
        }
    }
}
