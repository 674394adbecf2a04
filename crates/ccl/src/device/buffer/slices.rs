//! The buffers that a host function names, and the slices that it is given for them.

use ccl_core::{Element, Span};

use crate::device::{AsBuffer, Buffer, RawBuffer, View, ViewMut};

/// The buffers that can be passed to [`Stream::run_with`](crate::Stream::run_with).
///
/// | Argument | The function gets |
/// |---|---|
/// | `&Buffer<T>`, `View<T>`, `&View<T>`, `&ViewMut<T>` | `&[T]` |
/// | `&mut Buffer<T>`, `ViewMut<T>`, `&mut ViewMut<T>` | `&mut [T]` |
/// | a tuple of up to eight of these, or of tuples | a tuple of the same shape |
pub trait HostBuffers: Sealed {
    /// The slices that the function gets.
    type Slices<'a>;

    /// Adds each buffer to `list`, with whether it is written.
    #[doc(hidden)]
    fn list<'a>(&'a self, list: &mut Vec<(RawBuffer<'a>, bool)>);

    /// Takes a span for each buffer, and makes a slice of it.
    ///
    /// # Safety
    ///
    /// The spans are those of the list. They hold valid elements in host memory, and for `'a`
    /// nothing else uses them in a way that conflicts.
    #[doc(hidden)]
    unsafe fn slices<'a>(spans: &mut std::slice::Iter<Span>) -> Self::Slices<'a>;
}

/// Keeps other crates from implementing [`HostBuffers`].
pub trait Sealed {}

macro_rules! buffers {
    ($slice:ty, $make:ident, $writes:literal: $($type:ty),*) => {$(
        impl<T: Element> Sealed for $type {}

        impl<T: Element> HostBuffers for $type {
            type Slices<'a> = $slice;

            fn list<'a>(&'a self, list: &mut Vec<(RawBuffer<'a>, bool)>) {
                list.push((self.as_raw(), $writes));
            }

            unsafe fn slices<'a>(spans: &mut std::slice::Iter<Span>) -> Self::Slices<'a> {
                let span = spans.next().expect("each buffer has a span");
                // SAFETY: the caller's contract, and buffers and views are aligned.
                unsafe { std::slice::$make(span.ptr.cast(), span.bytes / size_of::<T>()) }
            }
        }
    )*};
}
buffers!(&'a [T], from_raw_parts, false: &Buffer<T>, View<'_, T>, &View<'_, T>, &ViewMut<'_, T>);
buffers!(&'a mut [T], from_raw_parts_mut, true: &mut Buffer<T>, ViewMut<'_, T>, &mut ViewMut<'_, T>);

macro_rules! tuples {
    ($(($($type:ident $index:tt),+))*) => {$(
        impl<$($type: HostBuffers),+> Sealed for ($($type,)+) {}

        impl<$($type: HostBuffers),+> HostBuffers for ($($type,)+) {
            type Slices<'a> = ($($type::Slices<'a>,)+);

            fn list<'a>(&'a self, list: &mut Vec<(RawBuffer<'a>, bool)>) {
                $(self.$index.list(list);)+
            }

            unsafe fn slices<'a>(spans: &mut std::slice::Iter<Span>) -> Self::Slices<'a> {
                // SAFETY: the caller's contract, and the order is that of the list.
                unsafe { ($($type::slices(spans),)+) }
            }
        }
    )*};
}
tuples! {
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}
