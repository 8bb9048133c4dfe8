//! The guards of a compiled function on Python objects, as a flat list that one call goes through.
//! `burnish._guards` makes the list.

use std::cell::OnceCell;
use std::ptr::null_mut;

use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyList, PyTuple, PyWeakrefMethods, PyWeakrefReference};

use crate::arguments::Object;
use crate::entry::attempt;

/// How many checks ahead their objects are asked for.
const AHEAD: usize = 8;

/// What a check reads from the object in its slot.
enum Read {
    Itself,
    Constant(Py<PyAny>),
    Referent(Py<PyWeakrefReference>),
    Type,
    /// `id` of it, which has to be this.
    Address(usize),
    /// An instance's own `__dict__`.
    Vars,
    Attribute(Py<PyAny>),
    Key(Py<PyAny>),
    /// The values of a dict that has exactly these keys.
    Items(Vec<Py<PyAny>>),
    Elements,
    Call(Py<PyAny>),
}

enum Test {
    Is(Py<PyAny>),
    IsReferent(Py<PyWeakrefReference>),
    Equal(Py<PyAny>),
    Absent,
    Present,
}

struct Expectation {
    test: Test,
    /// The slot that the value goes to, for later checks.
    store: Option<usize>,
}

struct Check {
    read: Read,
    slot: usize,
    expectations: Vec<Expectation>,
}

type Given<'py> = (String, usize, Object<'py>, Vec<(String, Object<'py>, isize)>);

/// Whether code could tell `a` from `b` by anything but identity.
fn equal(a: &Object, b: &Object) -> PyResult<bool> {
    if a.is(b) {
        return Ok(true);
    } else if a.get_type_ptr() != b.get_type_ptr() {
        return Ok(false);
    }
    if let (Ok(a), Ok(b)) = (a.cast::<PyFloat>(), b.cast::<PyFloat>()) {
        return Ok(a.value().to_bits() == b.value().to_bits());
    }
    if let (Ok(a), Ok(b)) = (a.cast::<PyTuple>(), b.cast::<PyTuple>()) {
        let mut pairs = a.iter().zip(b.iter());
        return pairs.try_fold(a.len() == b.len(), |same, (a, b)| Ok(same && equal(&a, &b)?));
    }
    Ok(attempt(a.py(), a.eq(b))?.unwrap_or(false))
}

/// Whether `weak` refers to `value`. It takes no new reference.
fn refers_to(weak: &Py<PyWeakrefReference>, value: &Object) -> bool {
    // SAFETY: `weak` is a weak reference, and the borrowed result is only compared. That of a dead
    // one is `None`, which cannot be referred to.
    #[allow(deprecated, reason = "the stable interface keeps it")]
    let referent = unsafe { ffi::PyWeakref_GetObject(weak.as_ptr()) };
    referent == value.as_ptr() && !value.is_none()
}

/// Each is set at most once, so what it holds can be borrowed while others are set.
struct Slots<'py>(Vec<OnceCell<Object<'py>>>);

impl<'py> Slots<'py> {
    fn store(&self, expected: &Expectation, value: &Object<'py>) {
        expected.store.inspect(|&slot| _ = self.0[slot].get_or_init(|| value.clone()));
    }

    fn meets(&self, expected: &Expectation, value: Option<&Object<'py>>) -> PyResult<bool> {
        let Some(value) = value else { return Ok(matches!(expected.test, Test::Absent)) };
        self.store(expected, value);
        Ok(match &expected.test {
            Test::Is(object) => value.is(object),
            Test::IsReferent(weak) => refers_to(weak, value),
            Test::Equal(object) => equal(value, object.bind(value.py()))?,
            Test::Absent => false,
            Test::Present => true,
        })
    }

    fn each_is_met(&self, check: &Check, value: Option<&Object<'py>>) -> PyResult<bool> {
        check.expectations.iter().try_fold(true, |holds, it| Ok(holds && self.meets(it, value)?))
    }

