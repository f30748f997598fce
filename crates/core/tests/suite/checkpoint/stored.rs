//! Files that are kept, and must always be read. Each holds a grid of 3 x 4 x 5 cells, whose values follow from their places.
//!
//! `written.npy` is from the first release that had `write`. NumPy has saved the others: see `files/make.py`.

use std::fs;
use std::path::Path;

use allcomm::{Config, Order};
use allcomm_launch::TempFolder;
use num_complex::Complex32;

use super::{Part, number};
use crate::common::on_threads;

pub const CELLS: [usize; 3] = [3, 4, 5];

pub const WRITTEN: &[u8] = include_bytes!("files/written.npy");

/// Puts the `bytes` in a file, and runs `body` on three ranks with its path.
fn with_file(bytes: &[u8], body: &(dyn Fn(&allcomm::Communicator, &Path) + Sync)) {
    let folder = TempFolder::new().unwrap();
    let path = folder.path().join("field.npy");
    fs::write(&path, bytes).unwrap();
    on_threads(3, Config::new(), |world| body(&world, &path));
}

#[test]
fn a_file_of_the_first_release_is_read_and_written_alike() {
    with_file(WRITTEN, &|world, path| {
        let part = Part::new(world, CELLS, Order::C);
        part.assert_reads(path, number, -1.0);
        part.halo.write(path, &part.field(number, -1.0)).unwrap();
        assert_eq!(fs::read(path).unwrap(), WRITTEN);
    });
}

#[test]
fn numpys_files_are_read_in_each_version_and_order() {
    with_file(include_bytes!("files/version_1_big_endian_complex.npy"), &|world, path| {
        let value = |place| Complex32::new(place as f32, 0.5);
        Part::new(world, CELLS, Order::Fortran).assert_reads(path, value, Complex32::ZERO);
    });
    with_file(include_bytes!("files/version_2_fortran_bool.npy"), &|world, path| {
        Part::new(world, CELLS, Order::C).assert_reads(path, |place| place % 3 > 0, false);
    });
    with_file(include_bytes!("files/version_3_fortran_big_endian_matrices.npy"), &|world, path| {
        let matrix =
            |place: usize| [[0, 1, 2], [3, 4, 5]].map(|row| row.map(|at| (6 * place + at) as i16));
        Part::new(world, CELLS, Order::C).assert_reads(path, matrix, [[-1; 3]; 2]);
    });
}

/// Older releases of NumPy pad a header to 16 bytes, and other programs as they like.
#[test]
fn a_header_may_be_padded_and_spelled_in_other_ways() {
    let headers = [
        "{'descr': '<f8', 'fortran_order': False, 'shape': (3, 4, 5), }       \n",
        "{\"shape\":(3,4,5),\"fortran_order\":False,\"descr\":\"<f8\"}\n",
        &format!("{:4085}\n", "{'descr': '<f8', 'fortran_order': False, 'shape': (3, 4, 5)}"),
    ];
    for header in headers {
        with_file(&with_header(header), &|world, path| {
            Part::new(world, CELLS, Order::C).assert_reads(path, number, -1.0);
        });
    }
}

/// The data of [`WRITTEN`], after another `header`.
pub fn with_header(header: &str) -> Vec<u8> {
    let len = (header.len() as u16).to_le_bytes();
    [b"\x93NUMPY\x01\x00", &len[..], header.as_bytes(), &WRITTEN[super::HEADER..]].concat()
}

#[test]
fn a_byte_that_is_no_bool_is_read_as_true() {
    let mut bytes = include_bytes!("files/version_2_fortran_bool.npy").to_vec();
    *bytes.last_mut().unwrap() = 200;
    with_file(&bytes, &|world, path| {
        Part::new(world, CELLS, Order::C).assert_reads(path, |place| place % 3 > 0, false);
    });
}
