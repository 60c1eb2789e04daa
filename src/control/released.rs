//! Released paths of items that have since moved, been renamed or changed their signature. Each
//! module here is re-exported where it was. Nothing in this crate uses them, and `make test-compat`
//! holds them.

use super::deployment::change;
use super::deployment::edit::Edit;
use super::deployment::preview::Preview;
use super::deployment::resolve::Pinning;
use super::error::{OpError, StoreError as Error};
use super::manifest::Manifest;
use super::ops::backup::{self, file::Backup};
use super::rollout::propose::RolloutOptions as Manner;
use super::rollout::step::{self, Step};
use super::rollout::subject::RolloutSubject;
use super::state::explain;
use super::state::live::LiveFleet as Census;
use super::state::snapshot::Member;
use super::state::status::{self, DeploymentStatus};
use super::state::view::Device;
use super::store::bucket::Bucket;
use crate::protocol::names::{DeploymentName, DeviceId, SecretName};
use crate::protocol::plan::{Entry, Plan, Slot};
use crate::protocol::record::Setting;
use crate::protocol::rollout::RolloutProgress;
use crate::protocol::selector::Selector;
use crate::protocol::stored::Blob;
use std::collections::BTreeSet;

/// Directly under `control`.
pub(super) mod top {
    pub use crate::control::error::StoreError as Error;
    pub use crate::control::store::connection::Connection as Fleet;
    pub use crate::control::store::stream_reader::Update;
    pub use crate::control::store::target::Target;

    pub mod authority {
        pub use crate::control::identity::authority::{
            Authority, AuthorityError, CA, CA_KEY, CertificateSubject as Subject, Filler, GATEWAY,
            OPERATOR, PUBLIC, Point, at, check_hosts, self_signed,
        };
        pub use crate::control::store::signer::ADMIN;
    }

    pub mod backup {
        pub use crate::control::ops::backup::file::{Backup, Item};
    }

    pub mod bucket {
        pub use crate::control::store::bucket::{Bucket, for_each};
        pub use crate::control::store::value::StoredValue as Revision;
        pub use crate::control::store::value::unix_millis;
    }

    pub mod bundle {
        pub use crate::control::provision::bundle::{
            Bundle, CONFIG, CONTEXT, CREDS, DeviceOptions as Wishes, File, IDENTITY, Origin,
            certificates_of, check_vacant, put,
        };
    }

    pub mod census {
        pub use crate::control::state::live::LiveFleet as Census;
        pub use crate::control::state::snapshot::Member;
    }

    pub mod cloud_init {
        pub use crate::control::provision::cloud_init::user_data;
    }

    pub mod command {
        pub use crate::control::store::command::{PATIENCE, Pieces, lines, send, stream};
    }

    pub mod edit {
        pub use crate::control::deployment::edit::Edit;
    }

    pub mod events {
        pub use crate::control::state::events::{DatedEvent, EventLog};
    }

    pub mod goal {
        pub use crate::control::state::wait::{
            Condition as Goal, DeploymentCondition as DeploymentGoal,
            DeviceCondition as DeviceGoal, WaitError as Missed,
        };
    }

    pub mod history {
        pub use crate::control::rollout::history::{History, Outcome, Revision, read, record};
    }

    pub mod install {
        pub use crate::control::provision::install::{Configured, Host, Ssh};
    }

    pub mod kubernetes {
        pub use crate::control::provision::kubernetes::{
            PEM_KEY, Placement, is_label, pod, tunnel,
        };
    }

    pub mod package {
        pub use crate::control::provision::package::{Format, Package, Packages};
    }

    pub mod registry {
        pub use crate::control::deployment::registry::{PinError, local_login, pin};
    }

    pub mod sweep {
        pub use crate::control::ops::gc::values::{GRACE, sweep};
    }

    pub mod view {
        pub use crate::control::state::view::{Device, FleetView, Liveness};
    }

    pub mod watch {
        pub use crate::control::state::watch::FleetWatch;
    }

