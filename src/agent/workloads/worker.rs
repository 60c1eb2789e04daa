//! The shell around one [`Workload`]: it does the I/O that the workload asks for. Each deployment
//! has its own, so none waits for another.

use super::locks::Reach;
use super::logs::KeptLogs;
use super::planner::Action;
use super::ports::{Claim, Claims};
use super::progress::Progress;
use super::surroundings::Sight;
use super::tasks::{News, RETRY, work};
use super::workload::{Job, Saved, Step, Workload};
use super::{Deletion, Order, Orders, Shared, document};
use crate::agent::LiveConfig;
use crate::agent::host_change::Report;
use crate::agent::link::Connection;
use crate::agent::parcel::Imports;
use crate::agent::runtime::{Fault, InstanceId, Runtime};
use crate::protocol::condition::HostCode;
use crate::protocol::event::Level;
use crate::protocol::names::DeploymentName;
use crate::protocol::record::Cordon;
use crate::protocol::workload::{WorkloadState, WorkloadStatus};
use crate::sys::task::{self, Task};
use futures_util::future::join_all;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Notify, OwnedSemaphorePermit, mpsc, watch};
use tokio::time::Instant;

/// How long one step may hold up other deployments. A stop mostly waits for the container, not for podman.
const STOP_TURN: Duration = Duration::from_secs(3);
const TURN: Duration = Duration::from_secs(30);

fn turn_limit(action: &Action) -> Duration {
    if matches!(action, Action::Stop(_)) { STOP_TURN } else { TURN }
}

/// Attempts at one thing that keeps failing.
#[derive(Default)]
struct Retry {
    failures: u32,
    due: Option<Instant>,
}

impl Retry {
    fn note(&mut self, worked: bool) {
        self.due = (!worked).then(|| Instant::now() + RETRY.delay(self.failures));
        self.failures = if worked { 0 } else { self.failures.saturating_add(1) };
    }

    fn is_due(&self) -> bool {
        self.due.is_none_or(|due| due <= Instant::now())
    }
}

pub(super) struct Worker<R> {
    name: DeploymentName,
    shared: Arc<Shared<R>>,
    workload: Workload,
    config: LiveConfig,
    orders: watch::Receiver<Orders>,
    order: Option<Order>,
    cordon: Option<(u64, Cordon)>,
    deletions: watch::Receiver<Vec<Deletion>>,
    deleting: Vec<Deletion>,
    jobs: Vec<(Job, Task)>,
    news: (mpsc::Sender<News>, mpsc::Receiver<News>),
    reported: Option<WorkloadStatus>,
    sight: watch::Receiver<Option<Arc<Sight>>>,
    imports: Imports,
    host_report: watch::Receiver<Arc<Report>>,
    connection: Connection,
    /// Since when a change has waited for an update lock.
    locking_since: Option<Instant>,
    kept_logs: KeptLogs,
    claims: watch::Receiver<Arc<Claims>>,
    /// Held from a swap until there is nothing more to do at once.
    turn: Option<OwnedSemaphorePermit>,
    listing: Retry,
    saving: Retry,
}

impl<R: Runtime> Worker<R> {
    pub(super) fn new(name: DeploymentName, progress: Progress, shared: Arc<Shared<R>>) -> Self {
        let (config, orders) = (shared.config.clone(), shared.orders.clone());
        let workload = Workload::new(
            name.clone(),
            progress,
            config.borrow().allow.clone(),
            shared.boot.clone(),
        );
        let mut worker = Self {
            name,
            deletions: shared.deletions.subscribe(),
            deleting: Vec::new(),
            sight: shared.surroundings.sight.subscribe(),
            imports: shared.courier.imports.clone(),
            host_report: shared.host.report.subscribe(),
            connection: shared.host.connection.clone(),
            locking_since: None,
            kept_logs: KeptLogs::default(),
            claims: shared.claims.subscribe(),
            turn: None,
            shared,
            workload,
            config,
            orders,
            order: None,
            cordon: None,
            jobs: Vec::new(),
            news: mpsc::channel(8),
            reported: None,
            listing: Retry::default(),
            saving: Retry::default(),
        };
        worker.workload.see_report(&worker.host_report.borrow(), false);
        worker.report();
        worker
    }

