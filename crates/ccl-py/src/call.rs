//! Turns the tuple that `ccl._native.Call` describes into an [`Operation`].

use ccl::{Communicator, OpKind, Operation, ReduceOp};
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyTuple};

use crate::argument::non_negative;
use crate::array::{Array, Arrays};
use crate::error::Result;

pub struct Call<'a> {
    kind: OpKind,
    in_place: bool,
    input: Array<'a>,
    /// The output, or the only array of an in-place operation.
    output: Array<'a>,
    op: ReduceOp,
    factor: Option<Factor<'a>>,
    /// The root or the peer.
    root: usize,
    send_counts: Vec<usize>,
    recv_counts: Vec<usize>,
    tag: u32,
}

/// The factor of a pre-multiplied sum.
enum Factor<'a> {
    Integer(i64),
    Float(f64),
    /// One element, which is read when the call runs.
    Array(Array<'a>),
}

impl<'a> Call<'a> {
    pub fn new(fields: &Bound<PyTuple>, arrays: &mut Arrays<'a>) -> Result<Self> {
        let field = |index| fields.get_borrowed_item(index);
        let (mut input, mut output) = (arrays.input(&*field(1)?)?, arrays.output(&*field(2)?)?);
        let (mut op, mut factor, mut reduction) = (ReduceOp::Sum, None, field(3)?.to_owned());
        if let Ok(pair) = reduction.cast::<PyTuple>() {
            factor = Some(Factor::new(&pair.get_item(1)?, arrays)?);
            reduction = pair.get_item(0)?;
        }
        if let Some(name) = reduction.extract::<Option<&str>>()? {
            (op, input, output) = (name.parse()?, input.numeric()?, output.numeric()?);
        }
        let counts = |index, array: &Array| -> Result<Vec<usize>> {
            let Some(list) = Some(field(index)?).filter(|it| !it.is_none()) else {
                return Ok(Vec::new());
            };
            let counts = list.try_iter()?.map(|count| non_negative("a count", &count?));
            let mut counts = counts.collect::<Result<Vec<_>>>()?;
            array.scale(&mut counts);
            Ok(counts)
        };
        let name = field(0)?;
        let name: &str = name.extract()?;
        let in_place = name.strip_suffix("_in_place");
        Ok(Self {
            kind: in_place.unwrap_or(name).parse()?,
            in_place: in_place.is_some(),
            root: non_negative("a rank", &*field(4)?)?,
            send_counts: counts(5, &input)?,
            recv_counts: counts(6, &output)?,
            tag: non_negative("a tag", &*field(7)?)?,
            input,
            output,
            op,
            factor,
        })
    }

    pub fn issue(&self, comm: &Communicator) -> ccl::Result<()> {
        comm.issue(self.operation()?)
    }

    pub fn issue_together(calls: &[Self], comm: &Communicator) -> ccl::Result<()> {
        comm.batch(|batch| calls.iter().try_for_each(|call| batch.issue(call.operation()?)))
    }

    fn operation(&self) -> ccl::Result<Operation<'_>> {
        let operation = match self.in_place {
            true => Operation::in_place(self.kind, self.output.write()?),
            false => Operation::new(self.kind, self.input.read()?, self.output.write()?),
        };
        let operation = operation.send_counts(&self.send_counts).recv_counts(&self.recv_counts);
        let operation = operation.reduce(self.op).root(self.root).tag(self.tag);
        Ok(match &self.factor {
            None => operation,
            Some(Factor::Integer(number)) => operation.factor(*number),
            Some(Factor::Float(number)) => operation.factor(*number),
            Some(Factor::Array(array)) => operation.factor(ccl::Factor::element(array.read()?)),
        })
    }
}

impl<'a> Factor<'a> {
    fn new(object: &Bound<PyAny>, arrays: &mut Arrays<'a>) -> Result<Self> {
        Ok(if object.is_instance_of::<PyInt>() {
            Self::Integer(object.extract()?)
        } else if object.is_instance_of::<PyFloat>() {
            Self::Float(object.extract()?)
        } else {
            Self::Array(arrays.input(object)?.numeric()?)
        })
    }
}
