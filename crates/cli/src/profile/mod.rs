//! `allcomm profile`: what a worker's first calls cost beside later ones, and where the time goes.

mod arguments;
mod command;
mod report;
mod values;

pub use arguments::Arguments;
pub use command::run;
