//! Which paths below a directory a reader wants.

use glob::{MatchOptions, Pattern};

use super::names::{META, PENDING, file_name};
use crate::Result;
use crate::error::invalid;
use crate::store::STAGED_SUFFIX;

/// Other tools keep their bookkeeping under such names. A partition's key may start with anything.
fn is_visible(name: &str) -> bool {
    !name.starts_with(['.', '_'])
        || (name.contains('=') && !name.ends_with(".crc") && !name.ends_with(STAGED_SUFFIX))
}

/// Everything, or the files that match a glob and those in directories that match it.
#[derive(Default)]
pub(super) struct Selector {
    glob: Option<Pattern>,
    /// What the first names of a path must match, as far as the glob fixes their places.
    steps: Vec<Pattern>,
}

impl Selector {
    pub fn glob(text: &str) -> Result<Self> {
        let glob = Pattern::new(text).map_err(|error| invalid!("{error}"))?;
        let steps = text.split('/').take_while(|step| *step != "**");
        Ok(Self {
            glob: Some(glob),
            steps: steps.map_while(|step| Pattern::new(step).ok()).collect(),
        })
    }

    /// Whether a listing must look at `path`, having looked at the directory that holds it.
    pub fn enters(&self, path: &str) -> bool {
        let is_meta = |name: &str| name == META || name == PENDING;
        let name = file_name(path);
        if path.split('/').any(is_meta) {
            return is_meta(name) || is_visible(name);
        }
        let step = self.steps.get(path.matches('/').count());
        is_visible(name) && step.is_none_or(|step| step.matches(name))
    }

    pub fn takes_all(&self) -> bool {
        self.glob.is_none()
    }

    pub fn takes(&self, path: &str) -> bool {
        let Some(glob) = &self.glob else { return true };
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let directories = path.match_indices('/').map(|(slash, _)| &path[..slash]);
        directories.chain([path]).any(|path| glob.matches_with(path, options))
    }
}
