use super::*;
use crate::data::{Callee, Dataset};

use crate::graph::{InPort, NodeId, Operand, OutPort, Patch};
use crate::ops::Kind;
use crate::targets::Export;
use crate::testing::{Net, decibels, noise, run};
use crate::weights::{Encoding, Quantized};
use rstest::rstest;
use tch::Tensor;

const SAMPLES: [i64; 4] = [8, 8, 6, 6];

#[derive(Clone, Copy, Debug)]
struct Design {
    largest_weight_code: i64,
    activation_bits: u32,
    blocks: usize,
    gives_indices: bool,
}

const INT8: Design =
    Design { largest_weight_code: 63, activation_bits: 8, blocks: 1, gives_indices: false };
/// What `overflow_fix: disable` gives.
const FULL_RANGE: Design = Design { largest_weight_code: 127, ..INT8 };
const CHAOTIC: Design = Design { largest_weight_code: 1, activation_bits: 2, blocks: 8, ..INT8 };
const INDICES: Design = Design { gives_indices: true, ..CHAOTIC };

impl Design {
    /// Its levels span -4 to 4.
    fn step(self) -> f64 {
        8.0 / f64::from(1 << self.activation_bits)
    }

    fn quantize(self, net: &mut Net, x: Operand) -> Operand {
        let levels = 1i64 << self.activation_bits;
        let inputs = [x, self.step().into(), (levels / 2).into(), 0.into(), (levels - 1).into()];
        net.call("aten::fake_quantize_per_tensor_affine", inputs)
    }

    /// Residual blocks, and the difference of two heads.
    fn stripped(self) -> Graph {
        let (mut net, x) = Net::new(&SAMPLES, 1);
        let x = self.quantize(&mut net, x);
        let stem = net.conv(&x, 16, 3, 1);
        let mut y = self.quantize(&mut net, stem);
        for _ in 0..self.blocks {
            let inner = net.conv(&y, 16, 3, 1);
            let inner = net.call("aten::hardswish", [inner]);
            let inner = self.quantize(&mut net, inner);
            let outer = net.conv(&inner, 16, 3, 1);
            let sum = net.call("aten::add.Tensor", [outer, y]);
            y = self.quantize(&mut net, sum);
        }
        let heads = [net.conv(&y, 8, 1, 1), net.linear(&y, 6)];
        let narrowed = net.call("aten::narrow", [heads[1].clone(), 1.into(), 0.into(), 8.into()]);
        let mut result = net.call("aten::sub.Tensor", [heads[0].clone(), narrowed]);
        if self.gives_indices {
            result = net.call("aten::argmax", [result, 1.into()]);
        }
        let mut graph = net.finish(result);
        for layer in graph.nodes().into_iter().filter_map(|id| graph.layer(id)).collect::<Vec<_>>()
        {
            let values = graph.weight(layer.weight).encoding.decode().unwrap();
            let axes: Vec<i64> = (1..values.dim() as i64).collect();
            let scale = values.abs().amax(axes, true) / self.largest_weight_code as f64;
            let codes = (values / &scale).round().to_kind(tch::Kind::Int8);
            let weight = Quantized::by_channel(codes, scale, 8).unwrap();
            graph.set_encoding(layer.weight, Encoding::Quantized(weight)).unwrap();
        }
        graph
    }

    /// Many lie exactly between two levels, where the file rounds up and the simulation to even.
    fn samples(self) -> Tensor {
        let half_step = self.step() / 2.0;
        (noise(&SAMPLES, 2) / half_step).round() * half_step
    }
}

/// A model on its way to a file, each stage of which a test can corrupt.
struct Stages {
    samples: Tensor,
    simulated: Graph,
    stripped: Graph,
    lowered: Lowered,
    archive: ExportedFile,
}

fn archive_of(lowered: &Lowered) -> ExportedFile {
    let graph = lowered.without_probes().unwrap();
    let source = emit::emit(&graph, Store::default(), false, Destination::File).unwrap();
    ExportedFile::write(&source, &Default::default()).unwrap()
}

impl Stages {
    fn of(design: Design, export: Export) -> Self {
        Self::new(design.stripped(), design.samples(), export)
    }

    fn new(stripped: Graph, samples: Tensor, export: Export) -> Self {
        let lowered = Lowered::new(&stripped, export.target(), &Default::default()).unwrap();
        let archive = archive_of(&lowered);
        Self { samples, simulated: stripped.clone(), stripped, lowered, archive }
    }

