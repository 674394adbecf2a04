//! The lock-free reads of a lane's log, compiled on loom's atomics.

#[path = "../src/lane/ring.rs"]
mod ring;

use loom::sync::{Arc, atomic};
use ring::Ring;

fn entry(seq: u64) -> [u64; 2] {
    [seq + 1, (seq + 1) * 10]
}

#[test]
fn a_reader_gets_a_whole_entry_or_none_while_the_writer_laps_it() {
    static OUTCOMES: std::sync::Mutex<[bool; 2]> = std::sync::Mutex::new([false; 2]);
    for seq in 0..2 {
        loom::model(move || {
            let ring = Arc::new(Ring::new(2));
            // loom would never delay a reader on the main thread until after the writer's stores.
            let reader = ring.clone();
            let reader = loom::thread::spawn(move || reader.get(seq));
            for seq in 0..4 {
                assert_eq!(ring.last_word(0), seq);
                assert_eq!(ring.push(entry(seq)), seq);
            }
            let found = reader.join().unwrap();
            assert!(found.is_none_or(|words| words == entry(seq)), "{found:?}");
            OUTCOMES.lock().unwrap()[usize::from(found.is_some())] = true;
            assert_eq!((ring.len(), ring.get(3), ring.get(1)), (4, Some(entry(3)), None));
        });
    }
    assert_eq!(*OUTCOMES.lock().unwrap(), [true; 2]);
}
