//! Short ways to write the error that nearly every check here ends in: the user's input is invalid.

/// An error of the kind `Invalid`. It takes what `format!` takes, or a cause and then `remedy = ...`.
macro_rules! invalid {
    ($cause:literal, remedy = $($remedy:tt)+) => {
        peerq_model::Error::invalid(format_args!($cause)).remedy(format_args!($($remedy)+))
    };
    ($($cause:tt)+) => { peerq_model::Error::invalid(format_args!($($cause)+)) };
}

/// Returns an [`invalid!`] error.
macro_rules! reject {
    ($($error:tt)+) => { return Err($crate::compat::common::invalid!($($error)+).into()) };
}

pub(crate) use {invalid, reject};
