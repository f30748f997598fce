//! Ranks as the processes of one node, with no MPI. Each makes a [`Listener`](listener::Listener), and they pass the addresses
//! round by any means.
//!
//! Each such communicator is a job of its own, so any processes can form one while the others do something else.

mod connect;
pub(crate) mod listener;
pub(crate) mod running;
