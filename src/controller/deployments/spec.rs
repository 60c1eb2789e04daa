//! Reads a `FleetDeployment`'s spec. Whoever wrote it may see nothing of this machine, and no other
//! resource's secrets. Pure.

use crate::config::document::Problems;
use crate::control::deployment::owners::{Owner, SUPPLIED};
use crate::control::manifest::{self, Manifest};
use crate::control::ops::owned::secret_prefix;
use crate::protocol::labels;
use crate::protocol::names::{DeploymentName, SecretName};
use crate::protocol::selector::Selector;
use crate::sys::text::{self, quote};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;

const MAX_SECRETS: usize = 64;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Spec {
    target_selector: Option<Value>,
    all_devices: bool,
    manifest: Option<Map<String, Value>>,
    compose: Option<String>,
    secrets: Vec<SecretUse>,
}

/// A mistyped key must not widen it, so unlike Kubernetes' own it refuses unknown ones.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct LabelSelector {
    match_labels: BTreeMap<String, String>,
    match_expressions: Vec<Expression>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Expression {
    key: String,
    operator: String,
    #[serde(default)]
    values: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct SecretUse {
    name: SecretName,
    secret_key_ref: KeyRef,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct KeyRef {
    pub name: String,
    pub key: String,
}

#[derive(Debug)]
pub(super) struct Wish {
    pub manifest: Manifest,
    /// By their names in the fleet.
    pub secrets: BTreeMap<SecretName, KeyRef>,
}

fn requirement(key: &str, operator: &str, values: &[String]) -> Result<String, String> {
    labels::check_key(key)?;
    values.iter().try_for_each(|value| labels::check_value(value))?;
    match (operator, values.is_empty()) {
        ("In", false) => Ok(format!("{key} in ({})", values.join(","))),
        ("NotIn", false) => Ok(format!("{key} notin ({})", values.join(","))),
        ("Exists", true) => Ok(key.into()),
        ("DoesNotExist", true) => Ok(format!("!{key}")),
        ("In" | "NotIn", true) => Err(format!("{operator} needs values")),
        ("Exists" | "DoesNotExist", false) => Err(format!("{operator} takes no values")),
        _ => Err(text::not_one_of(operator, &["In", "NotIn", "Exists", "DoesNotExist"])),
    }
}

impl Spec {
    fn selector(&self) -> Result<Selector, String> {
        let given = self.target_selector.as_ref().map(LabelSelector::deserialize).transpose();
        let LabelSelector { match_labels, match_expressions } =
            given.map_err(|error| error.to_string())?.unwrap_or_default();
        let equal = match_labels
            .iter()
            .map(|(key, value)| requirement(key, "In", std::slice::from_ref(value)));
        let others =
            match_expressions.iter().map(|one| requirement(&one.key, &one.operator, &one.values));
        let all: Vec<String> = equal.chain(others).collect::<Result<_, _>>()?;
        match (all.is_empty(), self.all_devices) {
            (true, true) => Ok(Selector::default()),
            (true, false) => {
                Err("it is absent or empty; `allDevices: true` selects every device".into())
            }
            (false, true) => Err("`allDevices: true` is set too; keep one".into()),
            (false, false) => all.join(",").parse(),
        }
    }

    fn manifest(&mut self, name: DeploymentName) -> Result<Manifest, String> {
        let selector = self.selector().map_err(|cause| format!("spec.targetSelector: {cause}"))?;
        let read = match (self.manifest.take(), &self.compose) {
            (Some(mut keys), None) => {
                if keys.insert("selector".into(), json!(selector)).is_some() {
                    return Err(
                        "spec.manifest: remove `selector`, since spec.targetSelector says that"
                            .into(),
                    );
                } else if keys
                    .insert("name".into(), json!(name))
                    .is_some_and(|own| own != name.as_str())
                {
                    return Err(
                        "spec.manifest: remove `name`, since the resource's name is used".into()
                    );
                }
                manifest::from_json(&keys.into(), "spec.manifest")
            }
            (None, Some(source)) => manifest::from_compose(
                &text::decode(source.as_bytes()),
                "spec.compose",
                name,
                selector,
            ),
            _ => return Err("spec: give one of `manifest` and `compose`".into()),
        };
        read.map_err(|problems: Problems| problems.to_string().replace('\n', "; "))
    }
}

/// An error says all that is wrong with it.
pub(super) fn read(name: DeploymentName, spec: &str, owner: &Owner) -> Result<Wish, String> {
    let mut spec: Spec = serde_json::from_str(spec).map_err(|error| {
        let words = error.to_string();
        format!("spec: {}", words.rsplit_once(" at line ").map_or(&*words, |(cause, _)| cause))
    })?;
    let mut manifest = spec.manifest(name)?;
    if spec.secrets.len() > MAX_SECRETS {
        return Err(format!("spec.secrets: a resource has at most {MAX_SECRETS}"));
    }
    let prefix = secret_prefix(owner);
    let mut own = BTreeMap::new();
    for SecretUse { name, secret_key_ref } in spec.secrets {
        let stored: SecretName = format!("{prefix}{name}").parse().map_err(|_| {
            format!("spec.secrets: {name} has more than {} characters", 63 - prefix.len())
        })?;
        if own.insert(name.clone(), (stored, secret_key_ref)).is_some() {
            return Err(format!("spec.secrets: {name} is there twice"));
        }
    }
    let mut secrets = BTreeMap::new();
    let is_delivered = manifest.through_fleet;
    for one in manifest.deployment.spec.containers.values() {
        if is_delivered && one.image.is_local() {
            return Err(format!(
                "{} would come from the controller's machine; push it to a registry",
                one.image
            ));
        }
    }
    for name in manifest.deployment.spec.secret_names() {
        if let Some((stored, source)) = own.get(name) {
            name.clone_from(stored);
            secrets.insert(stored.clone(), source.clone());
        } else if name.as_str().starts_with(SUPPLIED) {
            return Err(format!(
                "the secret {} may be another resource's; list your own under spec.secrets",
                quote(name.as_str())
            ));
        }
    }
    Ok(Wish { manifest, secrets })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(spec: Value) -> Result<Wish, String> {
        read("web".parse().unwrap(), &spec.to_string(), &"kubernetes/shops/web".parse().unwrap())
    }

    fn plain() -> Value {
        json!({ "containers": { "a": { "image": "a" } } })
    }

    #[test]
    fn a_selector_means_what_it_does_in_kubernetes_and_is_never_wider() {
        let selected = |selector: Value, all: bool| {
            let wish =
                of(json!({ "targetSelector": selector, "allDevices": all, "manifest": plain() }));
            wish.map(|one| one.manifest.deployment.selector.to_string())
        };
        let test = |operator: &str, values: &[&str]| json!({ "key": "k", "operator": operator, "values": values });
        let all = [
            test("In", &["a", "b"]),
            test("NotIn", &[""]),
            test("Exists", &[]),
            test("DoesNotExist", &[]),
        ];
        let both = json!({ "matchLabels": { "site": "paris" }, "matchExpressions": all });
        assert_eq!(selected(both.clone(), false).unwrap(), "site=paris,k in (a,b),k!=,k,!k");
        assert_eq!(selected(json!({}), true).unwrap(), "*");
        assert!(selected(both, true).is_err());
        let pasted = "x-fleet: { selector: site=paris }\nservices: { a: { image: a } }";
        assert!(of(json!({ "allDevices": true, "compose": pasted })).is_err());
        for bad in [
            json!({}),
            json!({ "matchLabels": {}, "matchExpressions": [] }),
            json!({ "matchLabels": { "a": "b" }, "matchExpression": [test("Exists", &[])] }),
            json!({ "matchLabels": { "*": "" } }),
            json!({ "matchLabels": { "site": "paris,oslo" } }),
            json!({ "matchExpressions": [test("NotIn", &[])] }),
            json!({ "matchExpressions": [test("Exists", &["a"])] }),
            json!({ "matchExpressions": [test("in", &["a"])] }),
        ] {
            assert!(selected(bad.clone(), false).is_err(), "{bad}");
        }
    }

    /// Each answer must be the same whether the file is there or not.
    #[test]
    fn no_file_of_this_machine_is_read_or_even_found() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("signing.key").display().to_string();
        let climb = format!("{}{path}", "../".repeat(20));
        let service = |keys: &str| format!("services: {{ a: {{ image: a, {keys} }} }}\n");
        let compose = [
            service(&format!("env_file: {path}")),
            service(&format!("env_file: [{{ path: {path}, required: false }}]")),
            service(&format!("label_file: {path}")),
            service(&format!("volumes: ['{climb}:/k']")),
            service(&format!("volumes: [{{ type: bind, source: './{climb}', target: /k }}]")),
            service(&format!("extends: {{ file: {path}, service: b }}")),
            service("configs: [c]") + &format!("configs: {{ c: {{ file: {path} }} }}"),
            service("secrets: [s]") + &format!("secrets: {{ s: {{ file: {path} }} }}"),
            service("") + &format!("include: [{path}]"),
            service("") + &format!("include: [{{ path: {path}, env_file: {path} }}]"),
            service("configs: [c]") + "configs: { c: { environment: PATH } }",
            service("environment: ['A=${PATH:?}']"),
            format!("services: {{ a: {{ build: {} }} }}", dir.path().display()),
            "x-fleet: { delivery: fleet }\nservices: { a: { image: localhost/a } }".into(),
        ];
        let container = |keys: Value| json!({ "manifest": { "containers": { "a": keys } } });
        let specs = compose.iter().map(|text| json!({ "compose": text })).chain([
            container(json!({ "image": "a", "files": { "/k": path } })),
            container(json!({ "image": "a", "files": { "/k": { "source": path } } })),
            container(json!({ "image": "a", "advanced": { "seeds": { "v/k": path } } })),
        ]);
        for mut spec in specs {
            spec["allDevices"] = true.into();
            let without = of(spec.clone()).expect_err(&spec.to_string());
            std::fs::write(&path, "services: { b: { image: b } }").unwrap();
            assert_eq!(of(spec).unwrap_err(), without);
            std::fs::remove_file(&path).unwrap();
        }
        let inherits =
            of(json!({ "allDevices": true, "compose": service("environment: [PATH, 'A=$PATH']") }));
        assert_eq!(
            json!(inherits.unwrap().manifest.deployment.spec)["containers"]["a"]["env"],
            json!({ "A": "" })
        );
    }

    #[test]
    fn a_secret_gets_a_name_that_no_other_resource_can_use() {
        let with = |used: Value| {
            let secrets = json!([{ "name": "db", "secretKeyRef": { "name": "a", "key": "b" } }]);
            let manifest = json!({ "containers": { "a": { "image": "a", "secrets": used } } });
            of(json!({ "allDevices": true, "manifest": manifest, "secrets": secrets }))
        };
        let wish = with(json!(["db", "shared"])).unwrap();
        let stored = wish.secrets.keys().next().unwrap();
        let used = &json!(wish.manifest.deployment.spec)["containers"]["a"]["secrets"];
        assert_eq!(*used, json!({ "/run/secrets/db": stored, "/run/secrets/shared": "shared" }));
        assert!(with(json!([stored])).unwrap_err().contains("another resource's"));
    }
}
