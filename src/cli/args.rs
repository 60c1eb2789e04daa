//! The tree of commands. A command with several flags declares them beside its code.

use super::act::{self, observe};
use super::admin::{
    audit, backup, context, controller, export, gc, init, install, keys, oidc, operators,
    provision, render, serve, tokens,
};
use super::device::{cordon, events, list, ping, reboot, records, ssh, tunnels, upgrade};
use super::flags::connection::ConnectionFlags;
use super::ui::output::{self, Format};
use super::workload::{
    apply, cp, deployments, edit, exec, images, logs, pods, resources, rollout, secrets, top,
    volumes, wait,
};
use super::{dev, help};
use crate::protocol::names::{DeploymentName, DeviceId};
use clap::{Parser, Subcommand};

/// Looks after a fleet of devices that run fleet-agent.
#[derive(Debug, Parser)]
#[command(name = "fleetctl", version, help_template = help::template::<Command>())]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub connection: ConnectionFlags,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Run a manifest or a Compose file on the devices that it selects
    Apply(apply::Args),
    /// Show what `apply` would change. It exits 1 if anything would, and 2 on an error
    Diff(apply::Args),
    /// List things
    #[command(subcommand)]
    Get(Get),
    /// Show all that is known of one thing
    #[command(subcommand)]
    Describe(Describe),
    /// Remove things
    #[command(subcommand)]
    Delete(Delete),
    /// Print a container's log, or the agent's own
    Logs(logs::Args),
    /// Run a command in a container, where the device allows `exec`
    Exec(exec::Args),
    /// Copy files to or from a container, where the device allows `exec`
    Cp(cp::Args),
    /// Show what uses the most CPU or memory
    #[command(subcommand)]
    Top(top::Top),
    /// Wait until devices or deployments are in some state
    Wait(wait::Args),
    /// Set how many copies each device runs
    Scale(edit::ScaleArgs),
    /// Let each device pick its number of copies by their CPU use
    Autoscale(edit::AutoscaleArgs),
    /// Change a deployment by a JSON merge patch
    Patch(edit::PatchArgs),
    /// Change one thing of a deployment
    #[command(subcommand)]
    Set(edit::Set),
    /// Follow, pause, resume and undo changes that go through the fleet in waves
    #[command(subcommand)]
    Rollout(rollout::Command),
    /// Send devices a new release of the agent over NATS, in waves
    Upgrade(upgrade::Args),
    /// Stop all containers on devices, and keep their data
    Drain(cordon::Args),
    /// Keep devices on the versions that they have
    #[command(alias = "cordon")]
    Pause(cordon::Args),
    /// End a drain and a pause
    Uncordon(cordon::Args),
    /// Reboot devices that allow `reboot`
    Reboot(reboot::Args),
    /// Print the whole fleet as one line of JSON
    Observe(observe::Args),
    /// Do JSON actions from standard input, and answer each with its result and a snapshot
    Act(act::Args),
    /// Set or remove labels
    #[command(subcommand)]
    Label(records::Label),
    /// Manage devices' variables
    #[command(subcommand, aliases = ["vars", "variable"])]
    Var(records::Var),
    /// Manage secrets
    #[command(subcommand, alias = "secrets")]
    Secret(secrets::Command),
    /// Save the plan, specs, secrets and devices' settings in a file
    Backup(backup::BackupArgs),
    /// Put a backup back on the server
    Restore(backup::RestoreArgs),
    /// Write all that some devices need into one file, for those without a network
    Export(export::Args),
    /// Reclaim what the server no longer needs, and say what it keeps and why
    Gc(gc::Args),
    /// Listen on a local port that leads to a device's target
    PortForward(tunnels::ForwardArgs),
    /// Join standard input and output to a device's target, as for ssh's ProxyCommand
    Connect(tunnels::ConnectArgs),
    /// Run your own ssh to a device, through its tunnel
    Ssh(ssh::Args),
    /// Send a device a signed command that does nothing, and time its answer
    Ping(ping::Args),
    /// Make a fleet's keys, its NATS config, and identities for its hub and for you
    Init(init::Args),
    /// Issue and revoke devices' identities
    #[command(subcommand)]
    Device(provision::Device),
    /// Manage join tokens, by which devices enrol themselves
    #[command(subcommand, alias = "tokens")]
    Token(tokens::Command),
    /// Let devices log in through an OpenID Connect provider, such as Zitadel
    #[command(subcommand)]
    Oidc(oidc::Command),
    /// Issue and revoke colleagues' credentials
    #[command(subcommand, alias = "operators")]
    Operator(operators::Command),
    /// Show your own role and scope
    Whoami {
        #[arg(short, long, value_name = "FORMAT", default_value = "table", value_parser = output::no_listing())]
        output: Format,
    },
    /// List who did what, to which devices, when, and with what result
    Audit(audit::Args),
    /// Manage the signing keys that devices trust
    #[command(subcommand, alias = "keys")]
    Key(keys::Command),
    /// Install or upgrade the agent on a host over SSH, and wait for its heartbeat
    Install(install::Args),
    /// Print files for other tools
    #[command(subcommand)]
    Render(render::Command),
    /// Run the hub: the gateway that tunnels dial, enrolment, service discovery and the web page
    Serve(serve::Args),
    /// Show devices as Kubernetes resources, and run the FleetDeployments there on the fleet
    Controller(controller::Args),
    /// Save and switch between connections
    #[command(subcommand)]
    Context(context::Command),
    /// Run a private server and a few agents on this machine, until Ctrl-C
    Dev(dev::Args),
    /// Print a shell's completion script
    #[command(alias = "completion")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Debug, Subcommand)]
