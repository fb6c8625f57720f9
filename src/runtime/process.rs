//! Thread pools that survive `fork`, which Python's data loaders use and which copies no threads.

use parking_lot::Mutex;

/// A value that each process makes for itself. One that was inherited is neither used nor dropped.
pub(crate) struct PerProcess<T: 'static>(Mutex<Option<(u32, &'static T)>>);

impl<T> PerProcess<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    pub fn get<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&'static T, E> {
        let (mut held, process) = (self.0.lock(), std::process::id());
        match *held {
            Some((owner, value)) if owner == process => Ok(value),
            _ => Ok(held.insert((process, Box::leak(Box::new(make()?)))).1),
        }
    }
}
