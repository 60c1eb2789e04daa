//! From what should exist and what does, to what to do next. Pure, and without a memory.

use super::drift::Remedy;
use crate::agent::runtime::facts::Mend;
use crate::agent::runtime::{ContainerState, Instance, InstanceId, ObservedContainer};
use crate::protocol::names::ContainerName;
use crate::protocol::spec::Dependency;

#[derive(Debug, Clone, Copy)]
pub(super) struct Goal<'a> {
    /// What should run, and nothing else. With `None`, nothing is known, and nothing is removed.
    pub run: Option<&'a [Instance]>,
    /// What should be created, ready to take over.
    pub stage: &'a [Instance],
}

/// What the past says of one instance.
#[derive(Debug, Clone, Default)]
pub(super) struct Standing {
    /// The exit code of a job that is over.
    pub finished: Option<i32>,
    /// To be left alone for now: it is backing off, or waits for its image.
    pub resting: bool,
    pub healthy: bool,
    pub must_restart: bool,
    pub must_recreate: bool,
    /// For the first way in which it and the host disagree.
    pub remedy: Option<Remedy>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Action {
    Create(Instance),
    Start(Instance),
    Stop(ObservedContainer),
    Remove(ObservedContainer),
    Mend(Instance, Mend),
}

impl Action {
    pub(super) fn id(&self) -> &InstanceId {
        match self {
            Self::Create(Instance { id, .. })
            | Self::Start(Instance { id, .. })
            | Self::Mend(Instance { id, .. }, _)
            | Self::Stop(ObservedContainer { id, .. })
            | Self::Remove(ObservedContainer { id, .. }) => id,
        }
    }

    /// Brings `found` to what it is once this has succeeded.
    pub(super) fn apply(&self, found: &mut Vec<ObservedContainer>) {
        let life = match self {
            Self::Create(instance) => return found.push(ObservedContainer::created(instance)),
            Self::Remove(gone) => return found.retain(|one| one.id != gone.id),
            Self::Mend(..) => return,
            Self::Start(_) => ContainerState::Running,
            Self::Stop(_) => ContainerState::Exited(143),
        };
        found.iter_mut().filter(|one| one.id == *self.id()).for_each(|one| one.life = life);
    }
}

/// The next actions. They don't depend on each other, so they can be done at once.
pub(super) fn plan(
    goal: Goal<'_>,
    found: &[ObservedContainer],
    standing: &dyn Fn(&InstanceId) -> Standing,
) -> Vec<Action> {
    let run = goal.run.unwrap_or_default();
    let is_wanted =
        |id: &InstanceId| run.iter().chain(goal.stage).any(|instance| instance.id == *id);
    let obsolete = found.iter().filter(|one| goal.run.is_some() && !is_wanted(&one.id)).collect();
    let scene = Scene { run, stage: goal.stage, found, obsolete, standing };
    // Old containers go before the new start: podman takes down a crashed one's port forwarding
    // in the background, and that would take the new one's with it.
    let phases =
        [Scene::stop_obsolete, Scene::remove_obsolete, Scene::clear, Scene::mend, Scene::create];
    let due = phases.iter().map(|phase| {
        let mut actions = phase(&scene);
        actions.retain(|action| !standing(action.id()).resting);
        actions
    });
    due.into_iter().find(|actions| !actions.is_empty()).unwrap_or_default()
}

/// Stops all that runs, dependents first, and removes nothing. One that won't stop holds up no other.
pub(super) fn drain(
    found: &[ObservedContainer],
    standing: &dyn Fn(&InstanceId) -> Standing,
) -> Vec<Action> {
    let due = || {
        found.iter().filter(|one| one.life == ContainerState::Running && !standing(&one.id).resting)
    };
    let deepest = due().map(|one| one.depth).max();
    due().filter(|one| Some(one.depth) == deepest).cloned().map(Action::Stop).collect()
}

struct Scene<'a> {
    run: &'a [Instance],
    stage: &'a [Instance],
    found: &'a [ObservedContainer],
    obsolete: Vec<&'a ObservedContainer>,
    standing: &'a dyn Fn(&InstanceId) -> Standing,
}

fn is_up(found: &ObservedContainer) -> bool {
    !found.life.is_at_rest()
}

