//! What must hold of each decoder on any bytes. The seeded tests and the fuzz targets share this.

use ccl_core::codec::{decode, encode};
use ccl_net::Secret;
use ccl_net::handshake::{Policy, Stage};
use ccl_store::journal::Record;
use ccl_store::wire::{Decoder, read_value};

/// The requests in `bytes` when they arrive in pieces, encoded again, and whether an error followed.
pub fn requests_in(bytes: &[u8], piece: usize) -> (Vec<u8>, bool) {
    let (mut decoder, mut buffer, mut encoded) = (Decoder::default(), Vec::new(), Vec::new());
    for piece in bytes.chunks(piece) {
        buffer.extend(piece);
        let mut rest = &buffer[..];
        loop {
            match decoder.decode(&mut rest) {
                Ok(Some(request)) => request.encode(&mut encoded).unwrap(),
                Ok(None) => break,
                Err(_) => return (encoded, true),
            }
        }
        buffer = rest.to_vec();
    }
    (encoded, false)
}

/// Requests say what their bytes said, however those were cut up.
pub fn request(bytes: &[u8]) {
    let whole = requests_in(bytes, usize::MAX);
    assert!(bytes.starts_with(&whole.0));
    assert_eq!(requests_in(bytes, 3), whole);
}

/// A value is the bytes after its length, and no more are read.
pub fn reply(bytes: &[u8]) {
    let mut rest = bytes;
    if let Ok(value) = read_value(&mut rest) {
        assert_eq!([&(value.len() as u64).to_ne_bytes()[..], &value, rest].concat(), bytes);
    }
}

/// Whole records are taken, and nothing of a torn one.
pub fn journal(bytes: &[u8]) {
    let (mut rest, mut encoded) = (bytes, Vec::new());
    while let Ok(Some(record)) = Record::decode(&mut rest) {
        record.encode(&mut encoded);
    }
    assert_eq!([&encoded, rest].concat(), bytes);
}

/// What a client opens with: PyTorch's validate, and a ping.
pub fn hello() -> Vec<u8> {
    [&[0][..], &0x3C85_F7CEu32.to_ne_bytes(), &[13], b"ccl1"].concat()
}

/// Without a secret, just the opening and a whole greeting get in. With one, no bytes that were
/// chosen before the challenge do, nor do they get the listener's proof.
pub fn handshake(bytes: &[u8]) {
    let shake = |secret, greeting| {
        let policy = Policy { secret, purpose: "test".to_owned(), greeting };
        let (mut stage, mut rest, mut said) = (Stage::Hello, bytes, Vec::new());
        while let Some((message, after)) = rest.split_at_checked(policy.expects(stage)) {
            match policy.answer(stage, message, &mut said) {
                Ok(Some(next)) => (stage, rest) = (next, after),
                end => return (end.is_ok(), said),
            }
        }
        (false, said)
    };
    assert_eq!(shake(None, None), (bytes.starts_with(&hello()[..5]), vec![]));
    assert_eq!(shake(None, Some(4)).0, bytes.starts_with(&hello()) && bytes.len() >= 14);
    for greeting in [None, Some(4)] {
        let (is_in, said) = shake(Some(Secret::new("secret").unwrap()), greeting);
        // At most the challenge, its nonce and the refusal.
        assert!(!is_in && said.len() <= 4 + 32 + 1);
    }
}

/// Nothing panics, and what decodes survives another trip.
pub fn codec(bytes: &[u8]) {
    if let Ok(value) = decode::<serde_json::Value>(bytes) {
        assert_eq!(decode::<serde_json::Value>(&encode(&value).unwrap()).unwrap(), value);
    }
    if let Ok(error) = decode::<ccl_core::Error>(bytes) {
        assert_eq!(decode::<ccl_core::Error>(&encode(&error).unwrap()).unwrap(), error);
    }
}
