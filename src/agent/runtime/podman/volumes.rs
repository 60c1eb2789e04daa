//! What a container's mounts need before it can be created or started: its volumes, the files that
//! are sent for them, and its folders on the host. All of it goes through podman, since the agent
//! may write to none of these places.

use super::api::{Error, SLOW, encode, unless};
use super::{Podman, classify};
use crate::agent::helper::Request;
use crate::agent::runtime::{Fault, Instance};
use crate::agent::seed::{self, HOME, JOB};
use crate::protocol::spec::{Source, advanced};
use crate::sys::kernel;
use hyper::{Method, StatusCode};
use serde_json::{Map, Value, json};

/// By each mount's target, where its volume is on the host. Only those that are mounted in part.
pub(super) type Places = Map<String, Value>;

fn bind(source: &str, target: &str) -> Value {
    json!({ "type": "bind", "source": source, "destination": target, "options": ["bind", "ro"] })
}

/// The mounts and the command that run this program in any image.
fn own_program() -> Result<(Vec<Value>, Vec<String>), Fault> {
    let own = std::env::current_exe().map_err(|error| Fault::Passing(error.to_string()))?;
    // After an upgrade, the same path has the program that takes over.
    let own = own.to_string_lossy().replace(" (deleted)", "");
    let program = format!("{HOME}/.program");
    // No link in the image may steer a mount onto the program.
    let home = json!({ "type": "tmpfs", "source": "tmpfs", "destination": HOME, "options": ["notmpcopyup"] });
    let (mut mounts, mut command) = (vec![home, bind(&own, &program)], vec![program]);
    // A build that isn't static brings its libraries.
    let maps = kernel::read_value("/proc/self/maps").unwrap_or_default();
    let code = maps.lines().filter(|line| line.contains(" r-xp ") && line.contains(".so"));
    for path in code.filter_map(|line| line.split_whitespace().nth(5)) {
        let name = path.rsplit('/').next().unwrap_or_default();
        let inside = format!("{HOME}/.lib/{name}");
        mounts.push(bind(path, &inside));
        if name.starts_with("ld-") {
            command.splice(..0, [inside, "--library-path".into(), format!("{HOME}/.lib")]);
        }
    }
    Ok((mounts, command))
}

impl Podman {
    pub(super) async fn prepare_volumes(&self, instance: &Instance) -> Result<Places, Fault> {
        let (container, mut places) = (&instance.shape.container, Places::new());
        let plots = seed::plots(container);
        for mount in &container.volumes {
            let target = mount.target.as_str();
            let Some(name) = self.owner.volume(&instance.id, &mount.source, target) else {
                continue;
            };
            let given = advanced::texts(&container.advanced.get("volume_options")[target]);
            let mut options = Map::new();
            for (key, value) in given.filter_map(|option| option.split_once('=')) {
                options.insert(key.into(), value.into());
            }
            let is_existing = matches!(mount.source, Source::Existing(_));
            if options.is_empty() && plots.iter().any(|plot| plot.mount == mount) {
                // Or podman 5 would give it to each container that finds it empty.
                options.insert("o".into(), "uid=0".into());
            } else if options.is_empty() && !is_existing {
                continue;
            }
            let path = format!("volumes/{name}/exists");
            if !unless(StatusCode::NOT_FOUND, self.api.read(&path).await)? {
                // podman would make an empty one, and the container would seem to have lost its data.
                if is_existing {
                    let words = format!("there is no volume {name}; create it on the device");
                    return Err(Fault::Passing(words));
                }
                let body = json!({ "Name": name, "Options": options });
                let made = self.api.call(Method::POST, "volumes/create", body, SLOW).await;
                if let Err(error) = made
                    && self.api.read(&path).await.is_err()
                {
                    return Err(classify(error));
                }
            }
            if container.subpath(&mount.target).is_some() {
                let about: Value = self.api.get(&format!("volumes/{name}/json")).await?;
                places.insert(target.into(), about["Mountpoint"].clone());
            }
        }
        Ok(places)
    }

