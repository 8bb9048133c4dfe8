use std::sync::Arc;

use burnish_ir::{DType, ExternalKernel, HostArray, Op, Type, Typed, Types};

use super::memory::{Output, Slot};
use super::*;
use crate::ops::{self, ConvOptions, Over, Padding};
use crate::{Value, jit};

type Function<'a> = &'a dyn Fn(&[Value]) -> Result<Vec<Value>>;

/// Seeded numbers from -1 to 1.
fn numbers(shape: &[usize], seed: usize) -> Value {
    let number =
        |at: usize| (((at + 7 * seed) * 2_654_435_761 % 2001) as f32 / 1000.0 - 1.0).to_ne_bytes();
    let bytes: Vec<u8> = (0..shape.iter().product()).flat_map(number).collect();
    Value::from_bytes(&bytes, shape, DType::F32, Device::CPU).unwrap()
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&word| f32::from_ne_bytes(word)).collect()
}

fn elements(x: &Value) -> Vec<f32> {
    floats(x.to_contiguous_host().unwrap().bytes().unwrap())
}

/// Compiles `f`, and checks its results against those of one operation at a time.
fn program_for(shapes: &[&[usize]], targets: &[Target], f: Function) -> DeviceProgram {
    let inputs =
        || shapes.iter().enumerate().map(|(seed, shape)| numbers(shape, seed)).collect::<Vec<_>>();
    let graph = jit::trace_types(&inputs(), false, f).unwrap();
    let Pipeline::Single(program) = compile(graph, targets).unwrap() else {
        panic!("it has stages")
    };
    let found = program.run(&Vec::from_iter(&inputs())).unwrap();
    for (found, expected) in found.iter().zip(f(&inputs()).unwrap()) {
        assert_eq!(found.shape(), expected.shape());
        for (a, b) in elements(found).into_iter().zip(elements(&expected)) {
            assert!((a - b).abs() <= 1e-4 * (1.0 + b.abs()), "{a} for {b} in\n{program}");
        }
    }
    program
}

fn program(shapes: &[&[usize]], f: impl Fn(&[Value]) -> Result<Value>) -> DeviceProgram {
    program_for(shapes, &[Target::Any], &|x| Ok(vec![f(x)?]))
}

/// Each launch as `explain` names it.
fn launches(program: &DeviceProgram) -> Vec<String> {
    let name = |line: &str| Some(line.split_once(". ")?.1.split_once(':')?.0.to_owned());
    program.to_string().lines().filter_map(name).collect()
}

fn temporaries(program: &DeviceProgram) -> Vec<usize> {
    let bytes = |slot: &Slot| match *slot {
        Slot::Temporary { bytes, state: None } => Some(bytes),
        _ => None,
    };
    program.plan.slots.iter().filter_map(bytes).collect()
}

#[test]
fn twins_dead_code_and_identities_go() {
    let program = program(&[&[8]], |x| {
        ops::sin(&x[0])?;
        ops::exp(&x[0])?.mul(1.0)?.add(&ops::exp(&x[0])?)
    });
    assert_eq!(launches(&program), ["fused[exp add]"]);
}

#[test]
fn what_needs_no_input_is_worked_out_once() {
    let table = numbers(&[8], 5);
    let program = program(&[&[8]], |x| x[0].add(&ops::exp(&table)?));
    assert_eq!(launches(&program), ["fused[add]"]);
}

#[test]
fn a_softmax_is_one_launch() {
    assert_eq!(launches(&program(&[&[6, 40]], |x| ops::softmax(&x[0], 1))).len(), 1);
}

#[test]
fn a_product_takes_what_follows_it_as_an_epilogue() {
    let layer = |x: &[Value]| ops::relu(&ops::linear(&x[0], &x[1], Some(&x[2]))?);
    assert_eq!(launches(&program(&[&[9, 20], &[33, 20], &[33]], layer)), ["matmul+bias+relu"]);
}

#[test]
fn a_transpose_is_only_strides() {
    let product = program(&[&[20, 9], &[20, 5]], |x| ops::matmul(&ops::transpose(&x[0])?, &x[1]));
    assert_eq!(launches(&product), ["matmul"]);
    let alone = program(&[&[20, 9]], |x| ops::transpose(&x[0]));
    assert!(launches(&alone).is_empty() && alone.passes_through(0));
}

#[test]
fn convolutions_stay_in_the_layout_that_the_backend_chooses() {
    let options = ConvOptions { stride: &[1], padding: Padding::Same, dilation: &[1], groups: 1 };
    let program = program(&[&[2, 16, 9, 9], &[16, 16, 3, 3]], |x| {
        let layer = |y: &Value| ops::tanh(&ops::conv(2, y, &x[1], None, &options)?);
        layer(&layer(&layer(&x[0])?)?)
    });
    let steps = &program.plan.steps;
    let convolutions: Vec<_> =
        steps.iter().filter(|step| matches!(step.op, Op::Kernel(_))).collect();
    assert_eq!(convolutions.len(), 3);
    for step in &convolutions {
        assert!(
            step.outputs[0].operand.layout.same_strides(&Layout::channels_last(&[2, 16, 9, 9]))
        );
    }
    let mut later = steps.iter().skip_while(|step| !matches!(step.op, Op::Kernel(_)));
    assert!(!later.any(|step| step.is_plain_copy()), "{program}");
}

