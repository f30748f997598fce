//! Tests of the pages that doctests can't make: the tutorial's code and output, and the links.

mod links;
mod pages;
mod tutorial;

// The tutorial's unit test runs here, so that its example needs no test binary of its own.
#[expect(dead_code, reason = "the steps' `main` functions are run through the example")]
#[path = "../../../../core/examples/tutorial"]
mod steps {
    pub mod halo;
    pub mod plate;
    pub mod ranks;
    pub mod serial;
    mod unit_test;
}

use steps::{halo, plate, ranks, serial};
