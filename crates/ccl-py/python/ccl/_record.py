"""The entries of a communicator's history."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Record:
    """One call that a rank made. It prints as one line."""

    rank: int
    seq: int
    """The call's number, from 0, among the collectives, the sends to one peer, or the receives from
    one peer. Asynchronous sends and receives on the CPU are numbered among themselves."""
    call: str
    """The call as text, such as `all_reduce(1000 × f32, sum)`."""
    age: float
    """The seconds from the call to this record."""
    finished: bool
    """Whether the call was known to have finished."""
    _text: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._text