#[test]
fn an_output_has_the_layout_that_is_asked_for() {
    let wanted = Layout::dense(&[4, 6], [1, 0].into_iter());
    let targets = [Target::Layout(wanted.clone())];
    let program = program_for(&[&[4, 6]], &targets, &|x| Ok(vec![ops::exp(&x[0])?]));
    let Output::Stored(stored) = &program.plan.outputs[0] else { panic!("it is not stored") };
    assert!(stored.operand.layout.same_strides(&wanted));
}

#[test]
fn a_chain_of_any_length_takes_turns_in_two_buffers() {
    let chain =
        |x: &[Value]| (0..12).try_fold(x[0].clone(), |y, _| ops::tanh(&ops::matmul(&y, &x[1])?));
    assert_eq!(temporaries(&program(&[&[32, 32], &[32, 32]], chain)), [4096; 2]);
}

#[test]
fn state_is_updated_in_place_only_once_nothing_can_fail() {
    let in_place = |program: &DeviceProgram| {
        (0..program.plan.slots.len()).any(|at| program.plan.state(at).is_some())
    };
    let shapes: &[&[usize]] = &[&[8, 8], &[8, 8]];
    let last = |x: &[Value]| Ok(vec![x[0].add(&ops::flip(&ops::matmul(&x[1], &x[1])?, None)?)?]);
    assert!(in_place(&program_for(shapes, &[Target::State(0)], &last)));
    let first =
        |x: &[Value]| x[0].add(1.0).and_then(|next| Ok(vec![ops::matmul(&next, &x[1])?, next]));
    assert!(!in_place(&program_for(shapes, &[Target::Any, Target::State(0)], &first)));
}

/// Buffers are shared and written over, so a wrong plan shows in the values.
#[test]
fn seeded_programs_give_what_one_operation_at_a_time_does() {
    for seed in 0..200usize {
        let f = |x: &[Value]| {
            let (mut made, mut state) = (x.to_vec(), seed);
            let mut below = |count: usize| {
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                (state >> 33) % count
            };
            for _ in 0..16 {
                let [a, b] = [(); 2].map(|()| made[below(made.len())].clone());
                let axis = [below(2) as i64];
                made.push(match below(7) {
                    0 => ops::tanh(&ops::matmul(&a, &b)?)?,
                    1 => ops::transpose(&a)?,
                    2 => ops::flip(&a, Some(&axis))?,
                    3 => {
                        a.sub(&ops::mean(&b, Over { axes: Some(&axis), keepdims: true }, None)?)?
                    }
                    4 => ops::softmax(&a, axis[0])?,
                    5 => ops::sin(&a.mul(&b)?)?,
                    _ => a.add(&b)?,
                });
            }
            Ok(vec![made[below(made.len())].clone(), made[17].clone(), made[16].clone()])
        };
        let side = if seed % 20 == 0 { 264 } else { 12 };
        program_for(
            &[&[side, side], &[side, side]],
            &[Target::Any, Target::State(0), Target::State(1)],
            &f,
        );
    }
}

/// The running sums of a vector, and their last.
struct Sums;

impl ExternalKernel for Sums {
    fn name(&self) -> String {
        "sums".into()
    }

    fn infer(&self, inputs: &[Typed]) -> Option<Types> {
        let [x @ Typed { dtype: DType::F32, sizes: [_], .. }] = inputs else { return None };
        Some(
            [x.sizes, &[]]
                .map(|sizes| Type { dtype: x.dtype, sizes: sizes.into() })
                .into_iter()
                .collect(),
        )
    }

    fn run(&self, inputs: &[HostArray<&[u8]>], results: &mut [HostArray<&mut [u8]>]) -> Result<()> {
        let mut total = 0.0;
        for (x, sum) in floats(inputs[0].bytes).into_iter().zip(results[0].bytes.as_chunks_mut().0)
        {
            total += x;
            *sum = total.to_ne_bytes();
        }
        results[1].bytes.copy_from_slice(&total.to_ne_bytes());
        Ok(())
    }
}

#[test]
fn a_kernel_from_outside_is_one_launch_with_several_results() {
    let shares = |x: &[Value]| {
        let results = ops::external(Arc::new(Sums), &[ops::flip(&x[0].mul(&x[0])?, None)?])?;
        results[0].div(&results[1])
    };
    let program = program(&[&[2]], shares);
    assert_eq!(launches(&program).iter().filter(|name| *name == "sums").count(), 1);
    let x = Value::from_bytes(
        &[3f32, 1.0].map(f32::to_ne_bytes).concat(),
        &[2],
        DType::F32,
        Device::CPU,
    )
    .unwrap();
    assert_eq!(elements(&program.run(&[&x]).unwrap()[0]), [0.1, 1.0]);
    assert!(ops::external(Arc::new(Sums), &[numbers(&[2, 2], 0)]).is_err());
}
