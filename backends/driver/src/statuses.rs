//! What a vendor's statuses mean.

use gpu_core::ErrorKind;

/// The value, name and kind of each status that has a meaning. See [`statuses!`](crate::statuses).
#[derive(Debug)]
pub struct Statuses(pub &'static [(i64, &'static str, ErrorKind)]);

impl Statuses {
    /// [`ErrorKind::Other`] for a status that is not listed.
    pub fn kind_of(&self, status: i64) -> ErrorKind {
        self.0.iter().find(|known| known.0 == status).map_or(ErrorKind::Other, |known| known.2)
    }

    /// The name of a status that is listed.
    pub fn name_of(&self, status: i64) -> Option<&'static str> {
        self.0.iter().find(|known| known.0 == status).map(|known| known.1)
    }
}

/// Makes [`Statuses`] from lists by [`ErrorKind`]. Each entry is a constant, or `NAME = value`.
#[macro_export]
macro_rules! statuses {
    ($($kind:ident: $($status:ident $(= $value:literal)?),+;)*) => {
        $crate::Statuses(&[$($({
            $(#[allow(non_upper_case_globals)] const $status: i32 = $value;)?
            ($status as i64, stringify!($status), ::gpu_core::ErrorKind::$kind)
        },)+)*])
    };
}