    fn all_meet(
        &self,
        check: &Check,
        values: impl ExactSizeIterator<Item = Object<'py>>,
    ) -> PyResult<bool> {
        let fits = values.len() == check.expectations.len();
        let mut pairs = check.expectations.iter().zip(values);
        pairs.try_fold(fits, |holds, (expected, x)| Ok(holds && self.meets(expected, Some(&x))?))
    }

    /// Whether `dict` holds the very keys and values that are expected. That is so nearly always, and
    /// takes no new references to tell.
    fn are_identical(
        &self,
        dict: &Bound<'py, PyDict>,
        keys: &[Py<PyAny>],
        all: &[Expectation],
    ) -> bool {
        let (py, mut position, mut key, mut value) = (dict.py(), 0, null_mut(), null_mut());
        let mut is_next = |(own, expected): (&Py<PyAny>, &Expectation)| {
            // SAFETY: the dict is alive, and no Python runs before the last use of these pointers.
            let value = unsafe {
                if ffi::PyDict_Next(dict.as_ptr(), &mut position, &mut key, &mut value) == 0 {
                    return false;
                }
                Borrowed::from_ptr(py, value)
            };
            let holds = match &expected.test {
                Test::Is(object) | Test::Equal(object) => value.is(object),
                Test::IsReferent(weak) => refers_to(weak, &value),
                Test::Absent => false,
                Test::Present => true,
            };
            let is_identical = holds && key == own.as_ptr();
            if is_identical {
                self.store(expected, &value);
            }
            is_identical
        };
        [keys.len(), all.len()] == [dict.len(); 2] && keys.iter().zip(all).all(&mut is_next)
    }

    /// A program's weights push all this out of the caches between two calls.
    fn prefetch(&self, check: &Check) {
        let weak = check.expectations.iter().filter_map(|it| match &it.test {
            Test::IsReferent(weak) => Some(weak.as_ptr()),
            _ => None,
        });
        for object in weak.chain(self.0[check.slot].get().map(Bound::as_ptr)) {
            burnish_core::prefetch(object.cast());
        }
    }

    fn passes(&self, py: Python<'py>, check: &Check) -> PyResult<bool> {
        let value = match (&check.read, self.0[check.slot].get()) {
            (Read::Constant(object), _) => return self.each_is_met(check, Some(object.bind(py))),
            (Read::Referent(weak), _) => weak.bind(py).upgrade(),
            (_, None) => return Ok(false),
            (Read::Itself, object) => return self.each_is_met(check, object),
            (&Read::Address(id), Some(object)) => return Ok(object.as_ptr().addr() == id),
            (Read::Type, Some(object)) => Some(object.get_type().into_any()),
            (Read::Vars, Some(object)) => {
                // SAFETY: the object is alive, and the call gives a new reference or sets an error.
                let vars = unsafe {
                    let vars = ffi::PyObject_GenericGetDict(object.as_ptr(), null_mut());
                    Bound::from_owned_ptr_or_err(py, vars)
                };
                attempt(py, vars)?
            }
            (Read::Attribute(name), Some(object)) => {
                attempt(py, object.getattr(name.bind(py).cast()?))?
            }
            (Read::Call(function), Some(object)) => {
                attempt(py, function.bind(py).call1((object,)))?
            }
            (Read::Key(key), Some(object)) => match object.cast::<PyDict>() {
                Ok(dict) => dict.get_item(key)?,
                Err(_) => return Ok(false),
            },
            (Read::Items(keys), Some(object)) => {
                let Ok(dict) = object.cast::<PyDict>() else { return Ok(false) };
                if self.are_identical(dict, keys, &check.expectations) {
                    return Ok(true);
                }
                // Comparing may run Python, which must not change the dict under the iterator.
                let items: Vec<_> = dict.iter().collect();
                let mut pairs = items.iter().zip(keys);
                let same = pairs.try_fold(items.len() == keys.len(), |same, ((key, _), own)| {
                    PyResult::Ok(same && equal(key, own.bind(py))?)
                })?;
                return Ok(same && self.all_meet(check, items.into_iter().map(|(_, x)| x))?);
            }
            (Read::Elements, Some(object)) => {
                return match (object.cast::<PyList>(), object.cast::<PyTuple>()) {
                    (Ok(list), _) => self.all_meet(check, list.iter()),
                    (_, Ok(tuple)) => self.all_meet(check, tuple.iter()),
                    _ => Ok(false),
                };
            }
        };
        self.each_is_met(check, value.as_ref())
    }
}

