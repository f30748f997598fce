//! What the tests share. All traffic stays on the loopback interface.

#![allow(dead_code)]

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use allcomm_ucx::{Endpoint, ErrorKind, Options, Ucx};

/// Long enough to tell that a call waits.
pub const MOMENT: Duration = Duration::from_millis(300);

pub fn start(options: Options) -> Ucx {
    Ucx::init(options.transport("NET_DEVICES", "lo")).unwrap()
}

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

/// A client with the default options, and its server.
pub async fn pair(server: Options) -> (Endpoint, Endpoint) {
    let listener = start(server).listen("127.0.0.1:0").unwrap();
    let client = start(Options::new()).connect(listener.local_addr()).await.unwrap();
    (client, listener.accept().await.unwrap())
}

/// This test again, in a process of its own that is killed when this is dropped.
pub struct Server(pub Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// In the test's own process: a server that runs `serve` on its end, and the other end.
pub async fn with_server(ucx: &Ucx, serve: impl AsyncFnOnce(Endpoint)) -> (Server, Endpoint) {
    if std::env::var_os("ECHO_SERVER").is_some() {
        let listener = ucx.listen("127.0.0.1:0").unwrap();
        println!("\nlistening on {}", listener.local_addr());
        serve(listener.accept().await.unwrap()).await;
        std::process::exit(0);
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([
        "--exact",
        std::thread::current().name().unwrap(),
        "--include-ignored",
        "--nocapture",
    ]);
    command.env("ECHO_SERVER", "1").stdout(Stdio::piped());
    let mut server = Server(command.spawn().unwrap());
    let mut lines = BufReader::new(server.0.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
    let address =
        lines.find_map(|line| Some(line.strip_prefix("listening on ")?.to_owned())).unwrap();
    let endpoint = ucx.connect(address).await.unwrap();
    (server, endpoint)
}
