// All of allcomm's kernels. After a change to any of these files, run `cargo xtask codegen ptx`.
//
// Each kernel takes one structure, which has a twin of the same name in ../kernel.rs, where its fields are described.

#include "rules.cuh"

#include "board.cuh"

#include "boxes.cuh"
#include "cells.cuh"
#include "fold.cuh"
#include "meet.cuh"
