//! Element types, operators, plans and errors shared by the allcomm crates.
