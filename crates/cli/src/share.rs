//! The man pages and shell completions, for packages.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::Cli;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A folder laid out as /usr/share is, such as ~/.local/share
    folder: PathBuf,
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let folder = |name| fs::create_dir_all(args.folder.join(name)).map(|()| args.folder.join(name));
    clap_mangen::generate_to(Cli::command(), folder("man/man1")?)?;
    for (shell, place, name) in [
        (Shell::Bash, "bash-completion/completions", "iwarp"),
        (Shell::Zsh, "zsh/vendor-completions", "_iwarp"),
        (Shell::Fish, "fish/vendor_completions.d", "iwarp.fish"),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Cli::command(), "iwarp", &mut script);
        fs::write(folder(place)?.join(name), script)?;
    }
    Ok(ExitCode::SUCCESS)
}
