//! A service's limits, privileges and hardware.

use super::{Project, given};
use crate::config::document::{Field, Table};
use crate::control::manifest::advanced;
use crate::control::manifest::fields::{each, string};
use crate::protocol::spec::advanced::CONTAINER;
use crate::protocol::spec::{Container, Size};
use crate::sys::text::quote;
use serde_json::json;

/// Those that `advanced` has under the same name.
const PLAIN: [&str; 13] = [
    "annotations",
    "cgroup",
    "cgroup_parent",
    "cpu_period",
    "cpu_quota",
    "cpu_shares",
    "cpuset",
    "device_cgroup_rules",
    "dns_opt",
    "dns_search",
    "mem_reservation",
    "memswap_limit",
    "uts",
];

const NVIDIA: &str = "nvidia.com/gpu=";
const BY_DEVICE: [&str; 5] = [
    "weight_device",
    "device_read_bps",
    "device_read_iops",
    "device_write_bps",
    "device_write_iops",
];

/// To Compose, a limit of 0 is none, and mostly so is -1.
fn limit<'a>(table: &Table<'a>, key: &str) -> Option<Field<'a>> {
    let is_none = |text: &str| {
        text.trim_end_matches(char::is_alphabetic).parse() == Ok(0.0)
            || (text == "-1" && key != "memswap_limit")
    };
    given(table, key).filter(|field| !field.scalar().is_some_and(is_none))
}

pub(super) fn read(project: &mut Project<'_, '_>, one: &mut Container, table: &Table<'_>) {
    for key in PLAIN {
        let field = if key == "cpuset" { given(table, key) } else { limit(table, key) };
        field.iter().for_each(|field| advanced::read(&mut one.advanced, CONTAINER, key, field));
    }
    if let Some(field) = given(table, "oom_score_adj") {
        advanced::read(&mut one.advanced, CONTAINER, "oom_score_adj", &field);
    }
    let resources = table.section("deploy").section("resources");
    let (limits, reservations) = (resources.section("limits"), resources.section("reservations"));
    let either = |new, old| limit(&limits, new).or(limit(table, old));
    one.memory = either("memory", "mem_limit").and_then(|field| field.parse());
    one.cpus = either("cpus", "cpus").and_then(|field| field.parse());
    one.pids = either("pids", "pids_limit").and_then(|field| field.number());
    one.shm_size = limit(table, "shm_size").and_then(|field| field.parse());
    if let Some(field) = limit(&reservations, "memory") {
        advanced::read(&mut one.advanced, CONTAINER, "mem_reservation", &field);
    }
    check_memory(project, one, table);
    block_io(one, &table.section("blkio_config"));
    let requests = table.get("gpus").into_iter().chain(reservations.get("devices"));
    requests.flat_map(|field| field.list()).for_each(|request| _ = gpu(project, one, &request));
    table
        .get("security_opt")
        .iter()
        .flat_map(Field::list)
        .for_each(|item| _ = security(one, &item));
    given(table, "runtime").iter().for_each(|field| runtime(project, one, field));
    namespaces(project, one, table);
}

fn check_memory(project: &mut Project<'_, '_>, one: &mut Container, table: &Table<'_>) {
    let bytes = |key| one.advanced.get(key).as_u64();
    let (floor, with_swap) = (bytes("mem_reservation"), bytes("memswap_limit"));
    match (one.memory, table.get("memswap_limit")) {
        (None, Some(field)) if one.advanced.0.remove("memswap_limit").is_some() => {
            project.note(&field, "memswap_limit is ignored; there is no memory limit");
        }
        (Some(Size(most)), Some(field)) if with_swap.is_some_and(|both| both < most) => {
            field.fail::<()>("this is memory and swap together, so give at least the memory limit");
        }
        (Some(Size(most)), _) if floor > Some(most) => {
            let field = table.get("mem_reservation").or(table.get("deploy"));
            field.and_then(|field| field.fail::<()>("it reserves more memory than its limit"));
        }
        _ => {}
    }
}

fn namespaces(project: &mut Project<'_, '_>, one: &mut Container, table: &Table<'_>) {
    super::only_values(table, "userns_mode", &["host"]);
    for key in ["pid", "ipc"] {
        let Some(field) = given(table, key) else { continue };
        let mode = match field.text() {
            Some(mode) if mode.contains(':') => project.owner(one, &field, mode),
            mode => mode.map(Into::into),
        };
        mode.into_iter()
            .for_each(|mode| advanced::set(&mut one.advanced, CONTAINER, key, &field, json!(mode)));
    }
    // podman refuses these pairs, where Docker passes over the second.
    let is_shared =
        |key| one.advanced.text(key).is_some_and(|mode| !matches!(mode, "private" | "shareable"));
    let needless = [
        ("init", "pid", is_shared("pid") && std::mem::take(&mut one.init)),
        ("shm_size", "ipc", is_shared("ipc") && one.shm_size.take().is_some()),
        ("hostname", "uts", is_shared("uts") && one.hostname.take().is_some()),
    ];
    for (key, cause, _) in needless.into_iter().filter(|(.., was_set)| *was_set) {
        table
            .get(key)
            .iter()
            .for_each(|field| project.note(field, format!("{key} has no effect with {cause}")));
    }
}

