//! What the agent needs of a container runtime. It sees only this device's own containers.

pub(crate) mod facts;
mod podman;

pub use super::released::runtime::*;
pub use podman::Podman;

use crate::protocol::command::{Exec, Input, LogQuery, Piece};
use crate::protocol::delivery::Holding;
use crate::protocol::login::Login;
use crate::protocol::names::{ContainerName, DeploymentName, NetworkName};
use crate::protocol::spec::{Container, ImageRef, Network, Port};
use crate::protocol::stored::Blob;
use crate::protocol::upgrade::BlobHash;
use bytes::Bytes;
use facts::{HostFacts, Mend, Needs, Observed, Setup, StoredImage};
use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc;

/// One copy of one form of a container.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct InstanceId {
    pub deployment: DeploymentName,
    pub container: ContainerName,
    pub replica: u32,
    /// Of all that shapes the container. Any other difference needs no new one.
    pub hash: String,
}

impl InstanceId {
    /// For its `files` and secrets, in the device's part of the state folder.
    pub(crate) fn folder(&self, state: &Path) -> PathBuf {
        state.join("files").join(self.deployment.as_str()).join(self.to_string())
    }

    /// For what else the agent keeps of it. No path in a spec leads there, since the container can put
    /// links in its part.
    pub(crate) fn side_folder(&self, state: &Path) -> PathBuf {
        self.folder(state).with_added_extension("side")
    }

    /// What it has mounted for its update lock.
    pub(crate) fn lock_folder(&self, state: &Path) -> PathBuf {
        self.side_folder(state).join("lock")
    }
}

/// Unique within the deployment, and safe as a file name.
impl fmt::Display for InstanceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.container, self.replica, self.hash)
    }
}

/// A container that should exist.
#[derive(Debug, Clone, PartialEq)]
pub struct Instance {
    pub id: InstanceId,
    pub shape: Arc<Shape>,
}

impl Instance {
    /// Its image as the runtime is asked for it.
    pub fn image(&self) -> ImageRef {
        self.shape.container.image.exact()
    }
}

/// What the copies of a container share.
#[derive(Debug, Default, PartialEq)]
pub struct Shape {
    /// With its placeholders filled in.
    pub container: Container,
    /// How many containers stand in line before it.
    pub depth: u32,
    pub networks: BTreeMap<NetworkName, Network>,
    /// By environment variable or path.
    pub secrets: BTreeMap<String, Blob>,
    pub login: Option<Login>,
}

/// A container that exists.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ObservedContainer {
    pub id: InstanceId,
    pub life: ContainerState,
    /// Differs from one run to the next, and is not above 0 before the first.
    pub started_at: i64,
    pub depth: u32,
    pub stop_timeout: Duration,
    pub ports: Vec<Port>,
}

impl ObservedContainer {
    pub fn created(Instance { id, shape }: &Instance) -> Self {
        let (depth, stop_timeout) = (shape.depth, shape.container.stop_timeout());
        Self {
            id: id.clone(),
            life: ContainerState::Created,
            started_at: 0,
            depth,
            stop_timeout,
            ports: Vec::new(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ContainerState {
    Created,
    Running,
    Exited(i32),
    Paused,
    /// Being stopped or removed, or in a state that we don't know.
    Changing,
}

impl ContainerState {
    /// Whether it has not started yet, or has ended.
    pub(crate) fn is_at_rest(self) -> bool {
        matches!(self, Self::Created | Self::Exited(_))
    }
}

/// A failure, by whose it is.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The runtime is absent or hung.
    #[error("{0}")]
    Down(String),
    #[error("the image is not on the device")]
    NoImage,
    /// A pull that got no connection, and so downloaded nothing.
    #[error("{0}")]
    NoRegistry(String),
    /// The device's or the network's, so a retry may help.
    #[error("{0}")]
    Passing(String),
    #[error("{0}")]
    Release(String),
}

impl Fault {
    /// The runtime passes on the kernel's words for it.
    pub(crate) fn is_lack_of_room(&self) -> bool {
        let words = self.to_string().to_lowercase();
        words.contains("no space left") || words.contains("disk quota exceeded")
    }
}

/// Where the agent can connect to a container's port.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Reach {
    pub address: SocketAddr,
    /// Something in between accepts connections whether or not the container does.
    pub proxied: bool,
}

/// How a container ended.
#[derive(Debug, Clone, Default)]
pub struct ExitInfo {
    pub out_of_memory: bool,
    pub last_output: String,
}

/// What a running container has used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ResourceUsage {
    /// Since it started.
    pub cpu: Duration,
    pub memory_bytes: u64,
    pub pids: u32,
}

/// Where output goes. Writing waits for the reader, so a slow one costs no memory.
#[derive(Clone)]
pub struct Sink {
    pub pod: String,
    pub pieces: mpsc::Sender<Piece>,
}

impl Sink {
    pub const MAX_PIECE_BYTES: usize = 4096;

