//! What can go wrong on an image's way, by what is to be done about it.

use super::packs::Folder;
use crate::agent::runtime::Fault;
use crate::protocol::delivery::Pack;
use std::io;

pub(super) const APPLY_AGAIN: &str = "apply the deployment again";

pub(super) enum Setback {
    Fault(Fault),
    /// The server does not answer.
    Silence,
    /// The server has no sound catalogue.
    Unknown(String),
    /// The server can't give all of this pack.
    Lacking(Pack, String),
    /// The disk does not give back a chunk as it was written.
    Rotten,
    /// It is all here, and doesn't make its layer.
    Unusable(Pack, String),
}

impl From<Fault> for Setback {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl Setback {
    pub(super) fn unwritable(folder: &Folder, error: &io::Error) -> Self {
        let cause = match error.kind() {
            io::ErrorKind::StorageFull => "no space left".into(),
            _ => error.to_string(),
        };
        Fault::Passing(format!("can't write in {}: {cause}", folder.0.display())).into()
    }

    pub(super) fn into_fault(self) -> Fault {
        match self {
            Self::Fault(fault) => fault,
            Self::Silence => Fault::NoRegistry(format!(
                "the server does not answer for images; {APPLY_AGAIN}, and if an older fleetctl set the fleet up, run `fleetctl init` again"
            )),
            Self::Rotten => Fault::Passing("the disk keeps damaging what is downloaded".into()),
            Self::Unknown(cause) => Fault::NoRegistry(format!("{cause}; {APPLY_AGAIN}")),
            Self::Lacking(_, cause) | Self::Unusable(_, cause) => {
                Fault::Passing(format!("{cause}; {APPLY_AGAIN}"))
            }
        }
    }
}
