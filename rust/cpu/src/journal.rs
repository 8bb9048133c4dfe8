//! What a program has written over state, so that an error can put it back.

#[derive(Default)]
pub struct Journal {
    runs: Vec<(*mut u8, usize)>,
    bytes: Vec<u8>,
}

impl Journal {
    /// Keeps `len` elements from `start` on.
    ///
    /// # Safety
    /// They are readable now, and writable by this thread alone when the journal is dropped.
    pub unsafe fn keep<T>(&mut self, start: *mut T, len: usize) {
        let (start, len) = (start.cast::<u8>(), len * size_of::<T>());
        // SAFETY: the caller's contract.
        self.bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(start, len) });
        self.runs.push((start, len));
    }

    /// Lets the writes stand. Without this, dropping the journal takes them back.
    pub fn commit(mut self) {
        self.runs.clear();
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        let mut end = self.bytes.len();
        for &(start, len) in self.runs.iter().rev() {
            end -= len;
            // SAFETY: the contract of `keep`.
            unsafe { start.copy_from_nonoverlapping(self.bytes[end..].as_ptr(), len) };
        }
    }
}
