//! Runs other programs.

use std::process::Command;

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Shows a command and runs it to success.
pub fn execute(command: &mut Command) -> Result {
    let line = command_line(command);
    eprintln!("$ {line}");
    let status = command.status().map_err(|error| format!("`{line}` can't start: {error}"))?;
    if status.success() { Ok(()) } else { Err(format!("`{line}` failed ({status})").into()) }
}

/// Runs a command to success, and returns its standard output.
pub fn capture(command: &mut Command) -> Result<String> {
    let line = command_line(command);
    let output = command.output().map_err(|error| format!("`{line}` can't start: {error}"))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(format!("`{line}` failed ({})\n{said}", output.status).trim_end().into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// A command as a person would type it, with the program's name for its path.
pub fn command_line(command: &Command) -> String {
    let program = std::path::Path::new(command.get_program()).file_name();
    let words: Vec<_> = program.into_iter().chain(command.get_args()).collect();
    words.join(" ".as_ref()).to_string_lossy().into_owned()
}