    /// Runs `fleet-agent seed`, if the container has anything for it.
    pub(super) async fn seed(&self, instance: &Instance, is_staging: bool) -> Result<(), Fault> {
        let (Instance { id, shape }, mut volumes) = (instance, Vec::new());
        for plot in seed::plots(&shape.container) {
            let name = self.owner.volume(id, &plot.mount.source, "");
            let volume = json!({ "Name": name, "Dest": format!("{HOME}/{}", plot.volume) });
            if !volumes.contains(&volume) {
                volumes.push(volume);
            }
        }
        if volumes.is_empty() {
            return Ok(());
        } else if !self.api.peer().await.shares_processes {
            return Err(Fault::Passing("an agent in a container can't write to volumes".into()));
        }
        let (mut mounts, mut command) = own_program()?;
        mounts.push(bind(&self.files.job(id).to_string_lossy(), &format!("{HOME}/{JOB}")));
        command.push("seed".into());
        command.extend(is_staging.then(|| "--staging".into()));
        let container = json!({
            "image": instance.image().to_string(),
            "entrypoint": command,
            "command": [],
            "user": shape.container.user,
            "work_dir": "/",
            "mounts": mounts,
            "volumes": volumes,
            "cap_add": ["CHOWN", "DAC_OVERRIDE", "FOWNER"],
            "selinux_opts": ["disable"],
            "env": { "LD_PRELOAD": "" },
            "healthconfig": { "Test": ["NONE"] },
            "log_configuration": { "driver": "k8s-file" },
            "sdnotifyMode": "ignore",
        });
        let run = async |path: &str| {
            let post = async |verb| {
                self.api.call(Method::POST, &format!("{path}/{verb}"), Value::Null, SLOW).await
            };
            post("start").await?;
            let code = post("wait?interval=20ms").await?;
            Ok((code.trim_ascii() == b"0", super::console::last_output(&self.api, path).await))
        };
        let (is_done, said) = self.with_errand(container, run).await.map_err(classify)?;
        if !is_done {
            let words = format!("can't write its files: {}", said.trim());
            return Err(classify(Error::Refused(StatusCode::CONFLICT, words)));
        }
        said.lines().for_each(|line| tracing::warn!("{}: {line}", id.deployment));
        Ok(())
    }

    /// Creates the folder on the host that `refusal` finds missing, if the spec allows that, and tells
    /// whether it did.
    pub(super) async fn create_missing(
        &self,
        instance: &Instance,
        refusal: &str,
    ) -> Result<bool, Fault> {
        let container = &instance.shape.container;
        let missing = container.volumes.iter().find_map(|mount| match &mount.source {
            Source::Host(path) if container.creates(&mount.target) => {
                let path = path.trim_end_matches('/');
                let ends = ["/:", ":", "`", "\""];
                let is_named = ends.iter().any(|end| refusal.contains(&format!("{path}{end}")));
                (is_named && refusal.to_lowercase().contains("no such file")).then_some(path)
            }
            _ => None,
        });
        let Some(path) = missing.filter(|_| self.api.chosen().is_some_and(|peer| peer.shares_host))
        else {
            return Ok(false);
        };
        let cannot = |cause: String| Fault::Passing(format!("can't create {path}: {cause}"));
        let cleared = self.ask::<()>(Request::MayCreate(path.into())).await;
        cleared.map_err(|fault| cannot(fault.to_string()))?;
        // Docker's API makes the source of a bind mount, with the rights of podman itself.
        let container = json!({
            "Image": instance.image().to_string(),
            "Cmd": ["none"],
            "HostConfig": { "Binds": [format!("{path}:{HOME}")], "NetworkMode": "none" },
        });
        let made = self.with_errand(container, async |_| Ok(())).await;
        made.map(|()| true).map_err(|error| cannot(Fault::from(error).to_string()))
    }

    /// Has a container for the time of `work`. It has no label of ours, so it is nobody's workload, and
    /// always the same name, so those that power cuts leave don't pile up.
    async fn with_errand<T>(
        &self,
        mut container: Value,
        work: impl AsyncFnOnce(&str) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let _turn = self.errand.lock().await;
        let (name, mut create) = (self.errand_name(), "containers/create".to_owned());
        if container["HostConfig"].is_null() {
            container["name"] = name.as_str().into();
            container["netns"] = json!({ "nsmode": "none" });
            container["image_volume_mode"] = "ignore".into();
        } else {
            create = format!("/{create}?name={}", encode(&name));
        }
        self.remove_errand().await?;
        self.api.call(Method::POST, &create, container, SLOW).await?;
        let outcome = work(&format!("containers/{name}")).await;
        self.remove_errand().await.and(outcome)
    }

    fn errand_name(&self) -> String {
        format!("fleet-agent-errand.{}.{}", self.owner.fleet, self.owner.device)
    }

    /// With the unnamed volumes that its image asks for.
    async fn remove_errand(&self) -> Result<(), Error> {
        let path = format!("containers/{}?force=true&volumes=true&v=true", self.errand_name());
        self.api.delete(&path, SLOW).await
    }

    /// One that a power cut has left would hold its image and volumes for ever.
    pub(super) async fn remove_idle_errand(&self) {
        if let Ok(_turn) = self.errand.try_lock() {
            let _ = self.remove_errand().await;
        }
    }
}
