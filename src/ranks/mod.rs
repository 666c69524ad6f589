//! The processes of one job under `mpirun`. All must make the same calls in the same order.

#[cfg_attr(feature = "mpi", path = "mpi.rs")]
#[cfg_attr(not(feature = "mpi"), path = "absent.rs")]
mod transport;

use crate::error::Result;
use crate::libtorch::cuda_devices;
use std::ops::Range;
use std::process::ExitCode;
use tch::{Device, Kind, Tensor};

/// What Open MPI's launcher and others, such as Slurm's, say the number of ranks in.
const SIZE_VARIABLES: [&str; 2] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"];

/// What Open MPI, MPICH and Slurm say a rank's place on its own machine in.
const LOCAL_RANK_VARIABLES: [&str; 3] =
    ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ranks {
    pub index: usize,
    pub count: usize,
}

fn number_in(variable: &str) -> Option<usize> {
    std::env::var(variable).ok()?.parse().ok()
}

/// The ranks on a machine take its GPUs in turn.
pub(crate) fn own_gpu() -> Device {
    let place = LOCAL_RANK_VARIABLES.into_iter().find_map(number_in).unwrap_or(0);
    Device::Cuda(place % cuda_devices().unwrap_or(1).max(1) as usize)
}

/// A rank whose `work` fails ends all the others.
pub(crate) fn run_job(work: impl FnOnce(Result<Ranks>) -> ExitCode) -> ExitCode {
    if SIZE_VARIABLES.into_iter().find_map(number_in).is_none_or(|count| count == 1) {
        return work(Ok(Ranks::ALONE));
    }
    let bound = std::thread::available_parallelism().map_or(1, usize::from);
    let neighbours = number_in("OMPI_COMM_WORLD_LOCAL_SIZE").unwrap_or(1);
    let is_unbound = std::env::var_os("OMPI_MCA_orte_bound_at_launch").is_none();
    // Threads that wait for a core slow every rank down.
    let cores = if is_unbound { bound / neighbours.max(1) } else { bound };
    tch::set_num_threads(tch::get_num_threads().min(cores.max(1) as i32));
    transport::run_job(work)
}

impl Ranks {
    pub const ALONE: Self = Self { index: 0, count: 1 };

    /// The first rank decides, prints and writes.
    pub fn is_first(self) -> bool {
        self.index == 0
    }

    /// This rank's part of `total` things.
    pub fn part_of(self, total: usize) -> Range<usize> {
        total * self.index / self.count..total * (self.index + 1) / self.count
    }

    /// Sets each of these `f32` tensors to its sum over all ranks.
    pub fn sum(self, tensors: &[Tensor]) -> Result<()> {
        // Each copy to or from a GPU makes the host wait, so there is only one each way.
        let device = tensors.first().map_or(Device::Cpu, Tensor::device);
        let flat = tensors.iter().map(|tensor| tensor.f_flatten(0, -1)?.f_to_device(device));
        let values = Tensor::f_cat(&flat.collect::<Result<Vec<_>, _>>()?, 0)?;
        let values =
            Vec::<f32>::try_from(&values.f_to_device(Device::Cpu)?.f_to_kind(Kind::Float)?)?;
        let sums = Tensor::f_from_slice(&transport::sum(&values))?.f_to_device(device)?;
        let sizes: Vec<i64> = tensors.iter().map(|tensor| tensor.numel() as i64).collect();
        for (tensor, sum) in tensors.iter().zip(sums.f_split_with_sizes(sizes, 0)?) {
            tensor.f_detach()?.f_copy_(&sum.f_view_as(tensor)?)?;
        }
        Ok(())
    }

    /// The first rank's `bytes`. The others sleep until it gets here.
    pub fn first_ranks(self, bytes: Vec<u8>) -> Vec<u8> {
        self.wait_for_all();
        transport::broadcast(bytes)
    }

    pub fn wait_for_all(self) {
        if self.count > 1 {
            transport::wait_for_all();
        }
    }
}
