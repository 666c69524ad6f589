//! libtorch's own `parallel_for`.

use std::ffi::c_void;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};

type Task<'a> = &'a (dyn Fn(Range<usize>) + Sync);

unsafe extern "C" {
    fn torch_parallel_for(
        begin: i64,
        end: i64,
        grain_size: i64,
        function: unsafe extern "C" fn(i64, i64, *mut c_void),
        context: *mut c_void,
    ) -> i32;
}

struct Job<'a> {
    task: Task<'a>,
    has_failed: AtomicBool,
}

unsafe extern "C" fn run_part(begin: i64, end: i64, context: *mut c_void) {
    // SAFETY: it is the job of `parallel_for`, which waits for all parts.
    let job = unsafe { &*context.cast::<Job>() };
    if catch_unwind(AssertUnwindSafe(|| (job.task)(begin as usize..end as usize))).is_err() {
        job.has_failed.store(true, Ordering::Relaxed);
    }
}

/// Gives each of libtorch's threads one part of the numbers below `count`.
pub fn parallel_for(count: usize, task: Task) {
    let job = Job { task, has_failed: AtomicBool::new(false) };
    let context = std::ptr::from_ref(&job).cast_mut().cast();
    // SAFETY: `run_part` only reads the job, which outlives the call.
    let status = unsafe { torch_parallel_for(0, count as i64, 1, run_part, context) };
    assert!(status == 0 && !job.has_failed.into_inner(), "a part of the work failed");
}
