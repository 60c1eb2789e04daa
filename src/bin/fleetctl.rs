fn main() -> std::process::ExitCode {
    fleet_agent::cli::main()
}
