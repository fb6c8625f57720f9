//! Ballista's scheduler and executor, with our codec and functions.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ballista_core::serde::protobuf::ExecutorHeartbeat;
use ballista_core::serde::protobuf::executor_status::Status;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_scheduler::cluster::{BallistaCluster, ClusterState};
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::{create_scheduler, start_grpc_service_with_listener};
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Handle, RuntimeFlavor};

use super::codec::Codec;
use super::{MAX_MESSAGE_BYTES, config};
use crate::error::{Context, ensure, invalid};
use crate::sql::configured_session;
use crate::{Error, Result, Storage};

const HEARTBEAT_SECONDS: u64 = 2;
/// An executor that is silent for this long is lost, and its tasks are run again.
const LOST_AFTER_SECONDS: u64 = 15;
/// How long an executor waits for its scheduler to start.
const CONNECT_SECONDS: u64 = 30;
/// How long a query waits for the first executor to start.
const EXECUTOR_WAIT_SECONDS: u64 = 10;

fn failure(error: ballista_core::error::BallistaError) -> Error {
    Error::External(error.to_string().into())
}

/// The name under which other nodes reach one that listens on `address`.
fn advertised(address: IpAddr, name: Option<&str>) -> Result<String> {
    ensure!(
        name.is_some() || !address.is_unspecified(),
        "other nodes cannot reach {address}; say with --advertise what they can"
    );
    Ok(name.map_or_else(|| url_host(address), str::to_owned))
}

fn url_host(address: IpAddr) -> String {
    if address.is_ipv6() { format!("[{address}]") } else { address.to_string() }
}

/// Fails if the cluster has no executor, and none joins soon.
fn wait_for_executor(cluster: &dyn ClusterState) -> Result<()> {
    let is_active = |beat: &ExecutorHeartbeat| {
        matches!(
            beat.status.as_ref().and_then(|status| status.status.as_ref()),
            Some(Status::Active(_))
        )
    };
    let deadline = Instant::now() + Duration::from_secs(EXECUTOR_WAIT_SECONDS);
    while !cluster.executor_heartbeats().values().any(is_active) {
        // An executor can register only while another thread serves it.
        let can_wait = Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread;
        ensure!(
            can_wait && Instant::now() < deadline,
            "the cluster has no executor; start one with `hry executor`"
        );
        tokio::task::block_in_place(|| std::thread::sleep(Duration::from_millis(50)));
    }
    Ok(())
}

/// Runs a scheduler on `listener`, which executors reach as `advertise` or by its own address.
pub async fn run_scheduler(listener: TcpListener, advertise: Option<&str>) -> Result<()> {
    let (address, storage) = (listener.local_addr()?, Storage::default());
    let mut config = SchedulerConfig {
        external_host: advertised(address.ip(), advertise)?,
        bind_host: url_host(address.ip()),
        bind_port: address.port(),
        executor_timeout_seconds: LOST_AFTER_SECONDS,
        no_executors_grace_period_seconds: LOST_AFTER_SECONDS,
        expire_dead_executor_interval_seconds: HEARTBEAT_SECONDS,
        grpc_server_max_decoding_message_size: MAX_MESSAGE_BYTES,
        grpc_server_max_encoding_message_size: MAX_MESSAGE_BYTES,
        grpc_client_max_message_size: MAX_MESSAGE_BYTES,
        override_physical_codec: Some(Arc::new(Codec::new(&storage))),
        override_config_producer: Some(Arc::new(config)),
        ..SchedulerConfig::default()
    };
    let executors = Arc::new(OnceLock::<Arc<dyn ClusterState>>::new());
    let known = Arc::clone(&executors);
    // A session is built for each job, and Ballista would let a job wait for ever.
    config.override_session_builder = Some(Arc::new(move |config| {
        known.get().into_iter().try_for_each(|cluster| wait_for_executor(&**cluster))?;
        Ok(configured_session(config, Arc::default(), &storage).state())
    }));
    let cluster = BallistaCluster::new_from_config(&config).await.map_err(failure)?;
    executors.get_or_init(|| cluster.cluster_state());
    let scheduler = create_scheduler::<LogicalPlanNode, PhysicalPlanNode>(cluster, config.into())
        .await
        .map_err(failure)?;
    start_grpc_service_with_listener(listener, scheduler).await.map_err(failure)
}

/// Runs an executor for the scheduler at `HOST:PORT`, on free ports of `bind`, until it is
/// interrupted. It reads and writes with the clients and settings of `storage`.
pub async fn run_executor(
    scheduler: &str,
    bind: IpAddr,
    advertise: Option<&str>,
    storage: &Storage,
) -> Result<()> {
    let external_host = Some(advertised(bind, advertise)?);
    let parts =
        scheduler.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let (host, port) =
        parts.ok_or_else(|| invalid!("the scheduler's address is HOST:PORT, not `{scheduler}`"))?;
    for attempt in (0..10 * CONNECT_SECONDS).rev() {
        match TcpStream::connect(scheduler).await {
            Err(_) if attempt > 0 => tokio::time::sleep(Duration::from_millis(100)).await,
            outcome => {
                outcome.in_file(scheduler)?;
                break;
            }
        }
    }
    // Ballista announces the ports that it is given, so it cannot be given 0.
    let any = SocketAddr::new(bind, 0);
    let free = [TcpListener::bind(any).await?, TcpListener::bind(any).await?];
    let [flight, control] =
        free.map(|listener| listener.local_addr().map(|address| address.port()));
    let shuffles = tempfile::TempDir::with_prefix("hry-executor-")?;
    let functions = configured_session(config(), Arc::default(), storage).state();
    let config = ExecutorProcessConfig {
        bind_host: url_host(bind),
        external_host,
        port: flight?,
        grpc_port: control?,
        scheduler_host: host.to_owned(),
        scheduler_port: port,
        work_dir: Some(shuffles.path().to_string_lossy().into_owned()),
        executor_heartbeat_interval_seconds: HEARTBEAT_SECONDS,
        grpc_max_decoding_message_size: MAX_MESSAGE_BYTES,
        grpc_max_encoding_message_size: MAX_MESSAGE_BYTES,
        override_physical_codec: Some(Arc::new(Codec::new(storage))),
        override_config_producer: Some(Arc::new(config)),
        override_function_registry: Some(Arc::new((&functions).into())),
        ..ExecutorProcessConfig::default()
    };
    start_executor_process(config.into()).await.map_err(failure)
}
