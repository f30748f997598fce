//! What the solver's functions return.

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
