//! Storing the next snapshot, finding out whether that worked, and clearing up after it.
//!
//! Creating a snapshot fails if its number is taken, but old snapshots are deleted, so a stalled
//! write could create one under a number that was taken long ago. A write therefore confirms its
//! commit in the latest snapshot, which names the writes before it. On an object store that costs
//! a request, so there a snapshot is kept for [`LEASE`] twice over, and a quick write need not ask.

use std::sync::Arc;
use std::time::Duration;

use super::Transaction;
use super::proposal::Proposal;
use crate::dataset::head::{Head, snapshot_path};
use crate::runtime::pipeline::map_in_order;
use crate::runtime::retry::pause;
use crate::store::{Location, REMOTE_OPENS, StagedFile};
use crate::{Error, Result};

const LEASE: Duration = Duration::from_secs(5);
/// Each lost race means that another write has won, so this is reached only under a flood.
const MAX_RACES: u32 = 500;
/// Tries at a snapshot that the store fails to take, each with the client's own retries.
const MAX_FAILURES: u32 = 2;
/// An append deletes old snapshots only when there are this many, since it takes a request.
const TRIMMED_AT_ONCE: usize = 32;

/// Dask and Spark copy the footers of their files to this one, with the bounds of their values.
const PARQUET_SUMMARY: &str = "_metadata";

fn is_leased(root: &Location, head: &Head) -> bool {
    root.is_remote() && head.listed_at.elapsed() < LEASE
}

pub(super) fn commit(transaction: &mut Transaction) -> Result<()> {
    let base = Arc::clone(&transaction.base);
    let mut head = transaction.first_head();
    if !is_leased(&base.root, &head) {
        head = Head::read(&base.storage, &base.root)?;
    }
    for race in 1..MAX_RACES {
        let proposal = transaction.propose(&head)?;
        match store(transaction, &head, &proposal)? {
            None => return clean_up(transaction, &head, &proposal),
            Some(newer) if race == 1 => head = newer,
            Some(_) => {
                std::thread::sleep(pause(race.min(5)));
                head = Head::read(&base.storage, &base.root)?;
            }
        }
    }
    Err(Error::Conflict("others have kept coming first"))
}

/// Stores the snapshot after `head`. If another write has that place, gives the latest head.
fn store(transaction: &mut Transaction, head: &Head, proposal: &Proposal) -> Result<Option<Head>> {
    let base = Arc::clone(&transaction.base);
    let location = base.root.join(&snapshot_path(proposal.snapshot.number()))?;
    let json = proposal.snapshot.encode()?;
    // From here until another write is known to have the place, a snapshot may name the parts.
    transaction.parts.is_kept = true;
    let mut failures = 0;
    loop {
        let outcome = StagedFile::put(location.clone(), &json, false);
        if let Ok(Some(object)) = &outcome {
            base.storage.cached(object, || Ok((proposal.snapshot.clone(), 2 * json.len())))?;
        }
        if outcome.is_ok() && is_leased(&base.root, head) {
            return Ok(None);
        }
        let latest = Head::read(&base.storage, &base.root).map_err(unknown)?;
        match latest.snapshot.writes.since(head.number()) {
            Some([winner, ..]) if *winner == transaction.write => return Ok(None),
            Some([_, ..]) => {
                transaction.parts.is_kept = false;
                if outcome.is_ok() {
                    // The number had been trimmed. No reader looks there.
                    location.delete().ok();
                }
                return Ok(Some(latest));
            }
            None => return Err(unknown(Error::Conflict("too many have followed it"))),
            Some([]) => {}
        }
        let error = outcome.err().unwrap_or(Error::NotFound);
        // A request that has failed may still arrive, but a call to the file system is over.
        if !base.root.is_remote() {
            transaction.parts.is_kept = false;
            return Err(error);
        }
        failures += 1;
        if failures == MAX_FAILURES {
            return Err(unknown(error));
        }
    }
}

fn unknown(error: Error) -> Error {
    match error {
        Error::UnknownOutcome(_) => error,
        cause => Error::UnknownOutcome(cause.into()),
    }
}

fn clean_up(transaction: &Transaction, head: &Head, proposal: &Proposal) -> Result<()> {
    let root = &transaction.base.root;
    let expired = expired_snapshots(root, head);
    let mut paths: Vec<_> =
        head.stored[..expired].iter().map(|(number, _)| snapshot_path(*number)).collect();
    if transaction.only_adds() {
        if root.is_remote() && expired < TRIMMED_AT_ONCE {
            paths.clear();
        }
        paths.extend_from_slice(&proposal.obsolete);
        // These hold no rows, and a later write will remove them.
        root.delete_below(&paths).ok();
        return Ok(());
    }

    // The paths in older snapshots may hold the partition keys of deleted rows.
    let kept = head.stored[expired..].iter().filter(|(_, object)| object.size > 0);
    let kept: Vec<_> = kept.map(|(_, object)| object.location.clone()).collect();
    paths.extend_from_slice(&proposal.obsolete);
    if transaction.removed_files().any(|file| file.owner != super::Owner::Snapshot) {
        paths.push(PARQUET_SUMMARY.to_owned());
    }
    let emptied =
        map_in_order(kept, REMOTE_OPENS, |location| StagedFile::put(location.clone(), &[], true));
    let removed = root
        .delete_below(&paths)
        .and_then(|()| root.delete_below(&transaction.finished_removals()));
    transaction.remove_dead_locks(head);
    emptied.and(removed).map_err(|cause| Error::NotCleanedUp(cause.into()))
}

/// How many of the oldest snapshots may go. The last stays, for listings that miss the new one.
fn expired_snapshots(root: &Location, head: &Head) -> usize {
    let older = &head.stored[..head.stored.len().saturating_sub(1)];
    // The store's own clock has come at least this far.
    let now = head.stored.iter().map(|(_, object)| object.uploaded_at).max().unwrap_or(0);
    let has_expired = |uploaded_at: i64| now - uploaded_at >= 2 * LEASE.as_millis() as i64;
    older
        .iter()
        .take_while(|(_, object)| !root.is_remote() || has_expired(object.uploaded_at))
        .count()
}
