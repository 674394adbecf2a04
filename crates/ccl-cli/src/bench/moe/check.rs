//! The inputs of a layer, which every rank can work out for every other, and what they must give.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use ccl::moe::{Dispatched, Moe};
use ccl::{AsBuffer, DType, RawBuffer, Result, bf16, f16};
use ccl_core::fp8::{self, GROUP};

use super::Layer;

/// The number of distinct rows, of which each token is one.
const POOL: usize = 251;
/// How many rows are compared at a time.
const BATCH: usize = 1024;

pub struct Reference<'a> {
    layer: &'a Layer,
    pool: Vec<Row>,
}

struct Row {
    given: Vec<u8>,
    /// The row's values and scales, as they are dispatched.
    sent: [Vec<u8>; 2],
    /// The values that an expert returns for the row.
    returned: Vec<f32>,
}

impl<'a> Reference<'a> {
    pub fn new(layer: &'a Layer) -> Self {
        let row = |index| {
            let mut values: Vec<_> = noise(index, layer.hidden).map(|it| 4.0 * it - 2.0).collect();
            let given = round(layer.dtype, &mut values);
            let mut sent = [if layer.fp8 { Vec::new() } else { given.clone() }, Vec::new()];
            for group in values.chunks_mut(GROUP).filter(|_| layer.fp8) {
                let (codes, scale) =
                    fp8::cast(&std::array::from_fn(|at| group.get(at).copied().unwrap_or(0.0)));
                sent[0].extend(codes[..group.len()].iter().map(|code| code.to_bits()));
                sent[1].extend(scale.to_ne_bytes());
                group.iter_mut().zip(codes).for_each(|(it, code)| *it = code.to_f32() * scale);
            }
            round(layer.dtype, &mut values);
            Row { given, sent, returned: values }
        };
        Self { layer, pool: (0..POOL).map(row).collect() }
    }

    pub fn scores(&self, rank: usize) -> Vec<f32> {
        noise(("scores", rank), self.layer.tokens * self.layer.experts).collect()
    }

    pub fn tokens(&self, rank: usize) -> Vec<u8> {
        Vec::from_iter((0..self.layer.tokens).map(|token| &self.row(rank, token).given[..]))
            .concat()
    }

    pub fn wrong_routes(&self, rank: usize, ids: &[i32], weights: &[f32]) -> u64 {
        let Layer { experts, top_k, .. } = *self.layer;
        let (scores, mut wanted) = (self.scores(rank), Vec::new());
        for scores in scores.chunks(experts) {
            let mut order: Vec<_> = (0..).zip(scores.iter().copied()).collect();
            order.sort_by(|a, b| b.1.total_cmp(&a.1));
            wanted.extend(&order[..top_k]);
        }
        differing(&Vec::from_iter(ids.iter().copied().zip(weights.iter().copied())), &wanted, 1)
    }

    /// Compares `values` and `scales` with these tokens of these ranks, one after another.
    pub fn wrong_rows(
        &self,
        tokens: impl Iterator<Item = (usize, usize)>,
        values: RawBuffer,
        scales: RawBuffer,
    ) -> Result<u64> {
        let (rows, mut wrong) = (Vec::from_iter(tokens.map(|(rank, at)| self.row(rank, at))), 0);
        for (part, found) in [values, scales].into_iter().enumerate() {
            let (size, width) = (found.dtype().size(), self.pool[0].sent[part].len());
            for (nth, rows) in rows.chunks(BATCH).enumerate() {
                let wanted = Vec::from_iter(rows.iter().map(|row| &row.sent[part][..])).concat();
                let [start, end] = [0, wanted.len()]
                    .map(|at| ((nth * BATCH * width + at) / size).min(found.len()));
                wrong += differing(&found.slice(start..end)?.to_bytes()?, &wanted, size);
            }
        }
        Ok(wrong)
    }