    /// Works until nothing is left of the deployment. `stir` says that its containers may have changed.
    pub(super) async fn run(mut self, stir: Arc<Notify>) {
        loop {
            self.take_instructions();
            for (id, tell) in self.deleting.extract_if(.., |(id, _)| !self.workload.is_deleting(id))
            {
                let _ = tell.send(if self.workload.has(&id) {
                    Err("it could not be removed; see `fleetctl describe pod`")
                } else {
                    Ok(())
                });
            }
            let step = self.workload.step(Instant::now());
            self.report();
            self.keep_jobs();
            let must_save = self.workload.saved != Saved::Yes && self.saving.is_due();
            match step {
                Step::End => break,
                Step::Wait(_) if must_save => self.perform(Vec::new(), true).await,
                Step::Wait(timer) => {
                    self.turn = None;
                    self.wait(timer, &stir).await
                }
                Step::Look => self.shared.look().await,
                Step::Act(actions) => self.perform(actions, must_save).await,
                Step::List => self.list().await,
                Step::Examine(id) => {
                    let remains = self.shared.runtime.remains(&id).await.unwrap_or_default();
                    if let Some(how) = self.workload.examined(&id, &remains, Instant::now()) {
                        self.shared.keep_last_words(&id, how, remains.last_output).await;
                    }
                }
                // Pruning must follow the save, or a restart could want an image that is gone.
                Step::Tidy(keep) => {
                    self.turn = None;
                    self.perform(Vec::new(), must_save).await;
                    if self.workload.progress.is_host_only {
                        continue;
                    } else if let Err(fault) = self.shared.runtime.tidy(&self.name, &keep).await {
                        tracing::debug!("{}: can't tidy up: {fault}", self.name);
                    }
                    if self.workload.saved == Saved::Yes {
                        self.shared.prune().await;
                    }
                }
            }
        }
        self.shared.documents.remove(&document(&self.name)).await;
        self.shared.forget_last_words(&self.name);
        let _ = self.shared.locks.claim(self.name.as_str(), None, Duration::ZERO);
        self.shared.status.set_workload(&self.name, None);
        self.shared.status.set_late_crash(&self.name, None);
        // What held up a container is otherwise forgotten only at the next listing.
        for code in HostCode::ALL {
            self.shared.status.set_host(*code, self.name.as_str(), None);
        }
        self.shared.images.keep(&self.name, None);
        self.shared.surroundings.need(&self.name, None);
    }

    fn take_instructions(&mut self) {
        let config = self.config.borrow_and_update();
        self.workload.set_allow(&config.allow);
        self.workload.set_metered(config.metered);
        let orders = self.orders.borrow_and_update();
        self.cordon = orders.cordon;
        if let Some((generation, cordon)) = self.cordon {
            self.workload.set_cordon(generation, cordon);
        }
        if let Some(order) =
            orders.each.get(&self.name).filter(|order| Some(*order) != self.order.as_ref())
        {
            self.workload.order(order);
            self.order = Some(order.clone());
        }
        let is_online = self.connection.borrow_and_update().is_some();
        self.workload.see_report(&self.host_report.borrow_and_update(), is_online);
        self.workload.set_has_window(!config.update_window.is_empty());
        self.sight.borrow_and_update().iter().for_each(|sight| self.workload.see_host(sight));
        self.workload.set_claims(self.claims.borrow_and_update().clone());
        self.workload.has_turn = self.turn.is_some();
        drop((config, orders));
        self.take_locks();
    }

    fn take_locks(&mut self) {
        let reach = self.workload.wanted_locks();
        let since = self.locking_since.unwrap_or_else(Instant::now);
        self.shared.locks.register(&self.name, self.workload.holders());
        let outcome = self.shared.locks.claim(self.name.as_str(), reach.as_ref(), since.elapsed());
        for reach in reach.iter().filter(|_| self.locking_since.is_some() && outcome.is_ok()) {
            for InstanceId { deployment, container, .. } in self.shared.locks.busy(reach) {
                let words =
                    format!("goes ahead, though {deployment}/{container} still has its lock");
                self.event(Level::Warning, "update-lock-expired", &words);
            }
        }
        self.locking_since = outcome.is_err().then_some(since);
        self.workload.set_locks(reach.map(|reach| (reach, outcome)));
        self.workload
            .reboot_answer()
            .into_iter()
            .for_each(|leave| self.shared.host.answer_reboot(leave));
    }

    fn take_deletions(&mut self) {
        let mut own = Vec::new();
        self.shared.deletions.send_if_modified(|all| {
            own.extend(all.extract_if(.., |(id, waiting)| {
                id.deployment == self.name && !waiting.is_closed()
            }));
            false
        });
        for (id, tell) in own {
            match self.workload.recreate(&id) {
                Ok(()) => self.deleting.push((id, tell)),
                refusal => drop(tell.send(refusal)),
            }
        }
    }

