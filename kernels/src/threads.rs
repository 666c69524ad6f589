//! Sharing work out among libtorch's threads.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::OnceLock;

/// Waking another thread takes about as long as this many 8-bit multiply-adds.
const LEAST_SHARED_WORK: usize = 1 << 19;

/// Calls `task` with each number below `count`. `work` is that of all, in multiply-adds. Within a
/// task, a further call runs on the task's own thread.
pub fn for_each(count: usize, work: usize, task: impl Fn(usize) + Sync) {
    #[cfg(feature = "libtorch")]
    if count > 1 && work >= LEAST_SHARED_WORK {
        return crate::libtorch::parallel_for(count, &|range| range.for_each(&task));
    }
    let _ = work;
    (0..count).for_each(task);
}

/// Like [`for_each`], and keeps the results.
pub fn map<T: Send + Sync>(count: usize, work: usize, task: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let results: Vec<OnceLock<T>> = (0..count).map(|_| OnceLock::new()).collect();
    for_each(count, work, |index| {
        results[index].get_or_init(|| task(index));
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

/// The part at `index` of `all`, when that is cut into parts of `size`.
pub fn part(all: &Range<usize>, size: usize, index: usize) -> Range<usize> {
    let start = all.start + index * size;
    start..all.end.min(start + size)
}

/// Some columns of some rows of a row-major matrix. No other tile has any of them.
pub struct Tile<'a, T> {
    start: *mut T,
    width: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    matrix: PhantomData<&'a mut [T]>,
}

// SAFETY: a shared tile gives no access to its elements.
unsafe impl<T: Send> Sync for Tile<'_, T> {}

impl<'a, T: Send> Tile<'a, T> {
    /// All of `matrix`, whose rows have this `width`, which is not 0.
    pub fn whole(matrix: &'a mut [T], width: usize) -> Self {
        let rows = 0..matrix.len() / width;
        Self { start: matrix.as_mut_ptr(), width, rows, columns: 0..width, matrix: PhantomData }
    }

    /// The tile's elements in this row of the matrix.
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(self.rows.contains(&row));
        let offset = row * self.width + self.columns.start;
        // SAFETY: they lie in the matrix, and belong to this tile alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), self.columns.len()) }
    }

    /// Cuts it into tiles of this size, and shares those out, column after column.
    pub fn share_out(
        &mut self,
        [height, width]: [usize; 2],
        work: usize,
        task: impl Fn(Tile<T>) + Sync,
    ) {
        let whole = &*self;
        let down = whole.rows.len().div_ceil(height);
        for_each(down * whole.columns.len().div_ceil(width), work, |index| {
            let rows = part(&whole.rows, height, index % down);
            let columns = part(&whole.columns, width, index / down);
            task(Tile { rows, columns, ..*whole });
        });
    }
}
