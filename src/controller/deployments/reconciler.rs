//! Brings the fleet into line with one resource, and says in its status how that stands.

use super::attempts::{Attempts, Notes, RETRY, applying};
use super::publisher::Publisher;
use super::spec::{self, Wish};
use super::status::{Applied, Counts, Finding, Stage};
use super::{Deployments, KIND, finalizer, secrets};
use crate::control::deployment::owners::{Input, Owner, Standing};
use crate::control::ops::OpError;
use crate::control::ops::deploy::ChangeOptions;
use crate::control::ops::owned::{self, Request, Resource, Secrets};
use crate::control::state::health::{HALTED, UNDONE};
use crate::controller::api::{Object, camel};
use crate::controller::fleet::Reading;
use crate::protocol::names::{DeploymentName, SecretName};
use anyhow::{Error, Result, ensure};
use kube::ResourceExt;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

const AFTER_API_ERROR: Duration = Duration::from_secs(1);
/// Watching Secrets would take the right to list them all.
const SECRETS_EVERY: Duration = Duration::from_secs(10);
const MAX_NOTES: usize = 20;

/// What is kept of a generation's spec.
struct Parsed {
    name: DeploymentName,
    digest: String,
    secrets: BTreeMap<SecretName, spec::KeyRef>,
}

pub(super) struct Reconciler<'a> {
    all: &'a Deployments<'a>,
    resource: watch::Receiver<Arc<Object>>,
    /// As it was when this step began.
    object: Arc<Object>,
    publisher: Publisher<'a>,
    /// With its generation.
    parsed: Option<(i64, Result<Arc<Parsed>, String>)>,
    values: Option<(Instant, Result<Secrets, Finding>)>,
    attempts: Attempts,
    /// A reading from before this lacks our own change.
    changed_at: Instant,
}

impl Drop for Reconciler<'_> {
    fn drop(&mut self) {
        self.report(None);
    }
}

impl<'a> Reconciler<'a> {
    /// Until the resource is gone.
    pub(super) async fn run(all: &'a Deployments<'a>, mut resource: watch::Receiver<Arc<Object>>) {
        let object = resource.borrow().clone();
        let mut this = Self {
            all,
            resource: resource.clone(),
            publisher: Publisher::new(all.cluster, &object),
            object,
            parsed: None,
            values: None,
            attempts: Attempts::default(),
            changed_at: Instant::now(),
        };
        let mut fleet = all.fleet.clone();
        let mut has_failed = false;
        while resource.has_changed().is_ok() {
            this.object = resource.borrow_and_update().clone();
            fleet.mark_unchanged();
            let fault = this.step().await.err();
            // A single failure is usually a write that met another.
            let is_lasting = std::mem::replace(&mut has_failed, fault.is_some());
            this.report(fault.filter(|_| is_lasting));
            if has_failed {
                sleep(AFTER_API_ERROR).await;
            } else {
                tokio::select! {
                    _ = resource.changed() => {}
                    Ok(()) = fleet.changed() => {}
                }
            }
        }
    }

    fn report(&self, fault: Option<Error>) {
        let fault = fault.map(|error| format!("{}: {error}", self.object.title()));
        self.all.cluster.vitals.report_of("resources", self.object.title(), fault);
    }

    fn owner(&self) -> Result<Owner, String> {
        format!("{}/{}", self.all.settings.owner, self.object.title()).parse()
    }

    fn options(&self) -> ChangeOptions {
        let mut options = ChangeOptions::default();
        options.rollout.supersede = true;
        options.pinning.insecure.clone_from(&self.all.settings.insecure_registries);
        options
    }

    fn wish(&self) -> Result<Wish, String> {
        let name =
            self.object.name_any().parse().map_err(|cause| format!("metadata.name: {cause}"))?;
        spec::read(name, self.object.spec.as_ref().map_or("{}", |raw| raw.get()), &self.owner()?)
    }

    fn parse(&mut self) -> Result<Arc<Parsed>, String> {
        if let Some((_, parsed)) =
            self.parsed.as_ref().filter(|(of, _)| *of == self.object.generation())
        {
            return parsed.clone();
        }
        let parsed = self.wish().map(|Wish { manifest, secrets }| {
            let digest = owned::manifest_digest(&manifest, &self.options());
            Arc::new(Parsed { name: manifest.deployment.name, digest, secrets })
        });
        self.parsed = Some((self.object.generation(), parsed.clone()));
        self.values = None;
        parsed
    }

