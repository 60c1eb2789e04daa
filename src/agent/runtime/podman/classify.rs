//! Whose fault it is that podman can't create or start a container. Its errors are only words.

use super::api::Error;
use crate::agent::runtime::Fault;

/// Marks of a release's own mistake. They count first, since such a message quotes the release's text.
const MISTAKES: &[&str] = &[
    "executable file not found",
    "command that was not found",
    "container process: exec",
    "unable to find user",
    "unable to find group",
    "does not exist on container",
];

/// Marks of trouble on the device, in lower case, each with a fix where there is a plain one.
const PASSING: &[(&str, &str)] = &[
    ("address already in use", "; free the port"),
    ("cannot assign requested address", "; the device lacks that address"),
    ("no space left", "; free some space"),
    ("disk quota exceeded", "; free some space"),
    ("statfs ", "; create that path on the device"),
    ("stat /dev/", "; plug the device in"),
    ("cannot stat", ""),
    ("input/output error", ""),
    ("read-only file system", ""),
    ("too many open files", ""),
    ("cannot allocate memory", ""),
    ("resource temporarily unavailable", ""),
    ("database is locked", ""),
    ("already in use", ""),
    ("already allocated", ""),
    ("ipam error", ""),
    // Two containers that share a new volume were made at once.
    ("volume already exists", ""),
    ("no such container", ""),
    ("state improper", ""),
    ("network not found", ""),
    ("netavark", ""),
    ("aardvark", ""),
    ("netns", ""),
    ("iptables", ""),
    ("rootlessport", ""),
    ("slirp4netns", ""),
    ("pasta failed", ""),
];

/// An error that we don't know is put down to the release, since going back is the safer mistake.
pub(super) fn classify(error: Error) -> Fault {
    let Error::Refused(_, words) = error else { return error.into() };
    let lower = words.to_lowercase();
    if lower.contains("image not known") {
        return Fault::NoImage;
    } else if MISTAKES.iter().any(|mark| lower.contains(mark)) {
        return Fault::Release(words);
    }
    // The release asked to mount something where the container has no room for it.
    let own_root = lower.contains("read-only file system") && lower.contains("error mounting");
    match PASSING.iter().find(|(mark, _)| lower.contains(mark)).filter(|_| !own_root) {
        Some((_, fix)) => Fault::Passing(format!("{words}{fix}")),
        None => Fault::Release(words),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn losing_a_race_for_a_volume_rolls_nothing_back() {
        let words = "adding volume to state: name a.data is in use: volume already exists";
        let error = Error::Refused(hyper::StatusCode::INTERNAL_SERVER_ERROR, words.into());
        assert!(matches!(classify(error), Fault::Passing(_)));
    }
}
