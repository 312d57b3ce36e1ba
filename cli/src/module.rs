//! `tidegate module`: the wasm module that was built from the same source as this command.

use std::path::PathBuf;

use anyhow::Context;

use crate::{Report, input};

/// Write the wasm module that matches this command
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tidegate module --output tidegate.wasm")]
pub struct Options {
    /// The file to write or replace
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
}

/// `module` is empty in a build that has none.
pub fn run(options: &Options, module: &[u8]) -> anyhow::Result<Report> {
    anyhow::ensure!(!module.is_empty(), env!("TIDEGATE_NO_MODULE"));
    std::fs::write(&options.output, module).with_context(|| input::name(&options.output))?;
    Ok(Report::text(String::new(), true))
}
