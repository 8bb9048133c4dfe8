//! Loading, running and saving programs.

use std::ffi::{CString, c_char, c_void};
use std::sync::Arc;

use burnish_core::program::{Port, Program};

use crate::arguments::{
    self, adding, bn_dtype, check_room, code_of, fill, giving, list, making, refusal, text,
};
use crate::entry::{Outcome, bn_status, entry};
use crate::handles::{PROGRAMS, TENSORS, bn_program, bn_tensor};

/// In a `bn_port`, a size that is free, or depends on one that is.
pub const BN_FREE_SIZE: i64 = -1;

/// An input, an output or a tensor of a program. Its pointers last until the program is freed.
#[repr(C)]
pub struct bn_port {
    pub name: *const c_char,
    pub dtype: bn_dtype,
    pub rank: usize,
    pub shape: *const i64,
}

/// What a `bn_port` points to.
struct Described(CString, bn_dtype, Vec<i64>);

pub struct Loaded {
    program: Program,
    inputs: Vec<Described>,
    outputs: Vec<Described>,
    tensors: Vec<Described>,
}

impl Loaded {
    fn new(program: Program) -> Outcome<Arc<Loaded>> {
        let described = |name: &str, dtype, shape: Vec<Option<usize>>| {
            let sizes = shape.iter().map(|size| size.map_or(BN_FREE_SIZE, |size| size as i64));
            let name = CString::new(name).expect("the reader refuses a zero in a name");
            Described(name, code_of(dtype), sizes.collect())
        };
        let of_port = |port: &Port| {
            described(&port.name, port.dtype, port.shape.iter().map(|size| size.fixed()).collect())
        };
        let [inputs, outputs] =
            [program.inputs(), program.outputs()].map(|ports| ports.iter().map(of_port).collect());
        let tensors = program.tensors()?.into_iter().map(|(name, x)| {
            described(&name, x.dtype(), x.shape().iter().copied().map(Some).collect())
        });
        Ok(Arc::new(Loaded { inputs, outputs, tensors: tensors.collect(), program }))
    }
}

fn port(all: &[Described], index: usize) -> Outcome<bn_port> {
    let missing = || refusal(format!("expected an index below {}, got {index}", all.len()));
    let Described(name, dtype, shape) = all.get(index).ok_or_else(missing)?;
    Ok(bn_port { name: name.as_ptr(), dtype: *dtype, rank: shape.len(), shape: shape.as_ptr() })
}

/// Reads a `.burnish` file, checks all of it, and puts its tensors on `device`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_program_load(
    path: *const c_char,
    device: *const c_char,
    out: *mut *mut bn_program,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe {
        adding("bn_program_load", &PROGRAMS, out, || {
            Loaded::new(Program::read(&arguments::path(path)?, arguments::device(device)?)?)
        })
    }
}

/// The same for a file's bytes, which the caller may free afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_program_from_bytes(
    data: *const c_void,
    size: usize,
    device: *const c_char,
    out: *mut *mut bn_program,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe {
        adding("bn_program_from_bytes", &PROGRAMS, out, || {
            let bytes = list("data", data.cast(), size)?;
            Loaded::new(Program::from_bytes(bytes, arguments::device(device)?)?)
        })
    }
}

/// Frees the handle. A run that is under way finishes.
#[unsafe(no_mangle)]
pub extern "C" fn bn_program_free(program: *mut bn_program) -> bn_status {
    entry("bn_program_free", || PROGRAMS.remove(program).map(drop))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_program_input_count(
    program: *const bn_program,
    out: *mut usize,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe { giving("bn_program_input_count", out, || Ok(PROGRAMS.get(program)?.inputs.len())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_program_input(
    program: *const bn_program,
    index: usize,
    out: *mut bn_port,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe { giving("bn_program_input", out, || port(&PROGRAMS.get(program)?.inputs, index)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_program_output_count(
    program: *const bn_program,
    out: *mut usize,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe { giving("bn_program_output_count", out, || Ok(PROGRAMS.get(program)?.outputs.len())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_program_output(
    program: *const bn_program,
    index: usize,
    out: *mut bn_port,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe { giving("bn_program_output", out, || port(&PROGRAMS.get(program)?.outputs, index)) }
}

/// How many weights, constants and pieces of state it has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_program_tensor_count(
    program: *const bn_program,
    out: *mut usize,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe { giving("bn_program_tensor_count", out, || Ok(PROGRAMS.get(program)?.tensors.len())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_program_tensor(
    program: *const bn_program,
    index: usize,
    out: *mut bn_port,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe { giving("bn_program_tensor", out, || port(&PROGRAMS.get(program)?.tensors, index)) }
}

/// Runs it on a tensor for each input, in order and from any device, and writes a new handle for
/// each output. It compiles at the first call with each batch size. Runs of a program that writes
/// state take turns. After an error, the state is as it was and `outputs` is untouched. But a
/// GPU reports a bad index only at the next read, and may have written the state by then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_program_run(
    program: *mut bn_program,
    inputs: *const *mut bn_tensor,
    input_count: usize,
    outputs: *mut *mut bn_tensor,
    output_capacity: usize,
) -> bn_status {
    entry("bn_program_run", || {
        let loaded = PROGRAMS.get(program)?;
        check_room("outputs", outputs, output_capacity, loaded.outputs.len())?;
        // SAFETY: the crate's contract.
        unsafe {
            let results =
                loaded.program.run(&arguments::tensors("inputs", inputs, input_count)?)?;
            let handles: Vec<_> = results.into_iter().map(|y| TENSORS.add(y)).collect();
            fill("outputs", outputs, output_capacity, &handles)
        }
    })
}

/// The value that one of its tensors has now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_program_get_tensor(
    program: *const bn_program,
    name: *const c_char,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe {
        making("bn_program_get_tensor", out, || {
            Ok(PROGRAMS.get(program)?.program.tensor(text("name", name)?)?.get()?)
        })
    }
}

/// Gives one of its tensors a value of the same shape and dtype, from any device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_program_set_tensor(
    program: *mut bn_program,
    name: *const c_char,
    value: *const bn_tensor,
) -> bn_status {
    entry("bn_program_set_tensor", || {
        // SAFETY: the crate's contract.
        let name = unsafe { text("name", name) }?;
        Ok(PROGRAMS.get(program)?.program.assign(name, &TENSORS.get(value)?)?)
    })
}

/// Writes it as a `.burnish` file, with its tensors as they are now. After an error, a file that
/// was at `path` is whole.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_program_save(
    program: *const bn_program,
    path: *const c_char,
) -> bn_status {
    entry("bn_program_save", || {
        // SAFETY: the crate's contract.
        Ok(PROGRAMS.get(program)?.program.save(&unsafe { arguments::path(path) }?)?)
    })
}
