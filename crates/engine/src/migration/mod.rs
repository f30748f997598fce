//! Migration: moving each item of an array to the rank that the program names for it, and replies back.
//!
//! # Words
//!
//! An *item* is an element of a flat array, or all elements at one index of a first axis. A rank's items are *listed* in the
//! program's order, and *packed* once they are grouped by the ranks that they go to, with each group still in that order. A group is
//! a *part*. The items that *arrive* at a rank are the parts that come to it, in rank order. The part that a rank names for
//! itself is *kept*.
//!
//! # Making a plan
//!
//! A plan is an `Itinerary`: the rank of each listed item, and the length of each part. The ranks tell each other those lengths
//! in one sparse all-to-all. A plan knows no type, so it serves any arrays.
//!
//! Ragged rows take two calls. The first moves each row's length as an item, and makes a plan whose items are the rows' entries
//! (`rows`). The second is an ordinary call of that plan.
//!
//! # One call
//!
//! One pass over the listed items packs them (`dealing`), and one varying all-to-all on the host route puts the parts straight
//! into the receivers' arrays (`transfer`). A reply is the same in reverse. Items that are listed in rank order need no packing, and
//! a long kept part goes from the source to the destination in one copy.
//!
//! The modules below are listed from the lowest.

pub(crate) mod itinerary;

mod dealing;

mod transfer;

mod rows;

mod items;

pub(crate) mod handle;
