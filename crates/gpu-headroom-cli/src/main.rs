//! The `gpu-headroom` program.

fn main() -> std::process::ExitCode {
    gpu_headroom_cli::main(std::env::args_os()).into()
}
