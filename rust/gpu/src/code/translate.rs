//! From our instructions to CubeCL's, which it compiles to CUDA C++, SPIR-V or Metal.

use std::sync::Arc;

use burnish_ir::{DType, Number};
use cubecl_common::hash::StableHasher;
use cubecl_core::ir::dialect::atomic::{
    AtomicCompareExchangeWeakOp, AtomicExchangeOp, AtomicFAddOp, AtomicIAddOp, AtomicUMaxOp,
};
use cubecl_core::ir::dialect::branch::{ConditionOp, IfOp, RangeLoopOp, WhileOp};
use cubecl_core::ir::dialect::general::{
    BoolAndOp, BoolNotOp, BoolOrOp, ReadBuiltinOp, ReadScalarOp, SelectOp,
};
use cubecl_core::ir::dialect::memory::{IndexOp, LoadOp, StoreOp};
use cubecl_core::ir::dialect::{bitwise, cmp, math, matrix};
use cubecl_core::ir::pliron::value::Value;
use cubecl_core::ir::settings::Dim3;
use cubecl_core::ir::types::matrix::{MatrixIdent, MatrixLayout, MatrixType};
use cubecl_core::ir::types::{ArrayType, AtomicType, MatrixScope};
use cubecl_core::ir::{
    AddressType, Builtin, ConstantValue, ElemType, ExpandValue, FloatKind, IntKind, OpInserter,
    Scope, UIntKind,
};
use cubecl_core::prelude::{
    CubeKernel, ExecutionMode, KernelBuilder, KernelDefinition, KernelId, KernelMetadata,
    KernelSettings, cast_value, reinterpret_value, sync_cube,
};
use smallvec::SmallVec;

use super::{Code, Function, Id, Instruction, Narrow, Operator, Place, Side, THREADS, TensorCore};

/// Code for one way in which its buffers coincide. CUDA assumes that no two pointers overlap, so a
/// kernel that works in place has to use one pointer for both roles.
#[derive(Clone)]
pub struct Variant {
    pub code: Arc<Code>,
    pub key: VariantKey,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct VariantKey {
    pub hash: u128,
    /// Pairs of a buffer and the earlier one that it is.
    pub aliases: SmallVec<[(u16, u16); 4]>,
}

impl Variant {
    pub fn new(kernel: &super::Kernel, aliases: SmallVec<[(u16, u16); 4]>) -> Variant {
        Variant { code: kernel.code.clone(), key: VariantKey { hash: kernel.hash, aliases } }
    }

    /// What profilers and sanitizers call it.
    pub fn entry_point(&self) -> String {
        format!("burnish_{}_{:012x}", self.code.name, StableHasher::hash_one(&self.key) >> 80)
    }

    /// The earlier buffer that stands for `buffer`, if any does.
    pub fn alias(&self, buffer: usize) -> Option<usize> {
        self.key.aliases.iter().find(|pair| usize::from(pair.0) == buffer).map(|pair| pair.1.into())
    }

    pub fn addresses(&self) -> AddressType {
        if self.code.wide_addresses { AddressType::U64 } else { AddressType::U32 }
    }
}

impl KernelMetadata for Variant {
    fn name(&self) -> &'static str {
        self.code.name
    }

    fn id(&self) -> KernelId {
        KernelId::new::<Variant>()
            .cube_dim(Dim3::new_1d(THREADS as u32))
            .address_type(self.addresses())
            .mode(ExecutionMode::Unchecked)
            .info(self.key.clone())
    }

    fn address_type(&self) -> ElemType {
        self.addresses().unsigned_type()
    }
}

impl CubeKernel for Variant {
    fn define(&self) -> KernelDefinition {
        let threads = Dim3::new_1d(THREADS as u32);
        let settings = KernelSettings::new(threads, ExecutionMode::Unchecked, self.addresses());
        let mut builder = KernelBuilder::new(settings.kernel_name(self.entry_point()));
        for _ in 0..self.code.parameters {
            builder.scalar(element(DType::U32));
        }
        let mut buffers = Vec::new();
        for (index, &(dtype, atomic)) in self.code.buffers.iter().enumerate() {
            let mut ty = element(dtype).to_type(builder.ctx());
            if atomic {
                ty = AtomicType::get(builder.ctx(), ty).into();
            }
            buffers.push(self.alias(index).map_or_else(|| builder.buffer(ty), |at| buffers[at]));
        }
        let mut translation = Translation { code: &self.code, buffers, values: Vec::new() };
        translation.block(&builder.scope, &builder.scope);
        builder.build()
    }
}

