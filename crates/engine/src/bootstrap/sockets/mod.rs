//! Ranks as processes with no MPI. Each makes a [`Listener`](listener::Listener), and they swap its [`address`] by any means.
//!
//! Every pair then connects: by a Unix socket in a [`node`], and by TCP between nodes ([`far`]), where each end first proves
//! the job's secret. On one node those sockets are the transport. On several they become the lifelines of [`ucx`].
//!
//! Each such communicator is a job of its own, so any processes can form one while the others do something else.

mod address;
mod far;
pub(crate) mod listener;
mod node;
pub(crate) mod process_exit;
pub(crate) mod reach;
pub(crate) mod running;
mod ucx;
mod wait;
