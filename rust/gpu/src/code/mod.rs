//! A small language for kernels.
//!
//! A kernel is written as ordinary Rust that computes with [`Var`]s, each operation on which adds
//! an instruction. Sizes and scalars become parameters, so one compiled kernel serves every shape.
//! The instructions themselves identify the kernel, so no cache key can miss a setting.

mod cores;
mod memory;
mod packed;
pub mod ptx;
mod translate;
mod var;
mod variant;

use std::cell::RefCell;
use std::sync::Arc;

use burnish_ir::{DType, Layout, Scalar};
use cubecl_common::hash::StableHasher;

pub use self::cores::{Fragment, Narrow, Side, TensorCore};
pub use self::memory::{Buffer, Local, Shared};
pub use self::packed::{Packed, WIDEST_ACCESS};
pub use self::translate::element;
pub use self::var::{Term, Var, constant, fma, select};
pub use self::variant::{Body, Variant, VariantKey};
use crate::capabilities::Capabilities;

/// The threads of a group, which share memory and barriers, unless a kernel chooses fewer.
pub const THREADS: usize = 256;
/// Groups are laid out in rows of this many, since a grid's side may be limited to 65,535.
pub const GRID_WIDTH: usize = 1 << 15;
/// Counts and offsets below this are 32-bit words, with room to round them up.
const NARROW: usize = 1 << 30;

/// The number of the instruction that made a value.
type Id = u32;

#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub enum Function {
    Not,
    Sqrt,
    Floor,
    Ceil,
    Exp,
    Expm1,
    Log,
    Sin,
    Cos,
    Tanh,
    Erf,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq)]
enum Operator {
    Add,
    Sub,
    Mul,
    MulHigh,
    Div,
    Rem,
    Pow,
    And,
    Or,
    Xor,
    Shl,
    Shr,
    Eq,
    Lt,
    Le,
}

#[derive(Clone, Copy, Debug, Hash)]
enum Place {
    Local(Id),
    /// An array and an index.
    Shared(Id, Id),
    /// One of the kernel's buffers and an index.
    Buffer(usize, Id),
}

#[derive(Clone, Copy, Debug, Hash)]
enum Instruction {
    Constant(Scalar),
    /// A 32-bit parameter.
    Parameter(usize),
    Thread,
    /// The number of the thread's subgroup, and how many threads one has.
    Subgroup,
    SubgroupSize,
    GridColumn,
    GridRow,
    Function(Function, Id),
    Operator(Operator, Id, Id),
    Fma(Id, Id, Id),
    Select(Id, Id, Id),
    Convert(Id),
    Bitcast(Id),
    Local,
    Shared {
        len: usize,
        narrow: Option<Narrow>,
    },
    Load(Place),
    Store(Place, Id),
    /// One access to a buffer's words, from an index and so many accesses further on.
    LoadWords(usize, Id, usize),
    StoreWords(usize, Id, usize, [Option<Id>; 4]),
    /// Where a buffer's words are, for an instruction of NVIDIA's to read.
    Address(usize, Id),
    /// One of the results of a load of words, or of an instruction of NVIDIA's.
    Word(Id, usize),
    /// The value in the subgroup's thread whose number differs in these bits.
    Exchange(Id, usize),
    /// The kernel's instruction of NVIDIA's with this number.
    Ptx(usize),
    AtomicAdd(Place, Id),
    AtomicMax(Place, Id),
    AtomicSwap(Place, Id),
    /// The value that has to be there, and the new one.
    AtomicCompareSwap(Place, Id, Id),
    Barrier,
    /// Begins a block.
    If(Id),
    /// Begins a block, and is its counter.
    For(Id),
    /// Begins a block, which runs for as long as this local holds true.
    While(Id),
    End,
    /// A tensor core's accumulator, at first zero.
    Accumulator(TensorCore),
    /// A tensor core's operand, from a place and a stride.
    Factor(TensorCore, Side, Place, Id),
    /// The accumulator and two factors.
    Accumulate(Id, Id, Id),
    /// The accumulator, a place and a stride.
    Unload(Id, Place, Id),
}

