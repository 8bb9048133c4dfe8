//! Attention's output by cuDNN, as a graph of one operation.

use std::ffi::c_void;
use std::ptr::from_ref;
use std::sync::Arc;

use burnish_ir::{DType, Pattern};
use cubecl_core::prelude::Client;
use cubecl_core::server::Handle;
use cudarc::cudnn::sys::cudnnBackendAttributeName_t::{self as Name, *};
use cudarc::cudnn::sys::cudnnBackendAttributeType_t::{self as Type, *};
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::{self as Kind, *};
use cudarc::cudnn::sys::cudnnDataType_t::{self as Element, *};
use cudarc::cudnn::sys::{self, cudnnBackendHeurMode_t, cudnnPointwiseMode_t};

use super::cudnn::Library;
use super::libraries::{CUDNN, call};
use super::native::{Owned, addresses, failure};
use crate::device::Outcome;
use crate::native::{OPERAND_ALIGNMENT, Pin, Routine};
use crate::problem::AttentionProblem;

/// The first release whose operation takes a causal mask.
const FIRST_RELEASE: usize = 92_100;
/// How many of the engines that it suggests are tried.
const ENGINES: usize = 4;
/// The ids of the tensors. The first are the launch's buffers.
const LOGARITHMS: i64 = 4;
const SCALE: i64 = 5;
const HIDDEN: i64 = 6;
const SCORES: i64 = 7;
const MASKED: i64 = 8;

pub fn is_offered() -> bool {
    type Version = unsafe extern "C" fn() -> usize;
    // SAFETY: that is the function's type.
    let version =
        |it: &libloading::Library| unsafe { Some(it.get::<Version>(b"cudnnGetVersion").ok()?()) };
    CUDNN.open().ok().and_then(version).is_some_and(|version| version >= FIRST_RELEASE)
}

/// An attribute, and its values, which have to outlive it.
struct Attribute<'a>(Name, Type, usize, *const c_void, std::marker::PhantomData<&'a ()>);

fn values<T>(name: Name, kind: Type, values: &[T]) -> Attribute<'_> {
    Attribute(name, kind, values.len(), values.as_ptr().cast(), Default::default())
}

fn numbers(name: Name, numbers: &[i64]) -> Attribute<'_> {
    values(name, CUDNN_TYPE_INT64, numbers)
}

type Descriptor = [*mut c_void; 1];

fn part(name: Name, descriptor: &Descriptor) -> Attribute<'_> {
    values(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, descriptor)
}

/// Keeps what it makes, since descriptors refer to each other.
#[derive(Default)]
struct Descriptors(Vec<Owned<c_void>>);

impl Descriptors {
    fn blank(&mut self, kind: Kind) -> Option<Descriptor> {
        // SAFETY: it is live until it is dropped.
        let descriptor = unsafe {
            Owned::new(
                |at| call!(CUDNN.cudnnBackendCreateDescriptor(kind, at)).ok(),
                |it| _ = call!(CUDNN.cudnnBackendDestroyDescriptor(it)),
            )?
        };
        self.0.push(descriptor);
        self.0.last().map(|it| [it.get()])
    }

    fn make(&mut self, kind: Kind, attributes: &[Attribute]) -> Option<Descriptor> {
        let [it] = self.blank(kind)?;
        // SAFETY: each attribute has so many live values of its type.
        unsafe {
            for &Attribute(name, kind, count, values, _) in attributes {
                call!(CUDNN.cudnnBackendSetAttribute(it, name, kind, count as i64, values)).ok()?;
            }
            call!(CUDNN.cudnnBackendFinalize(it)).ok().map(|()| [it])
        }
    }

    fn tensor(
        &mut self,
        id: i64,
        element: Element,
        [shape, strides]: [[i64; 4]; 2],
    ) -> Option<Descriptor> {
        self.make(
            CUDNN_BACKEND_TENSOR_DESCRIPTOR,
            &[
                numbers(CUDNN_ATTR_TENSOR_UNIQUE_ID, &[id]),
                values(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, &[element]),
                numbers(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &[OPERAND_ALIGNMENT as i64]),
                numbers(CUDNN_ATTR_TENSOR_DIMENSIONS, &shape),
                numbers(CUDNN_ATTR_TENSOR_STRIDES, &strides),
                values(
                    CUDNN_ATTR_TENSOR_IS_BY_VALUE,
                    CUDNN_TYPE_BOOLEAN,
                    &[matches!(id, SCALE | HIDDEN)],
                ),
                values(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, &[id >= SCORES]),
            ],
        )
    }

    fn floats(&mut self, id: i64, shape @ [_, b, c, d]: [i64; 4]) -> Option<Descriptor> {
        self.tensor(id, CUDNN_DATA_FLOAT, [shape, [b * c * d, c * d, d, 1]])
    }

    fn graph(&mut self, library: Library, operation: Descriptor) -> Option<Descriptor> {
        self.make(
            CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
            &[
                part(CUDNN_ATTR_OPERATIONGRAPH_OPS, &operation),
                values(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, &[library.0.0]),
            ],
        )
    }

