//! From what a user names to the committed files that are meant.
//!
//! A listing takes time, and writes go on meanwhile. So the files are listed first, and the latest
//! snapshot is read after them. Any file that a commit has removed from under the listing is then
//! one that this snapshot no longer wants, and any part that the listing missed is named in it.
//!
//! What is listed may hold several datasets, or lie within one. Each is a [`Scope`].

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::head::{Head, Moment};
use super::index_files::{self, INDEX_SUFFIX, IndexFiles};
use super::names::{self, META, PENDING, PartName};
use super::selector::Selector;
use super::snapshot::Summary;
use crate::error::{Context, invalid};
use crate::runtime::pipeline::Pipeline;
use crate::runtime::retry::retrying;
use crate::store::{Location, Object};
use crate::{Error, Result, Storage};

/// An object store gives this many keys in one reply.
const PAGE_KEYS: usize = 1000;
/// Every query pays for these, also one that searches nothing.
const FOOTERS_READ_AHEAD: usize = 8;

type Files = Vec<(String, Arc<Object>)>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Owner {
    /// The snapshot of the listed directory names it as its part.
    Snapshot,
    /// We wrote it to the listed directory, without a snapshot.
    Unrecorded,
    /// It is a part of a dataset above or below the listed directory.
    OtherDataset,
    Foreign,
}

#[derive(Clone, Debug)]
pub(crate) struct ListedFile {
    /// Its path below the directory, or below the fixed part of the glob.
    pub path: String,
    pub object: Arc<Object>,
    pub owner: Owner,
    pub summary: Option<Summary>,
}

#[derive(Debug, Default)]
pub(crate) struct Listing {
    /// In the order of their rows.
    pub files: Vec<ListedFile>,
    /// Whether the path named one file outright.
    pub is_file: bool,
    /// The number of the snapshot that the files were read by, or 0.
    pub revision: u64,
    pub indexes: Option<IndexFiles>,
    /// The directory's own `_hry/`, which may be empty.
    pub(super) head: Option<Head>,
    /// The directory's own files that are not, or are no longer, committed.
    pub(super) leftovers: Files,
    /// The directory's own markers in `_hry_pending/`.
    pub(super) pending: Vec<String>,
    /// Why readers must not take `files` for the table.
    pub(super) fault: Option<(String, &'static str)>,
}

const UNFINISHED: &str = "a write to it is unfinished; run that write again";
const MISSING: &str = "this part of the dataset is missing; restore it, or remove the dataset's `_hry` to read the files that are there";

impl Listing {
    pub(super) fn check(&self) -> Result<()> {
        self.fault.as_ref().map_or(Ok(()), |(file, fault)| Err(invalid!("{fault}")).in_file(file))
    }
}

/// Lists a file, a directory or a glob.
pub(crate) fn list(storage: &Storage, path: &str) -> Result<Listing> {
    let location = storage.locate(path)?;
    if let Some(object) = storage.file(&location)? {
        let file = ListedFile { path: String::new(), object, owner: Owner::Foreign, summary: None };
        let indexes = IndexFiles::beside(storage, &location).ok().filter(|_| !location.is_pipe());
        return Ok(Listing { files: vec![file], is_file: true, indexes, ..Listing::default() });
    }
    let mut listing = list_directory(storage, &location, &Selector::default())?;
    listing.check()?;
    if let Some(wildcard) = path.find(['*', '?', '[']).filter(|_| listing.files.is_empty()) {
        let (fixed, glob) = path.split_at(names::directory(&path[..wildcard]).len());
        let root =
            if fixed.is_empty() { Location::working_directory() } else { storage.locate(fixed)? };
        let selector = Selector::glob(glob.trim_end_matches('/')).in_file(path)?;
        listing = Listing { head: None, ..list_directory(storage, &root, &selector)? };
        listing.check()?;
    }
    if listing.files.is_empty() {
        return Err(if location.is_directory() { Error::NoFiles } else { Error::NotFound })
            .in_file(path);
    }
    Ok(listing)
}

/// A directory that may have snapshots, and where it lies.
struct Scope {
    root: Location,
    /// The way to it from the listed directory, if it is below.
    down: String,
    /// The way from it to the listed directory, if it is above.
    up: String,
    head: Head,
    pending: Vec<String>,
}

impl Scope {
    fn is_own(&self) -> bool {
        self.down.is_empty() && self.up.is_empty()
    }

