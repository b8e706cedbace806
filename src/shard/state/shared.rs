//! Copies of the state share their parts until one of them changes a part.
//!
//! So a checkpoint or a new leader copies pointers, and a part is copied only by the first change to it afterwards.

use std::ops::{Deref, DerefMut};

// Unlike the standard one, this finds that it is the only owner without an atomic write. Each message needs that.
use triomphe::Arc;

#[cfg(test)]
thread_local! {
    /// Counts each look at a topic, a group or a lane, which is how tests measure a turn's work.
    pub static LOOKS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// A value that is copied on write.
#[derive(Debug, Default)]
pub struct Shared<T>(Arc<T>);

impl<T> From<T> for Shared<T> {
    fn from(value: T) -> Self {
        Self(Arc::new(value))
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        #[cfg(test)]
        LOOKS.set(LOOKS.get() + 1);
        &self.0
    }
}

impl<T: Clone> DerefMut for Shared<T> {
    fn deref_mut(&mut self) -> &mut T {
        Arc::make_mut(&mut self.0)
    }
}
