//! From our instructions to CubeCL's, which it compiles to CUDA C++, SPIR-V or Metal.

use burnish_ir::{DType, Number};
use cubecl_core::ir::dialect::asm::{InlineAsmOp, InputKind, InputSpec, MemoryClobbers, RegSpec};
use cubecl_core::ir::dialect::atomic::{
    AtomicCompareExchangeWeakOp, AtomicExchangeOp, AtomicFAddOp, AtomicIAddOp, AtomicUMaxOp,
};
use cubecl_core::ir::dialect::branch::{ConditionOp, IfOp, RangeLoopOp, WhileOp};
use cubecl_core::ir::dialect::general::{
    BoolAndOp, BoolNotOp, BoolOrOp, ReadBuiltinOp, ReadScalarOp, SelectOp,
};
use cubecl_core::ir::dialect::memory::{IndexOp, LoadOp, StoreOp};
use cubecl_core::ir::dialect::vector::{CompositeConstructOp, CompositeExtractOp};
use cubecl_core::ir::dialect::{bitwise, cmp, math, matrix, plane};
use cubecl_core::ir::pliron::r#type::TypeHandle;
use cubecl_core::ir::pliron::value::Value;
use cubecl_core::ir::settings::Dim3;
use cubecl_core::ir::types::matrix::{MatrixIdent, MatrixLayout, MatrixType};
use cubecl_core::ir::types::{ArrayType, AtomicType, MatrixScope, VectorType};
use cubecl_core::ir::{
    AddressType, Builtin, ConstantValue, ElemType, ExpandValue, FloatKind, IntKind, OpInserter,
    Scope, UIntKind,
};
use cubecl_core::prelude::{
    ExecutionMode, KernelBuilder, KernelDefinition, KernelSettings, cast_value, reinterpret_value,
    sync_cube,
};
use rustc_hash::FxHashMap;

use super::ptx::Ptx;
use super::{
    BufferType, Code, Function, Id, Instruction, Narrow, Operator, Place, Side, TensorCore,
    VariantKey,
};

impl Code {
    pub fn addresses(&self) -> AddressType {
        if self.wide_addresses { AddressType::U64 } else { AddressType::U32 }
    }
}

