//! An HTTP service around a compressed model. It needs `tch`, and for the `native` export the crate
//! `tchpress-kernels`.
//!
//!     cargo run --release --example service -- model.int8.pt 127.0.0.1:8080
//!     cargo run --release --example service -- model.cuda.pt 127.0.0.1:8080 cuda
//!     curl --json '{"shape": [1, 4], "values": [0, 1, 2, 3]}' 127.0.0.1:8080/predict
//!
//! For a GPU, a program must keep libtorch's CUDA half linked. `docs/gpu.md` has the `build.rs`.

mod common;

use axum::extract::State;
use axum::{Json, Router, routing::post};
use common::Refusal;
use serde::{Deserialize, Serialize};
use std::path::Path;
use std::sync::Arc;
use tch::{CModule, Device, TchError, Tensor};

#[derive(Serialize, Deserialize)]
struct Array {
    shape: Vec<i64>,
    values: Vec<f32>,
}

struct Service {
    model: CModule,
    device: Device,
}

impl Service {
    fn load(path: impl AsRef<Path>, device: Device) -> Result<Self, TchError> {
        Ok(Self { model: common::load(path, device)?, device })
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
) -> Result<Json<Array>, Refusal> {
    let refuse = |error| common::cannot_run("this shape and these values", error);
    common::in_turn(move || service.run(&input).map_err(refuse)).await
}

fn router(service: Service) -> Router {
    Router::new().route("/predict", post(predict)).with_state(Arc::new(service))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().ok_or("give a model file, an address, and `cpu` or `cuda`")?;
    let (address, device) = common::address_and_device(arguments)?;
    common::serve(&address, router(Service::load(path, device)?)).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use tchpress::{Config, Dataset, Export, Model, Session};
    use tokio::net::TcpListener;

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
