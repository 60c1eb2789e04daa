//! `collect` into a B-tree sorts first, and each use links a sort of its own: some 6 KB. Code that
//! runs on devices gathers instead.

pub trait Gather: Iterator + Sized {
    fn gather<C: Default + Extend<Self::Item>>(self) -> C {
        let mut all = C::default();
        all.extend(self);
        all
    }
}

impl<I: Iterator> Gather for I {}