    /// While Kubernetes can't be asked, the last answer stands.
    async fn secrets(&mut self, parsed: &Parsed) -> Result<Secrets, Finding> {
        if let Some((_, values)) = self.values.as_ref().filter(|(due, _)| Instant::now() < *due) {
            return values.clone();
        }
        let last = self.values.take();
        let values =
            match secrets::read(self.all.cluster, self.object.home(), &parsed.secrets).await {
                Ok(values) => values
                    .map_err(|cause| Finding::new(Stage::Stalled, "secret-unavailable", cause)),
                Err(error) => last
                    .map_or(Err(Finding::new(Stage::Reconciling, "retrying", error)), |one| one.1),
            };
        let rest = if values.is_ok() { SECRETS_EVERY } else { RETRY.first };
        self.values.insert((Instant::now() + rest, values)).1.clone()
    }

    async fn step(&mut self) -> Result<()> {
        let finding = match self.object.metadata.deletion_timestamp {
            Some(_) => self.finish().await?,
            None => self.reconcile().await?,
        };
        match finding {
            Some(finding) => self.publisher.publish(&self.object, finding).await,
            None => Ok(()),
        }
    }

    /// Gives none while there is nothing new to say.
    async fn reconcile(&mut self) -> Result<Option<Finding>> {
        let latest = self.all.fleet.borrow().clone();
        let reading = latest.as_ref().ok().and_then(Option::as_ref);
        let reading = reading.filter(|one| one.began >= self.changed_at);
        if let Some((reading, name)) = reading.zip(self.object.name_any().parse().ok()) {
            let is_own = reading
                .owners
                .claims
                .get(&name)
                .is_some_and(|one| Ok(&one.owner) == self.owner().as_ref());
            let progress = reading.progress.get(&name).filter(|_| is_own);
            self.publisher.status.devices = progress.map(Counts::of).unwrap_or_default();
        }
        let found = |stage, code: &str, words: &str| Ok(Some(Finding::new(stage, code, words)));
        let parsed = match self.parse() {
            Ok(parsed) => parsed,
            Err(cause) => return found(Stage::Stalled, "invalid", &cause),
        };
        let values = match self.secrets(&parsed).await {
            Ok(values) => values,
            Err(finding) => return Ok(Some(finding)),
        };
        let reading = match (reading, &latest) {
            (Some(reading), _) => reading,
            // A halt must not be forgotten, in case the server has forgotten it.
            (None, Err(cause)) if self.held().is_none() => {
                return found(Stage::Reconciling, "fleet-unreachable", cause);
            }
            (None, _) => return Ok(None),
        };
        let secrets = owned::secrets_digest(&values, &reading.salt);
        let input = Input { manifest: parsed.digest.clone(), secrets };
        self.judge(reading, &parsed.name, input, values).await
    }

    /// What the status says, if that is that this generation was halted or undone.
    fn held(&self) -> Option<Finding> {
        let ready = self
            .publisher
            .status
            .ready()
            .filter(|one| one.observed_generation == self.object.generation())?;
        let code = [HALTED, UNDONE].into_iter().find(|code| camel(code) == ready.reason)?;
        Some(Finding::new(
            Stage::Stalled,
            code,
            "this generation was taken back; change the resource to go on",
        ))
    }

    async fn judge(
        &mut self,
        reading: &Reading,
        name: &DeploymentName,
        input: Input,
        values: Secrets,
    ) -> Result<Option<Finding>> {
        let owner = self.owner().map_err(Error::msg)?;
        let history = reading.histories.get(name).cloned().unwrap_or_default();
        let standing = reading.owners.standing(&reading.plan, name, &history, &owner, &input);
        if let Standing::Taken(by) = &standing {
            let words = format!(
                "{}; `fleetctl set owner {name} {owner}` hands it over",
                owned::taken(name, by.as_ref())
            );
            self.publisher.status.applied = None;
            return Ok(Some(Finding::new(Stage::Stalled, "conflict", words)));
        } else if !finalizer::is_set(&self.object) {
            if !finalizer::is_doomed(self.all.cluster, &self.object).await? {
                finalizer::set(self.all.cluster, &self.object, true).await?;
            }
            return Ok(None);
        }
        if let Some(claim) = reading.owners.claims.get(name).filter(|_| standing != Standing::Due) {
            let images = reading.images.get(&claim.spec).cloned().unwrap_or_default();
            let spec = claim.spec.short().into();
            self.publisher.status.applied =
                Some(Applied { generation: self.object.generation(), spec, images });
        }
        if matches!(standing, Standing::Halted(_) | Standing::Undone) {
            self.publisher.status.devices.hold_back();
        }
        Ok(match (standing, reading.plan.entry(name).zip(reading.progress.get(name))) {
            (Standing::Current, Some((entry, progress))) if !progress.is_behind => {
                self.attempts = Attempts::default();
                Some(Finding::of_current(entry, progress))
            }
            (Standing::Halted(reason), _) => {
                let words = format!("the rollout was halted, and is not tried again: {reason}");
                Some(Finding::new(Stage::Stalled, HALTED, words.trim_end_matches([':', ' '])))
            }
            (Standing::Undone, _) => {
                let words = "an operator has undone this version, so its Secrets are not followed; change the resource to go on";
                Some(Finding::new(Stage::Stalled, UNDONE, words))
            }
            _ if !reading.plan.deployments.contains_key(name) && self.held().is_some() => {
                self.held()
            }
            _ => self.apply(owner, input, values).await?,
        })
    }