    async fn list(&mut self) {
        let asked_at = Instant::now();
        let has_runtime = self.config.borrow().runtime_enabled;
        let listing = if has_runtime {
            self.shared.runtime.observe(&self.name).await
        } else {
            Ok(Vec::new())
        };
        self.listing.note(listing.is_ok() || self.workload.progress.is_host_only);
        if listing.is_err() {
            self.shared.doubt.notify_one();
        }
        self.workload.observe(listing, asked_at);
    }

    /// Tells whether there was anything to do.
    async fn act(shared: &Shared<R>, workload: &Workload, action: &Action) -> Result<bool, Fault> {
        let runtime = &shared.runtime;
        let work = async {
            if let Action::Create(one) | Action::Start(one) = action
                && one.shape.container.update_lock.is_some()
            {
                let prepared = shared.locks.prepare(&one.id);
                prepared.map_err(|error| {
                    Fault::Passing(format!("can't make the folder for its lock: {error}"))
                })?;
            }
            match action {
                Action::Create(instance) | Action::Start(instance)
                    if shared.images.is_withheld(&instance.image()) =>
                {
                    return Err(Fault::NoImage);
                }
                Action::Create(instance) => {
                    runtime
                        .create_with(instance, &workload.setup(instance), workload.host())
                        .await?
                }
                Action::Start(instance) => runtime.start(instance).await?,
                Action::Stop(found) => runtime.stop(found).await?,
                Action::Remove(found) => runtime.remove(found).await?,
                Action::Mend(instance, mend) => return runtime.mend(instance, mend).await,
            }
            Ok(true)
        };
        let queue =
            if matches!(action, Action::Create(_)) { &shared.creations } else { &shared.actions };
        let outcome =
            task::holding(&mut queue.acquire().await.ok(), turn_limit(action), work).await;
        if outcome.as_ref().is_err_and(Fault::is_lack_of_room) {
            shared.make_room(&action.id().deployment).await;
        }
        outcome
    }

    /// The save runs beside the actions, since none that the workload asks for depends on it.
    async fn perform(&mut self, actions: Vec<Action>, save: bool) {
        let acting =
            join_all(actions.iter().map(|action| Self::act(&self.shared, &self.workload, action)));
        let acting =
            task::holding(&mut self.turn, actions.first().map_or(TURN, turn_limit), acting);
        let name = document(&self.name);
        let saving =
            async { save && self.shared.documents.save(&name, &self.workload.progress).await };
        let (outcomes, saved) = tokio::join!(acting, saving);
        if save {
            self.saving.note(saved);
            self.workload.saved = if saved { Saved::Yes } else { Saved::Failed };
        }
        for (action, outcome) in actions.iter().zip(outcomes) {
            self.workload.acted(action, outcome, Instant::now());
        }
        if !actions.is_empty() && self.workload.is_cut_off() {
            self.listing.note(false);
            self.shared.doubt.notify_one();
        }
    }

    /// Returns when there may be something to do.
    async fn wait(&mut self, timer: Option<Instant>, stir: &Notify) {
        let is_news = |orders: &Orders| {
            orders.cordon != self.cordon
                || orders.each.get(&self.name).is_some_and(|new| Some(new) != self.order.as_ref())
        };
        let relist = tokio::select! {
            () = stir.notified() => true,
            () = task::until(timer.or(self.listing.due)) => true,
            () = task::until(self.saving.due) => false,
            true = async { self.orders.wait_for(is_news).await.is_ok() } => false,
            Ok(()) = self.config.changed() => false,
            Ok(()) = self.sight.changed() => false,
            Ok(()) = self.host_report.changed(), if self.workload.has_host() => false,
            Ok(()) = self.connection.changed(), if self.workload.has_host() => false,
            Ok(()) = self.imports.changed() => {
                self.workload.hurry_fetches();
                false
            }
            Ok(()) = self.claims.changed(), if self.workload.awaits_port() => false,
            Ok(()) = self.deletions.changed() => {
                self.take_deletions();
                false
            }
            Some(news) = self.news.1.recv() => {
                match news {
                    News::Checked(id, run, checkup) => self.workload.checked(&id, run, checkup, Instant::now()),
                    News::Located(id, run, port, address) => self.workload.located(&id, run, port, address),
                    News::Scale(copies, to, percent) => {
                        // If a copy that would go has its lock, the autoscaler decides again later.
                        let leaving = Reach::These(copies.iter().skip(to as usize).map(|one| one.id.clone()).collect());
                        if self.shared.locks.claim(self.name.as_str(), Some(&leaving), Duration::ZERO).is_ok() {
                            self.workload.scale(&copies, to, percent);
                        }
                    }
                    News::AwaitsRegistry(image, is_waiting) => self.workload.awaits_registry(&image, is_waiting),
                    News::Listeners(ports, taken) => self.workload.saw_listeners(ports, taken),
                    News::Turn(turn) => {
                        self.jobs.retain(|(job, _)| *job != Job::AwaitTurn);
                        self.turn = Some(turn);
                    }
                    News::Healed(image, outcome) => {
                        self.jobs.retain(|(job, _)| !matches!(job, Job::Heal { .. }));
                        self.workload.healed(&image, outcome, Instant::now());
                        self.listing.note(!self.workload.is_cut_off());
                    }
                    News::Locks => {}
                    News::Schedule(id, next, is_due) => self.workload.saw_schedule(&id, next, is_due, Instant::now()),
                    News::HostAsked(outcome) => {
                        self.jobs.retain(|(job, _)| !matches!(job, Job::ChangeHost(..)));
                        outcome.unwrap_or_else(|setback| self.workload.host_setback(setback, Instant::now()));
                    }
                    News::Window(closed) => self.workload.saw_window(closed),
                    News::Fetched(image, outcome) => {
                        self.jobs.retain(|(job, _)| job.image().as_ref() != Some(&image));
                        self.workload.fetched(&image, outcome, Instant::now());
                    }
                }
                false
            }
        };
        if relist {
            self.list().await;
        }
    }

