//! Offsets, sizes and indices, in whatever integer type the caller has them.

use farside_verbs_core::{Error, Result};
use std::ops::Range;

/// A list of integers, or a single one that stands for every entry of a batch.
///
/// It is implemented for integers, and for slices, arrays, vectors and ranges of them.
pub trait Numbers {
    /// The length of the list; `None` for a single number.
    fn count(&self) -> Option<usize>;

    /// The number for entry `index`. What is used is what was checked, even if the list is changing.
    fn at(&self, index: usize) -> i128;
}

macro_rules! numbers {
    ($($int:ty)*) => {$(
        impl Numbers for $int {
            fn count(&self) -> Option<usize> {
                None
            }

            #[inline]
            fn at(&self, _: usize) -> i128 {
                *self as i128
            }
        }

        impl Numbers for [$int] {
            fn count(&self) -> Option<usize> {
                Some(self.len())
            }

            #[inline]
            fn at(&self, index: usize) -> i128 {
                self[index] as i128
            }
        }

        impl Numbers for Range<$int> {
            fn count(&self) -> Option<usize> {
                Some((self.end as i128 - self.start as i128).max(0) as usize)
            }

            #[inline]
            fn at(&self, index: usize) -> i128 {
                self.start as i128 + index as i128
            }
        }
    )*};
}

numbers!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize);

macro_rules! forward {
    ($([$($generics:tt)*] $container:ty => $inner:ty;)*) => {$(
        impl<$($generics)*> Numbers for $container where $inner: Numbers {
            fn count(&self) -> Option<usize> {
                <$inner>::count(self)
            }

            #[inline]
            fn at(&self, index: usize) -> i128 {
                <$inner>::at(self, index)
            }
        }
    )*};
}

forward! {
    [T: ?Sized] &T => T;
    [T] Vec<T> => [T];
    [T, const N: usize] [T; N] => [T];
}

/// The length that all the lists share, each given with its name; 1 if all are single numbers.
#[inline]
pub(crate) fn common_count<const N: usize>(lists: [(&str, Option<usize>); N]) -> Result<usize> {
    let count = lists.iter().find_map(|list| list.1).unwrap_or(1);
    if lists.iter().all(|list| list.1.is_none_or(|len| len == count)) {
        return Ok(count);
    }
    let lengths: Vec<String> = lists.iter().filter_map(|(name, len)| Some(format!("{} {name}", (*len)?))).collect();
    Err(Error::invalid(format!("the lists differ in length: {}; give each entry one of each", lengths.join(", "))))
}

/// Entry `entry` of `indices`, if it is one of `count` pages.
#[inline]
pub(crate) fn page_index(indices: &impl Numbers, entry: usize, count: usize, whose: &str) -> Result<usize> {
    #[cold]
    fn outside(entry: usize, index: i128, count: usize, whose: &str) -> Error {
        Error::invalid(format!(
            "entry {entry}: there is no page {index} among the {count} {whose} pages, numbered from 0"
        ))
    }
    let index = indices.at(entry);
    if (0..count as i128).contains(&index) { Ok(index as usize) } else { Err(outside(entry, index, count, whose)) }
}

/// A checked copy of `indices`, each of which must be one of `count` local pages.
pub fn page_indices(indices: impl Numbers, count: usize) -> Result<Vec<usize>> {
    let len = indices.count().unwrap_or(1);
    let mut copy = Vec::new();
    reserve(&mut copy, len)?;
    for entry in 0..len {
        copy.push(page_index(&indices, entry, count, "local")?);
    }
    Ok(copy)
}

pub(crate) fn reserve<T>(list: &mut Vec<T>, len: usize) -> Result<()> {
    let refused = |_| Error::os(format_args!("copy a list of {len} entries"), std::io::ErrorKind::OutOfMemory);
    list.try_reserve(len).map_err(refused)
}
