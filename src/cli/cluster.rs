//! `hry scheduler` and `hry executor`.

use std::net::IpAddr;

use hry::{Error, Result, Storage};
use tokio::net::TcpListener;

use super::sql::runtime;
use super::terminal::say;

pub fn scheduler(bind: &str, advertise: Option<&str>) -> Result<()> {
    runtime()?.block_on(async {
        let listener = TcpListener::bind(bind)
            .await
            .map_err(|cause| Error::Invalid(format!("cannot listen on {bind}: {cause}")))?;
        say!("The scheduler listens on {}", listener.local_addr()?);
        tokio::select! {
            signal = super::interrupted() => Ok(signal?),
            outcome = hry::cluster::run_scheduler(listener, advertise) => outcome,
        }
    })
}

pub fn executor(scheduler: &str, bind: IpAddr, advertise: Option<&str>) -> Result<()> {
    runtime()?.block_on(hry::cluster::run_executor(scheduler, bind, advertise, &Storage::default()))
}
