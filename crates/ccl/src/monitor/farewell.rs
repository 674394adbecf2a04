//! What a rank leaves with each peer when it drops a communicator, to answer in its place.

use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};

use super::message::{Answer, Description, Question};
use super::{Line, Watch};

/// How many calls that the peer is yet to compare are left with it, on each line.
const MAX_CALLS: u64 = 64;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Farewell(Vec<Account>);

#[derive(Clone, Serialize, Deserialize)]
struct Account {
    line: Line,
    issued: u64,
    /// The last calls, latest first, each with the digest up to and including it. A rank may be
    /// done with a call before the peer has made its own, as with a short send.
    last: Vec<(Option<u64>, Option<Description>)>,
}

impl Farewell {
    pub(super) fn of(watch: &Watch, peer: usize) -> Self {
        let ledgers = watch.ledgers().into_iter();
        let accounts = ledgers.filter_map(|ledger| {
            let (_, agreed) = ledger.agreed.iter().find(|(other, _)| *other == peer)?;
            let issued = ledger.issued();
            // One that is agreed on comes too, as the lower end of a search for the first difference.
            let from = agreed
                .load(Ordering::Relaxed)
                .saturating_sub(1)
                .max(issued.saturating_sub(MAX_CALLS));
            let call = |seq| (ledger.digest(seq + 1, peer), ledger.description(seq, peer));
            let last = (from..issued).rev().filter(|_| watch.is_unchecked()).map(call).collect();
            Some(Account { line: ledger.line, issued, last })
        });
        Self(accounts.collect())
    }

    /// How many calls the rank had made on its `line`.
    pub(super) fn issued(&self, line: Line) -> u64 {
        self.0.iter().find(|it| it.line == line).map_or(0, |it| it.issued)
    }

    pub(super) fn answer(&self, question: Question) -> Answer {
        let call = |line, seq: u64| {
            let account = self.0.iter().find(|it| it.line == line)?;
            account.last.get(account.issued.checked_sub(seq + 1)? as usize)
        };
        match question {
            Question::Digest { line, count } => {
                let count = count.min(self.issued(line));
                let digest = count.checked_sub(1).map_or(Some(0), |last| call(line, last)?.0);
                Answer::Digest { count, digest }
            }
            Question::Call { line, seq } => {
                call(line, seq).and_then(|it| it.1.clone()).map_or(Answer::Unknown, Answer::Call)
            }
            _ => Answer::Unknown,
        }
    }
}