impl Check {
    fn new((read, slot, key, expectations): Given, slots: usize) -> PyResult<Check> {
        let unknown = |name: &str| PyValueError::new_err(format!("there is no check {name:?}"));
        let read = match &*read {
            "self" => Read::Itself,
            "constant" => Read::Constant(key.unbind()),
            "weak" => Read::Referent(key.cast_into()?.unbind()),
            "type" => Read::Type,
            "id" => Read::Address(key.extract()?),
            "vars" => Read::Vars,
            "attribute" => Read::Attribute(key.unbind()),
            "key" => Read::Key(key.unbind()),
            "items" => Read::Items(key.extract()?),
            "elements" => Read::Elements,
            "call" => Read::Call(key.unbind()),
            other => return Err(unknown(other)),
        };
        let expectation = |(test, expected, store): (String, Object, isize)| {
            let test = match &*test {
                "is" => Test::Is(expected.unbind()),
                "weak" => Test::IsReferent(expected.cast_into()?.unbind()),
                "equal" => Test::Equal(expected.unbind()),
                "absent" => Test::Absent,
                "any" => Test::Present,
                other => return Err(unknown(other)),
            };
            Ok(Expectation { test, store: usize::try_from(store).ok() })
        };
        let expectations =
            expectations.into_iter().map(expectation).collect::<PyResult<Vec<_>>>()?;
        if expectations.iter().filter_map(|it| it.store).chain([slot]).any(|at| at >= slots) {
            return Err(PyValueError::new_err(format!("a check names a slot past {slots}")));
        }
        Ok(Check { read, slot, expectations })
    }

    /// The objects that it keeps alive.
    fn held(&self) -> impl Iterator<Item = &Py<PyAny>> {
        let read = match &self.read {
            Read::Constant(it) | Read::Attribute(it) | Read::Key(it) | Read::Call(it) => {
                std::slice::from_ref(it)
            }
            Read::Items(keys) => keys,
            _ => &[],
        };
        read.iter().chain(self.expectations.iter().filter_map(|it| match &it.test {
            Test::Is(object) | Test::Equal(object) => Some(object),
            _ => None,
        }))
    }
}

#[pyclass(frozen, module = "burnish._core")]
struct Checks {
    checks: Vec<Check>,
    slots: usize,
}

#[pymethods]
impl Checks {
    #[new]
    fn new(checks: Vec<Given>, slots: usize) -> PyResult<Checks> {
        let slots = slots.max(1);
        let checks = checks.into_iter().map(|given| Check::new(given, slots));
        Ok(Checks { checks: checks.collect::<PyResult<_>>()?, slots })
    }

    /// The index of the first check that fails. `roots` fill the first slots.
    fn first_failure<'py>(
        &self,
        py: Python<'py>,
        roots: Vec<Object<'py>>,
    ) -> PyResult<Option<usize>> {
        let roots = roots.into_iter().map(OnceCell::from);
        let slots =
            Slots(roots.chain(std::iter::repeat_with(OnceCell::new)).take(self.slots).collect());
        for (index, check) in self.checks.iter().enumerate() {
            self.checks.get(index + AHEAD).inspect(|later| slots.prefetch(later));
            if !slots.passes(py, check)? {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    /// A guard may hold the very globals that its function is in, so the collector has to see it.
    fn __traverse__(&self, visit: pyo3::PyVisit<'_>) -> Result<(), pyo3::PyTraverseError> {
        self.checks.iter().flat_map(Check::held).try_for_each(|object| visit.call(object))
    }
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    m.add_class::<Checks>()
}
