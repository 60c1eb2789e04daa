//! Randomness from the kernel.

use data_encoding::HEXLOWER;
use ring::rand::{SecureRandom, SystemRandom};
use std::io;

/// `N` unguessable bytes as hexadecimal text.
pub fn token<const N: usize>() -> io::Result<String> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map_err(|_| io::Error::other("no random numbers"))?;
    Ok(HEXLOWER.encode(&bytes))
}

/// Tells one run of a program from another. It is no secret.
pub(crate) fn instance() -> String {
    format!("{:012x}", fastrand::u64(..1 << 48))
}

/// Seeds this thread's jitter and instance ids. `fastrand` alone seeds from the time since boot,
/// which identical devices that lost power together can share.
pub fn seed() {
    use std::hash::{BuildHasher, RandomState};
    fastrand::seed(RandomState::new().hash_one(fastrand::u64(..)));
}
