//! Injects faults between `load` and the fake catalog. Unlike the fake's scripted ones, they are seeded, and can kill.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    body::{Body, to_bytes},
    extract::{Request, State},
    http::{Method, StatusCode},
    response::{IntoResponse, Response},
};
use tokio::{net::TcpListener, sync::Notify, time::sleep};

use crate::{Mirror, get_stack_setting, network::FakeAws};

/// The rate of each kind of fault, per commit.
const FAULT_ONE_IN: u32 = 30;
/// The rate of each kind of kill. One invocation makes a dozen commits.
const KILL_ONE_IN: u32 = 60;
const MAX_DELAY_MILLIS: u64 = 1000;

#[derive(Clone)]
struct Proxy {
    cloud: Arc<Mutex<FakeAws>>,
    load_killed: Arc<Notify>,
}

impl Proxy {
    fn should_inject_fault(&self, kind: &str, one_in: u32) -> bool {
        self.cloud.lock().unwrap().faults.should_inject_fault(kind, one_in)
    }

    /// Passes a kill point, and returns whether `load` was killed.
    fn try_kill(&self, kind: &str) -> bool {
        let is_due = self.cloud.lock().unwrap().faults.is_kill_due(kind, true);
        let is_killed = is_due || self.should_inject_fault(kind, KILL_ONE_IN);
        if is_killed {
            self.load_killed.notify_waiters();
        }
        is_killed
    }

    fn generate_delay(&self) -> Duration {
        Duration::from_millis(self.cloud.lock().unwrap().faults.random.u64(..MAX_DELAY_MILLIS))
    }

    /// `commit` sends the request to the catalog, which creates or updates a table or a namespace.
    async fn handle_commit(&self, commit: impl Future<Output = Response> + Send + 'static) -> Response {
        let unavailable = || StatusCode::SERVICE_UNAVAILABLE.into_response();
        if self.try_kill("killed before a commit") || self.should_inject_fault("5xx before a commit", FAULT_ONE_IN) {
            return unavailable();
        }
        let is_killed = self.should_inject_fault("killed, and the commit applied later", KILL_ONE_IN);
        if is_killed {
            self.load_killed.notify_waiters();
        }
        if is_killed || self.should_inject_fault("5xx, and the commit applied later", FAULT_ONE_IN) {
            let delay = self.generate_delay();
            tokio::spawn(async move {
                sleep(delay).await;
                commit.await
            });
            return unavailable();
        }
        if self.should_inject_fault("commit delayed", FAULT_ONE_IN) {
            sleep(self.generate_delay()).await;
        }
        let response = commit.await;
        if self.try_kill("killed after a commit") || self.should_inject_fault("5xx after a commit", FAULT_ONE_IN) {
            return unavailable();
        }
        if self.should_inject_fault("response to a commit lost", FAULT_ONE_IN) {
            // The server closes the connection at an error of the body.
            let error = std::io::Error::from(std::io::ErrorKind::ConnectionReset);
            return Response::new(Body::from_stream(futures::stream::iter([Err::<Vec<u8>, _>(error)])));
        }
        response
    }
}

async fn handle_request(State(proxy): State<Proxy>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let Ok(body) = to_bytes(body, usize::MAX).await else { return StatusCode::BAD_REQUEST.into_response() };
    let path = head.uri.path();
    let is_commit = head.method == Method::POST && path.contains("/namespaces");
    if is_commit && path.contains("/tables/") && proxy.should_inject_fault("409 for a commit", FAULT_ONE_IN) {
        return StatusCode::CONFLICT.into_response();
    }
    let url = format!("{}{}", get_stack_setting("/standins"), head.uri);
    let client = lakegate_connector::http::get_shared_client().unwrap();
    let request = client.request(head.method, url).headers(head.headers).body(body);
    let forward = async move {
        let response = request.send().await.unwrap();
        (response.status(), response.bytes().await.unwrap()).into_response()
    };
    if is_commit { proxy.handle_commit(forward).await } else { forward.await }
}

impl Mirror {
    /// Like [`Self::start`], with the connection `lake` behind a proxy that lasts as long as the test's runtime.
    pub async fn start_with_catalog_proxy(version: u32, setup_sql: &str, pipelines: &str) -> Self {
        let mirror = Self::start(version, setup_sql, pipelines).await;
        let (env, listener) = (&mirror.env, TcpListener::bind("127.0.0.1:0").await.unwrap());
        let origin = format!("http://{}", listener.local_addr().unwrap());
        env.catalog_url.replace_with(|url| url.replace(get_stack_setting("/standins"), &origin));
        assert!(env.catalog_url.borrow().starts_with(&origin));
        let proxy = Proxy { cloud: env.cloud.clone(), load_killed: env.load_killed.clone() };
        tokio::spawn(axum::serve(listener, Router::new().fallback(handle_request).with_state(proxy)).into_future());
        mirror.deploy_pipelines(pipelines);
        mirror
    }
}
