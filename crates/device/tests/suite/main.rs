//! The tests of the device crate. Those that need a process to themselves start this binary again.

#[cfg(feature = "cuda")]
mod capture;
mod dlpack;
mod fork;
#[cfg(feature = "cuda")]
mod loading;
mod own_process;
mod pool;
mod region;
