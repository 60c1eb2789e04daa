//! As much of netlink as routes, bridges and connections take.

use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType, bind, socket_with};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;

const HEADER_BYTES: usize = 16;
/// Flags of a request.
pub(crate) const ACKNOWLEDGE: u16 = 0x4;
pub(crate) const DUMP: u16 = 0x300;
/// The kinds of message that end an answer, each with an error number.
const ENDS: [u16; 2] = [2, 3];

/// A socket that is told of changes in `groups`. `None` is the protocol of routes.
pub(crate) fn subscribe(protocol: Option<Protocol>, groups: u32) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?;
    bind(&socket, &SocketAddrNetlink::new(0, groups))?;
    Ok(socket)
}

/// Sends one request, and passes on the body of each message of the answer. The kernel writes that
/// while it is being asked or read, so nothing waits.
pub(crate) fn ask(
    protocol: Option<Protocol>,
    kind: u16,
    flags: u16,
    body: &[u8],
    each: &mut dyn FnMut(&[u8]),
) -> io::Result<()> {
    let socket = subscribe(protocol, 0)?;
    let length = (HEADER_BYTES + body.len()) as u32;
    let head = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &(flags | 1).to_ne_bytes()];
    rustix::io::write(&socket, &[&head.concat(), &[0; 8][..], body].concat())?;
    let mut buffer = vec![0; 8192];
    loop {
        let length = rustix::io::read(&socket, &mut buffer)?;
        let mut rest = &buffer[..length];
        while let [a, b, c, d, e, f, ..] = *rest {
            let length = u32::from_ne_bytes([a, b, c, d]) as usize;
            let body = rest.get(HEADER_BYTES..length).ok_or(io::ErrorKind::InvalidData)?;
            if ENDS.contains(&u16::from_ne_bytes([e, f])) {
                return match body.first_chunk().copied().map_or(0, i32::from_ne_bytes) {
                    0 => Ok(()),
                    error => Err(io::Error::from_raw_os_error(-error)),
                };
            }
            each(body);
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

pub(crate) fn delete_interface(name: &str) -> io::Result<()> {
    const DELETE_LINK: u16 = 17;
    let index = rustix::net::netdevice::name_to_index(UnixDatagram::unbound()?, name)?;
    ask(
        None,
        DELETE_LINK,
        ACKNOWLEDGE,
        [0, index, 0, 0].map(u32::to_ne_bytes).as_flattened(),
        &mut |_| {},
    )
}

/// The value that `path` leads to, through nested attributes.
pub(crate) fn attribute<'a>(mut attributes: &'a [u8], path: &[u16]) -> Option<&'a [u8]> {
    let Some((wanted, deeper)) = path.split_first() else { return Some(attributes) };
    loop {
        let [a, b, c, d] = *attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = attributes.get(4..length)?;
        // The top two bits are flags.
        if u16::from_ne_bytes([c, d]) & 0x3fff == *wanted {
            return attribute(value, deeper);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

/// The same, for a value of a fixed size.
pub(crate) fn fixed<const N: usize>(attributes: &[u8], path: &[u16]) -> Option<[u8; N]> {
    attribute(attributes, path)?.try_into().ok()
}
