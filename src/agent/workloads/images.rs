//! The images that this agent pulled, which are the only ones that it ever removes.

use crate::agent::runtime::{Fault, Instance, Runtime};
use crate::agent::store::Documents;
use crate::protocol::names::DeploymentName;
use crate::protocol::spec::ImageRef;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Mutex, watch};

const DOCUMENT: &str = "images";

pub struct Images {
    documents: Arc<Documents>,
    pulled: Mutex<BTreeSet<ImageRef>>,
    needed: watch::Sender<BTreeMap<DeploymentName, BTreeSet<ImageRef>>>,
}

impl Images {
    pub fn load(documents: Arc<Documents>) -> Self {
        let pulled = Mutex::new(documents.load(DOCUMENT).unwrap_or_default());
        Self { documents, pulled, needed: watch::Sender::default() }
    }

    pub fn need(&self, deployment: &DeploymentName, images: BTreeSet<ImageRef>) {
        self.needed.send_modify(|needed| {
            match images.is_empty() {
                true => needed.remove(deployment),
                false => needed.insert(deployment.clone(), images),
            };
        });
    }

    /// Tells whether it had to pull.
    pub async fn fetch(
        &self,
        runtime: &impl Runtime,
        instance: &Instance,
        limit: Duration,
    ) -> Result<bool, Fault> {
        let image = instance.image();
        if runtime.has_image(&image).await? {
            return Ok(false);
        }
        runtime.pull(&image, instance.shape.login.as_ref(), limit).await?;
        if !runtime.has_image(&image).await? {
            return Err(Fault::Passing("podman pulled it, but can't find it by that name".into()));
        }
        // Noted only now: if the pull had failed, an image of that name could be someone else's.
        let mut pulled = self.pulled.lock().await;
        pulled.insert(image);
        self.documents.save(DOCUMENT, &*pulled).await;
        Ok(true)
    }

    pub async fn prune(&self, runtime: &impl Runtime) {
        let all = self.pulled.lock().await.clone();
        for image in all {
            let needed = self.needed.borrow().values().any(|images| images.contains(&image));
            if !needed && runtime.remove_image(&image).await.is_ok() {
                let mut pulled = self.pulled.lock().await;
                pulled.remove(&image);
                self.documents.save(DOCUMENT, &*pulled).await;
            }
        }
    }
}
