//! Which deployment has which of the device's ports, so that a new version waits for a port while
//! the old one serves. Pure.

use crate::protocol::names::DeploymentName;
use crate::protocol::spec::Port;
use vecmap::VecMap;

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Claim {
    /// Those of the version in place, running or not, and those that a way back needs.
    pub held: Vec<Port>,
    /// Those of a version that waits for nothing else.
    pub wanted: Vec<Port>,
    /// The version in place has passed probation.
    pub is_proven: bool,
}

pub(super) type Claims = VecMap<DeploymentName, Claim>;

pub(super) fn first_clash(ours: &[Port], theirs: &[Port]) -> Option<Port> {
    ours.iter().copied().find(|port| theirs.iter().any(|other| port.clashes_with(other)))
}

/// Who stands in the way of what `name` wants. Deployments that trade ports go together.
pub(super) fn holder<'a>(
    name: &DeploymentName,
    claims: &'a Claims,
) -> Option<(Port, &'a DeploymentName)> {
    let blocker = |name: &DeploymentName, going: &[&DeploymentName]| {
        let wanted = &claims.get(name)?.wanted;
        claims.iter().filter(|(other, _)| *other != name).find_map(|(other, theirs)| {
            let theirs = match going.contains(&other) {
                true if other < name => &theirs.wanted,
                true => return None,
                false => &theirs.held,
            };
            Some((first_clash(wanted, theirs)?, other))
        })
    };
    // One that keeps its port in the new version is not giving it up.
    let keeper = |name: &DeploymentName| {
        let wanted = &claims.get(name)?.wanted;
        claims.iter().filter(|(other, _)| *other != name).find_map(|(other, theirs)| {
            let kept = theirs
                .held
                .iter()
                .copied()
                .filter(|port| first_clash(&[*port], &theirs.wanted).is_some());
            Some((first_clash(wanted, &kept.collect::<Vec<_>>())?, other))
        })
    };
    let is_ready = |(name, claim): &(&DeploymentName, &Claim)| {
        !claim.wanted.is_empty() && keeper(name).is_none()
    };
    let mut going: Vec<_> = claims.iter().filter(is_ready).map(|(name, _)| name).collect();
    while let Some(at) = going.iter().position(|one| blocker(one, &going).is_some()) {
        going.remove(at);
    }
    keeper(name).or_else(|| blocker(name, &going))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Who blocks each of `a`, `b` and so on, given the port that each holds and wants, or 0.
    fn blockers(all: &[(u16, u16)]) -> String {
        let ports = |number: u16| {
            Vec::from_iter((number > 0).then(|| format!("{number}:1").parse().unwrap()))
        };
        let claim = |(held, wanted): &(u16, u16)| Claim {
            held: ports(*held),
            wanted: ports(*wanted),
            is_proven: true,
        };
        let claims: Claims = ('a'..)
            .map(|name| name.to_string().parse().unwrap())
            .zip(all.iter().map(claim))
            .collect();
        claims
            .keys()
            .map(|name| holder(name, &claims).map_or("-", |(_, other)| other.as_str()))
            .collect()
    }

    #[test]
    fn a_port_stays_with_whoever_has_it_unless_they_are_leaving_too() {
        assert_eq!(blockers(&[(1, 2), (2, 0)]), "b-");
        assert_eq!(blockers(&[(1, 2), (2, 2)]), "b-");
        assert_eq!(blockers(&[(0, 1), (0, 1)]), "-a");
        assert_eq!(blockers(&[(1, 2), (2, 3), (3, 1)]), "---");
        assert_eq!(blockers(&[(1, 2), (2, 3), (3, 0)]), "bc-");
    }
}