pub fn element(dtype: DType) -> ElemType {
    match dtype {
        DType::Bool => ElemType::Bool,
        DType::I32 => ElemType::Int(IntKind::I32),
        DType::I64 => ElemType::Int(IntKind::I64),
        DType::U8 => ElemType::UInt(UIntKind::U8),
        DType::U16 => ElemType::UInt(UIntKind::U16),
        DType::U32 => ElemType::UInt(UIntKind::U32),
        DType::U64 => ElemType::UInt(UIntKind::U64),
        DType::F32 => ElemType::Float(FloatKind::F32),
        DType::F64 => ElemType::Float(FloatKind::F64),
        _ => unreachable!("a kernel holds {dtype} in a wider type"),
    }
}

fn literal(scope: &Scope, number: Number, dtype: DType) -> Value {
    let value = match number {
        Number::Bool(x) => ConstantValue::Bool(x),
        Number::Float(x) => ConstantValue::Float(x),
        Number::Int(x) if dtype.is_signed_int() => ConstantValue::Int(x as i64),
        Number::Int(x) => ConstantValue::UInt(x as u64),
        Number::Complex(..) => unreachable!("a scalar is real"),
    };
    ExpandValue::constant(value, element(dtype)).value(scope)
}

/// Adds an operation, and gives its result.
macro_rules! add {
    ($scope:ident, $op:ty $(, $operand:expr)*) => {
        $scope.register_with_result(&<$op>::new($scope.ctx_mut() $(, $operand)*))
    };
}

struct Translation<'a> {
    code: &'a Code,
    buffers: Vec<Value>,
    /// What each instruction so far has made.
    values: Vec<Option<Value>>,
}