    /// A listed path as this scope's snapshot spells it.
    fn inner_path(&self, listed: &str) -> Option<String> {
        Some(format!("{}{}", self.up, listed.strip_prefix(&self.down)?))
    }

    fn listed_path(&self, inner: &str) -> Option<String> {
        Some(format!("{}{}", self.down, inner.strip_prefix(&self.up)?))
    }

    fn has_part(&self, path: &str, name: PartName) -> bool {
        let is_pending = self.pending.iter().any(|write| write == name.write);
        path.starts_with(&self.down) && (is_pending || self.head.has_id(name.dataset))
    }
}

/// One pass over a directory.
struct Survey<'a> {
    storage: &'a Storage,
    root: &'a Location,
    selector: &'a Selector,
    files: Files,
    /// Outer ones come first.
    scopes: Vec<Scope>,
}

pub(super) fn list_directory(
    storage: &Storage,
    root: &Location,
    selector: &Selector,
) -> Result<Listing> {
    retrying(|| {
        let listed_at = Moment::now();
        let listed = root.list(|path| selector.enters(path))?;
        let is_one_reply = root.is_remote() && listed.len() < PAGE_KEYS;
        let mut survey = Survey { storage, root, selector, files: Vec::new(), scopes: Vec::new() };
        let meta = survey.sort_out(listed);

        // A short listing that agrees with the snapshot in it needs no second request.
        if is_one_reply {
            let footers = survey.start_index_footers(&meta[""]);
            survey.find_scopes(&meta, Some(listed_at))?;
            footers.into_iter().try_for_each(|footer| footer?.wait())?;
            if survey.is_settled() {
                return survey.resolve();
            }
        }
        survey.find_scopes(&meta, None)?;
        survey.resolve()
    })
}

/// The files in `_hry/` and the names in `_hry_pending/` of one directory.
#[derive(Default)]
struct Meta {
    files: Files,
    pending: Vec<String>,
}

