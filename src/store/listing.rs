//! From what a user names to the files that are meant.

use std::sync::Arc;

use glob::{MatchOptions, Pattern};

use super::{Location, Object, Storage, pending};
use crate::error::{Context, invalid};
use crate::{Error, Result};

/// The files that a path, directory or glob names.
#[derive(Debug)]
pub(crate) struct Listing {
    /// Each file's path below the directory or the glob's fixed part, in natural order.
    pub files: Vec<(String, Arc<Object>)>,
    /// Whether the path named one file outright.
    pub is_file: bool,
}

/// Other tools keep their bookkeeping under such names. A partition's key may start with anything.
pub(super) fn is_visible(name: &str) -> bool {
    !name.starts_with(['.', '_'])
        || (name.contains('=') && !name.ends_with(".crc") && !name.ends_with(super::staged::SUFFIX))
}

impl Storage {
    /// Lists `path`, leaving out what unfinished writes have put there.
    pub(crate) fn list(&self, path: &str) -> Result<Listing> {
        let location = self.locate(path)?;
        if let Some(object) = self.file(&location)? {
            return Ok(Listing { files: vec![(String::new(), object)], is_file: true });
        }
        let mut files = pending::committed(&location, || location.list(usize::MAX, is_visible))?;
        if let Some(wildcard) = path.find(['*', '?', '[']).filter(|_| files.is_empty()) {
            let (fixed, pattern) =
                path.split_at(path[..wildcard].rfind('/').map_or(0, |slash| slash + 1));
            let root =
                if fixed.is_empty() { Location::working_directory() } else { self.locate(fixed)? };
            let pattern = Pattern::new(pattern.trim_end_matches('/'))
                .map_err(|error| invalid!("{error}"))
                .in_file(path)?;
            files = pending::committed(&root, || matching(&root, &pattern))?;
        }
        if files.is_empty() {
            return Err(if location.is_directory() { Error::NoFiles } else { Error::NotFound })
                .in_file(path);
        }
        files.sort_by(|(a, _), (b, _)| natord::compare(a, b).then_with(|| a.cmp(b)));
        Ok(Listing { files, is_file: false })
    }
}

/// The files that match, and those in directories that match.
fn matching(root: &Location, pattern: &Pattern) -> Result<Vec<(String, Arc<Object>)>> {
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    // A pattern that ends in an extension names files, so nothing deeper need be listed.
    let text = pattern.as_str();
    let names_files = !text.contains("**")
        && text.rsplit('/').next().is_some_and(|last| {
            last.rsplit_once('.').is_some_and(|(_, end)| end.starts_with(char::is_alphabetic))
        });
    let depth = if names_files { text.split('/').count() } else { usize::MAX };
    let mut files = root.list(depth, is_visible)?;
    files.retain(|(relative, _)| {
        let directories = relative.match_indices('/').map(|(slash, _)| &relative[..slash]);
        directories.chain([relative.as_str()]).any(|path| pattern.matches_with(path, options))
    });
    Ok(files)
}