#[derive(Clone, Copy, Debug, Hash)]
struct BufferType {
    element: DType,
    is_atomic: bool,
    /// The elements that one access moves.
    run: usize,
}

/// What decides a kernel's machine code.
#[derive(Debug, Default, Hash)]
pub struct Code {
    name: &'static str,
    threads: usize,
    instructions: Vec<(Instruction, DType)>,
    buffers: Vec<BufferType>,
    ptx: Vec<ptx::Ptx>,
    parameters: usize,
    wide_addresses: bool,
}

/// Where one of a kernel's buffers comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Slot(usize),
    /// Memory that lasts for one task.
    Scratch(usize),
    /// The device's record of the first bad index or exponent.
    Faults,
}

#[derive(Clone, Debug)]
pub struct Binding {
    pub source: Source,
    pub written: bool,
    pub element_size: usize,
    /// The elements that one access moves, if the first lies at a multiple of them.
    pub run: usize,
    /// Whether the first has to lie at a multiple of [`WIDEST_ACCESS`] bytes.
    pub needs_alignment: bool,
    /// The offset of the first element, and of the lowest and one past the highest that are used.
    pub offset: isize,
    pub span: (isize, isize),
    /// The parameter that takes the first element's offset, once the buffer's own is known.
    pub parameter: usize,
}

impl Binding {
    pub fn new(source: Source, dtype: DType, layout: &Layout, parameter: usize) -> Binding {
        let (element_size, offset, span) = (dtype.size(), layout.offset, layout.span());
        let (written, needs_alignment) = (false, false);
        Binding { source, written, element_size, run: 1, needs_alignment, offset, span, parameter }
    }
}

/// Code, and everything that a launch of it needs but the buffers.
#[derive(Clone)]
pub struct Kernel {
    pub code: Arc<Code>,
    pub hash: u128,
    pub bindings: Vec<Binding>,
    /// All zeros make the kernel do nothing.
    pub parameters: Vec<u32>,
    pub groups: usize,
    /// Whether offsets take two parameters.
    pub wide: bool,
    /// As `Task::work` counts it.
    pub work: usize,
}

impl Kernel {
    /// As `count` launches or fewer, each of some of its groups.
    pub fn split(self, count: usize) -> Vec<Kernel> {
        let each = self.groups.div_ceil(count);
        let part = |first: usize| {
            let (mut part, groups) = (self.clone(), each.min(self.groups - first));
            (part.groups, part.work) = (groups, self.work / self.groups * groups);
            // After the hidden zero come the first group and the end, of one or two words.
            let words = 1 + usize::from(self.wide);
            for (at, number) in [first, first + groups].into_iter().enumerate() {
                let halves = [number as u32, (number as u64 >> 32) as u32];
                part.parameters[1 + at * words..][..words].copy_from_slice(&halves[..words]);
            }
            part
        };
        if count > 1 { (0..self.groups).step_by(each).map(part).collect() } else { vec![self] }
    }
}

struct Draft {
    code: Code,
    bindings: Vec<Binding>,
    parameters: Vec<u32>,
    wide: bool,
    capabilities: Capabilities,
    hidden_zero: Option<Var>,
    /// Buffers whose stores count only under a condition.
    guard: Option<(Vec<Source>, Var)>,
}

thread_local! {
    static DRAFT: RefCell<Option<Draft>> = const { RefCell::new(None) };
}

fn with<R>(f: impl FnOnce(&mut Draft) -> R) -> R {
    DRAFT.with_borrow_mut(|draft| f(draft.as_mut().expect("a kernel is being written")))
}

fn emit(instruction: Instruction, dtype: DType) -> Var {
    with(|draft| {
        draft.code.instructions.push((instruction, dtype));
        Var { id: draft.code.instructions.len() as Id - 1, dtype }
    })
}

fn statement(instruction: Instruction) {
    emit(instruction, DType::Bool);
}

