//! Seeded property tests of every decoder.

mod properties;

use ccl_store::journal::Record;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

type Mixed = (i64, i128, u128, char, String, Vec<Option<Option<u16>>>, Option<Option<()>>);

/// Bytes in which opcodes and plausible lengths are common, so that decoders get past the first.
fn noise() -> impl Strategy<Value = Vec<u8>> {
    let piece = prop_oneof![
        (0..20u8).prop_map(|code| vec![code]),
        (0..4u64).prop_map(|length| length.to_ne_bytes().to_vec()),
        vec(any::<u8>(), 0..9),
    ];
    vec(piece, 0..24).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(2000)
    })]

    #[test]
    fn any_bytes_are_decoded_faithfully_or_refused(bytes in noise()) {
        properties::request(&bytes);
        properties::reply(&bytes);
        properties::journal(&bytes);
        properties::codec(&bytes);
    }

    #[test]
    fn no_bytes_pass_a_handshake_that_should_not(opening in 0..16usize, bytes in noise()) {
        let hello = properties::hello();
        properties::handshake(&[&hello[..opening.min(hello.len())], &bytes].concat());
    }

    #[test]
    fn a_request_may_arrive_in_any_pieces(pairs in vec([noise(), noise()], 0..4), piece in 1..40usize) {
        let mut bytes = [&[11][..], &(pairs.len() as u64).to_ne_bytes()].concat();
        for blob in pairs.as_flattened() {
            bytes.extend([&(blob.len() as u64).to_ne_bytes()[..], blob].concat());
        }
        prop_assert_eq!(properties::requests_in(&bytes, piece), (bytes, false));
    }

    #[test]
    fn only_a_whole_record_is_read(key in noise(), value in proptest::option::of(noise())) {
        let (record, mut bytes) = (Record { key: &key, value: value.as_deref() }, Vec::new());
        record.encode(&mut bytes);
        prop_assert_eq!(Record::decode(&mut &bytes[..bytes.len() - 1]), Ok(None));
        prop_assert_eq!(Record::decode(&mut &bytes[..]), Ok(Some(record)));
    }

    #[test]
    fn only_a_whole_value_is_read(value in any::<Mixed>()) {
        let bytes = ccl_core::codec::encode(&value).unwrap();
        let decode = ccl_core::codec::decode::<Mixed>;
        prop_assert!(decode(&bytes[..bytes.len() - 1]).is_err());
        prop_assert_eq!(decode(&bytes), Ok(value));
    }
}

#[test]
fn a_huge_length_is_refused_before_its_bytes_arrive() {
    let length = (1u64 << 60).to_ne_bytes();
    for opcode in [1, 6, 11] {
        assert!(properties::requests_in(&[&[opcode][..], &length].concat(), 1).1);
    }
    let error = ccl_store::wire::read_value(&length[..]).unwrap_err();
    assert!(error.to_string().contains("over the limit"), "{error}");
}
