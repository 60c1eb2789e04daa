//! Writes a program's man pages and shell completions under a `share` folder, from the same
//! definitions as its `--help`. It is a program of its own so that neither binary carries the generators.

use anyhow::{Result, bail};
use clap::CommandFactory;
use clap_complete::Shell;
use std::fs;
use std::path::Path;

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let (mut command, share) = match &args[..] {
        [name, share] if name == "fleet-agent" => {
            (fleet_agent::agent::daemon::Args::command(), share)
        }
        [name, share] if name == "fleetctl" => (fleet_agent::cli::Args::command(), share),
        _ => bail!("usage: manual fleet-agent|fleetctl FOLDER"),
    };
    let (name, share) = (command.get_name().to_owned(), Path::new(share));
    let pages = share.join("man/man1");
    fs::create_dir_all(&pages)?;
    clap_mangen::generate_to(command.clone(), pages)?;
    for (shell, folder, file) in [
        (Shell::Bash, "bash-completion/completions", name.clone()),
        (Shell::Zsh, "zsh/vendor-completions", format!("_{name}")),
        (Shell::Fish, "fish/vendor_completions.d", format!("{name}.fish")),
    ] {
        fs::create_dir_all(share.join(folder))?;
        let mut script = fs::File::create(share.join(folder).join(file))?;
        clap_complete::generate(shell, &mut command, &name, &mut script);
    }
    Ok(())
}
