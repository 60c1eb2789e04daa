// musl's own allocator is slow, and maps each large buffer afresh: it halves the tunnel's speed.
#[cfg(target_env = "musl")]
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

fn main() -> std::process::ExitCode {
    fleet_agent::cli::main()
}