    pub mod deploy {
        use super::super::*;
        pub use crate::control::deployment::change::{current, version};
        pub use crate::control::deployment::preview::{Effect, Preview};
        pub use crate::control::manifest::Deployment;

        pub fn holders<'a>(
            census: &'a Census,
            name: &'a DeploymentName,
        ) -> impl Iterator<Item = Member<'a>> {
            census.snapshot().holders(name)
        }

        pub async fn preview(census: &mut Census, new: Deployment) -> Result<Preview, Error> {
            Ok(change::preview(census, new).await?)
        }

        pub async fn commit(
            census: &mut Census,
            cause: &str,
            change: impl Fn(&mut Plan, &Census) -> Result<(), Error>,
        ) -> Result<Option<Error>, Error> {
            Ok(change::commit(census, cause, |plan, census| Ok(change(plan, census)?))
                .await?
                .history_error)
        }

        pub fn foresee(
            census: &Census,
            previews: &[Preview],
            manner: &Manner,
        ) -> Result<Plan, Error> {
            let mut plan = census.plan.clone();
            change::enter(&mut plan, census.snapshot(), previews, manner)?;
            Ok(plan)
        }

        pub async fn apply(
            census: &mut Census,
            previews: &[Preview],
            manner: &Manner,
            cause: &str,
        ) -> Result<Option<Error>, Error> {
            Ok(change::apply(census, previews, manner, cause).await?.history_error)
        }

        pub async fn restart(
            census: &mut Census,
            names: &[DeploymentName],
            manner: &Manner,
        ) -> Result<Option<Error>, Error> {
            Ok(change::restart(census, names, manner).await?.history_error)
        }

        pub fn amendable(
            plan: &Plan,
            census: &Census,
            name: &DeploymentName,
            manner: &Manner,
        ) -> Result<Entry, Error> {
            Ok(change::amendable(plan, census.snapshot(), name, manner)?)
        }

        pub async fn delete(
            census: &mut Census,
            names: &[DeploymentName],
        ) -> Result<Option<Error>, Error> {
            Ok(change::delete(census, names).await?.history_error)
        }
    }

    pub mod outlook {
        use super::super::*;
        pub use crate::control::state::status::Phase;

        #[derive(Debug, Clone, PartialEq, Eq)]
        pub struct Outlook {
            pub phase: Phase,
            pub state: String,
            pub reason: Option<String>,
            pub serving: bool,
        }

        impl Outlook {
            pub fn new(phase: Phase, state: impl Into<String>, reason: Option<String>) -> Self {
                Self { phase, state: state.into(), reason, serving: false }
            }

            pub(crate) fn of(status: DeploymentStatus) -> Self {
                let DeploymentStatus { phase, state, reason, serving, .. } = status;
                Self { phase, state: state.to_string(), reason, serving }
            }
        }

        pub fn survey<'a>(
            census: &'a Census,
            name: &'a DeploymentName,
        ) -> impl Iterator<Item = (Member<'a>, Outlook)> {
            status::statuses(census.snapshot(), name)
                .map(|(member, one)| (member, Outlook::of(one)))
        }

        pub fn outlook(
            member: &Member<'_>,
            name: &DeploymentName,
            slot: Option<&Slot>,
        ) -> Option<Outlook> {
            status::of(member, name, slot).map(Outlook::of)
        }

        pub fn reported(member: &Member<'_>, name: &DeploymentName, generation: u64) -> Outlook {
            Outlook::of(status::reported(member, name, generation))
        }
    }

    pub mod records {
        use super::super::*;
        use crate::control::deployment::settings;
        pub use crate::control::store::records::{LabelChanges, parse_label, parse_variable};

        pub async fn edit(
            bucket: &Bucket,
            device: &DeviceId,
            settings: &[Setting],
        ) -> Result<bool, Error> {
            let mut census = Census::of(bucket.target(), Some(device)).await?;
            Ok(!settings::write(&mut census, std::slice::from_ref(device), settings)
                .await?
                .changed
                .is_empty())
        }

        pub async fn edit_all<'a>(
            bucket: &Bucket,
            devices: &'a [DeviceId],
            settings: &[Setting],
        ) -> Result<Vec<&'a DeviceId>, Error> {
            let mut census = Census::take(bucket.target()).await?;
            let changed =
                BTreeSet::from_iter(settings::write(&mut census, devices, settings).await?.changed);
            Ok(devices.iter().filter(|id| changed.contains(id)).collect())
        }

        pub fn impact<'a>(
            census: &'a Census,
            member: &Member<'_>,
            changes: &LabelChanges,
        ) -> [Vec<&'a DeploymentName>; 2] {
            census.snapshot().relabelling(member, changes)
        }
    }

    pub mod resolve {
        use super::super::*;
        use crate::control::deployment::resolve as new;
        pub use crate::control::deployment::resolve::Pinning;

        pub async fn resolve(
            census: &Census,
            manifests: &mut [Manifest],
            pinning: &Pinning,
        ) -> anyhow::Result<()> {
            new::resolve(census, manifests, pinning).await.map_err(OpError::into_cause)
        }
    }

    pub mod secrets {
        use super::super::*;
        use crate::control::deployment::secrets as new;
        pub use crate::control::deployment::secrets::{Listed, exists, list, users, value};

        pub async fn set_for_device(
            bucket: &Bucket,
            id: &DeviceId,
            name: &SecretName,
            new: Blob,
        ) -> Result<bool, Error> {
            let mut census = Census::of(bucket.target(), Some(id)).await?;
            Ok(new::set_for_device(&mut census, id, name, new).await?)
        }

        pub async fn set(
            census: &mut Census,
            name: &SecretName,
            new: Blob,
            manner: &Manner,
        ) -> Result<Option<Error>, Error> {
            Ok(new::set(census, name, new, manner).await?.history_error)
        }

        pub async fn delete(
            bucket: &Bucket,
            owner: Option<&DeviceId>,
            name: &SecretName,
        ) -> Result<bool, Error> {
            Ok(new::delete(bucket, owner, name).await?)
        }
    }

    pub mod why {
        use super::super::*;

        pub fn explain(
            census: &Census,
            member: &Member<'_>,
            name: &DeploymentName,
        ) -> (String, Option<String>) {
            let why = explain::explain(census.snapshot(), member, name);
            (why.word(), why.reason)
        }
    }
}