impl Survey<'_> {
    /// Keeps the data files, and gives the others by the directory that they describe.
    fn sort_out(&mut self, listed: Files) -> BTreeMap<String, Meta> {
        let mut meta = BTreeMap::from([(String::new(), Meta::default())]);
        for (path, object) in listed {
            let folder = names::directory(&path).trim_end_matches('/');
            let owner = || names::directory(folder).to_owned();
            let name = || names::file_name(&path).to_owned();
            match names::file_name(folder) {
                META => meta.entry(owner()).or_default().files.push((name(), object)),
                PENDING => meta.entry(owner()).or_default().pending.push(name()),
                _ if path.split('/').any(|name| name == META || name == PENDING) => {}
                _ if self.selector.takes(&path) => self.files.push((path, object)),
                _ => {}
            }
        }
        meta
    }

    /// Reads the footers of indexes beside the snapshot, which saves a search one round.
    fn start_index_footers(&self, meta: &Meta) -> Vec<Result<Pipeline<()>>> {
        let indexes = meta.files.iter().filter(|(name, _)| name.ends_with(INDEX_SUFFIX));
        let start = |(_, object): &(String, Arc<Object>)| {
            let object = Arc::clone(object);
            let storage = self.storage.clone();
            Pipeline::start(move || {
                index_files::read_ahead(&storage, &object);
                Ok(())
            })
        };
        indexes.take(FOOTERS_READ_AHEAD).map(start).collect()
    }

    /// With `listed_at`, it trusts what the listing showed of `_hry/`.
    fn find_scopes(
        &mut self,
        meta: &BTreeMap<String, Meta>,
        listed_at: Option<Moment>,
    ) -> Result<()> {
        self.scopes.clear();
        for (down, Meta { files, pending }) in meta {
            let root = if down.is_empty() { self.root.clone() } else { self.root.join(down)? };
            let head = match listed_at {
                Some(listed_at) => Head::of_files(self.storage, files, listed_at)?,
                None => Head::read(self.storage, &root)?,
            };
            let pending = pending.clone();
            self.scopes.push(Scope { root, down: down.clone(), up: String::new(), head, pending });
        }
        self.find_scopes_above()?;
        if listed_at.is_none() {
            self.find_new_scopes()?;
        }
        Ok(())
    }

    /// The parts with an id that no scope claims: copies, unless their dataset is yet to be found.
    fn strays(&self) -> impl Iterator<Item = &str> {
        let is_stray = |path: &&str| {
            PartName::of(path)
                .is_some_and(|name| name.dataset.is_some() && self.scope_of(path, name).is_none())
        };
        self.files.iter().map(|(path, _)| path.as_str()).filter(is_stray)
    }

    /// The innermost, since a copy of a dataset may lie within the original.
    fn scope_of(&self, path: &str, name: PartName) -> Option<usize> {
        self.scopes.iter().rposition(|scope| scope.has_part(path, name))
    }

    fn find_scopes_above(&mut self) -> Result<()> {
        let is_unrecorded =
            |(path, _): &(String, _)| PartName::of(path).is_some_and(|name| name.dataset.is_none());
        let may_be_pending = self.files.iter().any(is_unrecorded);
        let mut directory = self.root.clone();
        let mut up = String::new();
        while let Some((root, name)) = directory.step_up() {
            let is_partition = name.contains('=');
            let has_strays = self.strays().next().is_some();
            if !is_partition && !has_strays {
                break;
            }
            let head = match Head::read(self.storage, &root) {
                // The user may have no right to look above.
                Err(_) if !(is_partition && has_strays) => break,
                head => head?,
            };
            let markers =
                if may_be_pending { root.join(PENDING)?.list(|_| true)? } else { Vec::new() };
            let pending = markers.into_iter().map(|(write, _)| write).collect();
            up = format!("{name}/{up}");
            directory = root.clone();
            self.scopes
                .insert(0, Scope { root, down: String::new(), up: up.clone(), head, pending });
        }
        Ok(())
    }

    /// Finds the datasets that were begun while the listing ran.
    fn find_new_scopes(&mut self) -> Result<()> {
        let mut directories = BTreeSet::new();
        for path in self.strays() {
            let above = path.match_indices('/').map(|(slash, _)| &path[..=slash]);
            // A dataset's own directory may itself be named like a partition, but that is rare.
            directories
                .extend(above.filter(|down| names::partition(down).is_empty()).map(str::to_owned));
        }
        for down in directories {
            if self.scopes.iter().all(|scope| scope.down != down) {
                let root = self.root.join(&down)?;
                let head = Head::read(self.storage, &root)?;
                self.scopes.push(Scope {
                    root,
                    down,
                    up: String::new(),
                    head,
                    pending: Vec::new(),
                });
            }
        }
        Ok(())
    }

    /// Whether the listing shows no sign of a write that was under way.
    fn is_settled(&self) -> bool {
        let mut named = BTreeSet::new();
        for scope in &self.scopes {
            let paths =
                scope.head.snapshot.files.iter().filter_map(|entry| scope.listed_path(&entry.path));
            named.extend(paths.filter(|path| self.selector.takes(path)));
        }
        let has_id = |path| PartName::of(path).is_some_and(|name| name.dataset.is_some());
        let all_named = self.files.iter().all(|(path, _)| named.remove(path) || !has_id(path));
        all_named && named.is_empty()
    }

    fn resolve(mut self) -> Result<Listing> {
        let mut listing = Listing::default();
        let mut objects: HashMap<_, _> = std::mem::take(&mut self.files).into_iter().collect();
        // For each file that a snapshot names: its scope and its place there.
        let mut places = HashMap::new();
        for (index, scope) in self.scopes.iter().enumerate() {
            let is_unfinished = scope.pending.iter().any(|write| !names::is_insert(write));
            if is_unfinished && scope.head.number() == 0 {
                listing.fault = Some((scope.root.to_string(), UNFINISHED));
            }
            for (position, entry) in scope.head.snapshot.files.iter().enumerate() {
                let path = scope.listed_path(&entry.path);
                let Some(path) = path.filter(|path| self.selector.takes(path)) else { continue };
                if entry.size.is_some() && !objects.contains_key(&path) {
                    let location = self.root.join(&path)?;
                    if let Some(object) = location.stat()? {
                        objects.insert(path.clone(), object);
                    } else if Head::read(self.storage, &scope.root)?.number() != scope.head.number()
                    {
                        return Err(Error::Removed).in_file(location);
                    } else {
                        listing.fault = Some((location.to_string(), MISSING));
                    }
                }
                places.insert(path, (index, position));
            }
        }

        let mut ranked = Vec::new();
        for (path, object) in objects {
            let place = places.get(&path).copied();
            if let Some(scope) = self.hiding_scope(&path, &object, place.is_some()) {
                listing.leftovers.extend(scope.is_own().then_some((path, object)));
            } else {
                let position = place.map_or(usize::MAX, |(_, position)| position);
                ranked.push((
                    self.group(&path).to_owned(),
                    position,
                    self.describe(path, object, place),
                ));
            }
        }
        let natural = |a: &str, b: &str| natord::compare(a, b).then_with(|| a.cmp(b));
        ranked.sort_by(|a, b| {
            natural(&a.0, &b.0).then(a.1.cmp(&b.1)).then_with(|| natural(&a.2.path, &b.2.path))
        });
        listing.files = ranked.into_iter().map(|(.., file)| file).collect();

        let numbers = self.scopes.iter().map(|scope| scope.head.number());
        let indexes = self.scopes.iter().flat_map(|scope| scope.head.indexes.iter().cloned());
        let indexes = IndexFiles::within(self.storage, self.root, Some(indexes.collect()))?;
        // An edit of another dataset could not remove its rows from an index that is here.
        let is_alone = self.scopes.iter().all(|scope| scope.is_own() || scope.head.number() == 0);
        listing.indexes =
            Some(IndexFiles { is_own: is_alone && self.selector.takes_all(), ..indexes });
        listing.revision = numbers.into_iter().find(|&number| number > 0).unwrap_or(0);
        if let Some(own) = self.scopes.into_iter().find(Scope::is_own) {
            listing.head = Some(own.head);
            listing.pending = own.pending;
        }
        Ok(listing)
    }

    /// The scope in which a file is not committed, or has been replaced.
    fn hiding_scope(&self, path: &str, object: &Object, is_named: bool) -> Option<&Scope> {
        if let Some(index) = PartName::of(path).and_then(|name| self.scope_of(path, name)) {
            return (!is_named).then_some(&self.scopes[index]);
        }
        let has_replaced = |scope: &&Scope| {
            scope.inner_path(path).is_some_and(|path| scope.head.has_replaced(&path, object))
        };
        self.scopes.iter().find(has_replaced)
    }

    /// Files come in the natural order of their groups. Within a partition of a dataset, they come
    /// in the order of its snapshot.
    fn group<'a>(&self, path: &'a str) -> &'a str {
        let holds = |scope: &&Scope| scope.head.number() > 0 && path.starts_with(&scope.down);
        let Some(scope) = self.scopes.iter().rfind(holds) else { return path };
        &path[..scope.down.len().max(names::partition(path).len())]
    }

    fn describe(
        &self,
        path: String,
        object: Arc<Object>,
        place: Option<(usize, usize)>,
    ) -> ListedFile {
        let named = place.map(|(index, position)| {
            let scope = &self.scopes[index];
            (scope, &scope.head.snapshot.files[position])
        });
        let is_in_layout =
            names::directory(&path).split_terminator('/').all(|name| name.contains('='));
        let owner = match named {
            Some((scope, _)) if !scope.is_own() => Owner::OtherDataset,
            Some((_, entry)) if entry.size.is_some() => Owner::Snapshot,
            _ if is_in_layout && PartName::of(&path).is_some_and(|name| name.dataset.is_none()) => {
                Owner::Unrecorded
            }
            _ => Owner::Foreign,
        };
        // Another tool may have saved a part again.
        let entry = named.map(|(_, entry)| entry).filter(|entry| entry.size == Some(object.size));
        let summary = entry.and_then(|entry| entry.summary.clone());
        ListedFile { path, object, owner, summary }
    }
}
