//! An S3 server in this process, on a loopback port, with one bucket named `bucket`.

use std::path::PathBuf;

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use s3s::auth::SimpleAuth;
use s3s::service::{S3Service, S3ServiceBuilder};
use s3s::{Body, HttpError, HttpResponse};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use crate::support::Sandbox;

const KEY: &str = "testkey";
const SECRET: &str = "testsecret";

/// Serves until it is dropped.
pub struct Server {
    _runtime: Runtime,
    _root: TempDir,
}

impl Server {
    /// Starts a server, and points the commands of `sandbox` at it.
    pub fn start(sandbox: &mut Sandbox) -> Self {
        let root = TempDir::new().unwrap();
        std::fs::create_dir(root.path().join("bucket")).unwrap();
        let mut builder = S3ServiceBuilder::new(s3s_fs::FileSystem::new(root.path()).unwrap());
        builder.set_auth(SimpleAuth::from_single(KEY, SECRET));

        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        sandbox.env.extend([
            ("AWS_ACCESS_KEY_ID", KEY.to_owned()),
            ("AWS_SECRET_ACCESS_KEY", SECRET.to_owned()),
            ("AWS_REGION", "us-east-1".to_owned()),
            ("AWS_ENDPOINT_URL", format!("http://{}", listener.local_addr().unwrap())),
        ]);
        runtime.spawn(serve(listener, builder.build(), root.path().to_owned()));
        Self { _runtime: runtime, _root: root }
    }
}

async fn serve(listener: TcpListener, service: S3Service, root: PathBuf) {
    while let Ok((socket, _)) = listener.accept().await {
        socket.set_nodelay(true).ok();
        let (service, root) = (service.clone(), root.clone());
        let handler = service_fn(move |request: Request<Incoming>| {
            respond(service.clone(), root.clone(), request)
        });
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), handler));
    }
}

async fn respond(
    service: S3Service,
    root: PathBuf,
    request: Request<Incoming>,
) -> Result<HttpResponse, HttpError> {
    // s3s-fs takes a directory for an object, where S3 has only a prefix.
    if request.method() == Method::HEAD
        && root.join(request.uri().path().trim_start_matches('/')).is_dir()
    {
        return Ok(Response::builder().status(StatusCode::NOT_FOUND).body(Body::empty()).unwrap());
    }
    service.call(request.map(Body::from)).await
}
