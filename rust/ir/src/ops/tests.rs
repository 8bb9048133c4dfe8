use super::*;
use crate::{FloatBits, examples};

const F32: DType = DType::F32;

/// The dtypes and shapes of the results, or `None` if the rule refuses.
fn infer(
    prim: impl Into<Prim<Size>>,
    inputs: &[(DType, &[usize])],
    asked: Option<&[usize]>,
) -> Option<Vec<(DType, Vec<usize>)>> {
    fn typed<'a>(&(dtype, shape): &(DType, &'a [usize])) -> Typed<'a> {
        Typed { dtype, shape, sizes: Size::constants(shape) }
    }
    let inputs: Vec<_> = inputs.iter().map(typed).collect();
    let types = prim.into().infer(&inputs, asked.map(|shape| typed(&(F32, shape)))).ok()?;
    Some(types.iter().map(|it| (it.dtype, examples(&it.sizes).to_vec())).collect())
}

fn floats(shapes: &[&[usize]]) -> Option<Vec<(DType, Vec<usize>)>> {
    Some(shapes.iter().map(|shape| (F32, shape.to_vec())).collect())
}

#[test]
fn a_matmul_takes_factors_that_meet() {
    let matmul = || KernelOp::Matmul(Matmul { precision: Precision::Highest });
    let of = |a, b| infer(matmul(), &[(F32, a), (F32, b)], None);
    assert_eq!(of(&[5, 2, 3], &[5, 3, 4]), floats(&[&[5, 2, 4]]));
    assert_eq!(
        [of(&[2, 3], &[4, 4]), of(&[5, 2, 3], &[1, 3, 4]), of(&[3], &[3])],
        [None, None, None]
    );
    assert_eq!(infer(matmul(), &[(DType::F16, &[1, 1]), (DType::F16, &[1, 1])], None), None);
}

#[test]
fn a_slice_stays_inside_its_operand() {
    let fits = |start: i64, step, len| {
        let region = Region { starts: [Size::new(start)][..].into(), steps: [step][..].into() };
        infer(Prim::View(View::Slice(region.into())), &[(F32, &[10])], Some(&[len])).is_some()
    };
    assert!(fits(1, 2, 5) && fits(9, -3, 4) && fits(4, isize::MAX, 1) && fits(10, 1, 0));
    assert!(!fits(2, 2, 5) && !fits(8, -3, 4) && !fits(-1, 1, 1) && !fits(0, 0, 2));
}

#[test]
fn a_convolution_has_whole_groups_and_the_output_that_its_window_gives() {
    let [size, stride, dilation, padding] = [3, 2, 1, 1].map(|n| [n][..].into());
    let window = Arc::new(Window { size, stride, dilation, padding });
    let conv = KernelOp::Conv(Conv { kind: ConvKind::Forward, window, precision: Precision::Tf32 });
    let fits = |w, y| infer(conv.clone(), &[(F32, &[2, 6, 9]), (F32, w)], Some(y)).is_some();
    assert!(fits(&[4, 6, 3], &[2, 4, 5]) && fits(&[4, 3, 3], &[2, 4, 5]));
    assert!(!fits(&[4, 2, 3], &[2, 4, 5]) && !fits(&[4, 6, 3], &[2, 4, 6]));
}

#[test]
fn attention_has_several_results() {
    let how = Attention {
        scale: FloatBits::new(1.0),
        precision: Precision::Highest,
        softcap: None,
        pattern: None,
        page_size: None,
    };
    let (query, key, value) = ((F32, &[4, 5, 8][..]), (F32, &[2, 7, 8][..]), (F32, &[2, 7, 3][..]));
    let mut inputs = vec![query, key, value, (DType::I64, &[4, 5, 1])];
    assert_eq!(infer(KernelOp::Attention(how), &inputs, None), floats(&[&[4, 5, 3], &[4, 5, 2]]));
    let gradient = || KernelOp::AttentionGrad(AttentionGrad(how));
    assert_eq!(infer(gradient(), &inputs, None), None);
    inputs.extend([(F32, &[4, 5, 3][..]), (F32, &[4, 5, 2]), (F32, &[4, 5, 1])]);
    assert_eq!(infer(gradient(), &inputs, None), floats(&[query.1, key.1, value.1]));
}