fn block_io(one: &mut Container, table: &Table<'_>) {
    if let Some(field) = limit(table, "weight") {
        advanced::read(&mut one.advanced, CONTAINER, "blkio_weight", &field);
    }
    for (key, list) in table.entries().filter(|(key, _)| BY_DEVICE.contains(key)) {
        for item in list.list().iter().map(Field::map) {
            let name = if key == "weight_device" { "weight" } else { "rate" };
            let path = item.require("path", "name the disk").and_then(|field| field.text());
            let count = item.require(name, "give a number").and_then(|field| field.parse::<Size>());
            if let Some((path, Size(count))) = path.zip(count) {
                one.advanced.0.entry(key.into()).or_default()[path] = json!(count.to_string());
            }
        }
    }
}

/// podman's API takes a runtime's name, and up to 5.8 passes over it.
fn runtime(project: &mut Project<'_, '_>, one: &mut Container, field: &Field<'_>) {
    match field.scalar() {
        Some("runc" | "crun") => project.note(field, "runtime is ignored; podman uses its own"),
        Some("nvidia") if one.advanced.has("cdi_devices") => {}
        // All that it does is to bring these in.
        Some("nvidia") => {
            let ids = one.env.get("NVIDIA_VISIBLE_DEVICES").cloned().unwrap_or("all".into());
            let ids = ids.split(',').map(str::trim).filter(|id| !matches!(*id, "" | "none" | "void"));
            ids.for_each(|id| add_gpu(project, one, field, format!("{NVIDIA}{id}")));
        }
        _ => drop(field.fail::<()>("a service can't have a runtime of its own; remove it, and set it in the device's containers.conf")),
    }
}

fn add_gpu(project: &mut Project<'_, '_>, one: &mut Container, field: &Field<'_>, name: String) {
    project.note(field, format!("this is the CDI device {name}, which each device must know"));
    advanced::push(&mut one.advanced, "cdi_devices", name);
}

/// podman finds a GPU by its name in the Container Device Interface.
fn gpu(project: &mut Project<'_, '_>, one: &mut Container, field: &Field<'_>) -> Option<()> {
    let table = (field.scalar() != Some("all")).then(|| field.map());
    let get = |key| given(table.as_ref()?, key);
    let mut ids: Vec<String> = get("device_ids").map(|ids| each(&ids, string)).unwrap_or_default();
    match get("count").filter(|count| !matches!(count.scalar(), Some("all" | "-1"))) {
        _ if !ids.is_empty() => {}
        Some(count) => ids.extend((0..count.number::<u8>()?).map(|index| index.to_string())),
        None => ids.push("all".into()),
    }
    let kind = match get("driver").map_or(Some("nvidia"), |driver| driver.text())? {
        "cdi" => "",
        "nvidia" => NVIDIA,
        "amd" => "amd.com/gpu=",
        other => {
            return field
                .fail(format_args!("{} is not supported; use nvidia, amd or cdi", quote(other)));
        }
    };
    ids.iter().for_each(|id| add_gpu(project, one, field, format!("{kind}{id}")));
    Some(())
}

fn security(one: &mut Container, field: &Field<'_>) -> Option<()> {
    let given = field.text()?.trim();
    let (kind, value) = given.split_once(['=', ':']).unwrap_or((given, ""));
    match (kind, value) {
        ("no-new-privileges", "" | "true") => one.no_new_privileges = true,
        ("no-new-privileges", "false") => {}
        ("seccomp" | "systempaths", "unconfined") | ("apparmor" | "label", _) => {
            advanced::push(&mut one.advanced, "security_opt", format!("{kind}={value}"))
        }
        ("seccomp", _) => {
            return field.fail("a profile of its own is not supported; use seccomp=unconfined");
        }
        _ => {
            let fix = "use no-new-privileges, apparmor, seccomp, label or systempaths";
            return field.fail(format_args!("{} is not supported; {fix}", quote(given)));
        }
    }
    Some(())
}

pub(super) fn device(one: &mut Container, field: &Field<'_>) -> Option<()> {
    let mut text = field.scalar().map(|text| text.trim().to_owned());
    if field.is_table() {
        let table = field.map();
        table.require("source", "name the device")?;
        let parts = ["source", "target", "permissions"]
            .map(|key| table.get(key).and_then(|field| field.text()));
        text = Some(parts.into_iter().flatten().collect::<Vec<_>>().join(":"));
    }
    let text = text.or_else(|| string(field))?;
    match text.split(':').next().filter(|name| name.contains('=') && !name.starts_with(['/', '$']))
    {
        Some(name) => advanced::push(&mut one.advanced, "cdi_devices", name.into()),
        None => one.devices.push(field.check(text.parse())?),
    }
    Some(())
}
