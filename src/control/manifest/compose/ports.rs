//! A service's published ports.

use super::{Project, given};
use crate::config::document::Field;
use crate::control::manifest::fields::string;
use crate::protocol::spec::{Container, Port};
use std::net::IpAddr;

pub(super) fn read(
    project: &mut Project<'_, '_>,
    one: &mut Container,
    field: &Field<'_>,
) -> Option<()> {
    let mut text = field.scalar().map(|text| text.trim().trim_start_matches(':').to_owned());
    if field.scalar().is_some_and(|text| text.matches(':').count() > 2) {
        text = string(field);
    } else if field.is_table() {
        let table = field.map();
        let get = |key| given(&table, key).and_then(|field| field.text());
        let ip = get("host_ip").map(|ip| format!("{ip}:")).unwrap_or_default();
        let target = table.require("target", "name the container's port")?.text()?;
        let (published, protocol) =
            (get("published").unwrap_or(""), get("protocol").unwrap_or("tcp"));
        text = Some(format!("{ip}{published}:{target}/{protocol}"));
    }
    let mut text = text.or_else(|| string(field))?;
    // Docker picks a free one.
    if let Some((host, inside)) = text.rsplit_once(':').filter(|(_, inside)| !inside.contains('-'))
        && let Some((first, _)) = host.rsplit_once('-').filter(|_| !text.contains("${"))
    {
        text = format!("{first}:{inside}");
        project.note(field, "it is published on the first port of that range");
    }
    let mut port: Port = field.check(text.parse())?;
    // Compose publishes once what it is told twice, even in ranges that overlap.
    let is_everywhere = |port: &Port| port.ip.is_none_or(|ip| ip.is_unspecified());
    let shift = |port: &Port| port.host.map(|host| i32::from(host) - i32::from(port.container));
    let end = |port: &Port| u32::from(port.container) + u32::from(port.count);
    for other in one
        .ports
        .extract_if(.., |other| {
            (other.ip == port.ip || (is_everywhere(other) && is_everywhere(&port)))
                && (other.transport, shift(other)) == (port.transport, shift(&port))
                && u32::from(other.container.max(port.container)) < end(other).min(end(&port))
        })
        .collect::<Vec<_>>()
    {
        let ips = [other.ip, port.ip];
        let is_six = |ip: &Option<IpAddr>| ip.is_some_and(|ip| ip.is_ipv6());
        if is_six(&ips[0]) != is_six(&ips[1]) {
            project.note(field, format!("{port} is published on IPv4 only"));
        }
        let first = if other.container <= port.container { other } else { port };
        let count = (end(&other).max(end(&port)) - u32::from(first.container)) as u16;
        port = Port { count, ip: ips[usize::from(is_six(&ips[0]))], ..first };
    }
    one.ports.push(field.check(port.to_string().parse())?);
    Some(())
}
