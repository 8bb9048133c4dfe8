//! Lending a CUDA device's stream and memory to a library that the host language has loaded.

use burnish_ir::{Layout, Result, bail};

use crate::value::Data;
use crate::{Value, dispatch, eager};

/// New values of the types of `like`, which `f` fills from `inputs` by work that it queues. It gets
/// the stream, and the address of each of both, which are contiguous.
pub fn on_cuda_stream(
    inputs: &[Value],
    like: &[Value],
    f: impl FnOnce(usize, &[u64], &[u64]) -> Result<()> + Send,
) -> Result<Vec<Value>> {
    let all: Vec<&Value> = inputs.iter().chain(like).collect();
    if all.is_empty() || all.iter().any(|x| x.numel() == 0 || x.dtype.is_complex()) {
        bail!(Argument, "expected some real tensors, none of them empty");
    }
    let device = dispatch::common_device(&all)?;
    let backend = super::backend(device)?;
    let mut values = Vec::with_capacity(all.len());
    for x in inputs {
        eager::check_known(x)?;
        values.push(eager::fit(x, &Layout::contiguous(x.shape()))?.unwrap_or_else(|| x.clone()));
    }
    eager::run_long(usize::MAX, || {
        for y in like {
            let data = Data::Buffer(backend.allocate(y.numel() * y.dtype.size())?);
            values.push(Value::new(data, y.dtype, Layout::contiguous(y.shape()), device));
        }
        let buffer = |x: &Value| match &x.data {
            Data::Buffer(buffer) => buffer.clone(),
            _ => unreachable!("each has been put in memory"),
        };
        let (mut f, mut outcome) = (Some(f), Ok(()));
        backend.on_cuda_stream(
            &values.iter().map(buffer).collect::<Vec<_>>(),
            &mut |stream, starts| {
                let first = |(x, start): (&Value, &u64)| {
                    start + (x.layout.offset as usize * x.dtype.size()) as u64
                };
                let addresses: Vec<u64> = values.iter().zip(starts).map(first).collect();
                let (reads, writes) = addresses.split_at(inputs.len());
                outcome = f.take().expect("it is called once")(stream, reads, writes);
            },
        )?;
        outcome.map(|()| values.split_off(inputs.len()))
    })
}
