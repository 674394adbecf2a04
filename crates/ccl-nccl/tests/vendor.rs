//! Every device call of this vendor, on a real device.

fn main() -> std::process::ExitCode {
    ccl_gpu::conformance::main::<ccl_nccl::Cuda>()
}
