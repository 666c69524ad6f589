//! What the HTTP services share: their last two arguments, loading, taking turns, and listening.

use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::{Json, Router};
use std::error::Error;
use std::path::Path;
use tch::{CModule, Device, TchError};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

/// More calls at once would only fight over the cores.
static TURNS: Semaphore = Semaphore::const_new(4);
const REQUEST_BYTES: usize = 64 << 20;

/// A status, and one line that tells the client why.
pub type Refusal = (StatusCode, String);

/// Reads `[ADDRESS] [cpu|cuda]`, which follow a service's files.
pub fn address_and_device(
    mut arguments: impl Iterator<Item = String>,
) -> Result<(String, Device), String> {
    let address = arguments.next().unwrap_or("127.0.0.1:8080".to_owned());
    match arguments.next().as_deref() {
        None | Some("cpu") => Ok((address, Device::Cpu)),
        Some("cuda") if tch::Cuda::is_available() => Ok((address, Device::Cuda(0))),
        Some(other) => Err(format!("there is no device `{other}` here")),
    }
}

/// One loaded model serves all threads, without a lock.
pub fn load(path: impl AsRef<Path>, device: Device) -> Result<CModule, TchError> {
    // Only a `native` export needs this.
    tchpress_kernels::register();
    // Weights are unpacked for the device as the file is loaded, so `to` would come too late.
    CModule::load_on_device(path, device)
}

/// A call blocks, so it stays off the threads that answer sockets.
pub async fn in_turn<T: Send + 'static>(
    call: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
) -> Result<Json<T>, Refusal> {
    let failed = |cause: &dyn ToString| (StatusCode::INTERNAL_SERVER_ERROR, cause.to_string());
    let turn = TURNS.acquire().await.map_err(|error| failed(&error))?;
    let call = tokio::task::spawn_blocking(move || {
        // The call goes on if its client hangs up, so it holds the turn itself.
        let _turn = turn;
        call()
    });
    call.await.map_err(|error| failed(&error))?.map(Json)
}

/// libtorch's error quotes the model's code, so it goes to the log and not to the client.
pub fn cannot_run(input: &str, error: TchError) -> Refusal {
    eprintln!("{error}");
    (StatusCode::UNPROCESSABLE_ENTITY, format!("the model cannot run on {input}"))
}

pub async fn serve(address: &str, router: Router) -> Result<(), Box<dyn Error>> {
    let listener = TcpListener::bind(address).await?;
    println!("listening on {}", listener.local_addr()?);
    Ok(axum::serve(listener, router.layer(DefaultBodyLimit::max(REQUEST_BYTES))).await?)
}
