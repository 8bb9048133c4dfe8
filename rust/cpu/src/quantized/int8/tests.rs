//! The Python tests see the best kernel. This holds each instruction set's to sums of integers.

use burnish_ir::{Arg, Backend, DType, Layout, Operand, Window};

use super::super::integer::tests::draws;
use super::{Int8Product, Kernel, bytes};
use crate::Cpu;
use crate::finish::Finish;
use crate::product::Producer;

/// `x` has integers, and 127 or its negative in each span, so it is rounded to itself.
fn check([rows, depth, columns]: [usize; 3], x: &[f32], w: &[u8]) {
    let dot = |at: usize| {
        let pairs = x[at / columns * depth..][..depth].iter().zip(&w[at % columns * depth..]);
        pairs.map(|(&x, &w)| x as i32 * i32::from(w as i8)).sum::<i32>() as f32
    };
    let expected: Vec<f32> = (0..rows * columns).map(dot).collect();
    let [a, b, c] =
        [[rows, depth], [columns, depth], [rows, columns]].map(|it| Layout::contiguous(&it));
    let a = Operand { dtype: DType::F32, layout: a };
    for (number, kernel) in bytes::all::<Kernel>().into_iter().enumerate() {
        let mut found = vec![f32::NAN; rows * columns];
        let buffers = [bytemuck::cast_slice(x), w, bytemuck::cast_slice(&found)]
            .map(|it| Cpu.upload(it).unwrap());
        let args = buffers.each_ref().map(|buffer| Arg { buffer, offset: 0 });
        let product = Int8Product::with(kernel, &a, &b, &c, &Window::default());
        // SAFETY: the buffers have these layouts.
        unsafe { product.produce(&args[..2], &args[2], &Finish::NONE, None) }.unwrap();
        Cpu.download(&buffers[2], 0, bytemuck::cast_slice_mut(&mut found)).unwrap();
        assert_eq!(found, expected, "kernel {number}");
    }
}

#[test]
fn every_instruction_set_gives_the_product() {
    let level = |(at, byte)| if at % 4 == 1 { 127.0 } else { f32::from((byte as i8).max(-127)) };
    for sizes @ [rows, depth, columns] in
        [[1, 16, 1], [2, 24, 17], [3, 64, 64], [9, 128, 70], [11, 300, 37]]
    {
        let x: Vec<f32> = draws(1).take(rows * depth).enumerate().map(level).collect();
        check(sizes, &x, &draws(2).take(columns * depth).collect::<Vec<_>>());
        // The largest sums, which a narrow one would saturate at.
        for (w, x) in [(0x80, -127.0), (0x80, 127.0), (0x7F, 127.0)] {
            check(sizes, &vec![x; rows * depth], &vec![w; columns * depth]);
        }
    }
}