pub(super) mod identity {
    pub mod issue {
        pub use crate::control::provision::issue::{device, operator};
    }
}

pub(super) mod register {
    pub use crate::control::identity::register::{LocalRegister as Ledger, Principal as Member};
}

pub(super) mod signer {
    use super::*;
    use crate::control::identity::signer::{self, Audited};
    pub use crate::control::store::value::SignedTrust as Charter;
    use crate::control::store::value::StoredValue;
    use crate::protocol::keys::Key;
    use crate::protocol::signature::PublicKey;
    use crate::protocol::stored::Forged;

    /// A stored value, and who signed it.
    pub struct Signed {
        pub key: Key,
        pub value: StoredValue,
        pub by: Result<PublicKey, Forged>,
    }

    fn audited(values: &[Signed]) -> Vec<Audited> {
        let copy = |one: &Signed| Audited {
            key: one.key.to_string(),
            value: one.value.clone(),
            by: one.by.clone(),
        };
        values.iter().map(copy).collect()
    }

    pub async fn audit(bucket: &Bucket) -> anyhow::Result<Vec<Signed>> {
        let known = |Audited { key, value, by }| Some(Signed { key: Key::parse(&key)?, value, by });
        Ok(signer::audit_all(bucket).await?.into_iter().filter_map(known).collect())
    }

    pub async fn sign_again(bucket: &Bucket, values: &[Signed]) -> anyhow::Result<()> {
        signer::vouch_for(bucket, &audited(values)).await
    }

    pub async fn withdraw(
        bucket: &Bucket,
        root: &nkeys::KeyPair,
        keys: &[PublicKey],
        vouched: &[Signed],
    ) -> anyhow::Result<()> {
        signer::withdraw_keys(bucket, root, keys, &audited(vouched)).await
    }
}

