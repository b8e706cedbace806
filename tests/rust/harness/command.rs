//! Runs `orderly` as a user would.

use std::process::Stdio;

use tokio::{io::AsyncWriteExt, process::Command};

use super::{Shard, Version, soon};

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Shard {
    /// Runs a command that must succeed, and returns its output. `line` is split at spaces.
    pub async fn orderly(&self, line: &str) -> String {
        let ran = self.orderly_fed(line, b"").await;
        assert_eq!(ran.code, Some(0), "orderly {line}: {ran:?}");
        ran.stdout
    }

    pub async fn orderly_fed(&self, line: &str, input: &[u8]) -> Ran {
        run(line, &self.addresses(), input).await
    }
}

pub async fn run(line: &str, server: &str, input: &[u8]) -> Ran {
    Version::Current.run(line, server, input).await
}

impl Version {
    pub async fn run(self, line: &str, server: &str, input: &[u8]) -> Ran {
        let mut command = Command::new(self.binary());
        command.args(line.split(' ')).env("ORDERLY_SERVER", server).kill_on_drop(true);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        // A command may stop reading before the end.
        let feeding = async move { stdin.write_all(input).await.ok() };
        let output = tokio::join!(soon(line, child.wait_with_output()), feeding).0.unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Ran { code: output.status.code(), stdout, stderr }
    }
}
