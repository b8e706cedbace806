//! The flags that say which broker a command talks to.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use kube::config::KubeConfigOptions;

use crate::{
    controller::kubernetes::tunnel,
    wire::{Cluster, Credentials, TcpDialer},
};

const DEFAULT_SERVER: &str = "127.0.0.1:9876";

#[derive(clap::Args)]
#[command(next_help_heading = "Broker")]
pub struct Target {
    /// The broker's Remoting address [default: 127.0.0.1:9876]
    #[arg(long, short, env = "ORDERLY_SERVER", value_name = "HOST:PORT")]
    server: Option<String>,
    /// Go through the kubeconfig to the release in this namespace, as `kubectl orderly` does
    #[arg(long, short)]
    namespace: Option<String>,
    /// Go through the kubeconfig to this Helm release
    #[arg(long)]
    release: Option<String>,
    /// Go through this context of the kubeconfig
    #[arg(long)]
    context: Option<String>,
    #[command(flatten)]
    pub access: Access,
}

#[derive(clap::Args)]
pub struct Access {
    /// The user's name, if the broker asks for credentials
    #[arg(long, env = "ORDERLY_ACCESS_KEY", requires = "secret_key", value_name = "KEY")]
    access_key: Option<String>,
    /// The user's secret. Prefer the variable: other users of a machine can see arguments
    #[arg(long, env = "ORDERLY_SECRET_KEY", hide_env_values = true, requires = "access_key", value_name = "KEY")]
    secret_key: Option<String>,
    /// Speak TLS, and trust the authorities in this PEM file
    #[arg(long, env = "ORDERLY_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// The name to expect in the broker's certificate, if not the host dialled
    #[arg(long, env = "ORDERLY_TLS_NAME", requires = "tls_ca", value_name = "NAME")]
    tls_name: Option<String>,
}

impl Access {
    pub fn credentials(&self) -> Option<Credentials> {
        Some(Credentials { access_key: self.access_key.clone()?, secret_key: self.secret_key.clone()? })
    }

    pub fn dialer(&self) -> anyhow::Result<Arc<TcpDialer>> {
        let Some(path) = &self.tls_ca else { return Ok(Arc::default()) };
        let dialer = std::fs::read(path).and_then(|pem| TcpDialer::trusting(&pem, self.tls_name.clone()));
        Ok(Arc::new(dialer.with_context(|| format!("cannot use --tls-ca {}", path.display()))?))
    }
}

impl Target {
    pub async fn cluster(&self) -> anyhow::Result<Cluster> {
        if !self.uses_kubeconfig() {
            let server = self.server.as_deref().unwrap_or(DEFAULT_SERVER);
            return Ok(Cluster::new(server, self.access.dialer()?, self.access.credentials()));
        }
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let client = kube::Client::try_from(
            kube::Config::from_kubeconfig(&options).await.context("cannot read the kubeconfig")?,
        )?;
        tunnel::open(client, self.namespace.as_deref(), self.release.as_deref(), self.access.credentials()).await
    }

    /// What a user types to reach the same broker with another command, whose arguments `{}` stands for.
    pub fn command(&self) -> String {
        let flags = [
            ("server", &self.server),
            ("context", &self.context),
            ("namespace", &self.namespace),
            ("release", &self.release),
        ];
        let given = flags.into_iter().filter_map(|(flag, value)| Some(format!(" --{flag}='{}'", value.as_ref()?)));
        given
            .fold(if is_plugin() { "kubectl orderly {}" } else { "orderly {}" }.into(), |command, flag| command + &flag)
    }

    pub fn uses_kubeconfig(&self) -> bool {
        self.namespace.is_some()
            || self.release.is_some()
            || self.context.is_some()
            || (is_plugin() && self.server.is_none())
    }
}

/// `kubectl orderly` runs a program named `kubectl-orderly`, which may be a link to this one.
fn is_plugin() -> bool {
    std::env::args_os().next().is_some_and(|program| Path::new(&program).ends_with("kubectl-orderly"))
}
