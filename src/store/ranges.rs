//! Planning which ranges to request.

use std::ops::Range;

/// A gap that takes longer to read than a request takes is never bridged.
const MAX_GAP: u64 = 1 << 20;

/// Sorted, disjoint ranges that cover `wanted`. The smallest gaps are bridged: all those up to
/// `free_gap` bytes, and others while the bytes wasted stay below the bytes wanted.
pub(super) fn plan(wanted: &[Range<u64>], free_gap: u64) -> Vec<Range<u64>> {
    let needed = touching(wanted, free_gap);
    let mut gaps: Vec<u64> = needed.windows(2).map(|pair| pair[1].start - pair[0].end).collect();
    gaps.sort_unstable();
    let mut allowance: u64 = wanted.iter().map(|range| range.end - range.start).sum();
    let mut widest = 0;
    for equal in gaps.chunk_by(|a, b| a == b).take_while(|equal| equal[0] <= MAX_GAP) {
        let Some(left) = allowance.checked_sub(equal.iter().sum()) else { break };
        (allowance, widest) = (left, equal[0]);
    }
    bridge(needed, widest)
}

/// The same, with only the gaps up to `free_gap` bridged.
pub(super) fn touching(wanted: &[Range<u64>], free_gap: u64) -> Vec<Range<u64>> {
    let mut sorted: Vec<_> = wanted.iter().filter(|range| !range.is_empty()).cloned().collect();
    sorted.sort_unstable_by_key(|range| range.start);
    bridge(sorted, free_gap)
}

fn bridge(mut sorted: Vec<Range<u64>>, gap: u64) -> Vec<Range<u64>> {
    sorted.dedup_by(|next, last| {
        let near = next.start <= last.end + gap;
        if near {
            last.end = last.end.max(next.end);
        }
        near
    });
    sorted
}

#[cfg(test)]
mod tests {
    use super::plan;

    #[test]
    fn bridges_small_gaps_while_waste_stays_below_what_is_wanted() {
        assert_eq!(plan(&[900..910, 0..10, 15..25, 5..12, 7..7], 0), [0..25, 900..910]);
        assert_eq!(plan(&[0..10, 100..110, 200..210], 0), [0..10, 100..110, 200..210]);
        assert_eq!(plan(&[0..10, 100..110, 300..310], 90), [0..110, 300..310]);
    }
}
