//! Memory is freed when its work is done. This is a program of its own, so that it alone allocates.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use ccl::{AsBuffer, Device, Result};

const LEN: usize = 1 << 20;

/// Returns the address that the next allocation gets.
fn next_address() -> Result<usize> {
    Ok(Device::open("cpu")?.zeros::<u8>(LEN)?.as_raw().as_ptr().addr())
}

#[test]
fn a_buffer_with_the_last_handle_to_its_device_is_freed_after_its_work() -> Result<()> {
    let address = next_address()?;
    let (held, released) = mpsc::channel::<()>();
    {
        let device = Device::open("cpu")?;
        let mut buffer = device.zeros::<u8>(LEN)?;
        assert_eq!(buffer.as_raw().as_ptr().addr(), address, "freed memory is used again");
        device.new_stream()?.run_with(&mut buffer, move |_| released.recv().unwrap_or_default())?;
    }
    assert_ne!(next_address()?, address, "the work is still running");
    drop(held);
    let deadline = Instant::now() + Duration::from_secs(30);
    while next_address()? != address {
        assert!(Instant::now() < deadline, "the buffer was never freed");
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}