pub(super) fn define(code: &Code, key: &VariantKey) -> KernelDefinition {
    let threads = Dim3::new_1d(code.threads as u32);
    let settings = KernelSettings::new(threads, ExecutionMode::Unchecked, code.addresses());
    let mut builder = KernelBuilder::new(settings);
    for _ in 0..code.parameters {
        builder.scalar(element(DType::U32));
    }
    let mut buffers = Vec::new();
    let mut types = code.buffers.clone();
    key.unpacked.iter().for_each(|&buffer| types[usize::from(buffer)].run = 1);
    for (index, &ty) in types.iter().enumerate() {
        let ty = item(&builder.scope, ty);
        buffers.push(key.alias(index).map_or_else(|| builder.buffer(ty), |at| buffers[at]));
    }
    let (values, words) = Default::default();
    let mut translation = Translation { code, buffers, types, values, words };
    translation.block(&builder.scope, &builder.scope);
    builder.build()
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

/// What one access to a buffer moves.
fn item(scope: &Scope, ty: BufferType) -> TypeHandle {
    let words = vector(scope, ty.word(), ty.words());
    if ty.is_atomic { AtomicType::get(scope.ctx(), words).into() } else { words }
}

fn vector(scope: &Scope, dtype: DType, len: usize) -> TypeHandle {
    let one = element(dtype).to_type(scope.ctx());
    if len == 1 { one } else { VectorType::get(scope.ctx(), one, len).into() }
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
    /// As they are declared in this variant.
    types: Vec<BufferType>,
    /// What each instruction so far has made.
    values: Vec<Option<Value>>,
    /// The results of the instructions that may have several.
    words: FxHashMap<Id, Vec<Value>>,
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
        index_into(scope, array, self.value(index))
    }

    /// The items of a buffer that make up the `nth` run from `index`: one, unless it is unpacked.
    fn pointers(&self, scope: &Scope, buffer: usize, index: Id, nth: usize) -> Vec<Value> {
        let (run, dtype) = (self.types[buffer].run, self.code.instructions[index as usize].1);
        let number = |n: usize| literal(scope, Number::Int(n as i128), dtype);
        // After the shift a constant cannot overflow, so compilers fold it into the address.
        let (index, shift) = (self.value(index), number(run.ilog2() as usize));
        let first = operator(scope, Operator::Shr, dtype, index, shift);
        let at = |n: usize| operator(scope, Operator::Add, dtype, first, number(n));
        let items = self.code.buffers[buffer].run / run;
        (0..items).map(|n| index_into(scope, self.buffers[buffer], at(nth * items + n))).collect()
    }

    fn load_words(&self, scope: &Scope, buffer: usize, index: Id, nth: usize) -> Vec<Value> {
        let ty = self.code.buffers[buffer];
        let pointers = self.pointers(scope, buffer, index, nth).into_iter();
        let items: Vec<Value> = pointers.map(|pointer| add!(scope, LoadOp, pointer)).collect();
        if items.len() < ty.words() {
            return (0..ty.words())
                .map(|at| add!(scope, CompositeExtractOp, items[0], at))
                .collect();
        }
        let word = ty.word();
        let placed = |(at, &item): (usize, &Value)| {
            let item = cast_value(scope, item, element(word).to_type(scope.ctx()));
            operator(scope, Operator::Shl, word, item, shift_of(scope, ty, at))
        };
        let join = |items: &[Value]| {
            let items = items.iter().enumerate().map(placed);
            items.reduce(|a, b| operator(scope, Operator::Or, word, a, b)).expect("some items")
        };
        items.chunks(items.len() / ty.words()).map(join).collect()
    }

    fn store_words(&self, scope: &Scope, buffer: usize, pointers: Vec<Value>, words: Vec<Value>) {
        let (ty, item) = (self.code.buffers[buffer], item(scope, self.types[buffer]));
        let (is_whole, each) = (pointers.len() < words.len(), pointers.len().div_ceil(words.len()));
        for (at, pointer) in pointers.into_iter().enumerate() {
            let value = if is_whole {
                add!(scope, CompositeConstructOp, item, words.clone())
            } else {
                let (word, shift) = (words[at / each], shift_of(scope, ty, at % each));
                cast_value(scope, operator(scope, Operator::Shr, ty.word(), word, shift), item)
            };
            scope.register(&StoreOp::new(scope.ctx_mut(), pointer, value));
        }
    }

    fn ptx(&self, scope: &Scope, number: usize, dtype: DType) -> Vec<Value> {
        let &Ptx { text, ref operands, results, is_pure } = &self.code.ptx[number];
        let operand = |&id: &Id| match self.code.instructions[id as usize].0 {
            Instruction::Shared { .. } => {
                index_into(scope, self.value(id), literal(scope, Number::Int(0), DType::U32))
            }
            _ => self.value(id),
        };
        // CubeCL has to know which buffers are read, so that a failure there spreads.
        let is_read =
            |&id: &Id| matches!(self.code.instructions[id as usize].0, Instruction::Address(..));
        let kind = |id| if is_read(id) { InputKind::MemIn } else { InputKind::In };
        let inputs =
            operands.iter().map(|id| InputSpec::new(kind(id), RegSpec::Inferred)).collect();
        let memory = match operands.iter().any(is_read) {
            true => MemoryClobbers::Explicit {
                reads_spaces: Vec::new().into(),
                writes_spaces: Vec::new().into(),
            },
            false => MemoryClobbers::Nomem,
        };
        let operands: Vec<Value> = operands.iter().map(operand).collect();
        let types = Vec::from_iter((results > 0).then(|| vector(scope, dtype, results)));
        let outputs = vec![RegSpec::Inferred; types.len()];
        let op = InlineAsmOp::new(
            scope.ctx_mut(),
            types,
            outputs,
            text.into(),
            memory,
            operands,
            inputs,
        );
        if is_pure {
            op.set_pure(scope.ctx());
        }
        scope.register(&op);
        match op.results(scope.ctx())[..] {
            [all] if results > 1 => {
                (0..results).map(|at| add!(scope, CompositeExtractOp, all, at)).collect()
            }
            ref fewer => fewer.to_vec(),
        }
    }

    fn keep_words(&mut self, words: Vec<Value>) {
        self.words.insert(self.values.len() as Id, words);
        self.values.push(None);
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
                Instruction::LoadWords(buffer, index, nth) => {
                    self.keep_words(self.load_words(scope, buffer, index, nth))
                }
                Instruction::Ptx(number) => self.keep_words(self.ptx(scope, number, dtype)),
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
            Instruction::Subgroup => add!(scope, ReadBuiltinOp, ty, Builtin::PlanePos),
            Instruction::SubgroupSize => add!(scope, ReadBuiltinOp, ty, Builtin::PlaneDim),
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
            Instruction::Address(buffer, index) => self.pointers(scope, buffer, index, 0)[0],
            Instruction::Word(words, at) => self.words[&words][at],
            Instruction::StoreWords(buffer, index, nth, words) => {
                let pointers = self.pointers(scope, buffer, index, nth);
                self.store_words(
                    scope,
                    buffer,
                    pointers,
                    words.into_iter().flatten().map(v).collect(),
                );
                return None;
            }
            Instruction::Exchange(x, mask) => {
                let mask = literal(scope, Number::Int(mask as i128), DType::U32);
                add!(scope, plane::ShuffleXorOp, v(x), mask)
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

fn index_into(scope: &Scope, array: Value, index: Value) -> Value {
    let index = cast_value(scope, index, ElemType::Index.to_type(scope.ctx()));
    scope.register_with_result(&IndexOp::maybe_checked(scope.ctx_mut(), array, index, false))
}

/// How far up in a word its element `at` lies.
fn shift_of(scope: &Scope, ty: BufferType, at: usize) -> Value {
    literal(scope, Number::Int((8 * ty.element.size() * at) as i128), ty.word())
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
