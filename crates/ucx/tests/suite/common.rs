//! What the tests share.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use allcomm_ucx::{Endpoint, ErrorKind, Options, Ucx};

/// This is long enough to tell that a call waits.
pub const MOMENT: Duration = Duration::from_millis(300);

pub fn start(options: Options) -> Ucx {
    Ucx::init(options).unwrap()
}

/// Runs an asynchronous `test`, which fails after so many `seconds`.
pub fn run(seconds: u64, test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        tokio::time::timeout(Duration::from_secs(seconds), test).await.unwrap();
    });
}

#[track_caller]
pub fn fails<T: std::fmt::Debug>(outcome: allcomm_ucx::Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

/// Returns a client with the default options, and its server.
pub async fn pair(server: Options) -> (Endpoint, Endpoint) {
    let listener = start(server).listen("127.0.0.1:0").unwrap();
    let client = start(Options::new()).connect(listener.local_addr()).await.unwrap();
    (client, listener.accept().await.unwrap())
}

/// Returns a command that runs only the calling test again, with `variable` set so that it can tell.
pub fn this_test_again(variable: &str) -> Command {
    let thread = std::thread::current();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", thread.name().unwrap(), "--include-ignored", "--nocapture"]);
    command.env(variable, "1");
    command
}

/// Runs a `command` from [`this_test_again`], and checks that its one test has run and passed, and that UCX
/// has had nothing to warn of.
pub fn expect_passes(command: &mut Command) {
    let output = command.output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains("1 passed"), "{output:?}");
    assert!(!printed.contains("UCX  WARN"), "{printed}");
}

/// Returns whether the calling test has a process to itself. If not, this has run it in one, with no token.
pub fn is_alone() -> bool {
    const IS_ALONE: &str = "IS_ALONE";
    if std::env::var_os(IS_ALONE).is_some() {
        return true;
    }
    expect_passes(this_test_again(IS_ALONE).env_remove("ALLCOMM_TOKEN"));
    false
}

/// A process that is killed when this is dropped.
pub struct Server(pub Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Reads a server's `output` up to the line that has its address, and returns that.
pub fn announced_address(output: &mut impl Iterator<Item = String>) -> String {
    output.find_map(|line| Some(line.strip_prefix("listening on ")?.to_owned())).unwrap()
}

/// Starts a server, and returns it with the client's endpoint. The server is this test again, in which
/// this call runs `serve` on the other endpoint, and exits.
pub async fn with_server(ucx: &Ucx, serve: impl AsyncFnOnce(Endpoint)) -> (Server, Endpoint) {
    const IS_SERVER: &str = "ECHO_SERVER";
    if std::env::var_os(IS_SERVER).is_some() {
        let listener = ucx.listen("127.0.0.1:0").unwrap();
        println!("\nlistening on {}", listener.local_addr());
        serve(listener.accept().await.unwrap()).await;
        std::process::exit(0);
    }
    let mut server = Server(this_test_again(IS_SERVER).stdout(Stdio::piped()).spawn().unwrap());
    let mut output = BufReader::new(server.0.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
    let endpoint = ucx.connect(announced_address(&mut output)).await.unwrap();
    (server, endpoint)
}
