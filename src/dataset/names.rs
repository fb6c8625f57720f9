//! The names of parts, which tell the write and the dataset that they belong to.

use std::time::SystemTime;

/// Holds a dataset's snapshots.
pub(super) const META: &str = "_hry";
/// Holds an empty file for each unfinished write of a directory that has no snapshots.
pub(super) const PENDING: &str = "_hry_pending";

const TIME_DIGITS: usize = 16;

/// The time, so that other tools list parts in the order of their writes, and random digits.
pub(super) fn new_write_id() -> String {
    let micros = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
    format!("{micros:0TIME_DIGITS$}-{:08x}", uuid::Uuid::new_v4().as_u128() as u32)
}

pub(super) fn new_dataset_id() -> String {
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    format!("{:016x}", high ^ low)
}

/// How the names of one write's parts start.
pub(super) fn part_prefix(write: &str, dataset: &str) -> String {
    format!("part-{write}-{dataset}-")
}

/// What the name of one of our parts says.
#[derive(Clone, Copy)]
pub(super) struct PartName<'a> {
    pub write: &'a str,
    /// Parts that were written without snapshots have none.
    pub dataset: Option<&'a str>,
}

impl<'a> PartName<'a> {
    pub fn of(path: &'a str) -> Option<Self> {
        let name = file_name(path).strip_prefix("part-")?;
        let mut fields = name.splitn(4, '-');
        let time = fields.next()?;
        let random = fields.next()?;
        let third = fields.next()?;
        if time.len() != TIME_DIGITS || !time.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let write = &name[..time.len() + 1 + random.len()];
        match random.len() {
            8 if third.len() == 16 && fields.next().is_some() => {
                Some(Self { write, dataset: Some(third) })
            }
            13 if random.starts_with(['c', 'i']) => Some(Self { write, dataset: None }),
            _ => None,
        }
    }
}

/// Whether a write in [`PENDING`] only adds rows, so that the others can be read without it.
pub(super) fn is_insert(write: &str) -> bool {
    write.as_bytes().get(TIME_DIGITS + 1) == Some(&b'i')
}

pub(super) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// The directories of `path`, with their last slash.
pub(super) fn directory(path: &str) -> &str {
    &path[..path.len() - file_name(path).len()]
}

/// The directories of `path` down to its last Hive partition.
pub(super) fn partition(path: &str) -> &str {
    let directory = directory(path);
    let last = directory.rfind('=').and_then(|at| Some(at + directory[at..].find('/')?));
    last.map_or("", |slash| &directory[..=slash])
}
