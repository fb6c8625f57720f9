//! What holds the objects: `s3s-fs` in this process, or the MinIO binary that `HRY_MINIO` names.

use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use s3s::access::S3Access;
use s3s::auth::SimpleAuth;
use s3s::dto::{GetObjectInput, Range};
use s3s::service::{S3Service, S3ServiceBuilder};
use s3s::{S3Request, S3Result};

use crate::support::Process;

pub const KEY: &str = "testkey";
pub const SECRET: &str = "testsecret";

pub enum Backend {
    InProcess(S3Service, PathBuf),
    Minio(SocketAddr, #[expect(dead_code, reason = "dropping it stops the server")] Process),
}

impl Backend {
    /// Serves `root`, in which the bucket `bucket` is made.
    pub async fn start(root: &Path) -> Self {
        let data = root.join("data");
        std::fs::create_dir_all(data.join("bucket")).unwrap();
        let Some(minio) = std::env::var_os("HRY_MINIO") else {
            let mut builder = S3ServiceBuilder::new(s3s_fs::FileSystem::new(&data).unwrap());
            builder.set_auth(SimpleAuth::from_single(KEY, SECRET));
            builder.set_access(ClampSuffixes(data.clone()));
            return Self::InProcess(builder.build(), data);
        };
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut command = Command::new(minio);
        command.env_clear().env("HOME", root).envs([
            ("MINIO_ROOT_USER", KEY),
            ("MINIO_ROOT_PASSWORD", SECRET),
            ("MINIO_SITE_REGION", "us-east-1"),
            ("MINIO_UPDATE", "off"),
            ("MINIO_CALLHOME_ENABLE", "off"),
            ("MINIO_BROWSER", "off"),
        ]);
        command.arg("server").arg(data).args(["--quiet", "--address", &address.to_string()]);
        let backend = Self::Minio(address, Process(command.stdout(Stdio::null()).spawn().unwrap()));
        for _ in 0..1200 {
            let ready =
                Request::get("/minio/health/cluster").header("host", "minio").body(Bytes::new());
            if backend.call(ready.unwrap()).await.is_ok_and(|reply| reply.status().is_success()) {
                return backend;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        panic!("MinIO did not start");
    }

    pub async fn call(
        &self,
        request: Request<Bytes>,
    ) -> Result<Response<Bytes>, Box<dyn std::error::Error + Send + Sync>> {
        let (parts, body) = match self {
            Self::InProcess(service, data) => {
                // s3s-fs checks a condition and then acts, and can list a file that is half written.
                static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
                let _turn = ONE_AT_A_TIME.lock().await;
                let path = data.join(request.uri().path().trim_start_matches('/'));
                let bucket = request.uri().path().split('/').nth(1).unwrap_or_default();
                // s3s-fs takes a prefix for an object, and a missing bucket for a missing key.
                let is_prefix = matches!(*request.method(), Method::HEAD | Method::GET)
                    && request.uri().query().is_none()
                    && path.is_dir();
                if is_prefix || !data.join(bucket).is_dir() {
                    return Ok(refusal(
                        StatusCode::NOT_FOUND,
                        if is_prefix { "NoSuchKey" } else { "NoSuchBucket" },
                        "",
                    ));
                }
                let reply = service
                    .call(request.map(s3s::Body::from))
                    .await
                    .map_err(|error| format!("{error:?}"))?;
                let (parts, body) = reply.into_parts();
                (parts, body.collect().await?)
            }
            Self::Minio(address, _) => {
                let socket = TokioIo::new(tokio::net::TcpStream::connect(address).await?);
                let (mut sender, connection) =
                    hyper::client::conn::http1::handshake(socket).await?;
                tokio::spawn(connection);
                let (parts, body) = sender.send_request(request.map(Full::new)).await?.into_parts();
                (parts, body.collect().await?)
            }
        };
        Ok(Response::from_parts(parts, body.to_bytes()))
    }
}

/// s3s-fs fails on a suffix that is longer than the object, where S3 gives all of it.
struct ClampSuffixes(PathBuf);

#[async_trait::async_trait]
impl S3Access for ClampSuffixes {
    async fn get_object(&self, request: &mut S3Request<GetObjectInput>) -> S3Result<()> {
        let GetObjectInput { bucket, key, range, .. } = &mut request.input;
        if let (Some(Range::Suffix { length }), Ok(file)) =
            (range, self.0.join(bucket).join(key).metadata())
        {
            *length = file.len().min(*length);
        }
        Ok(())
    }
}

/// An error as S3 words it. `echo` is what AWS would repeat of the request.
pub fn refusal(status: StatusCode, code: &str, echo: &str) -> Response<Bytes> {
    let body = format!(
        "<?xml version=\"1.0\"?><Error><Code>{code}</Code><Message>Refused</Message><CanonicalRequest>{echo}</CanonicalRequest></Error>"
    );
    Response::builder().status(status).body(body.into()).unwrap()
}