impl Scene<'_> {
    fn find(&self, id: &InstanceId) -> Option<&ObservedContainer> {
        self.found.iter().find(|one| one.id == *id)
    }

    /// Dependents first.
    fn stop_obsolete(&self) -> Vec<Action> {
        let up = || self.obsolete.iter().filter(|one| is_up(one));
        let deepest = up().map(|one| one.depth).max();
        let end = |one: &&ObservedContainer| match one.life == ContainerState::Running
            && !(self.standing)(&one.id).must_recreate
        {
            true => Action::Stop((*one).clone()),
            false => Action::Remove((*one).clone()),
        };
        up().filter(|one| Some(one.depth) == deepest).map(end).collect()
    }

    /// What must go, or stop, for the host's sake.
    fn clear(&self) -> Vec<Action> {
        let clear = |found: &ObservedContainer| match (self.standing)(&found.id).remedy? {
            Remedy::Recreate | Remedy::Vacate => Some(Action::Remove(found.clone())),
            Remedy::KeepDown if is_up(found) => Some(Action::Stop(found.clone())),
            _ => None,
        };
        self.found.iter().filter_map(clear).collect()
    }

    fn mend(&self) -> Vec<Action> {
        // Two versions must never have a volume at once.
        let way_is_clear = !self.obsolete.iter().any(|one| is_up(one));
        let mend = |instance: &Instance| {
            let (found, standing) = (self.find(&instance.id)?, (self.standing)(&instance.id));
            match found.life {
                _ if standing.finished.is_some() => None,
                _ if standing.must_recreate => Some(Action::Remove(found.clone())),
                ContainerState::Running
                    if standing.must_restart || !self.has_owners(instance, is_up) =>
                {
                    Some(Action::Stop(found.clone()))
                }
                _ if let Some(Remedy::Mend(mend)) = standing.remedy => {
                    Some(Action::Mend(instance.clone(), mend))
                }
                _ if standing.remedy.is_some() => None,
                life if life.is_at_rest() && way_is_clear && self.may_start(instance) => {
                    Some(Action::Start(instance.clone()))
                }
                _ => None,
            }
        };
        self.run.iter().filter_map(mend).collect()
    }

    /// Whether the siblings whose namespaces it is in exist, and are as `is_fit` wants them.
    fn has_owners(&self, instance: &Instance, is_fit: fn(&ObservedContainer) -> bool) -> bool {
        let mut owners = instance.shape.container.owners();
        owners.all(|id| self.found.iter().any(|one| one.id.to_string() == id && is_fit(one)))
    }

    /// Each start makes new namespaces, so those who are still in the old ones must stop first.
    fn may_start(&self, instance: &Instance) -> bool {
        let is_left_behind = |other: &Instance| {
            other.shape.container.owners().any(|id| id == instance.id.to_string())
                && self.find(&other.id).is_some_and(is_up)
        };
        let mut awaited = instance.shape.container.depends_on.iter();
        awaited.all(|(name, until)| self.has_reached(name, *until))
            && self.has_owners(instance, is_up)
            && !self.run.iter().any(is_left_behind)
    }

    fn has_reached(&self, name: &ContainerName, until: Dependency) -> bool {
        self.run.iter().filter(|other| other.id.container == *name).all(|other| {
            let standing = (self.standing)(&other.id);
            let running =
                self.find(&other.id).is_some_and(|one| one.life == ContainerState::Running);
            match until {
                Dependency::Started => running || standing.finished.is_some(),
                Dependency::Healthy => {
                    (running && standing.healthy) || standing.finished == Some(0)
                }
                Dependency::Completed => standing.finished == Some(0),
            }
        })
    }

    fn remove_obsolete(&self) -> Vec<Action> {
        // Dependents first, since one may be in another's namespaces.
        let down =
            || self.obsolete.iter().filter(|one| !is_up(one) && !(self.standing)(&one.id).resting);
        let deepest = down().map(|one| one.depth).max();
        down()
            .filter(|one| Some(one.depth) == deepest)
            .map(|one| Action::Remove((*one).clone()))
            .collect()
    }

    fn create(&self) -> Vec<Action> {
        let staged = self.stage.iter().filter(|new| !self.run.iter().any(|old| old.id == new.id));
        let is_missing = |instance: &&Instance| {
            let Standing { finished, remedy, .. } = (self.standing)(&instance.id);
            self.find(&instance.id).is_none()
                && finished.is_none()
                && remedy.is_none()
                && self.has_owners(instance, |_| true)
        };
        self.run.iter().chain(staged).filter(is_missing).cloned().map(Action::Create).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::release::tests::release;
    use super::*;
    use proptest::prelude::*;
    use serde_json::{Value, json};

    /// Up to four containers in one of two forms each, which may depend on earlier ones.
    fn version() -> impl Strategy<Value = Vec<Instance>> {
        prop::collection::vec((0..2, 0..3, 0..8u32), 0..=4).prop_map(|containers| {
            let containers = containers.iter().enumerate().map(|(index, (form, replicas, needs))| {
                let earlier = (0..index).filter(|other| needs >> other & 1 == 1);
                let needs: Value = earlier.map(|other| (format!("c{other}"), "healthy")).collect();
                (format!("c{index}"), json!({ "image": format!("i{form}"), "replicas": replicas, "depends_on": needs }))
            });
            let spec = json!({ "containers": containers.collect::<Value>() });
            release(spec).instances(&"d".parse().unwrap()).unwrap()
        })
    }

    fn leftovers() -> impl Strategy<Value = Vec<ObservedContainer>> {
        use ContainerState::*;
        let life = prop::sample::select(vec![
            None,
            Some(Created),
            Some(Running),
            Some(Exited(1)),
            Some(Paused),
        ]);
        (version(), version(), prop::collection::vec(life, 16)).prop_map(
            |(first, second, lives)| {
                let all = first.iter().chain(&second).zip(lives);
                let mut found: Vec<ObservedContainer> = all
                    .filter_map(|(one, life)| {
                        Some(ObservedContainer { life: life?, ..ObservedContainer::created(one) })
                    })
                    .collect();
                found.sort_by(|a, b| a.id.cmp(&b.id));
                found.dedup_by(|a, b| a.id == b.id);
                found
            },
        )
    }

    fn well(_: &InstanceId) -> Standing {
        Standing { healthy: true, ..Standing::default() }
    }

    fn has(instances: &[Instance], id: &InstanceId) -> bool {
        instances.iter().any(|one| one.id == *id)
    }

    proptest! {
        /// `luck` decides which of the first actions succeed, as if the agent were killed midway.
        #[test]
        fn any_state_converges_safely_and_then_needs_nothing(
            run in version(),
            mut found in leftovers(),
            luck in prop::collection::vec(any::<bool>(), 0..30),
        ) {
            found.retain(|one| one.life != ContainerState::Paused || !has(&run, &one.id));
            let (goal, mut luck) = (Goal { run: Some(&run), stage: &[] }, luck.into_iter());
            for _ in 0..60 {
                let before = found.clone();
                for action in plan(goal, &before, &well) {
                    match &action {
                        Action::Stop(one) | Action::Remove(one) => prop_assert!(!has(&run, &one.id)),
                        Action::Create(one) => prop_assert!(before.iter().all(|other| other.id != one.id)),
                        Action::Mend(..) => prop_assert!(false, "nothing is amiss"),
                        Action::Start(one) => {
                            prop_assert!(before.iter().all(|other| has(&run, &other.id) || !is_up(other)));
                            for needed in run.iter().filter(|other| one.shape.container.depends_on.contains_key(&other.id.container)) {
                                prop_assert!(before.iter().any(|other| other.id == needed.id && is_up(other)));
                            }
                        }
                    }
                    if luck.next().unwrap_or(true) {
                        action.apply(&mut found);
                    }
                }
            }
            prop_assert_eq!(found.len(), run.len());
            prop_assert!(found.iter().all(|one| has(&run, &one.id) && one.life == ContainerState::Running));
            prop_assert_eq!(plan(goal, &found, &well), []);
        }

        #[test]
        fn without_a_known_goal_it_only_stages(stage in version(), mut found in leftovers()) {
            let goal = Goal { run: None, stage: &stage };
            for action in plan(goal, &found, &well) {
                prop_assert!(matches!(&action, Action::Create(one) if has(&stage, &one.id)));
                action.apply(&mut found);
            }
            prop_assert!(stage.iter().all(|one| found.iter().any(|other| other.id == one.id)));
            prop_assert_eq!(plan(goal, &found, &well), []);
        }
    }
}