/// Writes a kernel of `groups` groups of `threads`. `body` gets the number of the group and that of the thread
/// in it. No count, offset or position in the kernel may exceed `reach`.
pub fn kernel(
    name: &'static str,
    capabilities: Capabilities,
    [groups, threads]: [usize; 2],
    reach: usize,
    body: impl FnOnce(Var, Var),
) -> Kernel {
    let wide = capabilities.always_wide || reach.max(groups.saturating_mul(threads)) >= NARROW;
    let wide_addresses = wide && capabilities.wide_addresses;
    let code = Code { name, threads, wide_addresses, ..Code::default() };
    let (bindings, parameters) = Default::default();
    DRAFT.set(Some(Draft {
        code,
        bindings,
        parameters,
        wide,
        capabilities,
        hidden_zero: None,
        guard: None,
    }));

    let zero = parameter(0, DType::U32);
    with(|draft| draft.hidden_zero = Some(zero));
    let position = |instruction| emit(instruction, DType::U32).to(word());
    let (first, end) = (size(0), size(groups));
    let group =
        position(Instruction::GridRow) * GRID_WIDTH + position(Instruction::GridColumn) + first;
    when(group.lt(end), || body(group, position(Instruction::Thread)));

    let Draft { mut code, bindings, parameters, .. } = DRAFT.take().expect("set above");
    code.parameters = parameters.len();
    let hash = StableHasher::hash_one(&code);
    Kernel { code: Arc::new(code), hash, bindings, parameters, groups, wide, work: 0 }
}

/// From here on, a store to one of `sources` is made only if `condition` holds.
pub fn guard_stores(sources: Vec<Source>, condition: Var) {
    with(|draft| draft.guard = Some((sources, condition)));
}

pub fn capabilities() -> Capabilities {
    with(|draft| draft.capabilities)
}

/// Those of a group.
pub fn threads() -> usize {
    with(|draft| draft.code.threads)
}

/// The number of the thread's subgroup, and that subgroup's size. A driver may choose the size for
/// each kernel, and then knows it as a constant.
pub fn subgroup() -> [Var; 2] {
    [Instruction::Subgroup, Instruction::SubgroupSize].map(|it| emit(it, DType::U32).to(word()))
}

/// The type of counts and offsets. It is unsigned and wraps, so it serves negative strides too.
pub fn word() -> DType {
    if with(|draft| draft.wide) { DType::U64 } else { DType::U32 }
}

/// A value of 32 or 64 bits that is given at each launch.
pub fn parameter(bits: u64, dtype: DType) -> Var {
    let half = |bits: u64| {
        let index = with(|draft| {
            draft.parameters.push(bits as u32);
            draft.parameters.len() - 1
        });
        emit(Instruction::Parameter(index), DType::U32)
    };
    let low = half(bits);
    match dtype.size() {
        8 => (low.to(DType::U64) | half(bits >> 32).to(DType::U64) << 32).bitcast(dtype),
        _ => low.bitcast(dtype),
    }
}

pub fn size(n: usize) -> Var {
    parameter(n as u64, word())
}

pub fn offset(n: isize) -> Var {
    parameter(n as u64, word())
}

pub fn when(condition: Var, body: impl FnOnce()) {
    statement(Instruction::If(condition.id));
    body();
    statement(Instruction::End);
}

/// Runs `body` on `0..count`. What it computes leaves it only through memory.
pub fn repeat(count: Var, body: impl FnOnce(Var)) {
    let turn = emit(Instruction::For(count.id), count.dtype);
    body(if capabilities().overruns_loops { turn.min(count - 1) } else { turn });
    statement(Instruction::End);
}

/// Waits for the group's threads, and for their writes to shared memory.
pub fn barrier() {
    statement(Instruction::Barrier);
}

/// A uint32 that no compiler knows to be zero.
pub fn hidden_zero() -> Var {
    with(|draft| draft.hidden_zero).expect("set first")
}

/// The float `x`, as a value about which compilers know nothing, so that they apply no algebra
/// across it.
pub fn hide(x: Var) -> Var {
    let (bits, zero) = (x.bits(), hidden_zero());
    (bits + zero.to(bits.dtype)).bitcast(x.dtype)
}