    pub async fn write(&self, stderr: bool, bytes: &[u8]) {
        for data in bytes.chunks(Self::MAX_PIECE_BYTES) {
            // The writer is dropped with its reader.
            let _ = self
                .pieces
                .send(Piece { pod: self.pod.clone(), stderr, data: Blob(data.into()) })
                .await;
        }
    }
}

/// An answer from the runtime. Each call has a deadline of its own.
pub trait Answer<T>: Future<Output = Result<T, Fault>> + Send {}
impl<T, F: Future<Output = Result<T, Fault>> + Send> Answer<T> for F {}

pub trait Runtime: Send + Sync + 'static {
    fn list(&self, deployment: Option<&DeploymentName>) -> impl Answer<Vec<ObservedContainer>>;
    /// Tells which deployment may have changed, until the runtime goes away. It starts with a
    /// `None`, since anything may have changed before.
    fn watch(&self, changed: impl Fn(Option<DeploymentName>) + Send) -> impl Answer<()>;

    fn has_image(&self, image: &ImageRef) -> impl Answer<bool>;
    fn pull(&self, image: &ImageRef, login: Option<&Login>, limit: Duration) -> impl Answer<()>;
    /// Fails while a container uses it. Leaves one that has other names too.
    fn remove_image(&self, image: &ImageRef) -> impl Answer<()>;

    fn create(&self, instance: &Instance) -> impl Answer<()>;
    fn start(&self, instance: &Instance) -> impl Answer<()>;
    fn stop(&self, found: &ObservedContainer) -> impl Answer<()>;
    /// Never removes a volume.
    fn remove(&self, found: &ObservedContainer) -> impl Answer<()>;
    /// Removes the deployment's networks and files, but for those of `keep`.
    fn tidy(&self, deployment: &DeploymentName, keep: &[Instance]) -> impl Answer<()>;

    fn remains(&self, id: &InstanceId) -> impl Answer<ExitInfo>;
    fn reach(&self, instance: &Instance, port: u16) -> impl Answer<Reach>;
    /// Runs the container's `exec` health check, and tells whether it passed.
    fn check(&self, id: &InstanceId) -> impl Answer<bool>;
    fn spent(&self, id: &InstanceId) -> impl Answer<ResourceUsage>;

    /// Has no deadline, and nor has `exec`.
    fn logs(&self, id: &InstanceId, query: &LogQuery, sink: &Sink) -> impl Answer<()>;
    /// Gives the exit code.
    fn exec(
        &self,
        id: &InstanceId,
        exec: &Exec,
        input: mpsc::Receiver<Input>,
        sink: &Sink,
    ) -> impl Answer<i32>;
    /// The deployment's own, without those that it shares or didn't make.
    fn volumes(&self, deployment: &DeploymentName) -> impl Answer<Vec<String>>;
    /// Fails while a container has it.
    fn remove_volume(&self, name: &str) -> impl Answer<()>;

