//! Update locks. A container's program takes its lock by creating a file in a folder that the agent
//! shares with it.
//!
//! Before a swap or a reboot, the agent takes the same name with a link. The kernel lets only one of the
//! two succeed, so there is no race. The link leads where no file can be, so even `touch` fails on it.

use crate::agent::runtime::InstanceId;
use crate::protocol::names::DeploymentName;
use crate::sys::task::lock;
use humantime::format_duration;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

/// A program may let go of its lock only for a moment.
pub(super) const POLL: Duration = Duration::from_millis(200);
const NOWHERE: &str = "/dev/null/an-update-has-begun";

/// A container that has `update_lock`.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Holder {
    pub id: InstanceId,
    pub max_wait: Duration,
    /// The lock of one that is down counts for nothing.
    pub is_up: bool,
}

/// Whose locks a change needs.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Reach {
    These(Vec<InstanceId>),
    /// Also of those that start later.
    Device,
}

impl Reach {
    fn covers(&self, id: &InstanceId) -> bool {
        !matches!(self, Self::These(ids) if !ids.contains(id))
    }
}

#[derive(Default)]
struct Inner {
    holders: Vec<Holder>,
    /// By the deployment or the command that has made each.
    claims: Vec<(String, Reach)>,
}

pub(super) struct Locks {
    state: PathBuf,
    inner: Mutex<Inner>,
}

impl Locks {
    pub(super) fn new(state: PathBuf) -> Self {
        Self { state, inner: Mutex::default() }
    }

    fn path(&self, id: &InstanceId) -> PathBuf {
        id.lock_folder(&self.state).join("update.lock")
    }

    fn is_ours(&self, id: &InstanceId) -> bool {
        fs::read_link(self.path(id)).is_ok_and(|target| target.as_os_str() == NOWHERE)
    }

    fn is_theirs(&self, id: &InstanceId) -> bool {
        fs::symlink_metadata(self.path(id)).is_ok() && !self.is_ours(id)
    }

    /// Tells whether the program has the lock instead.
    fn bar(&self, id: &InstanceId) -> bool {
        symlink(NOWHERE, self.path(id)).is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
            && !self.is_ours(id)
    }

    /// Leaves a link in each claimed folder and in no other, also after a restart of the agent.
    fn align(&self, inner: &Inner) {
        for Holder { id, .. } in &inner.holders {
            if inner.claims.iter().any(|(_, reach)| reach.covers(id)) {
                self.bar(id);
            } else if self.is_ours(id) {
                let _ = fs::remove_file(self.path(id));
            }
        }
    }

    pub(super) fn register(&self, name: &DeploymentName, holders: Vec<Holder>) {
        let mut inner = lock(&self.inner);
        if !inner.holders.iter().filter(|one| one.id.deployment == *name).eq(&holders) {
            inner.holders.retain(|one| one.id.deployment != *name);
            inner.holders.extend(holders);
            self.align(&inner);
        }
    }

    /// For a container that is about to be made or started. Its last run's lock ends here.
    pub(super) fn prepare(&self, id: &InstanceId) -> io::Result<()> {
        let (mut inner, folder, path) =
            (lock(&self.inner), id.lock_folder(&self.state), self.path(id));
        crate::sys::atomic::private_folder(&self.state)?;
        fs::create_dir_all(&folder)?;
        // The container's root may have made it its own.
        let _ = fs::set_permissions(&folder, Permissions::from_mode(0o1777));
        // A folder that holds another user's files can't be removed, but it can be moved aside.
        let _ = fs::remove_file(&path)
            .or_else(|_| fs::remove_dir_all(&path))
            .or_else(|_| fs::rename(&path, folder.join(crate::sys::random::instance())));
        inner.holders.iter_mut().filter(|one| one.id == *id).for_each(|one| one.is_up = true);
        self.align(&inner);
        Ok(())
    }

    /// The programs in `reach` that have their locks.
    pub(super) fn busy(&self, reach: &Reach) -> Vec<InstanceId> {
        let inner = lock(&self.inner);
        let all = inner.holders.iter().filter(|one| one.is_up && reach.covers(&one.id));
        all.map(|one| one.id.clone()).filter(|id| self.is_theirs(id)).collect()
    }

