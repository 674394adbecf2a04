//! Every shape of serde's data model comes back as it was, and bad bytes are refused.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fmt::Debug;

use serde::Deserialize;
use serde_json::{Value, json};

use super::*;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Unit;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Newtype<T>(T);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum External<T> {
    Unit,
    Newtype(T),
    Tuple(T, u8),
    Struct { field: T },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
enum Internal<T> {
    Struct { field: T },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", content = "content")]
enum Adjacent<T> {
    Newtype(T),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged<T> {
    Other { other: u8 },
    Struct { field: T },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Flattened<T> {
    first: u8,
    #[serde(flatten)]
    rest: External<T>,
}

#[track_caller]
fn round_trip<T: Debug + PartialEq + Serialize + DeserializeOwned>(value: T) {
    assert_eq!(decode::<T>(&encode(&value).unwrap()), Ok(value));
}

/// Serde buffers the contents of the last four, and so reads them without knowing their types.
#[track_caller]
fn round_trip_in_containers<T>(value: T)
where
    T: Clone + Debug + PartialEq + Serialize + DeserializeOwned,
{
    let it = || value.clone();
    round_trip(it());
    round_trip((Some(it()), Newtype(Some(it())), BTreeMap::from([((1, 2), vec![it()])])));
    round_trip([External::Unit, External::Newtype(it()), External::Tuple(it(), 1)]);
    round_trip(External::Struct { field: it() });
    round_trip(Internal::Struct { field: it() });
    round_trip(Adjacent::Newtype(it()));
    round_trip(Untagged::Struct { field: it() });
    round_trip(Flattened { first: 1, rest: External::Newtype(it()) });
}

#[test]
fn options_and_units_stay_distinct_wherever_they_are() {
    round_trip_in_containers([None, Some(None), Some(Some(None)), Some(Some(Some(7u8)))]);
    round_trip_in_containers([None, Some(None), Some(Some(()))]);
    round_trip_in_containers([None, Some(Unit)]);
    round_trip_in_containers([None, Some(Newtype(None::<u8>))]);
    round_trip_in_containers([None, Some(Value::Null), Some(json!([null, {"a": null}]))]);
    round_trip_in_containers(((), Unit));
}

#[test]
fn numbers_text_and_bytes_keep_their_values() {
    round_trip_in_containers((i8::MIN, i64::MIN, i64::MAX, u64::MAX, 0.1f32, 0.1f64, true));
    round_trip_in_containers(('𝄞', "é".repeat(5000), CString::new(vec![7; 5000]).unwrap()));
    round_trip([i128::MIN, i128::from(i64::MIN) - 1, -1, 0, i128::MAX]);
    round_trip([0, u128::from(u64::MAX) + 1, u128::MAX]);
    for number in [-0.0, f64::INFINITY, f64::NAN, f64::from_bits(1)] {
        assert_eq!(decode(&encode(&number).unwrap()).map(f64::to_bits), Ok(number.to_bits()));
    }
    assert_eq!(decode(&encode(c"ab").unwrap()), Ok(b"ab".to_vec()));
}

#[test]
fn nesting_is_limited() {
    #[derive(Debug, Deserialize, Serialize)]
    struct List {
        next: Option<Box<List>>,
    }
    let trip = |depth| {
        let list = (0..depth).fold(None, |next, _| Some(Box::new(List { next })));
        decode::<List>(&encode(&list).unwrap())
    };
    trip(MAX_DEPTH).unwrap();
    let tags = [0xc0 | SOME as u8; 100_000];
    for error in [trip(MAX_DEPTH + 1).unwrap_err(), decode::<Value>(&tags).unwrap_err()] {
        assert!(error.to_string().ends_with("nested more than 256 deep"), "{error}");
    }
}

#[test]
fn a_value_of_another_type_is_refused() {
    let bytes = encode(&((1, 2, 300), 4)).unwrap();
    let longer = decode::<((u8, u8), u16)>(&bytes).unwrap_err();
    assert!(longer.to_string().contains("more elements"), "{longer}");
    let wider = decode::<([u8; 3], u8)>(&bytes).unwrap_err();
    assert!(wider.to_string().contains("`300`, expected u8"), "{wider}");
}
