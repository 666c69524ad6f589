use super::*;
use crate::data::Dataset;
use crate::export;
use crate::graph::Graph;
use crate::targets::Export;
use crate::testing::{blueprints, decibels, noise, run, seeded};
use proptest::prelude::*;
use tch::Device;

fn model_of(graph: &Graph) -> Model {
    let file = tempfile::NamedTempFile::new().unwrap();
    export::build(
        graph,
        graph,
        Export::Portable.target(),
        &Default::default(),
        &Default::default(),
    )
    .unwrap()
    .file
    .save(file.path())
    .unwrap();
    Model::load(&file, Device::Cpu).unwrap()
}

proptest! {
    #![proptest_config(seeded(48))]
    #[test]
    fn integer_kernels_compute_what_was_simulated(blueprint in blueprints()) {
        let graph = blueprint.build();
let x = noise(&blueprint.input_shape(16), 1);
        let model = model_of(&graph);
let builder = Session::builder(&model, &Config::recipe("int8").unwrap());
        let session = builder.calibration(Dataset::from_tensors([("x", x.copy())]).unwrap()).build().unwrap();
        let candidate = &session.trainee.candidate;
        let simulated = candidate.simulate(vec![(&x).into()]).unwrap().tensor().unwrap();

        let mut stripped = candidate.stripped().unwrap();
        export::simplify(&mut stripped).unwrap();
        let module = export::build(&stripped, &stripped, Export::Cpu.target(), &Default::default(), &Default::default()).unwrap().file.load(tch::Device::Cpu).unwrap();
        let exported = module.call("forward", vec![(&x).into()]).unwrap().tensor().unwrap();
        prop_assert!(decibels(&exported, &simulated) > 35.0);
        prop_assert!(decibels(&exported, &run(&graph, &x)) > 20.0);
    }
}