    fn corrupt(mut self, fault: Corruption) -> Self {
        fault.apply(&mut self.lowered.graph);
        Self { archive: archive_of(&self.lowered), ..self }
    }

    fn verify(&self) -> Result<Verification> {
        let _guard = tch::no_grad_guard();
        let method = &self.stripped.methods[0];
        let module = crate::export::runnable(&self.simulated, Device::Cpu).unwrap();
        let target = Callee {
            graph: None,
            examples: &[],
            sequence: &Default::default(),
            teacher: &module,
            will_train: false,
            module: &module,
            signature: &method.signature,
            device: Device::Cpu,
            floats: tch::Kind::Float,
            example_batch_size: None,
            most_samples: usize::MAX,
            media_input: &Default::default,
            pixel_range: &|_| None,
        };
        let data = Dataset::from_tensors([("x", self.samples.copy())]).unwrap();
        let feed = &Feed::new(data, &target, None).unwrap();
        let simulate =
            &|arguments: Vec<Value>| Ok((&run(&self.simulated, &arguments[0].tensor()?)).into());
        Verifier {
            stripped: &self.stripped,
            method,
            feed,
            most_samples: usize::MAX,
            device: Device::Cpu,
            simulate: Some(simulate),
        }
        .verify(&self.archive, &self.lowered)
        .map(|(verification, _)| verification)
    }

    fn failure(&self) -> String {
        match self.verify() {
            Err(Error::Verification(cause)) => cause,
            other => panic!("verification gave {other:?}"),
        }
    }

    fn end_to_end_db(&self) -> f64 {
        let module = self.archive.load(Device::Cpu).unwrap();
        let found = module.call("forward", vec![(&self.samples).into()]).unwrap();
        decibels(&found.tensor().unwrap(), &run(&self.simulated, &self.samples))
    }
}

#[derive(Clone, Copy, Debug)]
enum Corruption {
    WrongScale,
    DroppedBias,
    WrongResidualScale,
    SwappedOperands,
    ZeroedOutput,
    InfiniteOutput,
}

impl Corruption {
    fn apply(self, graph: &mut Graph) {
        let first = |name: &str| -> NodeId {
            graph.nodes().into_iter().find(|id| graph.node(*id).op.full_name() == name).unwrap()
        };
        let argument = |node: NodeId, name: &str| InPort {
            node,
            index: graph.node(node).op.position(name).unwrap(),
        };
        let adding = || first("onednn::qconv2d_pointwise.binary");
        let scaled = |port: InPort, factor: f64| {
            let mut patch = Patch::before(graph, port.node);
            let wrong = match graph.operand(port) {
                Operand::Literal(number) => (number.as_number().unwrap() * factor).into(),
                tensor => patch.call("aten::mul.Scalar", [tensor.clone(), factor.into()]).unwrap(),
            };
            patch.set_input(port, wrong);
            patch
        };
        let end = InPort::first(graph.nodes_in(graph.methods[0].body).next_back().unwrap());
        let patch = match self {
            Self::WrongScale => scaled(argument(adding(), "w_scale"), 1.1),
            Self::DroppedBias => scaled(argument(first("onednn::qlinear_pointwise"), "bias"), 0.0),
            Self::WrongResidualScale => scaled(argument(adding(), "accum_scale"), 0.8),
            Self::ZeroedOutput => scaled(end, 0.0),
            Self::InfiniteOutput => scaled(end, f64::INFINITY),
            Self::SwappedOperands => {
                let node = first("aten::sub.Tensor");
                let mut patch = Patch::before(graph, node);
                for index in 0..2 {
                    let other = graph.node(node).inputs[1 - index].clone();
                    patch.set_input(InPort { node, index }, other);
                }
                patch
            }
        };
        graph.apply(patch).unwrap();
    }
}

#[rstest]
fn a_right_file_passes_with_a_positive_floor(
    #[values(INT8, CHAOTIC, INDICES)] design: Design,
    #[values(Export::Cpu, Export::FakeQuantize)] export: Export,
) {
    let verification = Stages::of(design, export).verify().unwrap();
    assert_eq!(verification.batch_sizes, [1, 7]);
    assert!(
        verification.floor_db.is_some_and(|floor| (20.0..=verification.snr_db).contains(&floor))
    );
}