pub(super) mod tokens {
    pub use crate::control::identity::tokens::JoinToken as Terms;
}

pub(super) mod upgrade {
    use super::*;
    use crate::control::state::upgrade as state;
    pub use crate::control::state::upgrade::{SkipReason as Excuse, skip_reason as excuse};
    use crate::control::upgrade::order;
    pub use crate::control::upgrade::pack::PackedRelease as Shipment;
    use crate::protocol::upgrade::{Upgrade, Upgrades};

    pub fn members<'a>(
        census: &'a Census,
        order: &Upgrade,
        reached: &BTreeSet<DeviceId>,
    ) -> Vec<Member<'a>> {
        state::members(census.snapshot(), order, reached)
    }

    pub fn enter(
        upgrades: &mut Upgrades,
        census: &Census,
        order: Upgrade,
        supersede: bool,
    ) -> Result<(), Error> {
        Ok(order::enter(upgrades, census.snapshot(), order, supersede)?)
    }

    pub async fn send(
        census: &mut Census,
        shipment: &Shipment,
        order: &Upgrade,
        supersede: bool,
    ) -> Result<(), Error> {
        Ok(order::send(census, shipment, order, supersede).await?)
    }
}

pub(super) mod rollout {
    use super::top::outlook::{Outlook, Phase};
    use super::*;
    use crate::control::rollout::driver::{Pacer, RolloutDriver};
    pub use crate::control::rollout::propose::RolloutOptions as Manner;
    pub use crate::control::rollout::report::Ending;
    use crate::control::rollout::report::{RolloutReport, WaveStatus};
    pub use crate::control::rollout::step::Step;
    pub use crate::control::rollout::subject::RolloutSubject as Subject;
    use crate::control::rollout::{propose as new, waves};
    use crate::protocol::rollout::{State, Wave};

    pub fn propose(
        plan: &mut Plan,
        census: &Census,
        name: &DeploymentName,
        version: Entry,
        manner: &Manner,
    ) -> Result<(), Error> {
        Ok(new::propose(plan, census.snapshot(), name, version, manner)?)
    }

    pub fn rewrite(
        plan: &mut Plan,
        census: &Census,
        name: &DeploymentName,
        slot: impl FnOnce(u64) -> Result<Slot, Error>,
    ) -> Result<(), Error> {
        Ok(new::rewrite(plan, census.snapshot(), name, |generation| Ok(slot(generation)?))?)
    }