impl Translation<'_> {
    fn value(&self, id: Id) -> Value {
        self.values[id as usize].expect("the instruction has a result")
    }

    fn pointer(&self, scope: &Scope, place: Place) -> Value {
        let (array, index) = match place {
            Place::Local(local) => return self.value(local),
            Place::Shared(array, index) => (self.value(array), index),
            Place::Buffer(buffer, index) => (self.buffers[buffer], index),
        };
        let index = cast_value(scope, self.value(index), ElemType::Index.to_type(scope.ctx()));
        scope.register_with_result(&IndexOp::maybe_checked(scope.ctx_mut(), array, index, false))
    }

    /// Translates up to the end of the current block. Shared memory is declared in `root`.
    fn block(&mut self, root: &Scope, scope: &Scope) {
        while let Some(&(instruction, dtype)) = self.code.instructions.get(self.values.len()) {
            match instruction {
                Instruction::End => {
                    self.values.push(None);
                    return scope.terminate_yield();
                }
                Instruction::If(condition) => {
                    let op = IfOp::new(scope.ctx_mut(), self.value(condition));
                    let inside = |block| scope.child(OpInserter::new_at_block_end(block));
                    self.values.push(None);
                    self.block(root, &inside(op.then_block(scope.ctx())));
                    inside(op.else_block(scope.ctx())).terminate_yield();
                    scope.register(&op);
                }
                Instruction::For(count) => {
                    let [zero, one] = [0, 1].map(|n| literal(scope, Number::Int(n), dtype));
                    let op = RangeLoopOp::new(scope.ctx_mut(), zero, self.value(count), one);
                    self.values.push(Some(op.iter_var(scope.ctx())));
                    let body = OpInserter::new_at_block_end(op.loop_body(scope.ctx()));
                    self.block(root, &scope.child(body));
                    scope.register(&op);
                }
                Instruction::While(local) => {
                    let op = WhileOp::new(scope.ctx_mut());
                    let inside = |block| scope.child(OpInserter::new_at_block_end(block));
                    let test = &inside(op.before_block(scope.ctx()));
                    let holds = add!(test, LoadOp, self.value(local));
                    test.register(&ConditionOp::new(scope.ctx_mut(), holds));
                    self.values.push(None);
                    self.block(root, &inside(op.after_block(scope.ctx())));
                    scope.register(&op);
                }
                Instruction::Shared { len, narrow } => {
                    let ty = narrow.map_or(element(dtype), Narrow::element).to_type(root.ctx());
                    let array = ArrayType::get(root.ctx(), ty, len);
                    // Tensor cores need 32 bytes, and wide loads 16.
                    self.values.push(Some(root.create_shared(array, Some(32))));
                }
                _ => {
                    let value = self.instruction(scope, instruction, dtype);
                    self.values.push(value);
                }
            }
        }
    }

    fn instruction(&self, scope: &Scope, instruction: Instruction, dtype: DType) -> Option<Value> {
        let (ty, v) = (element(dtype).to_type(scope.ctx()), |id| self.value(id));
        Some(match instruction {
            Instruction::Constant(value) => literal(scope, value.number(), dtype),
            Instruction::Parameter(index) => add!(scope, ReadScalarOp, ty, index),
            Instruction::Thread => add!(scope, ReadBuiltinOp, ty, Builtin::UnitPosX),
            Instruction::GridColumn => add!(scope, ReadBuiltinOp, ty, Builtin::CubePosX),
            Instruction::GridRow => add!(scope, ReadBuiltinOp, ty, Builtin::CubePosY),
            Instruction::Function(f, x) => function(scope, f, dtype, v(x)),
            Instruction::Operator(op, a, b) => {
                operator(scope, op, self.code.instructions[a as usize].1, v(a), v(b))
            }
            Instruction::Fma(a, b, c) => add!(scope, math::FmaOp, v(a), v(b), v(c)),
            Instruction::Select(c, a, b) => add!(scope, SelectOp, v(c), v(a), v(b)),
            Instruction::Convert(x) => cast_value(scope, v(x), ty),
            Instruction::Bitcast(x) => reinterpret_value(scope, v(x), ty),
            Instruction::Local => scope.create_local_mut(ty, None),
            Instruction::Load(place) => {
                let pointer = self.pointer(scope, place);
                add!(scope, LoadOp, pointer)
            }
            Instruction::AtomicAdd(place, x) => {
                let pointer = self.pointer(scope, place);
                match dtype.is_float() {
                    true => add!(scope, AtomicFAddOp, pointer, v(x)),
                    false => add!(scope, AtomicIAddOp, pointer, v(x)),
                }
            }
            Instruction::AtomicMax(place, x) => {
                let pointer = self.pointer(scope, place);
                add!(scope, AtomicUMaxOp, pointer, v(x))
            }
            Instruction::AtomicSwap(place, x) => {
                let pointer = self.pointer(scope, place);
                add!(scope, AtomicExchangeOp, pointer, v(x))
            }
            Instruction::AtomicCompareSwap(place, old, new) => {
                let pointer = self.pointer(scope, place);
                add!(scope, AtomicCompareExchangeWeakOp, pointer, v(old), v(new))
            }
            Instruction::Store(place, x) => {
                let mut value = v(x);
                if let Place::Shared(array, _) = place
                    && let Instruction::Shared { narrow: Some(narrow), .. } =
                        self.code.instructions[array as usize].0
                {
                    let ty = narrow.element().to_type(scope.ctx());
                    value = match self.code.instructions[x as usize].1 {
                        DType::U16 => reinterpret_value(scope, value, ty),
                        _ => cast_value(scope, value, ty),
                    };
                }
                let pointer = self.pointer(scope, place);
                scope.register(&StoreOp::new(scope.ctx_mut(), pointer, value));
                return None;
            }
            Instruction::Barrier => {
                sync_cube::expand(scope);
                return None;
            }
            _ => return self.tensor_core(scope, instruction),
        })
    }

    fn tensor_core(&self, scope: &Scope, instruction: Instruction) -> Option<Value> {
        let declare = |core: TensorCore, role, element: ElemType, layout| {
            let (ctx, shape) = (scope.ctx(), (core.side, core.side, core.depth).into());
            let ty =
                MatrixType::get(ctx, role, shape, element.to_type(ctx), layout, MatrixScope::Plane);
            scope.create_local_mut(ty, None)
        };
        let v = |id| self.value(id);
        match instruction {
            Instruction::Accumulator(core) => {
                let role = MatrixIdent::Accumulator;
                let sums = declare(core, role, element(DType::F32), MatrixLayout::Undefined);
                let zero = literal(scope, Number::Float(0.0), DType::F32);
                scope.register(&matrix::FillOp::new(scope.ctx_mut(), sums, zero));
                return Some(sums);
            }
            Instruction::Factor(core, side, place, stride) => {
                let (role, layout) = match side {
                    Side::Left => (MatrixIdent::A, MatrixLayout::ColMajor),
                    Side::Right => (MatrixIdent::B, MatrixLayout::RowMajor),
                };
                let factor = declare(core, role, core.factors.element(), layout);
                let from = self.pointer(scope, place);
                let load = matrix::LoadOp::new(scope.ctx_mut(), factor, from, v(stride), layout);
                scope.register(&load);
                return Some(factor);
            }
            Instruction::Accumulate(sums, a, b) => {
                let (ctx, sums) = (scope.ctx_mut(), v(sums));
                scope.register(&matrix::MultiplyAccumulateOp::new(ctx, v(a), v(b), sums, sums));
            }
            Instruction::Unload(sums, place, stride) => {
                let (to, layout) = (self.pointer(scope, place), MatrixLayout::RowMajor);
                let store = matrix::StoreOp::new(scope.ctx_mut(), v(sums), to, v(stride), layout);
                scope.register(&store);
            }
            _ => unreachable!("{instruction:?} shapes the kernel"),
        }
        None
    }
}