    pub fn wrong_dispatch(&self, moe: &Moe, ids: &[Vec<i32>], here: &Dispatched) -> Result<u64> {
        let mut tokens = vec![Vec::new(); moe.local_experts().len()];
        for (rank, ids) in ids.iter().enumerate() {
            for (at, &id) in ids.iter().enumerate() {
                if let Ok(local) = moe.local_experts().binary_search(&(id as usize)) {
                    tokens[local].push((rank, at / self.layer.top_k));
                }
            }
        }
        let counts: Vec<_> = tokens.iter().map(|tokens| tokens.len() as i32).collect();
        let wrong =
            self.wrong_rows(tokens.into_iter().flatten(), here.tokens(), here.scales().as_raw())?;
        Ok(wrong + differing(&here.counts().to_vec()?, &counts, 1))
    }

    pub fn wrong_sums(&self, rank: usize, weights: &[f32], sums: &[u8]) -> u64 {
        let Layer { hidden, top_k, dtype, .. } = *self.layer;
        let tokens = weights.chunks(top_k).zip(sums.chunks(hidden * dtype.size())).enumerate();
        let wrong = |(token, (weights, found)): (usize, (&[f32], &[u8]))| {
            let mut sum = vec![0.0; hidden];
            for weight in weights {
                let terms = sum.iter_mut().zip(&self.row(rank, token).returned);
                terms.for_each(|(sum, value)| *sum += weight * value);
            }
            differing(found, &round(dtype, &mut sum), dtype.size())
        };
        tokens.map(wrong).sum()
    }

    fn row(&self, rank: usize, token: usize) -> &Row {
        &self.pool[hash((rank, token)) as usize % POOL]
    }
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// Returns pseudo-random numbers from 0 to 1.
fn noise(seed: impl Hash, len: usize) -> impl Iterator<Item = f32> {
    let seed = hash(seed);
    (0..len).map(move |index| (hash((seed, index)) >> 40) as f32 / (1 << 24) as f32)
}

/// Rounds `values` to `dtype`, and returns their bytes in that dtype.
fn round(dtype: DType, values: &mut [f32]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(values.len() * dtype.size());
    for value in values {
        match dtype {
            DType::F16 => {
                *value = f16::from_f32(*value).to_f32();
                bytes.extend(f16::from_f32(*value).to_ne_bytes());
            }
            DType::BF16 => {
                *value = bf16::from_f32(*value).to_f32();
                bytes.extend(bf16::from_f32(*value).to_ne_bytes());
            }
            _ => bytes.extend(value.to_ne_bytes()),
        }
    }
    bytes
}

/// Counts the elements of `wanted` that are missing or different in `found`. An element has `parts`
/// items.
fn differing<T: PartialEq>(found: &[T], wanted: &[T], parts: usize) -> u64 {
    if found == wanted {
        return 0;
    }
    let alike = found.chunks(parts).zip(wanted.chunks(parts)).filter(|(a, b)| a == b).count();
    (wanted.len() / parts - alike) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zeros_and_another_ranks_tokens_are_found_wrong() {
        let (dtype, fp8, fixed) = (DType::BF16, false, false);
        let layer = Layer { experts: 4, hidden: 50, top_k: 1, tokens: 20, dtype, fp8, fixed };
        let (reference, none) = (Reference::new(&layer), [0.0f32; 0]);
        let (own, other) = (reference.tokens(0), reference.tokens(1));
        assert_eq!(reference.wrong_sums(0, &[1.0; 20], &own), 0);
        assert!(reference.wrong_sums(0, &[1.0; 20], &other) > 900);
        assert_eq!(reference.wrong_routes(0, &[0; 20], &[0.0; 20]), 20);
        let wrong = |found: &[u8]| {
            reference
                .wrong_rows((0..20).map(|token| (0, token)), found.as_raw(), none.as_raw())
                .unwrap()
        };
        assert!(wrong(&own) == 0 && wrong(&own[..1990]) == 10 && wrong(&other) > 1500);
    }
}