    /// Takes every lock in `reach` for `who`, or none, and then says whose is in the way. With no reach,
    /// it lets go. A lock counts until the change has `waited` for its `max_wait`.
    pub(super) fn claim(
        &self,
        who: &str,
        reach: Option<&Reach>,
        waited: Duration,
    ) -> Result<(), String> {
        let mut inner = lock(&self.inner);
        if inner.claims.iter().find(|(other, _)| other == who).map(|(_, reach)| reach) == reach {
            return Ok(());
        }
        inner.claims.retain(|(other, _)| other != who);
        let counts = |one: &&Holder| {
            one.is_up && waited < one.max_wait && reach.is_some_and(|it| it.covers(&one.id))
        };
        let due = || inner.holders.iter().filter(counts);
        // A look comes first, so that no program is turned away for a change that must wait anyway.
        let seen = due().find(|one| self.is_theirs(&one.id));
        let outcome = match seen.or_else(|| due().find(|one| self.bar(&one.id))) {
            Some(Holder { id, max_wait, .. }) => Err(format!(
                "waits for the update lock of {}/{}, for {} at most",
                id.deployment,
                id.container,
                format_duration(*max_wait)
            )),
            None => Ok(()),
        };
        inner
            .claims
            .extend(reach.filter(|_| outcome.is_ok()).map(|reach| (who.into(), reach.clone())));
        self.align(&inner);
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    fn holding(dir: &tempfile::TempDir, names: &[&str]) -> (Locks, Vec<PathBuf>) {
        let (locks, deployment) =
            (Locks::new(dir.path().into()), "shop".parse::<DeploymentName>().unwrap());
        let id = |name: &&str| InstanceId {
            deployment: deployment.clone(),
            container: name.parse().unwrap(),
            replica: 0,
            hash: "0".into(),
        };
        let holders = names.iter().map(|name| Holder {
            id: id(name),
            max_wait: Duration::from_hours(1),
            is_up: true,
        });
        locks.register(&deployment, holders.collect());
        names.iter().for_each(|name| locks.prepare(&id(name)).unwrap());
        let paths = names.iter().map(|name| locks.path(&id(name))).collect();
        (locks, paths)
    }

    #[test]
    fn a_program_and_the_agent_never_both_have_the_lock() {
        let dir = tempfile::tempdir().unwrap();
        let (locks, paths) = holding(&dir, &["till"]);
        let (is_busy, is_over) = (AtomicBool::new(false), AtomicBool::new(false));
        let (mut taken, mut refused, mut clashes) = (0, 0, 0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    // As `touch` does, without O_EXCL.
                    if fs::write(&paths[0], "").is_ok() {
                        is_busy.store(true, SeqCst);
                        std::thread::yield_now();
                        is_busy.store(false, SeqCst);
                        fs::remove_file(&paths[0]).unwrap();
                    }
                }
            });
            while taken < 500 || refused < 500 {
                match locks.claim("swap", Some(&Reach::Device), Duration::ZERO) {
                    Ok(()) => {
                        taken += 1;
                        std::thread::yield_now();
                        clashes += u32::from(is_busy.load(SeqCst));
                        locks.claim("swap", None, Duration::ZERO).unwrap();
                    }
                    Err(_) => refused += 1,
                }
                std::thread::yield_now();
            }
            is_over.store(true, SeqCst);
        });
        assert_eq!(clashes, 0);
    }

    #[test]
    fn it_is_all_locks_or_none_until_the_wait_is_over() {
        let dir = tempfile::tempdir().unwrap();
        let (locks, paths) = holding(&dir, &["db", "till"]);
        fs::create_dir(&paths[1]).unwrap();
        let claim =
            |who, minutes| locks.claim(who, Some(&Reach::Device), Duration::from_mins(minutes));
        assert_eq!(
            claim("a", 59).unwrap_err(),
            "waits for the update lock of shop/till, for 1h at most"
        );
        assert!(!paths[0].is_symlink());
        assert_eq!((claim("a", 60), claim("b", 60)), (Ok(()), Ok(())));
        locks.claim("a", None, Duration::ZERO).unwrap();
        assert!(fs::write(&paths[0], "").is_err());
        locks.claim("b", None, Duration::ZERO).unwrap();
        fs::write(&paths[0], "").unwrap();
    }
}
