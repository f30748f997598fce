//! Endpoints as their users see them. All traffic stays on the loopback interface, or in network namespaces.

mod common;
mod echo;
mod endpoint;
mod flow_control;
mod foreign_peer;
mod fork;
mod mpi_examples;
mod strangers;
mod two_hosts;
