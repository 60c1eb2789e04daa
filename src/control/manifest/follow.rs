//! Fits a Compose file to the version of its deployment that runs, so that applying it again keeps the
//! data and the containers. Pure.

use super::Manifest;
use crate::config::document::{Place, Problem};
use crate::protocol::names::ContainerName;
use crate::protocol::spec::Spec;

/// A command as version 0.1 split it, where Compose splits it otherwise.
#[derive(Debug)]
pub(super) struct EarlierSplit {
    pub container: ContainerName,
    pub is_entrypoint: bool,
    pub words: Vec<String>,
    pub place: Place,
    /// The note on Compose's way.
    pub cut: Option<Problem>,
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
        current.into_iter().for_each(|current| self.follow_splits(current));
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

    fn follow_splits(&mut self, current: &Spec) {
        for EarlierSplit { container, is_entrypoint, words, place, cut } in self.splits.drain(..) {
            let own = self.deployment.spec.containers.get_mut(&container);
            let Some((own, running)) = own.zip(current.containers.get(&container)) else {
                continue;
            };
            match is_entrypoint {
                true if running.entrypoint.as_ref() == Some(&words) => own.entrypoint = Some(words),
                false if running.command == words => own.command = words,
                _ => continue,
            }
            self.notes.retain(|note| Some(note) != cut.as_ref());
            self.notes.push(place.problem("this keeps the words that it runs with, which Compose would split otherwise; write it as a list"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::read;
    use serde_json::{Value, json};

    /// The containers and the notes of a file that is applied over `current`.
    fn over(current: &Value, services: &str, has_old_agents: bool) -> (Value, String) {
        let beside = [("conf/a", "1"), ("data/db/.gitkeep", "")];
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
    fn a_command_that_runs_keeps_its_words() {
        let web = service("command: a && b");
        assert_eq!(over(&Value::Null, &web, false).0["web"]["command"], json!(["a"]));
        let current = json!({ "web": { "image": "docker.io/library/a:latest", "command": ["a", "&&", "b"] } });
        assert_eq!(over(&current, &web, false).0, current);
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
        assert!(next(&inner, "./data:/data").1.contains("what is in the volume local-data-db"));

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
