//! An S3 endpoint on a loopback port, which records each request and injects faults.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{HeaderMap, Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use super::backend::{Backend, KEY, SECRET, refusal};
use crate::support::Sandbox;

#[derive(Clone, Debug)]
pub struct Seen {
    pub method: Method,
    /// The path and query.
    pub target: String,
    pub headers: HeaderMap,
    pub received_bytes: usize,
    pub sent_bytes: usize,
    /// The requests that were under way when it came, itself included.
    pub in_flight: usize,
}

impl Seen {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

pub enum Fault {
    None,
    Status(u16, &'static str),
    /// Let the request take effect, and then answer with this status.
    StatusAfter(u16, &'static str),
    /// Answer with this body in the backend's place, as a service of credentials would.
    Reply(String),
    Delay(Duration),
    /// Wait for this signal.
    Hold(tokio::sync::oneshot::Receiver<()>),
    /// Break the connection after this share of the body.
    Reset(f64),
    /// Send the body in ten pieces, with this pause before each.
    Trickle(Duration),
    /// Give no answer.
    Never,
}

type Rule = Box<dyn FnMut(&Seen) -> Fault + Send>;

struct State {
    backend: Backend,
    rule: Mutex<Rule>,
    log: Mutex<Vec<Seen>>,
    in_flight: AtomicUsize,
}

/// Serves the bucket `bucket` until it is dropped.
pub struct Server {
    pub url: String,
    state: Arc<State>,
    _runtime: Runtime,
    _root: TempDir,
}

impl Server {
    /// Starts a server, and points the commands of `sandbox` at it.
    pub fn start(sandbox: &mut Sandbox) -> Self {
        let (root, runtime) = (TempDir::new().unwrap(), Runtime::new().unwrap());
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        sandbox.env.extend([
            ("AWS_ACCESS_KEY_ID", KEY.to_owned()),
            ("AWS_SECRET_ACCESS_KEY", SECRET.to_owned()),
            ("AWS_REGION", "us-east-1".to_owned()),
            ("AWS_ENDPOINT_URL", url.clone()),
        ]);
        let state = Arc::new(State {
            backend: runtime.block_on(Backend::start(root.path())),
            rule: Mutex::new(Box::new(|_| Fault::None)),
            log: Mutex::default(),
            in_flight: 0.into(),
        });
        runtime.spawn(serve(listener, Arc::clone(&state)));
        Self { url, state, _runtime: runtime, _root: root }
    }

    /// Clients for this server, for use in this process.
    pub fn storage(&self) -> hry::Storage {
        [
            ("aws_access_key_id", KEY),
            ("aws_secret_access_key", SECRET),
            ("aws_region", "us-east-1"),
            ("aws_endpoint", &self.url),
        ]
        .into_iter()
        .fold(hry::Storage::default(), |storage, (key, value)| storage.with_option(key, value))
    }

    /// Lets `rule` decide what happens to each request from now on. It may block.
    pub fn inject(&self, rule: impl FnMut(&Seen) -> Fault + Send + 'static) {
        *self.state.rule.lock() = Box::new(rule);
    }

    /// The requests that came while `work` ran.
    pub fn watch(&self, work: impl FnOnce()) -> Vec<Seen> {
        self.state.log.lock().clear();
        work();
        self.state.log.lock().clone()
    }
}

async fn serve(listener: TcpListener, state: Arc<State>) {
    while let Ok((socket, _)) = listener.accept().await {
        socket.set_nodelay(true).ok();
        let state = Arc::clone(&state);
        let handler = service_fn(move |request| respond(Arc::clone(&state), request));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), handler));
    }
}

type Body = StreamBody<BoxStream<'static, std::io::Result<Frame<Bytes>>>>;

async fn respond(
    state: Arc<State>,
    request: Request<Incoming>,
) -> Result<Response<Body>, Infallible> {
    let (parts, body) = request.into_parts();
    let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    let mut seen = Seen {
        method: parts.method.clone(),
        target: parts.uri.to_string(),
        headers: parts.headers.clone(),
        received_bytes: body.len(),
        sent_bytes: 0,
        in_flight: state.in_flight.fetch_add(1, SeqCst) + 1,
    };
    let mut fault = tokio::task::block_in_place(|| state.rule.lock()(&seen));
    match &mut fault {
        Fault::Delay(delay) => tokio::time::sleep(*delay).await,
        Fault::Hold(signal) => signal.await.unwrap_or_default(),
        Fault::Never => std::future::pending().await,
        _ => {}
    }
    let mut reply = match &fault {
        Fault::Status(status, code) => {
            refusal(StatusCode::from_u16(*status).unwrap(), code, &format!("{:?}", seen.headers))
        }
        Fault::Reply(body) => Response::builder()
            .header("x-aws-ec2-metadata-token-ttl-seconds", "600")
            .body(body.clone().into())
            .unwrap(),
        _ => state
            .backend
            .call(Request::from_parts(parts, body))
            .await
            .unwrap_or_else(|_| refusal(StatusCode::BAD_GATEWAY, "NoBackend", "")),
    };
    if let Fault::StatusAfter(status, code) = fault {
        reply = refusal(StatusCode::from_u16(status).unwrap(), code, "");
    }
    seen.sent_bytes = reply.body().len();
    state.log.lock().push(seen);
    state.in_flight.fetch_sub(1, SeqCst);
    Ok(reply.map(|bytes| StreamBody::new(frames(bytes, fault))))
}

fn frames(bytes: Bytes, fault: Fault) -> BoxStream<'static, std::io::Result<Frame<Bytes>>> {
    let piece = |bytes: Bytes| Ok(Frame::data(bytes));
    let (pieces, pause): (Vec<_>, _) = match fault {
        Fault::Reset(share) if !bytes.is_empty() => {
            let sent = piece(bytes.slice(..(bytes.len() as f64 * share) as usize));
            (vec![sent, Err(std::io::ErrorKind::ConnectionReset.into())], Duration::from_millis(20))
        }
        Fault::Trickle(pause) => (
            (0..10)
                .map(|at| piece(bytes.slice(at * bytes.len() / 10..(at + 1) * bytes.len() / 10)))
                .collect(),
            pause,
        ),
        _ => return futures::stream::iter([piece(bytes)]).boxed(),
    };
    futures::stream::iter(pieces)
        .then(move |piece| async move {
            tokio::time::sleep(pause).await;
            piece
        })
        .boxed()
}
