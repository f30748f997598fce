//! The collectives of a node on every pattern, and each protocol in shared memory under the model checker loom.

mod duplex_model;
mod eager_model;
mod patterns;
mod ring_model;
mod steps_model;