    pub fn begin(
        course: &mut RolloutProgress,
        subject: &str,
        members: &[Member<'_>],
        generation: u64,
        census: &Census,
    ) -> Result<(), Error> {
        Ok(waves::begin(course, subject, members, generation, census.snapshot())?)
    }

    #[derive(Debug, Clone, PartialEq)]
    pub struct WaveReport {
        pub wave: Wave,
        pub has_begun: bool,
        pub devices: Vec<(DeviceId, Outlook)>,
    }

    #[derive(Debug, Clone, PartialEq)]
    pub struct Report {
        pub subject: Subject,
        pub id: u64,
        pub state: State,
        pub max_failures: u32,
        pub waves: Vec<WaveReport>,
        pub unreached: usize,
        pub is_driven: bool,
        pub ending: Option<Ending>,
    }

    impl Report {
        fn of(new: RolloutReport) -> Self {
            let RolloutReport {
                subject,
                id,
                state,
                max_failures,
                unreached,
                is_driven,
                ending,
                ..
            } = new;
            let waves = new.waves.into_iter().map(|WaveStatus { wave, has_begun, devices }| {
                let devices = devices.into_iter().map(|(id, one)| (id, Outlook::of(one))).collect();
                WaveReport { wave, has_begun, devices }
            });
            Self {
                subject,
                id,
                state,
                max_failures,
                waves: waves.collect(),
                unreached,
                is_driven,
                ending,
            }
        }

        pub fn in_phase(&self, phase: Phase) -> impl Iterator<Item = &(DeviceId, Outlook)> {
            self.waves
                .iter()
                .flat_map(|wave| &wave.devices)
                .filter(move |(_, one)| one.phase == phase)
        }
    }

    pub struct Follower {
        driver: RolloutDriver,
        pub report: Report,
    }

    impl Follower {
        fn of(driver: RolloutDriver) -> Self {
            Self { report: Report::of(driver.report.clone()), driver }
        }

        pub async fn new(
            census: &mut Census,
            subject: &Subject,
            drives: bool,
        ) -> Result<Option<Self>, Error> {
            Ok(RolloutDriver::new(census, subject, drives).await?.map(Self::of))
        }

        pub fn glance(census: &Census, subject: &Subject, is_driven: bool) -> Option<Report> {
            RolloutDriver::glance(census.snapshot(), subject, is_driven).map(Report::of)
        }
    }

    pub async fn follow<E: From<Error>>(
        census: &mut Census,
        followers: &mut [Follower],
        mut show: impl FnMut(&[Follower], Option<&Error>) -> Result<bool, E>,
    ) -> Result<(), E> {
        let mut drivers: Vec<_> = followers.iter().map(|one| one.driver.clone()).collect();
        let mut pacer = Pacer::new(census);
        loop {
            let advanced = pacer.advance(census, &mut drivers).await;
            for (follower, driver) in followers.iter_mut().zip(&drivers) {
                *follower = Follower::of(driver.clone());
            }
            advanced.map_err(Error::from)?;
            if !show(followers, pacer.outage())?
                || drivers.iter().all(|one| one.report.ending.is_some())
            {
                return Ok(());
            }
            pacer.listen(census).await;
        }
    }
}

impl Census {
    pub fn member<'a>(&'a self, device: &'a Device) -> Member<'a> {
        self.snapshot().member(device)
    }

    pub fn find(&self, id: &DeviceId) -> Option<Member<'_>> {
        self.snapshot().find(id)
    }

    pub fn members(&self) -> impl Iterator<Item = Member<'_>> {
        self.snapshot().members()
    }

    pub fn selected<'a>(&'a self, selector: &'a Selector) -> impl Iterator<Item = Member<'a>> {
        self.snapshot().selected(selector)
    }

    pub fn generation_on_devices(&self, name: &DeploymentName) -> u64 {
        self.snapshot().generation_on_devices(name)
    }

    pub fn deployments(&self) -> BTreeSet<&DeploymentName> {
        self.snapshot().deployments()
    }
}

impl RolloutSubject {
    pub fn course<'a>(&self, census: &'a Census) -> Option<&'a RolloutProgress> {
        self.progress(census.snapshot())
    }

    pub async fn step(&self, census: &mut Census, id: u64, step: &Step) -> Result<bool, Error> {
        Ok(step::take(census, self, id, step).await?)
    }
}

impl Edit {
    pub fn hazard(&self, census: &Census, name: &DeploymentName) -> Option<String> {
        let count = self.retries(census.snapshot(), name);
        (count > 0).then(|| {
            format!("This version of {name} was rolled back on {count} of the devices, and scaling makes them try it again.")
        })
    }

    pub async fn preview(
        &self,
        census: &mut Census,
        name: &DeploymentName,
        manner: Manner,
        pinning: &Pinning,
    ) -> anyhow::Result<(Preview, Manner)> {
        let prepared = self.prepare(census, name, manner, pinning, &Default::default()).await;
        let (preview, manner, shipment) = prepared.map_err(OpError::into_cause)?;
        // The caller knows of no later step that would store a new image.
        let shipping = super::deployment::delivery::ship(
            census,
            std::slice::from_ref(&preview),
            shipment,
            (pinning, false),
            |_| Ok(()),
        );
        shipping.await.map_err(OpError::into_cause)?;
        Ok((preview, manner))
    }
}

impl Backup {
    pub async fn take(bucket: &Bucket) -> Result<Self, Error> {
        Ok(backup::read_whole(bucket).await?)
    }

    pub async fn conflicts(&self, bucket: &Bucket) -> Result<Vec<String>, Error> {
        Ok(self.differences(bucket).await?)
    }
}