fn function(scope: &Scope, function: Function, dtype: DType, x: Value) -> Value {
    match function {
        Function::Not if dtype == DType::Bool => add!(scope, BoolNotOp, x),
        Function::Not => add!(scope, bitwise::BitwiseNotOp, x),
        Function::Sqrt => add!(scope, math::SqrtOp, x),
        Function::Floor => add!(scope, math::FloorOp, x),
        Function::Ceil => add!(scope, math::CeilOp, x),
        Function::Exp => add!(scope, math::ExpOp, x),
        Function::Expm1 => add!(scope, math::Expm1Op, x),
        Function::Log => add!(scope, math::LogOp, x),
        Function::Sin => add!(scope, math::SinOp, x),
        Function::Cos => add!(scope, math::CosOp, x),
        Function::Tanh => add!(scope, math::TanhOp, x),
        Function::Erf => add!(scope, math::ErfOp, x),
    }
}

fn operator(scope: &Scope, operator: Operator, operands: DType, a: Value, b: Value) -> Value {
    let (float, signed, bool) =
        (operands.is_float(), operands.is_signed_int(), operands == DType::Bool);
    match operator {
        Operator::Add if float => add!(scope, math::FAddOp, a, b),
        Operator::Sub if float => add!(scope, math::FSubOp, a, b),
        Operator::Mul if float => add!(scope, math::FMulOp, a, b),
        Operator::Div if float => add!(scope, math::FDivOp, a, b),
        Operator::Eq if float => add!(scope, cmp::FEqualOp, a, b),
        Operator::Lt if float => add!(scope, cmp::FLessThanOp, a, b),
        Operator::Le if float => add!(scope, cmp::FLessThanOrEqualOp, a, b),
        Operator::Lt if signed => add!(scope, cmp::SLessThanOp, a, b),
        Operator::Le if signed => add!(scope, cmp::SLessThanOrEqualOp, a, b),
        Operator::And if bool => add!(scope, BoolAndOp, a, b),
        Operator::Or if bool => add!(scope, BoolOrOp, a, b),
        Operator::Xor if bool => {
            let (either, both) = (add!(scope, BoolOrOp, a, b), add!(scope, BoolAndOp, a, b));
            let not_both = add!(scope, BoolNotOp, both);
            add!(scope, BoolAndOp, either, not_both)
        }
        Operator::Add => add!(scope, math::IAddOp, a, b),
        Operator::Sub => add!(scope, math::ISubOp, a, b),
        Operator::Mul => add!(scope, math::IMulOp, a, b),
        Operator::MulHigh => add!(scope, math::UMulHiOp, a, b),
        Operator::Div => add!(scope, math::UDivOp, a, b),
        Operator::Rem => add!(scope, math::URemOp, a, b),
        Operator::Pow => add!(scope, math::PowfOp, a, b),
        Operator::And => add!(scope, bitwise::BitwiseAndOp, a, b),
        Operator::Or => add!(scope, bitwise::BitwiseOrOp, a, b),
        Operator::Xor => add!(scope, bitwise::BitwiseXorOp, a, b),
        Operator::Shl => add!(scope, bitwise::ShiftLeftOp, a, b),
        Operator::Shr => add!(scope, bitwise::ShiftRightOp, a, b),
        Operator::Eq => add!(scope, cmp::IEqualOp, a, b),
        Operator::Lt => add!(scope, cmp::ULessThanOp, a, b),
        Operator::Le => add!(scope, cmp::ULessThanOrEqualOp, a, b),
    }
}
