//! Collectives on serde values.

use ccl::{Communicator, ErrorKind, Result};
use ccl_tests::runner::Case;
use ccl_tests::{case, expect_error};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};

pub fn cases() -> Vec<Case> {
    vec![
        case!(json_is_broadcast_from_any_root),
        case!(untagged_values_of_any_length_are_gathered),
        case!(nested_options_arrive_unchanged),
        case!(a_value_that_cannot_be_serialised_fails_on_every_rank),
    ]
}

fn json_is_broadcast_from_any_root(comm: &Communicator) -> Result<()> {
    for root in 0..comm.world_size() {
        let value =
            json!({"root": root, "top_p": 0.1, "stop": ["é\n", null, -3, u64::MAX], "o": {}});
        let got: Value = comm.broadcast_value((comm.rank() == root).then_some(&value), root)?;
        assert_eq!(got, value);
    }
    Ok(())
}

fn untagged_values_of_any_length_are_gathered(comm: &Communicator) -> Result<()> {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Prompt {
        Text(String),
        Tokens(Vec<u32>),
        Image { width: u32 },
        Nothing,
    }
    let of = |rank: usize| match rank % 4 {
        0 => Prompt::Text("ab".repeat(100_000 + rank)),
        1 => Prompt::Nothing,
        2 => Prompt::Tokens((0..1000 * rank as u32).collect()),
        _ => Prompt::Image { width: rank as u32 },
    };
    let all = comm.all_gather_values(&of(comm.rank()))?;
    assert!(all == (0..comm.world_size()).map(of).collect::<Vec<_>>());
    Ok(())
}

fn nested_options_arrive_unchanged(comm: &Communicator) -> Result<()> {
    let value = (Some(None::<u8>), Some(Value::Null), Some(()));
    assert_eq!(comm.broadcast_value(Some(&value), 0)?, value);
    assert_eq!(comm.all_gather_values(&value)?, vec![value; comm.world_size()]);
    Ok(())
}

fn a_value_that_cannot_be_serialised_fails_on_every_rank(comm: &Communicator) -> Result<()> {
    #[derive(Debug, Deserialize)]
    struct Refuses(bool);
    impl Serialize for Refuses {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            if self.0 {
                Err(serde::ser::Error::custom("it is locked"))
            } else {
                false.serialize(serializer)
            }
        }
    }
    let (last, invalid) = (comm.world_size() - 1, ErrorKind::InvalidArgument);
    let value = Refuses(comm.rank() == last);
    let words = if value.0 { "it is locked".to_owned() } else { format!("rank {last}") };
    expect_error(comm.broadcast_value(Some(&value), last), invalid, &[&words]);
    expect_error(comm.all_gather_values(&value), invalid, &[&words]);
    expect_error(comm.broadcast_value::<u8>(None, last), invalid, &["value"]);
    assert_eq!(comm.broadcast_value(Some(&comm.rank()), last)?, last);
    Ok(())
}
