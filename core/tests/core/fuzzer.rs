//! A seeded mutation fuzzer, which the tests of both crates use.
//!
//! Each target runs a fixed number of rounds, or with `HRY_FUZZ_SECONDS` for that long on new seeds.
//! A failure prints its round's seed, which `HRY_FUZZ_SEED` starts from.

#![expect(unsafe_code, reason = "an allocator is an unsafe trait")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rand::prelude::*;

/// No test has work that needs one allocation of this size.
const MAX_ALLOCATION: usize = 512 << 20;

/// The seed of the latest round of any target.
static SEED: AtomicU64 = AtomicU64::new(0);

/// Refuses huge allocations, which aborts the tests, where the system would merely promise them.
struct Capped;

#[global_allocator]
static ALLOCATOR: Capped = Capped;

fn allows(size: usize) -> bool {
    if size > MAX_ALLOCATION {
        // `eprintln!` would be captured, and lost in the abort.
        writeln!(std::io::stderr(), "HRY_FUZZ_SEED={} allocates {size} bytes", SEED.load(Relaxed))
            .ok();
    }
    size <= MAX_ALLOCATION
}

// SAFETY: each call goes to the system's allocator unchanged, or reports failure.
unsafe impl GlobalAlloc for Capped {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if allows(layout.size()) { unsafe { System.alloc(layout) } } else { std::ptr::null_mut() }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap())
}

/// `round` says whether its input was accepted. A target must see both outcomes.
pub fn fuzz(rounds: u64, mut round: impl FnMut(&mut SmallRng) -> bool) {
    let (start, duration) = (Instant::now(), setting("HRY_FUZZ_SECONDS").map(Duration::from_secs));
    let first = setting("HRY_FUZZ_SEED")
        .unwrap_or_else(|| duration.map_or(0, |_| rand::random::<u32>().into()));
    let (mut done, mut accepted) = (0, 0);
    while duration.map_or(done < rounds, |duration| start.elapsed() < duration) {
        let seed = first + done;
        SEED.store(seed, Relaxed);
        let outcome = catch_unwind(AssertUnwindSafe(|| round(&mut SmallRng::seed_from_u64(seed))));
        accepted += u64::from(outcome.unwrap_or_else(|_| panic!("HRY_FUZZ_SEED={seed} fails")));
        done += 1;
    }
    println!("{accepted} of {done} inputs were accepted");
    assert!(0 < accepted && accepted < done);
}

fn edge_number(rng: &mut SmallRng, near: u64) -> u64 {
    let power = 1u64 << rng.random_range(0..64);
    let choices = [
        0,
        1,
        rng.random_range(0..70),
        near.wrapping_add(1),
        near.wrapping_sub(1),
        near.wrapping_mul(2),
        near.wrapping_neg(),
        power,
        power - 1,
        u64::MAX,
    ];
    *choices.choose(rng).unwrap()
}

/// Changes bytes or little-endian numbers in place, near bytes that are not padding.
pub fn mutate_in_place(rng: &mut SmallRng, bytes: &mut [u8]) {
    for _ in 0..*[1, 1, 1, 2, 2, 4].choose(rng).unwrap() {
        let Some(used) = (0..200)
            .take_while(|_| !bytes.is_empty())
            .map(|_| rng.random_range(0..bytes.len()))
            .find(|&at| bytes[at] != 0)
        else {
            return;
        };
        let at = (used + *[0, 0, 0, 1, 2, 4, 8, 16].choose(rng).unwrap()).min(bytes.len() - 1);
        let width = (*[1, 1, 2, 4, 8, 8].choose(rng).unwrap()).min(bytes.len() - at);
        let mut old = [0; 8];
        old[..width].copy_from_slice(&bytes[at..at + width]);
        let old = u64::from_le_bytes(old);
        let new = if rng.random_bool(0.3) {
            old ^ (1 << rng.random_range(0..8 * width))
        } else {
            edge_number(rng, old)
        };
        bytes[at..at + width].copy_from_slice(&new.to_le_bytes()[..width]);
    }
}

/// Also cuts, and splices in a piece of `other`.
pub fn mutate(rng: &mut SmallRng, bytes: &mut Vec<u8>, other: &[u8]) {
    let mut piece = |length: usize| {
        let start = rng.random_range(0..=length);
        start..length.min(start + rng.random_range(0..24))
    };
    let (ours, theirs) = (piece(bytes.len()), piece(other.len()));
    match rng.random_range(0..12) {
        0 => bytes.truncate(ours.start),
        1 => drop(bytes.splice(ours, other[theirs].iter().copied())),
        _ => mutate_in_place(rng, bytes),
    }
}

/// Replaces, repeats or drops words and numbers, and keeps the rest of the syntax.
#[allow(dead_code, reason = "the format crate parses no text")]
pub fn mutate_text(rng: &mut SmallRng, text: &str, other: &str) -> String {
    let tokens = |text: &str| -> Vec<String> {
        let letters: Vec<_> = text.chars().collect();
        let is_word = |letter: &char| letter.is_alphanumeric() || *letter == '_';
        letters.chunk_by(|a, b| is_word(a) && is_word(b)).map(String::from_iter).collect()
    };
    let (mut ours, theirs) = (tokens(text), tokens(other));
    for _ in 0..rng.random_range(1..=2) {
        let word = |tokens: &[String], rng: &mut SmallRng| {
            let is_syntax_due = rng.random_bool(0.1);
            (0..tokens.len())
                .filter(|&at| is_syntax_due || tokens[at].starts_with(char::is_alphanumeric))
                .choose(rng)
        };
        let (Some(at), Some(from)) = (word(&ours, rng), word(&theirs, rng)) else { break };
        ours[at] = match (ours[at].parse(), rng.random_range(0..8)) {
            (_, 0) => String::new(),
            (_, 1) => format!("{0},{0}", ours[at]),
            (Ok(number), 2) => edge_number(rng, number).cast_signed().to_string(),
            (Ok(number), 3..7) => edge_number(rng, number).to_string(),
            _ => theirs[from].clone(),
        };
    }
    ours.concat()
}
