//! Fits a Compose file to the version of its deployment that runs, so that applying it again keeps the
//! data and the containers. Pure.

use super::Manifest;
use crate::config::document::Problem;
use crate::protocol::spec::{Container, Mount, Spec};
use serde_json::{Value, json};

/// Where the file reads as `new`, once read as `old`, and `running` has that, puts it back.
fn keep(new: &mut Value, old: &Value, running: &Value) {
    match (&mut *new, old) {
        (Value::Object(own), Value::Object(theirs)) => {
            theirs.keys().for_each(|key| _ = own.entry(key).or_insert(Value::Null));
            own.iter_mut().for_each(|(key, value)| keep(value, &old[key], &running[key]));
            own.retain(|_, value| !value.is_null());
        }
        _ if old == running => new.clone_from(old),
        _ => {}
    }
}

fn as_it_runs(new: &Container, old: &Container, running: &Container) -> Option<Container> {
    let (mut whole, mut new) = (json!(new), new.clone());
    keep(&mut whole, &json!(old), &json!(running));
    // One that the file has gained must not move the others.
    for mount in &mut new.volumes {
        let is_kept = |one: &&Mount| one.target == mount.target && running.volumes.contains(one);
        old.volumes.iter().find(is_kept).into_iter().for_each(|kept| mount.clone_from(kept));
    }
    let kept: Container = serde_json::from_value(whole).ok()?;
    Some(if old.volumes == running.volumes {
        kept
    } else {
        let Container { volumes, files, folders, advanced, .. } = new;
        Container { volumes, files, folders, advanced, ..kept }
    })
}

impl Manifest {
    pub(crate) fn is_compose(&self) -> bool {
        self.folders.is_some()
    }

    /// `has_old_agents` says that a selected device has an agent from before 0.2.0.
    pub(crate) fn follow(
        &mut self,
        current: Option<&Spec>,
        has_old_agents: bool,
    ) -> Result<(), Problem> {
        self.follow_folders(current, has_old_agents)?;
        if let Some((mut earlier, current)) = self.earlier.take().zip(current)
            && earlier.follow_folders(Some(current), has_old_agents).is_ok()
        {
            self.follow_reading(&earlier, current);
        }
        self.notes.sort();
        self.notes.dedup();
        let flaws = self.deployment.spec.flaws();
        flaws.first().map_or(Ok(()), |flaw| Err(self.place.problem(flaw.to_string())))
    }

    fn follow_folders(
        &mut self,
        current: Option<&Spec>,
        has_old_agents: bool,
    ) -> Result<(), Problem> {
        let Some((folders, before)) = self.folders.take() else { return Ok(()) };
        let after = folders.lay_out(current, has_old_agents, &self.place)?;
        self.notes.retain(|note| !before.notes.contains(note));
        self.notes.extend(after.notes);
        let changed = after
            .containers
            .into_iter()
            .filter(|(name, laid)| before.containers.get(name) != Some(laid));
        for (name, laid) in changed {
            // The caller may have changed the rest.
            let Some(own) = self.deployment.spec.containers.get_mut(&name) else { continue };
            (own.volumes, own.files, own.folders) = (laid.volumes, laid.files, laid.folders);
            (own.labels, own.advanced) = (laid.labels, laid.advanced);
        }
        Ok(())
    }

