//! An HTTP service around a compressed model. It needs `tch`, and for the `native` export the crate
//! `tchpress-kernels`.
//!
//!     cargo run --release --example service -- model.int8.pt 127.0.0.1:8080
//!     cargo run --release --example service -- model.cuda.pt 127.0.0.1:8080 cuda
//!     curl --json '{"shape": [1, 4], "values": [0, 1, 2, 3]}' 127.0.0.1:8080/predict
//!
//! For a GPU, a program must keep libtorch's CUDA half linked. `docs/gpu.md` has the `build.rs`.

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::{Json, Router, routing::post};
use serde::{Deserialize, Serialize};
use std::path::Path;
use std::sync::Arc;
use tch::{CModule, Device, TchError, Tensor};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

/// More calls at once would only fight over the cores.
const CALLS_AT_ONCE: usize = 4;
const REQUEST_BYTES: usize = 64 << 20;

#[derive(Serialize, Deserialize)]
struct Array {
    shape: Vec<i64>,
    values: Vec<f32>,
}

struct Service {
    /// One loaded model serves all threads, without a lock.
    model: CModule,
    device: Device,
    turns: Arc<Semaphore>,
}

impl Service {
    fn load(path: impl AsRef<Path>, device: Device) -> Result<Self, TchError> {
        // Only a `native` export needs this.
        tchpress_kernels::register();
        // Weights are unpacked for the device as the file is loaded, so `to` would come too late.
        let model = CModule::load_on_device(path, device)?;
        Ok(Self { model, device, turns: Arc::new(Semaphore::new(CALLS_AT_ONCE)) })
    }

    fn run(&self, Array { shape, values }: &Array) -> Result<Array, TchError> {
        let input = Tensor::f_from_slice(values)?.f_reshape(shape)?.f_to_device(self.device)?;
        let output = tch::no_grad(|| self.model.forward_ts(&[input]))?.f_to_device(Device::Cpu)?;
        Ok(Array { shape: output.size(), values: output.f_flatten(0, -1)?.try_into()? })
    }
}

async fn predict(
    State(service): State<Arc<Service>>,
    Json(input): Json<Array>,
) -> Result<Json<Array>, (StatusCode, String)> {
    let failed = |cause: &dyn ToString| (StatusCode::INTERNAL_SERVER_ERROR, cause.to_string());
    let turn = service.turns.clone().acquire_owned().await.map_err(|error| failed(&error))?;
    // A call blocks, so it stays off the threads that answer sockets.
    let call = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        service.run(&input)
    });
    call.await.map_err(|error| failed(&error))?.map(Json).map_err(|error| {
        eprintln!("{error}");
        (
            StatusCode::UNPROCESSABLE_ENTITY,
            "the model cannot run on this shape and these values".to_owned(),
        )
    })
}

fn router(service: Service) -> Router {
    Router::new()
        .route("/predict", post(predict))
        .layer(DefaultBodyLimit::max(REQUEST_BYTES))
        .with_state(Arc::new(service))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().ok_or("give a model file, an address, and `cpu` or `cuda`")?;
    let address = arguments.next().unwrap_or("127.0.0.1:8080".to_owned());
    let device = match arguments.next().as_deref() {
        None | Some("cpu") => Device::Cpu,
        Some("cuda") if tch::Cuda::is_available() => Device::Cuda(0),
        Some(other) => return Err(format!("there is no device `{other}` here").into()),
    };
    let service = Service::load(path, device)?;
    let listener = TcpListener::bind(address).await?;
    println!("listening on {}", listener.local_addr()?);
    Ok(axum::serve(listener, router(service)).await?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use tchpress::{Config, Dataset, Export, Model, Session};

    #[rstest::rstest]
    fn concurrent_requests_get_the_answers_of_calls_alone(
        #[values(Export::Cpu, Export::Native)] export: Export,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let (file, data) =
            (tempfile::NamedTempFile::new()?, "assets/fashion-mnist/calibration.safetensors");
        let model = Model::load("assets/fashion-mnist/model.pt", Device::Cpu)?;
        Session::builder(&model, &Config::recipe("int8-fast")?)
            .calibration(Dataset::open(data)?)
            .export(export)
            .build()?
            .finish()?
            .save(&file)?;
        let (_, images) =
            Tensor::read_safetensors(data)?.into_iter().find(|(name, _)| name == "x").unwrap();
        let alone = Service::load(&file, Device::Cpu)?;
        let calls: Vec<(Array, Array)> = (0..32)
            .map(|at| {
                let batch = images.narrow(0, at, 1 + at % 3);
                let input =
                    Array { shape: batch.size(), values: batch.flatten(0, -1).try_into().unwrap() };
                (alone.run(&input).unwrap(), input)
            })
            .collect();

        let runtime = tokio::runtime::Runtime::new()?;
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
        let address = format!("http://{}/predict", listener.local_addr()?);
        runtime
            .spawn(axum::serve(listener, router(Service::load(&file, Device::Cpu)?)).into_future());
        let client = ureq::Agent::config_builder().proxy(None).build().new_agent();
        let ask =
            |input: &Array| client.post(&address).send_json(input)?.body_mut().read_json::<Array>();
        std::thread::scope(|scope| {
            for share in calls.chunks(4) {
                scope.spawn(|| {
                    share.iter().for_each(|(wanted, input)| {
                        assert_eq!(ask(input).unwrap().values, wanted.values)
                    })
                });
            }
        });
        let misfit = ask(&Array { shape: vec![1, 2], values: vec![0.0; 2] });
        assert!(matches!(misfit, Err(ureq::Error::StatusCode(422))));
        assert_eq!(ask(&calls[0].1)?.shape, [1, 10]);
        Ok(())
    }
}
