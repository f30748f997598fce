//! The table of runs.

/// The default sizes at which the locks of `MPI_THREAD_MULTIPLE` show in a call's time.
const SHORT_SIZES: &str = "8,1KiB,32KiB";

/// The section whose picture is of ranks, and not of sizes.
pub const SCALING: &str = "Solver scaling";

pub struct Run {
    pub section: &'static str,
    pub label: String,
    pub ranks: usize,
    /// An MPI in the bundle's `peers`, in place of the node's.
    pub mpi: Option<&'static str>,
    pub needs_gpu: bool,
    /// The network namespaces that the ranks are spread over, if more than one.
    pub nodes: usize,
    /// For `env`, in the bundle's folder. `{seconds}`, `{python}` and `{preload}` are filled in. With `-m allcomm` or `--threads` it needs no launcher.
    pub command: String,
    /// For a solver, which prints its time and no JSON: the peer's command.
    pub peer_command: Option<String>,
    /// For `allcomm bench` on the host: the short sizes again, with an MPI that takes no locks.
    pub single_threaded: Option<String>,
}

fn run(section: &'static str, label: &str, ranks: usize, command: &str) -> Run {
    let label = format!("{label}, {ranks} rank{}", if ranks == 1 { "" } else { "s" });
    let needs_gpu =
        ["--memory device", "--device", "gpu_arrays", "cuda"].iter().any(|it| command.contains(it));
    Run {
        section,
        label,
        ranks,
        mpi: None,
        nodes: 1,
        needs_gpu,
        command: command.into(),
        peer_command: None,
        single_threaded: None,
    }
}

fn bench(
    section: &'static str,
    label: &str,
    ranks: usize,
    variables: &str,
    arguments: &str,
) -> Run {
    let command = format!("{variables} ./allcomm bench {arguments} --seconds {{seconds}} --json");
    let run = run(section, label, ranks, &command);
    // A host run that names its sizes has only long ones.
    let single_threaded = (!run.needs_gpu && !arguments.contains("--sizes"))
        .then(|| format!("ALLCOMM_THREAD_LEVEL=single {command} --sizes {SHORT_SIZES}"));
    Run { single_threaded, ..run }
}

fn solver(section: &'static str, label: &str, ranks: usize, arguments: &str) -> Run {
    let [ours, plain] =
        ["examples/poisson", "./plain-poisson"].map(|it| format!("{it} {arguments}"));
    Run { peer_command: Some(plain), ..run(section, label, ranks, &ours) }
}