    fn follow_reading(&mut self, earlier: &Self, current: &Spec) {
        for (name, own) in &mut self.deployment.spec.containers {
            let both =
                earlier.deployment.spec.containers.get(name).zip(current.containers.get(name));
            let Some(kept) = both.and_then(|(old, running)| as_it_runs(own, old, running)) else {
                continue;
            };
            let (before, after) = (json!(std::mem::replace(own, kept)), json!(own));
            for key in Container::KEYS.iter().filter(|key| before[key] != after[key]) {
                let place = self.places.get(&(name.clone(), *key)).unwrap_or(&self.place);
                let words = format!(
                    "{name} keeps the {key} that it runs with, where Compose would read the file otherwise"
                );
                self.notes.retain(|note| note.place != *place || earlier.notes.contains(note));
                self.notes.push(place.problem(words));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::read;
    use serde_json::{Value, json};

    /// The containers and the notes of a file that is applied over `current`.
    fn over(current: &Value, services: &str, has_old_agents: bool) -> (Value, String) {
        let beside = [("conf/a", "1"), ("data/db/.gitkeep", ""), ("a.env", "A= # why\nB=\"\\f\"")];
        let mut manifest = read("compose.yaml", &format!("services: {services}"), &beside).unwrap();
        let current = serde_json::from_value(json!({ "containers": current })).ok();
        manifest.follow(current.as_ref(), has_old_agents).unwrap();
        let notes = manifest.notes.iter().map(|note| format!("{}\n", note.message)).collect();
        (json!(manifest.deployment.spec)["containers"].take(), notes)
    }

    fn service(keys: &str) -> String {
        format!("{{ web: {{ image: a, restart: always, {keys} }} }}")
    }

    #[test]
    fn what_the_first_release_made_stays_until_the_file_opts_in() {
        for (keys, mut made) in [
            (
                "volumes: [./conf:/conf]",
                json!({ "files": { "/conf/a": { "text": "1" } }, "folders": ["/conf"] }),
            ),
            ("volumes: [/srv:/srv]", json!({ "volumes": ["/srv:/srv"] })),
            ("volumes: [./x:/x, ./x/y:/y]", json!({ "volumes": ["local-x:/x", "local-x-y:/y"] })),
            (
                "labels: [io.balena.features.dbus=1]",
                json!({ "labels": { "io.balena.features.dbus": "1" } }),
            ),
        ] {
            made["image"] = json!("docker.io/library/a:latest");
            let current = json!({ "web": made });
            let (kept, notes) = over(&current, &service(keys), false);
            assert_eq!(kept, current);
            assert!(notes.contains("folders: writable"), "{notes}");

            let opted = format!("{}\nx-fleet: {{ folders: writable }}", service(keys));
            let (new, _) = over(&current, &opted, false);
            assert_ne!(new, current);
            let volumes =
                |all: &Value| all["web"]["volumes"].as_array().cloned().unwrap_or_default();
            assert!(volumes(&current).iter().all(|old| volumes(&new).contains(old)), "{new}");
            let (again, notes) = over(&new, &service(keys), false);
            assert_eq!(again, new);
            assert!(!notes.contains("folders: writable"), "{notes}");
        }
    }

    #[test]
    fn what_the_first_release_read_otherwise_stays_as_it_runs() {
        let volumes = "\nvolumes: { data: , db: { name: '${COMPOSE_PROJECT_NAME:-app}_db' } }";
        for (keys, key, old) in [
            ("command: a && b", "command", json!(["a", "&&", "b"])),
            ("env_file: a.env", "env", json!({ "A": "", "B": "\\f" })),
            ("env_file: a.env, environment: [B]", "env", json!({ "A": "", "B": "\\f" })),
            ("tmpfs: /a:uid=7", "tmpfs", json!(["/a:uid=7"])),
            ("ports: [80, 81, 80]", "ports", json!(["80", "81", "80"])),
            ("volumes: [db:/d]", "volumes", json!(["app_db:/d:shared"])),
            ("volumes: [{ type: bind, source: data, target: /d }]", "volumes", json!(["data:/d"])),
        ] {
            let file = service(keys) + volumes;
            assert_ne!(over(&Value::Null, &file, false).0["web"][key], old);
            let current = json!({ "web": { "image": "docker.io/library/a:latest", key: old } });
            let (kept, notes) = over(&current, &file, false);
            assert_eq!(kept, current);
            assert!(notes.contains(&format!("web keeps the {key}")), "{notes}");
        }
        let current = json!({ "web": { "image": "a", "volumes": ["app_db:/d:shared"] } });
        let (grown, _) = over(&current, &(service("volumes: [data:/a, db:/d]") + volumes), false);
        assert_eq!(grown["web"]["volumes"], json!(["data:/a", "app_db:/d:shared"]));
    }

    #[test]
    fn an_old_agent_gets_what_it_can_run() {
        let (made, notes) = over(&Value::Null, &service("volumes: [./conf:/conf]"), true);
        assert!(made["web"]["advanced"].is_null() && notes.contains("too old"), "{notes}");
    }

    #[test]
    fn a_folder_stays_in_its_volume_whatever_else_is_mounted() {
        let next = |current: &Value, volumes: &str| {
            over(current, &service(&format!("volumes: [{volumes}]")), false)
        };
        let (whole, _) = next(&Value::Null, "./data:/data");
        let (part, _) = next(&whole, "./data/db:/db:ro");
        assert_eq!(part["web"]["volumes"], json!(["local-data:/db:ro"]));
        assert_eq!(part["web"]["advanced"]["mount_options"], json!({ "/db": ["subpath=db"] }));

        let (inner, _) = next(&Value::Null, "./data/db:/db");
        let (both, _) = next(&inner, "./data/db:/db, ./data:/data");
        assert_eq!(
            both["web"]["volumes"],
            json!(["local-data-db:/db", "local-data:/data", "local-data-db:/data/db"])
        );
        let (parent, _) = next(&both, "./data:/data");
        assert_eq!(parent["web"]["volumes"], json!(["local-data:/data", "local-data-db:/data/db"]));
        assert_eq!(next(&parent, "./data/db:/db, ./data:/data").0, both);
        assert_eq!(next(&Value::Null, "./data/db:/db, ./data:/data").0, both);
        assert!(next(&inner, "./data:/data").1.contains("the data in the volume local-data-db"));

        let (twins, _) = next(&Value::Null, "./a-b:/1, ./a/b:/2, ../a/b:/3");
        let names = |all: &Value| {
            Vec::from_iter(
                all["web"]["volumes"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|one| one.as_str().unwrap().split(':').next().unwrap().to_owned()),
            )
        };
        assert_eq!(std::collections::BTreeSet::from_iter(names(&twins)).len(), 3);
        for (index, path) in ["./a-b:/1", "./a/b:/2", "../a/b:/3"].iter().enumerate() {
            assert_eq!(names(&next(&twins, path).0), names(&twins)[index..=index]);
        }
    }
}
