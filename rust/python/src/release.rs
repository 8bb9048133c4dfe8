//! Letting go of borrowed memory.
//!
//! Its owner may hold a tensor that borrows in turn, and so on. Dropping such a chain link within
//! link would overflow the stack.

use std::any::Any;
use std::cell::RefCell;

thread_local! {
    /// While an owner is being dropped, those that wait for it.
    static WAITING: RefCell<Option<Vec<Box<dyn Any>>>> = const { RefCell::new(None) };
}

/// Something that is dropped after any other of its kind that this thread is dropping.
pub struct Owner(Option<Box<dyn Any + Send>>);

impl Owner {
    pub fn new(owner: impl Any + Send) -> Owner {
        Owner(Some(Box::new(owner)))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let Some(owner) = self.0.take() else { return };
        // A thread that is ending has no list, and drops it with the closure.
        let is_first = WAITING.try_with(|waiting| {
            let mut waiting = waiting.borrow_mut();
            let is_first = waiting.is_none();
            waiting.get_or_insert_default().push(owner);
            is_first
        });
        if is_first == Ok(true) {
            while let Some(next) = WAITING.with_borrow_mut(|waiting| waiting.as_mut()?.pop()) {
                drop(next);
            }
            WAITING.take();
        }
    }
}
