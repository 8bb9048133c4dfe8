//! Functions without branches, calls or tables, so that a loop over them vectorises.
//!
//! `functions.rs` is compiled for each float type, with the constants of `single.rs` or `double.rs`.

#![allow(clippy::duplicate_mod)]

pub mod double;
mod power;
pub mod single;

pub use self::power::{pow, powf};

/// The first two output words of Philox-4x32-10, for a counter whose upper two words are zero.
#[inline(always)]
pub fn philox(key: u64, counter: u64) -> u64 {
    // Each word sits in the low half of a u64, which is what a vector's widening multiply reads.
    const LOW: u64 = 0xFFFF_FFFF;
    let (mut k0, mut k1) = (key, key >> 32);
    let mut words = [counter, counter >> 32, 0, 0];
    for _ in 0..10 {
        let (p0, p1) = ((words[0] & LOW) * 0xD251_1F53, (words[2] & LOW) * 0xCD9E_8D57);
        words = [(p1 >> 32) ^ words[1] ^ k0, p1, (p0 >> 32) ^ words[3] ^ k1, p0];
        (k0, k1) = (k0.wrapping_add(0x9E37_79B9), k1.wrapping_add(0xBB67_AE85));
    }
    (words[0] & LOW) | words[1] << 32
}