pub fn all() -> Vec<Run> {
    const STAGED: &str = "ALLCOMM_DEVICE_ROUTE=staged";
    let all_reduce = |label, ranks| bench("Host all-reduce", label, ranks, "", "all-reduce");
    let mode = |label, variables, arguments| {
        bench("Other modes", label, 8, variables, &format!("all-reduce {arguments}"))
    };
    let gpu = |label, ranks, variables, arguments| {
        bench(
            "GPU all-reduce",
            label,
            ranks,
            variables,
            &format!("all-reduce --memory device {arguments}"),
        )
    };
    let python = |peer: &str, bytes: usize| {
        format!("{{preload}} {{python}} peers/gpu_arrays.py {peer} {bytes}")
    };
    let nodes = |nodes| {
        let calls = "all-reduce all-gather reduce-scatter broadcast --sizes 8,1KiB,32KiB,1MiB,8MiB";
        Run { nodes, ..bench("Between nodes", &format!("{nodes} nodes"), 4 * nodes, "", calls) }
    };
    const PACKAGE: &str = "PYTHONPATH=python/site {python}";
    let torch = |section, label, arguments: &str| {
        let command =
            format!("{PACKAGE} -m allcomm -n 4 peers/from_python.py {{seconds}} {arguments}");
        run(section, label, 4, &command)
    };
    let mut runs = vec![
        all_reduce("the node's MPI", 8),
        Run { mpi: Some("openmpi"), ..all_reduce("Open MPI 5", 8) },
        Run { mpi: Some("mpich"), ..all_reduce("MPICH 5", 8) },
        all_reduce("the node's MPI", 2),
        all_reduce("the node's MPI", 16),
        mode("shared arrays", "", "--memory shared --peers mpi,copy"),
        mode("reproducible", "ALLCOMM_REPRODUCIBLE=1", ""),
        bench("Between nodes", "the mpi route", 8, "ALLCOMM_HOST_ROUTE=mpi", "all-reduce"),
        nodes(2),
        nodes(4),
        run(
            "Other modes",
            "preloaded under C",
            8,
            "{preload} peers/preload {seconds} 8 1024 32768 1048576 8388608 67108864",
        ),
        run("Passed through", "scalars under C", 1, "{preload} peers/preload {seconds}"),
    ];
    for ranks in [8, 2] {
        runs.push(run(
            "Preloaded, back to back",
            "under C",
            ranks,
            "{preload} peers/back_to_back {seconds}",
        ));
        let others = "all-gather reduce-scatter broadcast reduce gather scatter all-to-all";
        runs.push(bench("Other collectives", "host", ranks, "", others));
    }
    runs.push(bench("Other collectives", "host", 2, "", "send-recv --peers mpi"));
    runs.push(bench("Composite calls", "host", 8, "", "composite"));
    for mpi in [None, Some("mpich")] {
        let label = if mpi.is_some() { "MPICH 5" } else { "the node's MPI" };
        let short = |name, ranks, sizes| {
            let run = bench("Messages and halos", label, ranks, "", name);
            let single_threaded =
                Some(format!("ALLCOMM_THREAD_LEVEL=single {} --sizes {sizes}", run.command));
            Run { mpi, single_threaded, ..run }
        };
        runs.extend([
            short("ping-pong", 2, "8,1KiB,8KiB,32KiB"),
            short("halo", 8, "128,512,2KiB,8KiB,32KiB"),
        ]);
        for grid in [32, 64, 192] {
            let label = format!("grid of {grid}{}", if mpi.is_some() { ", MPICH 5" } else { "" });
            runs.push(Run { mpi, ..solver("The solver", &label, 16, &format!("--grid {grid}")) });
        }
    }
    runs.extend([1, 2, 4, 8, 16].map(|ranks| solver(SCALING, "grid of 48", ranks, "--grid 48")));
    runs.extend(
        [1, 2, 4].map(|ranks| solver("The solver", "on the GPU", ranks, "--grid 96 --device")),
    );
    let processes = solver("The solver", "on the GPU as threads", 4, "--grid 96 --device");
    runs.push(Run { command: format!("{} --threads 4", processes.command), ..processes });
    let in_stream = |label, ranks, arguments| Run {
        section: "In the stream",
        ..gpu(label, ranks, "", arguments)
    };
    runs.extend([
        in_stream("peer, enqueued", 4, "--threads 4 --enqueue --peers device-copy"),
        in_stream("peer, replayed", 4, "--threads 4 --graph --peers device-copy"),
        in_stream(
            "ipc, enqueued",
            2,
            "--enqueue --peers copy-mpi-pinned --sizes 8,1KiB,1MiB,64MiB",
        ),
        in_stream("nccl, enqueued", 1, "--enqueue --peers nccl"),
        in_stream("nccl, replayed", 1, "--graph --peers nccl"),
        gpu("staged", 4, STAGED, "--peers copy-mpi,pcie-floor --sizes 1KiB,1MiB,8MiB,64MiB"),
        gpu("ipc", 4, "", "--peers copy-mpi,device-copy --sizes 1KiB,1MiB,8MiB,64MiB"),
        gpu("nccl", 1, "", "--peers nccl --sizes 1KiB,1MiB,8MiB,64MiB"),
        run(
            "From Python",
            "NumPy",
            8,
            &format!("{PACKAGE} peers/from_python.py {{seconds}} numpy"),
        ),
        torch("PyTorch", "on the CPU", "gloo cpu"),
        torch("PyTorch", "on the GPU", "gloo cuda"),
        torch("Training", "on the CPU", "ddp cpu 32 256"),
        torch("Training", "on the GPU", "ddp cuda 32 1024 8192"),
        run("From Python", "ipc", 4, &python("mpi4py", 8_000_000)),
        run("From Python", "a ring", 2, &python("sendrecv", 8 << 20)),
        run("From Python", "staged", 4, &format!("{STAGED} {}", python("gloo", 64 << 20))),
        bench("Ten times the size", "host", 8, "", "all-reduce --peers copy --sizes 64MiB,640MiB"),
        bench(
            "Ten times the size",
            "staged",
            4,
            STAGED,
            "all-reduce --memory device --peers pcie-floor --sizes 64MiB,640MiB",
        ),
    ]);
    runs
}

#[test]
fn every_host_benchmark_with_short_sizes_is_repeated_single_threaded() {
    for run in all() {
        let is_host_bench =
            run.command.contains("allcomm bench") && !run.needs_gpu && run.nodes == 1;
        let expected = (is_host_bench && run.section != "Ten times the size")
            .then(|| format!("ALLCOMM_THREAD_LEVEL=single {}", run.command));
        let found =
            run.single_threaded.as_ref().and_then(|command| command.split_once(" --sizes "));
        assert_eq!(found.map(|(command, _)| command), expected.as_deref(), "{}", run.label);
        assert!(found.is_none_or(|(_, sizes)| sizes.ends_with(",32KiB")), "{}", run.label);
    }
}
