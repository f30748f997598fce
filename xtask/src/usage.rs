//! What the tasks are.

pub const USAGE: &str = "\
usage: cargo xtask TASK

  demo                  run the solver on two ranks beside plain MPI, then print a short speed table
  test                  run every test that this machine can
    --heavy             also those that take minutes or gigabytes
    --mpi openmpi|mpich only the MPI tests, against that MPI
    --torch VERSION     only the back end for that PyTorch, with PyTorch's own suite
  profile --shape AxB   time a worker's calls by phase; it takes `allcomm profile`'s options, and
    --ranks N           the ranks to launch (default 2)
    --nodes N           the network namespaces to spread them over, as root
  bench                 repeat the comparison with every peer, into target/results
    --only WORDS        just the runs with one of these in their names; --help lists the rest
  bundle                put binaries and a script in bundle/, for nodes with no Rust
    --peers             also the peers, and bundle/compare, which is what `bench` runs
  api                   build the docs, and compare the public API with api.txt
    --write             rewrite that file
  package               make the packages, and use them and the git URL from outside the checkout
  codegen [WHAT]        regenerate the cuda, nccl or ucx bindings, the ptx, or all
  setup                 install MPI and libclang if missing, as the tasks above do
    --lint              also rustfmt, clippy, ruff and mypy";

pub fn unknown(words: &[&str]) -> Box<dyn std::error::Error> {
    format!("can't make sense of `{}`\n\n{USAGE}", words.join(" ")).into()
}
