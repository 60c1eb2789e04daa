//! This process's resource limits.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The usual soft limit of 1,024 would be reached at as many tunnelled connections.
pub fn allow_many_files() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // Where this fails, opening a socket says so later.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
