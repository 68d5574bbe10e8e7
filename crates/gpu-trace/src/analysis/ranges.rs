//! Sets of address ranges that do not overlap, by their starts.

use std::collections::BTreeMap;

use crate::analysis::trace::Range;

pub(crate) fn put(segments: &mut BTreeMap<u64, Range>, range: Range) {
    cut(segments, &range);
    if range.end() > range.address {
        segments.insert(range.address, range);
    }
}

pub(crate) fn cut(segments: &mut BTreeMap<u64, Range>, range: &Range) {
    while let Some((_, &old)) = segments.range(..range.end()).next_back()
        && old.end() > range.address
    {
        segments.remove(&old.address);
        for (address, end) in [(old.address, range.address), (range.end(), old.end())] {
            if address < end {
                segments.insert(address, Range { address, bytes: end - address, ..old });
            }
        }
    }
}
