//! The shape and the arguments of a kernel's launch.

use gpu_core::{Context, Error, ErrorKind, Pod, Result, Stream};

use crate::{Lender, Loan, LoanMut};

/// The shape of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// How many blocks there are along each axis.
    pub grid: [u32; 3],
    /// How many threads a block has along each axis.
    pub block: [u32; 3],
    /// The dynamic shared memory of each block. None by default.
    pub shared_bytes: u32,
}

impl Launch {
    /// A grid of `grid` blocks, each of `block` threads.
    pub const fn new(grid: [u32; 3], block: [u32; 3]) -> Self {
        Self { grid, block, shared_bytes: 0 }
    }

    /// The threads along each axis. More than 32 bits hold is [`ErrorKind::TooLarge`], which
    /// drivers do not tell from any other bad value.
    pub fn threads(&self) -> Result<[u32; 3]> {
        let along = |axis: usize| {
            let threads = u64::from(self.grid[axis]) * u64::from(self.block[axis]);
            u32::try_from(threads).map_err(|_| {
                let message = format!("the grid is too large: {threads} threads along one axis");
                Error::new(ErrorKind::TooLarge, message)
            })
        };
        Ok([along(0)?, along(1)?, along(2)?])
    }
}

/// What a kernel can be passed: plain data, or a loan.
pub trait Argument {
    /// What the kernel gets.
    fn value(&self) -> Value<'_>;
}

/// An [`Argument`] as a driver takes it.
#[derive(Clone, Copy, Debug)]
pub enum Value<'a> {
    /// Bytes that are copied.
    Plain(&'a [u8]),
    /// A device address, and the stream for which it was lent.
    Lent(&'a u64, &'a Stream),
}

impl<T: Pod> Argument for T {
    fn value(&self) -> Value<'_> {
        Value::Plain(bytemuck::bytes_of(self))
    }
}

impl<T> Argument for Loan<'_, T> {
    fn value(&self) -> Value<'_> {
        Value::Lent(self.address(), self.stream)
    }
}

impl<T> Argument for LoanMut<'_, T> {
    fn value(&self) -> Value<'_> {
        (**self).value()
    }
}

/// The values of `arguments`, for a kernel of the device `owner` on the lender's stream.
pub fn values_for<'a>(
    lender: &Lender<'_>,
    owner: &Context,
    arguments: &[&'a dyn Argument],
) -> Result<Vec<Value<'a>>> {
    if lender.context() != owner {
        return Err(Error::invalid_input("the kernel belongs to another device than the stream"));
    }
    let checked = |argument: &&'a dyn Argument| match argument.value() {
        Value::Lent(_, stream) if !lender.is_on(stream) => {
            Err(Error::invalid_input("an argument was lent for another stream"))
        }
        value => Ok(value),
    };
    arguments.iter().map(checked).collect()
}