    fn keep_jobs(&mut self) {
        let wanted = self.workload.jobs();
        self.jobs.retain(|(job, _)| wanted.iter().any(|other| other.is_served_by(job)));
        for job in wanted {
            if !self.jobs.iter().any(|(other, _)| job.is_served_by(other)) {
                let work = work(job.clone(), self.shared.clone(), self.news.0.clone());
                self.jobs.push((job, Task::spawn(work)));
            }
        }
    }

    fn report(&mut self) {
        self.shared.images.keep(&self.name, Some(self.workload.progress.images()));
        let needs = (!self.workload.progress.is_host_only).then(|| self.workload.needs());
        self.shared.surroundings.need(&self.name, needs);
        self.shared.status.set_timetables(&self.name, self.workload.timetables());
        self.kept_logs.keep_to(&self.shared, &self.workload);
        let claim = Some(self.workload.claim())
            .filter(|claim: &Claim| !claim.held.is_empty() || !claim.wanted.is_empty());
        if self.shared.claims.borrow().get(&self.name) != claim.as_ref() {
            self.shared.claims.send_modify(|all| {
                match claim {
                    Some(claim) => Arc::make_mut(all).insert(self.name.clone(), claim),
                    None => Arc::make_mut(all).remove(&self.name),
                };
            });
        }
        let conditions = self.workload.conditions();
        // Those that send the logs raise that one.
        for code in HostCode::ALL.iter().filter(|code| **code != HostCode::LogsNotKept) {
            let first = conditions.iter().find(|(other, _)| other == code);
            let problem = first.map(|(_, words)| format!("{}: {words}", self.name));
            self.shared.status.set_host(*code, self.name.as_str(), problem);
        }
        for (level, reason, message) in self.workload.take_events() {
            self.event(level, reason, &message);
        }
        self.shared.status.set_services(&self.name, self.workload.services());
        self.shared.status.set_late_crash(&self.name, self.workload.progress.late_crash.as_ref());
        let status = self.workload.status();
        if status == self.reported {
            return;
        }
        let stage = |status: &WorkloadStatus| (status.state, status.generation);
        if let Some(new) =
            status.as_ref().filter(|new| self.reported.as_ref().map(stage) != Some(stage(new)))
        {
            let reason = new.reason.as_deref().unwrap_or_default();
            match new.state {
                WorkloadState::Refused => self.event(Level::Warning, "workload-refused", reason),
                WorkloadState::Deferred => self.event(Level::Info, "workload-deferred", reason),
                WorkloadState::Retrying => self.event(Level::Warning, "workload-retrying", reason),
                _ => {}
            }
        }
        self.shared.status.set_workload(&self.name, status.clone());
        self.reported = status;
    }

    fn event(&self, level: Level, reason: &str, message: &str) {
        let progress = &self.workload.progress;
        let active = progress.release(progress.active.as_ref()).map(|release| &release.hash);
        self.shared.status.audit().note_workload(&self.name, active, reason, message);
        self.shared.status.workload_event(&self.name, level, reason, message);
    }
}
