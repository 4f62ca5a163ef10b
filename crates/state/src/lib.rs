//! The records in the work bucket, and their transitions. Nothing here does I/O.

pub mod abandoned;
pub mod advice;
pub mod capture;
pub mod column;
pub mod keys;
pub mod masks;
pub mod pipeline;
pub mod progress;
pub mod reconcile;
pub mod rename;
pub mod report;
pub mod resume;
pub mod run;
pub mod source;
pub mod stream;
pub mod task;
pub mod teardown;
pub mod transition;
pub mod triggers;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[cfg(test)]
mod testing;
