//! Our FP8 types against PyTorch's.

use std::process::{Command, ExitCode};

use ccl_core::fp8::{F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz};
use half::bf16;
use libtest_mimic::{Arguments, Failed, Trial};

const PYTHON: &str = "CCL_TEST_PYTHON";

/// Writes for each type the f32 of each code, and then the code of each bf16. PyTorch does not saturate,
/// so the script clamps all but an infinity that the type has.
const SCRIPT: &str = "
import sys, torch
values = torch.arange(65536).to(torch.uint16).view(torch.bfloat16)
for dtype in torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz:
    codes = torch.arange(256).to(torch.uint8).view(dtype)
    clamped = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    clamped = values.where(values.isinf() & codes.float().isinf().any(), clamped)
    for result in codes.float(), clamped.to(dtype):
        sys.stdout.buffer.write(bytes(result.view(torch.uint8).tolist()))
";

fn main() -> ExitCode {
    let skip = std::env::var_os(PYTHON).is_none();
    let reason = if skip { format!("needs {PYTHON}, a Python with torch") } else { String::new() };
    let trial = Trial::test("fp8_is_pytorchs_in_range_and_saturates_beyond", compare);
    let trial = trial.with_ignored_flag(skip).with_kind(reason);
    libtest_mimic::run(&Arguments::from_args(), vec![trial]).exit_code()
}

fn compare() -> Result<(), Failed> {
    const BYTES: usize = 4 * 256 + 65536;
    let output = Command::new(std::env::var(PYTHON)?).args(["-c", SCRIPT]).output()?;
    assert_eq!(output.stdout.len(), 4 * BYTES, "{}", String::from_utf8_lossy(&output.stderr));
    let mut tables = output.stdout.chunks(BYTES);
    macro_rules! check {
        ($($type:ident: $nan:literal),*) => {$(
            let (decode, encode) =
                (|code| $type::from_bits(code).to_f32(), |value| $type::from_f32(value).to_bits());
            check(stringify!($type), tables.next().unwrap(), decode, encode, $nan);
        )*};
    }
    check!(F8E4M3: 0x7f, F8E5M2: 0x7f, F8E4M3Fnuz: 0x80, F8E5M2Fnuz: 0x80);
    Ok(())
}

fn check(name: &str, table: &[u8], decode: fn(u8) -> f32, encode: fn(f32) -> u8, nan: u8) {
    let (values, codes) = table.split_at(4 * 256);
    for (code, &theirs) in (0..=u8::MAX).zip(values.as_chunks().0) {
        let (ours, theirs) = (decode(code), f32::from_ne_bytes(theirs));
        let is_same = ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan();
        assert!(is_same, "{name} {code}");
    }
    for (bits, &theirs) in (0..=u16::MAX).zip(codes) {
        let value = bf16::from_bits(bits).to_f32();
        assert_eq!(encode(value), if value.is_nan() { nan } else { theirs }, "{name} {value:e}");
    }
}
