//! Turns an error into words and an exit code. The library says what kind of step would help, and
//! this names the command or flag for it.

use super::output::{self, PipeClosed};
use crate::control::error::{ErrorKind, OpError, Remedy, StoreError};
use crate::net::nats::{ConnectError, Fault};
use crate::protocol::names::DeploymentName;
use crate::sys::text;
use std::process::ExitCode;

/// As for `curl` and `fleet-agent statuscheck`.
const TIMED_OUT: u8 = 28;

/// Ends the command with this exit code, after printing the error if there is one.
#[derive(Debug, thiserror::Error)]
#[error("exit code {0}")]
pub(crate) struct Exit(pub u8, pub Option<anyhow::Error>);

impl Exit {
    pub(crate) const INTERRUPTED: Self = Self(130, None);
}

/// Prints the error, unless it only says that the reader of our output has gone.
pub(crate) fn report(error: anyhow::Error) -> ExitCode {
    let cause = error.downcast_ref().map_or(&error, OpError::cause);
    if cause.chain().any(|cause| cause.is::<PipeClosed>()) {
        return ExitCode::SUCCESS;
    }
    let code = match error.downcast_ref().map(OpError::kind) {
        Some(ErrorKind::TimedOut) => TIMED_OUT,
        _ => 1,
    };
    let Exit(code, error) = error.downcast().unwrap_or_else(|error| Exit(code, Some(error)));
    for line in error.as_ref().map(message).unwrap_or_default().lines() {
        output::note(format_args!("error: {line}"));
    }
    code.into()
}

/// The error and its causes, and any next step.
pub(crate) fn message(error: &anyhow::Error) -> String {
    let line = text::chain(error.as_ref());
    match error.downcast_ref().and_then(OpError::remedy) {
        Some(remedy) => format!("{line}; {}", advice(remedy)),
        None => line,
    }
}

/// With no saved context, a server that doesn't answer was only a guess.
pub(crate) fn without_context(error: anyhow::Error) -> anyhow::Error {
    let store = error.downcast_ref().and_then(OpError::store_error).or(error.downcast_ref());
    match store {
        Some(StoreError::Connect(ConnectError { fault: Fault::Unreachable, .. })) => {
            anyhow::anyhow!(
                "no context is saved, and no NATS runs on this machine; make a fleet with `fleetctl init`, join one with `fleetctl context import`, try one with `fleetctl dev`, or pass --server"
            )
        }
        _ => error,
    }
}

/// For a dry run.
pub(crate) fn would_be_refused(error: &OpError) -> String {
    let advice = error.remedy().map(|remedy| format!("; {}", advice(remedy)));
    format!("it would be refused just now: {error}{}", advice.unwrap_or_default())
}

/// How a `rollout` command names a deployment's rollout, or else the agent's upgrade.
pub(crate) fn rollout_argument(name: Option<&DeploymentName>) -> &str {
    name.map_or("--agent", DeploymentName::as_str)
}

fn advice(remedy: &Remedy) -> String {
    use Remedy::*;
    match remedy {
        ResumeOrSupersede(name) => format!(
            "finish it with `fleetctl rollout resume {}`, or replace it with --supersede",
            rollout_argument(name.as_ref())
        ),
        SeeRolloutStatus(name) => format!("see `fleetctl rollout status {}`", rollout_argument(name.as_ref())),
        ReleaseStaged => "`fleetctl rollout resume` or `undo` it first, or release it along with this by --supersede".into(),
        FinishOrUndo(name) => format!("finish it or `fleetctl rollout undo {name}` first"),
        ChooseOtherWaves => "bring one online, choose other --waves, or go ahead untried with --no-waves".into(),
        ApplySuperseding => "apply it with --supersede".into(),
        SeeHistory(name) => format!("see `fleetctl rollout history {name}`"),
        NameRevision(name) => format!("to go back further, see `fleetctl rollout history {name}` and pass --to-revision"),
        DeleteDeploymentFirst(name) => format!("`fleetctl delete deployment {name}` first, or name devices that it has left"),
        ListDeployments => "`fleetctl get deployments` lists them".into(),
        ListDevices => "`fleetctl get devices` lists them".into(),
        TakeNewDevices => "mend the ids, or pass --new-devices".into(),
        ListSecrets => "`fleetctl secret list` lists them".into(),
        ListTokens => "`fleetctl token list` shows them".into(),
        ListKeys => "`fleetctl key list` shows them".into(),
        ExtendToken => "give it more --uses, or a new --ttl".into(),
        SeeGc => "delete deployments, or see in `fleetctl gc` which devices keep deleted ones in it".into(),
        SendUpgrade => "`fleetctl upgrade` sends one".into(),
        UseFleet(fleet) => format!("restore it with --fleet {fleet}"),
        InitFirst => "run `fleetctl init` first".into(),
        ReadFolders => "pass -R".into(),
        InitAgain => "run `fleetctl init` again on the fleet's folder; if version 0.1 made the login, add the operator again too".into(),
        HandOver(name, owner) => format!("check --owner, or hand it over with `fleetctl set owner {name} {owner}`"),
        RunWhereInitRan => "this needs the machine on which `fleetctl init` was run".into(),
        NameContext => "pass --name".into(),
        GiveFolder => "add --out DIR".into(),
        GiveNatsUrl => "pass --nats-url".into(),
        GiveDeviceId => "pass --device-id".into(),
        GiveOtherDeviceId => "pass another --device-id, or stop that one first".into(),
        Reconfigure(id) => format!("to make it {id}, pass --reconfigure"),
        ReadDiagnosis => "above is what `fleet-agent doctor` says there".into(),
        RevokeAgain(name) => format!("`fleetctl operator revoke {name}` again ends that, and with --discard signs nothing of theirs"),
        WithdrawKey(name) => format!("`fleetctl key withdraw {name}` ends that"),
    }
}