pub enum Get {
    /// Devices, and whether they are online
    #[command(aliases = ["device", "nodes", "node"])]
    Devices(list::GetArgs),
    /// Deployments, and how they are doing
    #[command(aliases = ["deployment", "deploy"])]
    Deployments(deployments::GetArgs),
    /// Containers on devices
    #[command(aliases = ["pod", "po"])]
    Pods(pods::GetArgs),
    /// Containers' ports, and how many copies are ready
    #[command(aliases = ["service", "svc"])]
    Services(resources::GetArgs),
    /// Containers' variables and files
    #[command(aliases = ["config", "configmaps", "configmap", "cm"])]
    Configs(resources::GetArgs),
    /// Autoscalers, and the numbers of copies that devices have picked
    #[command(aliases = ["autoscaler", "hpas", "hpa"])]
    Autoscalers(resources::GetArgs),
    /// Images that the fleet stores and delivers, and who uses them
    #[command(alias = "image")]
    Images(images::GetArgs),
    /// Secrets, without their values
    #[command(alias = "secret")]
    Secrets(secrets::ListArgs),
    /// Devices that are connected to the gateway, and their targets
    #[command(alias = "tunnel")]
    Tunnels(tunnels::GetArgs),
    /// What happened on devices
    #[command(alias = "event")]
    Events(events::GetArgs),
}

#[derive(Debug, Subcommand)]
pub enum Describe {
    /// A device's labels, workloads, hardware, conditions and latest events
    #[command(aliases = ["devices", "node"])]
    Device { id: DeviceId },
    /// A deployment's manifest, how it is doing on each device, and its latest events
    #[command(aliases = ["deployments", "deploy"])]
    Deployment {
        name: DeploymentName,
        /// Only here, and why it isn't running if it isn't
        #[arg(short, long, value_name = "ID")]
        device: Option<DeviceId>,
    },
    /// The same as `describe deployment --device`
    #[command(aliases = ["pods", "po"], override_usage = "fleetctl describe pod ID DEPLOYMENT[/CONTAINER[/REPLICA]]")]
    Pod {
        #[arg(required = true, num_args = 1..=2, value_name = "WORD")]
        words: Vec<String>,
    },
}

#[derive(Debug, Subcommand)]
pub enum Delete {
    /// Remove deployments from every device. Their volumes stay
    #[command(aliases = ["deployments", "deploy"])]
    Deployment(deployments::DeleteArgs),
    /// Have a device remove containers, and make them anew
    #[command(aliases = ["pods", "po"], override_usage = "fleetctl delete pod ID DEPLOYMENT[/CONTAINER[/REPLICA]]")]
    Pod {
        #[arg(required = true, num_args = 1..=2, value_name = "WORD")]
        words: Vec<String>,
    },
    /// Erase the volumes of a deleted deployment, on the devices that are online
    #[command(alias = "volume")]
    Volumes(volumes::Args),
    /// Forget devices. One that is still running returns with its next heartbeat
    #[command(aliases = ["devices", "node"])]
    Device {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<DeviceId>,
    },
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::CommandFactory;

    #[test]
    fn help_lists_each_command_once() {
        let mut command = Args::command();
        let page = command.render_help().to_string();
        let groups = page.split("Options:").next().unwrap();
        for name in
            command.get_subcommands().map(|one| one.get_name()).filter(|name| *name != "help")
        {
            let lines = groups.lines().filter(|line| line.starts_with(&format!("  {name} ")));
            assert_eq!(lines.count(), 1, "{name} in {page}");
        }
    }
}