    /// Writes a tar of a file or folder in a container.
    fn copy_out(&self, _id: &InstanceId, _path: &str, _tar: &Sink) -> impl Answer<()> {
        async { Err(Fault::Passing("this runtime copies no files".into())) }
    }

    /// Unpacks a tar whose one top entry is `name`: into `path` if that is a folder, and else as `path`.
    fn copy_in(
        &self,
        _id: &InstanceId,
        _path: &str,
        _name: &str,
        _tar: mpsc::Receiver<Input>,
    ) -> impl Answer<()> {
        async { Err(Fault::Passing("this runtime copies no files".into())) }
    }

    // The rest is for healing. By default a runtime knows nothing of its host, and finds no fault.

    /// [`Runtime::list`], with what each container has of the host.
    fn observe(&self, deployment: &DeploymentName) -> impl Answer<Vec<Observed>> {
        async {
            let all = self.list(Some(deployment)).await?;
            Ok(all.into_iter().map(|found| Observed { found, details: None }).collect())
        }
    }

    fn look(&self, _needs: &Needs) -> impl Future<Output = HostFacts> + Send {
        async { HostFacts::default() }
    }

    /// Resolves once what the last [`Runtime::look`] gave may have changed.
    fn host_changed(&self) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }

    /// One of `ports` that a process of the host listens on.
    fn first_taken(&self, _ports: &[Port]) -> Option<Port> {
        None
    }

    fn create_with(&self, instance: &Instance, _: &Setup, _: &HostFacts) -> impl Answer<()> {
        self.create(instance)
    }

    /// Tells whether it found anything to mend.
    fn mend(&self, _instance: &Instance, _mend: &Mend) -> impl Answer<bool> {
        async { Ok(false) }
    }

    /// [`Runtime::pull`], which tells when the registry begins to keep it waiting, and when that ends.
    fn pull_telling(
        &self,
        image: &ImageRef,
        login: Option<&Login>,
        limit: Duration,
        _is_waiting: &(dyn Fn(bool) + Sync),
    ) -> impl Answer<()> {
        self.pull(image, login, limit)
    }

    /// Returns once all that the runtime has stored would survive a power cut.
    fn flush(&self) -> impl Answer<()> {
        async { Ok(()) }
    }

    /// Where images are stored.
    fn free_bytes(&self) -> impl Future<Output = Option<u64>> + Send {
        async { None }
    }

    fn stored_image(&self, _image: &ImageRef) -> impl Answer<StoredImage> {
        async { Ok(StoredImage::default()) }
    }

    /// Reads all of an image against its checksums, and says what is wrong with it.
    fn damage(&self, _image: &ImageRef) -> impl Answer<Option<String>> {
        async { Ok(None) }
    }

    fn containers_of(&self, _image: &ImageRef) -> impl Answer<Vec<ObservedContainer>> {
        async { Ok(Vec::new()) }
    }

    // The rest is for images that come through the fleet. By default a runtime takes none.

    fn holdings(&self) -> impl Answer<Vec<Holding>> {
        async { Err(takes_none()) }
    }

    fn name_image(&self, _id: &BlobHash, _name: &ImageRef) -> impl Answer<()> {
        async { Err(takes_none()) }
    }

    /// Sends a tar of a folder in an image, until nobody reads on.
    fn read_files(
        &self,
        _image: &BlobHash,
        _folder: &str,
        _tar: mpsc::Sender<Bytes>,
    ) -> impl Answer<()> {
        async { Err(takes_none()) }
    }

    /// Takes an OCI archive that lacks the layers which it has, and ends with an empty piece.
    fn load_image(&self, _tar: mpsc::Receiver<Bytes>) -> impl Answer<()> {
        async { Err(takes_none()) }
    }
}

fn takes_none() -> Fault {
    Fault::Passing("this runtime takes no images through the fleet".into())
}
