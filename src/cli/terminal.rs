//! Keeping what files hold from acting on a terminal.

use std::io::{self, BufWriter, IsTerminal, Write};

use hry::{Error, Result};

/// Prints a line to standard error. `eprintln!` would panic if nobody reads it any more.
macro_rules! say {
    ($($message:tt)*) => {
        drop(std::io::Write::write_fmt(&mut std::io::stderr(), format_args!("{}\n", format_args!($($message)*))))
    };
}

pub(super) use say;

/// `text` with nothing that a terminal would act on.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    text.chars().for_each(|next| {
        if next.is_control() { out.extend(next.escape_default()) } else { out.push(next) }
    });
    out
}

/// Standard output: exact for a pipe or file, and with control codes spelled out for a terminal.
pub fn stdout() -> Box<dyn Write + Send> {
    match io::stdout().is_terminal() {
        true => Box::new(Escaping(Vec::new())),
        false => Box::new(BufWriter::with_capacity(1 << 18, io::stdout())),
    }
}

pub fn refuse_binary() -> Result<()> {
    match io::stdout().is_terminal() {
        true => Err(Error::Invalid(
            "binary output would garble the terminal; redirect it to a file or pipe".into(),
        )),
        false => Ok(()),
    }
}

/// Holds the unfinished line, since a write may end in the middle of a character.
struct Escaping(Vec<u8>);

impl Write for Escaping {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.0.extend_from_slice(piece);
            if let Some(line) = self.0.strip_suffix(b"\n") {
                writeln!(io::stdout(), "{}", printable(&String::from_utf8_lossy(line)))?;
                self.0.clear();
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}