    /// It keeps a score whose query is not before its key.
    fn causal_mask(&mut self, shape: [i64; 4]) -> Option<Descriptor> {
        let (scores, masked) = (self.floats(SCORES, shape)?, self.floats(MASKED, shape)?);
        let (hidden, mode) =
            (self.floats(HIDDEN, [1; 4])?, [cudnnPointwiseMode_t::CUDNN_POINTWISE_CMP_GE]);
        self.make(
            CUDNN_BACKEND_OPERATION_DIAGONAL_BAND_MASK_DESCRIPTOR,
            &[
                part(CUDNN_ATTR_OPERATION_DIAGONAL_BAND_MASK_XDESC, &scores),
                part(CUDNN_ATTR_OPERATION_DIAGONAL_BAND_MASK_BDESC, &hidden),
                part(CUDNN_ATTR_OPERATION_DIAGONAL_BAND_MASK_YDESC, &masked),
                values(
                    CUDNN_ATTR_OPERATION_DIAGONAL_BAND_MASK_COMPARISON_MODE,
                    CUDNN_TYPE_POINTWISE_MODE,
                    &mode,
                ),
            ],
        )
    }

    fn attention(&mut self, library: Library, problem: &AttentionProblem) -> Option<Descriptor> {
        let element =
            if problem.dtype == DType::F16 { CUDNN_DATA_HALF } else { CUDNN_DATA_BFLOAT16 };
        let [q, k, v, o] =
            [0, 1, 2, 3].map(|at| self.tensor(at as i64, element, problem.tensors[at]));
        let (q, k, v, o) = (q?, k?, v?, o?);
        let [[[examples, heads, queries, _], _], [[.., keys, _], _], ..] = problem.tensors;
        let logarithms = self.floats(LOGARITHMS, [examples, heads, queries, 1])?;
        let (scale, mask) = (self.floats(SCALE, [1; 4])?, &mut [std::ptr::null_mut()]);
        let mut attributes = vec![
            part(CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, &q),
            part(CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC, &k),
            part(CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC, &v),
            part(CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC, &o),
            part(CUDNN_ATTR_OPERATION_SDPA_FWD_STATSDESC, &logarithms),
            part(CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC, &scale),
        ];
        if problem.pattern == Pattern::Causal {
            let operation = self.causal_mask([examples, heads, queries, keys])?;
            *mask = self.graph(library, operation)?;
            attributes.extend([
                part(CUDNN_ATTR_OPERATION_SDPA_FWD_SUBGRAPH, mask),
                numbers(CUDNN_ATTR_OPERATION_SDPA_FWD_SUBGRAPH_INPUT_UID, &[SCORES]),
                numbers(CUDNN_ATTR_OPERATION_SDPA_FWD_SUBGRAPH_OUTPUT_UID, &[MASKED]),
            ]);
        }
        self.make(CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR, &attributes)
    }
}

/// Fills the first of `to`, which are of the attribute's type, and says how many.
fn read<T>([it]: Descriptor, name: Name, kind: Type, to: &mut [T]) -> Option<usize> {
    let (mut count, room, to) = (0, to.len() as i64, to.as_mut_ptr().cast());
    // SAFETY: there is room for so many.
    unsafe { call!(CUDNN.cudnnBackendGetAttribute(it, name, kind, room, &mut count, to)) }.ok()?;
    Some(count.min(room) as usize)
}

struct Attention {
    library: Library,
    /// The plan is the last.
    descriptors: Descriptors,
    workspace_bytes: usize,
    /// The scale, and for a causal mask the score that it hides with.
    scalars: Vec<f32>,
}

pub fn prepare(library: Library, problem: &AttentionProblem) -> Option<Arc<dyn Routine>> {
    let mut descriptors = Descriptors::default();
    let operation = descriptors.attention(library, problem)?;
    let (graph, mode) =
        (descriptors.graph(library, operation)?, [cudnnBackendHeurMode_t::CUDNN_HEUR_MODE_A]);
    let heuristics = descriptors.make(
        CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
        &[
            part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &graph),
            values(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, &mode),
        ],
    )?;
    let engines = (0..ENGINES).map(|_| descriptors.blank(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR));
    let mut engines: Vec<Descriptor> = engines.collect::<Option<_>>()?;
    let count = read(
        heuristics,
        CUDNN_ATTR_ENGINEHEUR_RESULTS,
        CUDNN_TYPE_BACKEND_DESCRIPTOR,
        &mut engines,
    )?;
    let plan = engines[..count].iter().find_map(|engine| {
        descriptors.make(
            CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
            &[
                part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine),
                values(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, &[library.0.0]),
            ],
        )
    })?;
    let mut bytes = [0i64];
    read(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, &mut bytes)?;
    let hidden = (problem.pattern == Pattern::Causal).then_some(f32::NEG_INFINITY);
    let scalars = [problem.scale.get() as f32].into_iter().chain(hidden).collect();
    Some(Arc::new(Attention { library, descriptors, workspace_bytes: bytes[0] as usize, scalars }))
}

impl Routine for Attention {
    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    unsafe fn launch(&self, client: &Client, buffers: &[Handle]) -> Outcome<Vec<Pin>> {
        let (mut at, pins) = addresses(client, buffers)?;
        let workspace = at.split_off(SCALE as usize);
        at.extend(self.scalars.iter().map(|scalar| from_ref(scalar).expose_provenance() as u64));
        let (ids, mut made) = (Vec::from_iter(0..at.len() as i64), Descriptors::default());
        let pack = made.make(
            CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
            &[
                numbers(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &ids),
                values(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, &at),
                values(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, &workspace),
            ],
        );
        let [pack] = pack.ok_or_else(|| failure("cuDNN", "its operands"))?;
        let plan = self.descriptors.0.last().expect("it has a plan").get();
        // SAFETY: the caller's contract. Only the device's thread gets here.
        unsafe { call!(CUDNN.cudnnBackendExecute(self.library.0.0, plan, pack)) }
            .map(|()| pins)
            .map_err(|error| failure("cuDNN", error))
    }
}
