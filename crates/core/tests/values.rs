//! Values of any serde type.
