//! What a program has written over state, so that an error can put it back.

#[derive(Default)]
pub struct Journal {
    runs: Vec<(*mut u8, usize)>,
    /// Whether each run was all zeros, as the new pages of a cache are. The others are in `bytes`.
    were_zeros: Vec<bool>,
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
        let old = unsafe { std::slice::from_raw_parts(start, len) };
        let is_zeros = old.iter().fold(0, |all, byte| all | byte) == 0;
        self.bytes.extend_from_slice(if is_zeros { &[] } else { old });
        self.were_zeros.push(is_zeros);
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
        for (&(start, len), &was_zeros) in self.runs.iter().zip(&self.were_zeros).rev() {
            // SAFETY: the contract of `keep`.
            let run = unsafe { std::slice::from_raw_parts_mut(start, len) };
            if was_zeros {
                run.fill(0);
            } else {
                end -= len;
                run.copy_from_slice(&self.bytes[end..][..len]);
            }
        }
    }
}
