fn main() -> std::process::ExitCode {
    fleet_agent::agent::daemon::main()
}