    fn note_try(&mut self, input: Input, error: Option<&OpError>) -> Finding {
        self.all.cluster.vitals.count_change(error.is_none());
        self.changed_at = Instant::now();
        self.attempts.note(input, error)
    }

    /// What was heard of the resource may be old after waiting for a turn, or after a lost watch.
    async fn is_current(&self) -> Result<bool> {
        let api = self.all.cluster.objects(KIND, Some(self.object.home()));
        let live = self.all.cluster.read(api.get_opt(&self.object.name_any())).await?;
        let mark = |one: &Object| (one.uid(), one.generation(), finalizer::is_set(one));
        Ok(live.is_some_and(|live| mark(&live) == mark(&self.object)))
    }

    async fn apply(
        &mut self,
        owner: Owner,
        input: Input,
        secrets: Secrets,
    ) -> Result<Option<Finding>> {
        if let Some(finding) = self.attempts.pausing(&input) {
            return Ok(Some(finding));
        }
        let is_retry = self.attempts.has_tried(&input);
        if !is_retry {
            self.publisher.publish(&self.object, applying()).await?;
        }
        let all = self.all;
        // A resource that changes must not wait in line as what it was.
        let _turn = tokio::select! {
            turn = all.turn(is_retry) => turn,
            () = superseded(self.resource.clone(), self.object.generation()) => return Ok(None),
        };
        if !self.is_current().await? {
            return Ok(None);
        }
        let last = self.publisher.status.applied.as_ref();
        let pins = last
            .filter(|one| one.generation == self.object.generation())
            .map(|one| one.images.clone());
        let resource =
            Resource { secrets, pins: pins.unwrap_or_default(), was_applied: last.is_some() };
        let manifests = vec![self.wish().map_err(Error::msg)?.manifest];
        let request = Request {
            owner,
            manifests,
            prune: false,
            unread: Vec::new(),
            resource: Some(resource),
        };
        let mut notes = Notes(Vec::new());
        let done =
            owned::apply(&self.all.settings.target, request, &self.options(), &mut notes).await;
        let finding = self.note_try(input, done.as_ref().err());
        let Ok(synced) = done else { return Ok(Some(finding)) };
        let spec =
            synced.applied.deployments.first().map(|one| one.preview.hash.short().to_owned());
        synced.applied.pending.tidy(&mut notes).await?;
        if let Some(spec) = spec {
            notes.0.truncate(MAX_NOTES);
            self.publisher.status.notes = notes.0;
            self.publisher
                .event(
                    &self.object,
                    "Normal",
                    "Applied",
                    &format!("generation {} is spec {spec}", self.object.generation()),
                )
                .await;
        }
        Ok(Some(finding))
    }

    /// For a resource that is being deleted.
    async fn finish(&mut self) -> Result<Option<Finding>> {
        let Deployments { settings, cluster, .. } = self.all;
        if !finalizer::is_set(&self.object) {
            return Ok(None);
        } else if finalizer::is_doomed(cluster, &self.object).await? {
            tracing::info!(
                "{}: its namespace or definition is being deleted, so its workload stays",
                self.object.title()
            );
        } else if let Some(finding) = self.attempts.pausing(&Input::default()) {
            return Ok(Some(finding));
        } else if let (Ok(name), Ok(owner)) = (self.object.name_any().parse(), self.owner()) {
            let _turn = self.all.turn(false).await;
            ensure!(self.is_current().await?, "it has changed meanwhile");
            let was_applied = self.publisher.status.applied.is_some();
            match owned::remove(
                &settings.target,
                &name,
                &owner,
                was_applied,
                &mut Notes(Vec::new()),
            )
            .await
            {
                Ok(true) => {
                    cluster.vitals.count_change(true);
                    tracing::info!("{}: deleted from the fleet", self.object.title());
                }
                Ok(false) => {}
                Err(error) => return Ok(Some(self.note_try(Input::default(), Some(&error)))),
            }
        }
        finalizer::set(cluster, &self.object, false).await.map(|()| None)
    }
}

/// Completes once the resource is gone, or has another generation. Its deletion gives it one too.
async fn superseded(mut resource: watch::Receiver<Arc<Object>>, generation: i64) {
    drop(resource.wait_for(|one| one.generation() != generation).await);
}