#[test]
fn the_chaotic_file_is_far_from_its_simulation() {
    assert!(Stages::of(CHAOTIC, Export::Cpu).end_to_end_db() < 10.0);
}

#[test]
fn eight_bit_weights_are_excused_only_where_they_saturate() {
    let stages = Stages::of(FULL_RANGE, Export::Cpu);
    let saturates = stages.lowered.target.overflow(&stages.lowered.graph).unwrap().is_some();
    assert_eq!(stages.verify().unwrap().floor_db.is_none(), saturates);
}

#[rstest]
fn a_wrong_lowering_fails(
    #[values(INT8, FULL_RANGE, CHAOTIC, INDICES)] design: Design,
    #[values(
        Corruption::WrongScale,
        Corruption::DroppedBias,
        Corruption::WrongResidualScale,
        Corruption::SwappedOperands
    )]
    fault: Corruption,
) {
    assert!(Stages::of(design, Export::Cpu).corrupt(fault).failure().contains("signal to noise"));
}

#[rstest]
fn a_lost_output_fails_in_every_export(
    #[values(INT8, FULL_RANGE, CHAOTIC)] design: Design,
    #[values(Export::Cpu, Export::FakeQuantize)] export: Export,
) {
    let failure = |fault| Stages::of(design, export).corrupt(fault).failure();
    assert!(failure(Corruption::ZeroedOutput).contains("`output` has 0.0 dB"));
    assert!(failure(Corruption::InfiniteOutput).contains("NaN or infinity"));
}

#[test]
fn a_failure_names_the_first_wrong_step() {
    let stages = Stages::of(CHAOTIC, Export::Cpu).corrupt(Corruption::DroppedBias);
    assert!(stages.failure().starts_with("`Net/linear_"), "{}", stages.failure());
}

#[rstest]
fn a_file_that_is_not_its_lowered_graph_fails(
    #[values(INT8, FULL_RANGE, CHAOTIC, INDICES)] design: Design,
) {
    let archive = Stages::of(design, Export::Cpu).corrupt(Corruption::WrongScale).archive;
    let stages = Stages { archive, ..Stages::of(design, Export::Cpu) };
    assert!(stages.failure().starts_with("`output` has"));
}

#[rstest]
fn a_stripped_graph_that_is_not_the_simulation_fails(
    #[values(INT8, FULL_RANGE)] design: Design,
    #[values(Corruption::SwappedOperands, Corruption::ZeroedOutput)] fault: Corruption,
) {
    let mut stripped = design.stripped();
    fault.apply(&mut stripped);
    let stages = Stages::new(stripped, design.samples(), Export::Cpu);
    assert!(
        Stages { simulated: design.stripped(), ..stages }.failure().starts_with("`output` has")
    );
}

/// The kernel's sum and its bias cancel, and leave only their rounding errors.
#[test]
fn a_kernel_whose_inputs_all_round_to_zero_passes() {
    let (mut net, x) = Net::new(&[8, 64], 1);
    let inputs = [x, 123.4.into(), 77.into(), 0.into(), 255.into()];
    let x = net.call("aten::fake_quantize_per_tensor_affine", inputs);
    let weight = net.weight(&[16, 64]);
    let result = net.call("aten::linear", [x, weight.clone()]);
    let mut graph = net.finish(result);
    let codes = (noise(&[16, 64], 3) * 20).to_kind(tch::Kind::Int8);
    let encoding = Quantized::by_channel(codes, noise(&[16, 1], 4).abs() + 0.1, 8).unwrap();
    graph.set_encoding(weight.weight().unwrap(), Encoding::Quantized(encoding)).unwrap();
    let stages = Stages::new(graph, noise(&[8, 64], 2), Export::Cpu);
    assert_eq!(run(&stages.simulated, &stages.samples).abs().max().double_value(&[]), 0.0);
    assert!(stages.verify().unwrap().floor_db.is_some());
}

#[test]
fn a_file_keeps_no_probe() {
    let graph = Stages::of(INDICES, Export::Cpu).lowered.without_probes().unwrap();
    let is_read = |id: &NodeId| !graph.readers(OutPort::first(*id)).is_empty();
    let mut unread = graph.nodes();
    unread.retain(|id| !is_read(id) && graph.kind(*id) != Kind::Output);
    // Only the check that its kernels run on a CPU.
    let operators: Vec<&str> = unread.iter().map(|id| graph.node(*id).op.name()).collect();
    assert_eq!(operators, ["aten::_assert_scalar"]);
}
