//! Offsets, sizes and indices: an integer, a range, a sequence, or an array that is read in place.

use crate::{
    arguments::Whole,
    dlpack::Tensor,
    errors::{invalid, type_error, wrong_type},
    foreign::{Buffer, is_buffer},
};
use farside::{MemoryKind, Numbers};
use pyo3::{
    buffer::ElementType,
    ffi,
    prelude::*,
    types::{PyBool, PyInt, PyList, PyRange, PyRangeMethods, PySequence, PyTuple},
};
use std::sync::atomic::{
    AtomicI8, AtomicI16, AtomicI32, AtomicI64, AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed,
};

pub struct List {
    count: Option<usize>,
    /// The address of the first number; for `Item::Step`, the number itself.
    start: i64,
    stride: i64,
    item: Item,
    _owner: Owner,
}

#[derive(Clone, Copy)]
enum Item {
    Step,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
}

#[expect(dead_code, reason = "held for the memory")]
enum Owner {
    Nothing,
    Copy(Vec<i64>),
    Buffer(Buffer),
    Capsule(Py<PyAny>),
}

impl Numbers for List {
    fn count(&self) -> Option<usize> {
        self.count
    }

    #[inline(always)]
    fn at(&self, index: usize) -> i128 {
        assert!(self.count.is_none_or(|count| index < count));
        let place = self.start.wrapping_add(self.stride.wrapping_mul(index as i64));
        macro_rules! load {
            ($atomic:ty) => {
                // SAFETY: an aligned item of an array that `_owner` holds. Another thread may be changing it, hence
                // the atomic; Relaxed, because each number is read once and orders nothing.
                unsafe { &*std::ptr::with_exposed_provenance::<$atomic>(place as usize) }.load(Relaxed).into()
            };
        }
        match self.item {
            Item::Step => place.into(),
            Item::I8 => load!(AtomicI8),
            Item::I16 => load!(AtomicI16),
            Item::I32 => load!(AtomicI32),
            Item::I64 => load!(AtomicI64),
            Item::U8 => load!(AtomicU8),
            Item::U16 => load!(AtomicU16),
            Item::U32 => load!(AtomicU32),
            Item::U64 => load!(AtomicU64),
        }
    }
}

impl FromPyObject<'_, '_> for List {
    type Error = PyErr;

    #[inline]
    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if object.is_instance_of::<PyInt>() { Self::single(&object) } else { Self::several(&object) }
    }
}

impl List {
    fn steps(count: Option<usize>, start: i64, stride: i64) -> Self {
        Self { count, start, stride, item: Item::Step, _owner: Owner::Nothing }
    }

    #[inline]
    fn single(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self::steps(None, number(object)?, 0))
    }

    fn several(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        if is_buffer(object) {
            Self::buffer(object)
        } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
            Self::copied(object)
        } else if let Ok(range) = object.cast::<PyRange>() {
            let too_large = |_| invalid(format!("{range} goes beyond 64 bits"));
            let parts = || Ok::<_, PyErr>((range.len()?, range.start()?, range.stop()?, range.step()?));
            let (count, start, _, step) = parts().map_err(too_large)?;
            Ok(Self::steps(Some(count), start as i64, step as i64))
        } else if let Some(tensor) = Tensor::of(object)? {
            Self::tensor(tensor)
        } else if object.cast::<PySequence>().is_ok() {
            Self::copied(object)
        } else if object.hasattr("__index__")? {
            Self::single(object)
        } else {
            Err(wrong_type("an integer, or a sequence or array of integers", object))
        }
    }

    fn copied(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let copy = object.try_iter()?.map(|item| number(&item?)).collect::<PyResult<Vec<i64>>>()?;
        let start = copy.as_ptr().expose_provenance() as i64;
        Ok(Self { count: Some(copy.len()), start, stride: 8, item: Item::I64, _owner: Owner::Copy(copy) })
    }

    fn buffer(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let buffer = Buffer::new(object, ffi::PyBUF_RECORDS_RO).map_err(|_| not_integers())?;
        let (raw, format) = (buffer.raw(), buffer.format());
        let count = count(raw.ndim as usize, (raw.len / raw.itemsize.max(1)) as usize)?;
        let signed = match ElementType::from_format(format) {
            ElementType::SignedInteger { .. } => Some(true),
            ElementType::UnsignedInteger { .. } => Some(false),
            _ => None,
        };
        // SAFETY: an array of one dimension has one stride, unless it has none and is contiguous.
        let stride = count.map_or(0, |_| unsafe { raw.strides.as_ref() }.map_or(raw.itemsize, |stride| *stride));
        let foreign_order: &[u8] = if cfg!(target_endian = "little") { b">!" } else { b"<" };
        let swapped = format.to_bytes().first().is_some_and(|order| foreign_order.contains(order));
        let (start, bytes) = (raw.buf.cast(), raw.itemsize as usize);
        match Self::in_place(count, start, stride as i64, signed, bytes, Owner::Buffer(buffer))? {
            Some(list) if !swapped => Ok(list),
            _ if count.is_some() => Self::copied(object),
            _ => Self::single(object),
        }
    }

    fn tensor(tensor: Tensor) -> PyResult<Self> {
        if tensor.kind != MemoryKind::Host {
            return Err(invalid("the numbers are on a GPU; pass `tensor.cpu()`"));
        }
        let count = count(tensor.shape.len(), tensor.shape.first().map_or(1, |len| *len as usize))?;
        let (signed, bytes) = (tensor.signed.filter(|_| tensor.item_bits >= 8), tensor.item_bits / 8);
        let stride = count.map_or(0, |_| tensor.strides.map_or(1, |strides| strides[0])) * bytes as i64;
        Self::in_place(count, tensor.start, stride, signed, bytes, Owner::Capsule(tensor.capsule))?
            .ok_or_else(|| invalid("the tensor's numbers are not aligned; pass `tensor.clone()`"))
    }

    /// `None` if the items are not aligned.
    fn in_place(
        count: Option<usize>,
        start: *const u8,
        stride: i64,
        signed: Option<bool>,
        bytes: usize,
        owner: Owner,
    ) -> PyResult<Option<Self>> {
        let item = match (signed, bytes) {
            // An array that is made from an empty list has a floating-point type.
            _ if count == Some(0) => return Ok(Some(Self::steps(count, 0, 0))),
            (Some(true), 1) => Item::I8,
            (Some(true), 2) => Item::I16,
            (Some(true), 4) => Item::I32,
            (Some(true), 8) => Item::I64,
            (Some(false), 1) => Item::U8,
            (Some(false), 2) => Item::U16,
            (Some(false), 4) => Item::U32,
            (Some(false), 8) => Item::U64,
            _ => return Err(not_integers()),
        };
        let start = start.expose_provenance() as i64;
        Ok(((start | stride) % bytes as i64 == 0).then_some(Self { count, start, stride, item, _owner: owner }))
    }
}

#[inline]
fn number(object: &Bound<'_, PyAny>) -> PyResult<i64> {
    if object.is_instance_of::<PyBool>() {
        return Err(not_integers());
    }
    object.extract().map(|Whole(number)| number)
}

fn count(dimensions: usize, len: usize) -> PyResult<Option<usize>> {
    if dimensions > 1 {
        return Err(invalid(format!("the array of numbers has {dimensions} dimensions; pass `array.ravel()`")));
    }
    Ok((dimensions == 1).then_some(len))
}

fn not_integers() -> PyErr {
    type_error("offsets, sizes and indices must be of an integer type; for a mask, pass `numpy.flatnonzero(mask)`")
}
