//! The simple kinds of argument, with errors that say what was wanted.

use crate::errors::{invalid, wrong_type};
use farside::Notify;
use pyo3::{
    PyClass,
    exceptions::{PyOverflowError, PyTypeError},
    prelude::*,
    pybacked::{PyBackedBytes, PyBackedStr},
    pyclass::boolean_struct::True,
    types::{PyBytes, PyString},
};
use std::time::Duration;

/// An integer that must fit `T`.
pub struct Whole<T>(pub T);

impl<'py, T: FromPyObjectOwned<'py>> FromPyObject<'_, 'py> for Whole<T> {
    type Error = PyErr;

    #[inline]
    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        object.extract().map(Self).map_err(|error: T::Error| match error.into() {
            error if error.is_instance_of::<PyOverflowError>(object.py()) => {
                let fault = if object.lt(0).unwrap_or(false) { "is negative" } else { "is too large" };
                invalid(format!("{} {fault}; it must fit {}", *object, std::any::type_name::<T>()))
            }
            error if error.is_instance_of::<PyTypeError>(object.py()) => wrong_type("an integer", &object),
            error => error,
        })
    }
}

/// A time in seconds. One that has passed is zero, and infinity is the longest there is.
#[derive(Clone, Copy)]
pub struct Seconds(pub Duration);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let seconds: f64 = object.extract().map_err(|_| wrong_type("a number of seconds", &object))?;
        if seconds.is_nan() {
            return Err(invalid("expected a number of seconds, not NaN"));
        }
        Ok(Self(Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)))
    }
}

/// Bytes that cannot change, from any buffer, or from text as UTF-8.
pub enum Blob {
    Bytes(PyBackedBytes),
    Text(PyBackedStr),
}

impl Blob {
    fn new(object: Borrowed<'_, '_, PyAny>, wanted: &str) -> PyResult<Self> {
        if let Ok(bytes) = object.cast::<PyBytes>() {
            Ok(Self::Bytes(bytes.to_owned().into()))
        } else if object.is_instance_of::<PyString>() {
            object.extract().map(Self::Text)
        } else if crate::foreign::is_buffer(&object) {
            let view = pyo3::types::PyMemoryView::from(&object)?;
            // A NumPy scalar is a number, whose bytes nobody means.
            if view.getattr("ndim")?.eq(0)? {
                return Err(wrong_type(wanted, &object));
            }
            Ok(Self::Bytes(view.call_method0("tobytes")?.extract()?))
        } else {
            Err(wrong_type(wanted, &object))
        }
    }
}

impl FromPyObject<'_, '_> for Blob {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Self::new(object, "bytes")
    }
}

impl AsRef<[u8]> for Blob {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Text(text) => text.as_bytes(),
        }
    }
}

/// A notification that is one 32-bit value. It rides on the write itself where the provider can do that.
#[pyclass(module = "farside", frozen)]
pub struct Immediate {
    /// The value.
    #[pyo3(get)]
    value: u32,
}

#[pymethods]
impl Immediate {
    #[new]
    fn new(value: Whole<u32>) -> Self {
        Self { value: value.0 }
    }

    fn __repr__(&self) -> String {
        format!("farside.Immediate({})", self.value)
    }
}

/// In place of a notification, one arrival for the peer's counter with this id.
#[pyclass(module = "farside", frozen)]
pub struct Count {
    /// The counter's id.
    #[pyo3(get)]
    id: u32,
}

#[pymethods]
impl Count {
    #[new]
    fn new(id: Whole<u32>) -> Self {
        Self { id: id.0 }
    }

    fn __repr__(&self) -> String {
        format!("farside.Count({})", self.id)
    }
}

/// What a peer is to be told.
pub enum Notice {
    Payload(Blob),
    Value(Notify<'static>),
}

impl FromPyObject<'_, '_> for Notice {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(immediate) = object.cast::<Immediate>() {
            Ok(Self::Value(Notify::Immediate(immediate.get().value)))
        } else if let Ok(count) = object.cast::<Count>() {
            Ok(Self::Value(Notify::Count(count.get().id)))
        } else {
            Blob::new(object, "bytes, str, farside.Immediate or farside.Count").map(Self::Payload)
        }
    }
}

impl Notice {
    pub fn notify(&self) -> Notify<'_> {
        match self {
            Self::Payload(payload) => payload.into(),
            Self::Value(notify) => *notify,
        }
    }
}

/// An object of one of our classes.
pub struct Our<'a, T>(pub &'a T);

/// A class, with the words that tell how to get one.
pub trait Described: PyClass<Frozen = True> + Sync {
    const WANTED: &str;
}

impl<'a, T: Described> FromPyObject<'a, '_> for Our<'a, T> {
    type Error = PyErr;

    #[inline]
    fn extract(object: Borrowed<'a, '_, PyAny>) -> PyResult<Self> {
        object.cast::<T>().map(|ours| Self(ours.get())).map_err(|_| wrong_type(T::WANTED, &object))
    }
}

/// One object of a class, or any iterable of them.
pub fn several<'py, T: Described>(objects: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, T>>> {
    if let Ok(one) = objects.cast::<T>() {
        return Ok(vec![one.clone()]);
    }
    let refused = |found: &Bound<'_, PyAny>| wrong_type(T::WANTED, found);
    let each = |object: Bound<'py, PyAny>| object.cast::<T>().cloned().map_err(|_| refused(&object));
    objects.try_iter().map_err(|_| refused(objects))?.map(|object| each(object?)).collect()
}
