//! A context, and how it is made.

use crate::error::check;
use crate::gate::Gate;
use crate::handle::{defaults, fetch, text, Handle};
use crate::pressure::MemoryHook;
use crate::spare::Spares;
use crate::{Device, DeviceInfo, Error, Result, StreamRole};
use cgrt_sys::*;
use std::sync::{Arc, Mutex};

c_enum! {
    /// Where the work runs.
    Backend {
        /// An NVIDIA GPU.
        Cuda = CGRT_BACKEND_CUDA,
        /// Worker threads.
        Cpu = CGRT_BACKEND_CPU,
    } else unknown
}
display_by!(Backend, cgrt_backend_get_name);

c_enum! {
    /// What happens when no backend is forced and CUDA is not usable.
    Fallback {
        /// Use the host.
        Silent = CGRT_FALLBACK_SILENT,
        /// Use the host, and log why.
        Host = CGRT_FALLBACK_HOST,
        /// Return an error.
        Fail = CGRT_FALLBACK_FAIL,
    }
}

c_enum! {
    /// An implementation of the kernels.
    KernelPath {
        /// Tensor cores of sm_90, at fp32 accuracy.
        Hopper = CGRT_KERNEL_PATH_HOPPER,
        /// Any GPU.
        Portable = CGRT_KERNEL_PATH_PORTABLE,
        /// cuBLAS and cuDNN.
        Library = CGRT_KERNEL_PATH_LIBRARY,
        /// SIMD on worker threads.
        Cpu = CGRT_KERNEL_PATH_CPU,
        /// Tensor cores of sm_80 and later, at fp32 accuracy.
        Mma = CGRT_KERNEL_PATH_MMA,
    } else unknown
}
display_by!(KernelPath, cgrt_kernel_path_get_name);

/// Up to eight disjoint sets of SMs, or of worker threads. Sizes are rounded to what the device
/// allows; [`Stream::sm_count`](crate::Stream::sm_count) tells what was granted.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Partitions {
    /// By count. One may be `None`, for the rest.
    SmCounts(Vec<Option<u64>>),
    /// By share of the device.
    Fractions(Vec<f64>),
}

config! {
    /// How to make a [`Context`]. A setting that is `None` follows its `CGRT_` variable.
    ContextConfig {
        /// Binds roles to partitions, by position. Other roles have the whole device.
        role_partitions: Vec<(StreamRole, u32)> = Vec::new(),
    } optional {
        /// By default CUDA, if it is usable.
        backend: Backend,
        /// Silent by default.
        fallback: Fallback,
        /// Forces a path, and so its backend. By default, the fastest for each shape.
        kernel_path: KernelPath,
        /// By default the first usable GPU.
        device: Device,
        /// 1 to 1024. By default, the processors that this process may use.
        worker_threads: u64,
        /// None by default.
        partitions: Partitions,
    }
}

#[derive(Debug)]
struct Shared {
    handle: Handle<cgrt_context>,
    gate: Gate,
    spares: Arc<Spares>,
    memory_hook: Mutex<Option<Box<MemoryHook>>>,
}

/// One backend on one device, with its eight streams. Clones share it.
#[derive(Clone, Debug)]
pub struct Context(Arc<Shared>);

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Context {}

impl Context {
    /// On the first usable GPU, or else on the CPU.
    pub fn new() -> Result<Self> {
        Self::with_config(&ContextConfig::default())
    }

    /// As the config says.
    pub fn with_config(config: &ContextConfig) -> Result<Self> {
        let mut raw = cgrt_context_config {
            worker_threads: config.worker_threads.unwrap_or(CGRT_AUTO),
            backend: config.backend.map_or(CGRT_BACKEND_AUTO, |it| it as u32),
            fallback: config.fallback.map_or(CGRT_FALLBACK_AUTO, |it| it as u32),
            kernel_path: config
                .kernel_path
                .map_or(CGRT_KERNEL_PATH_AUTO, |it| it as u32),
            device: config.device.map_or(CGRT_DEVICE_AUTO, |it| it.0.into()),
            ..defaults()
        };
        let sm_counts: Vec<u64>;
        match &config.partitions {
            Some(Partitions::SmCounts(counts)) => {
                sm_counts = counts.iter().map(|it| it.unwrap_or(CGRT_AUTO)).collect();
                raw.partition_count = sm_counts.len() as u64;
                raw.partition_sm_counts = sm_counts.as_ptr();
            }
            Some(Partitions::Fractions(fractions)) => {
                raw.partition_count = fractions.len() as u64;
                raw.partition_fractions = fractions.as_ptr();
            }
            None => {}
        }
        for &(role, partition) in &config.role_partitions {
            raw.role_partitions[role as usize] = partition;
        }
        Ok(Self(Arc::new(Shared {
            // SAFETY: the arrays are as long as the config says, and outlive the call.
            handle: Handle::create(|made| unsafe { cgrt_context_create(&raw, made) })?,
            gate: Gate::default(),
            spares: Arc::default(),
            memory_hook: Mutex::default(),
        })))
    }

    /// The C handle, for [`sys`](crate::sys).
    pub fn as_raw(&self) -> *mut cgrt_context {
        self.0.handle.raw()
    }

    pub(crate) fn gate(&self) -> &Gate {
        &self.0.gate
    }

    pub(crate) fn spares(&self) -> &Arc<Spares> {
        &self.0.spares
    }

    pub(crate) fn memory_hook(&self) -> &Mutex<Option<Box<MemoryHook>>> {
        &self.0.memory_hook
    }

    /// Everything that is made from a context holds a clone of it, so that this sees them all.
    pub(crate) fn require_sole_handle(&mut self, name: &str) -> Result<()> {
        let cause = "the context is in use; drop its clones, and all that was made from it";
        match Arc::get_mut(&mut self.0) {
            Some(_) => Ok(()),
            None => Err(Error::invalid(name, cause)),
        }
    }

    /// It never changes.
    pub fn backend(&self) -> Backend {
        // SAFETY: the handle is live.
        Backend::from_raw(unsafe { cgrt_context_get_backend(self.as_raw()) })
    }

    /// Why CUDA was not used, if the context fell back.
    pub fn fallback_reason(&self) -> Option<&str> {
        // SAFETY: the string lives as long as the context.
        unsafe {
            let reason = cgrt_context_get_fallback_reason(self.as_raw());
            (!reason.is_null()).then(|| text(reason))
        }
    }

    /// Describes its GPU or processor.
    pub fn device_info(&self) -> Result<DeviceInfo> {
        // SAFETY: the handle is live.
        DeviceInfo::read(|info| unsafe { cgrt_context_get_device_info(self.as_raw(), info) })
    }

    /// The path that a kernel call on `batch` rows takes.
    pub fn kernel_path(&self, batch: usize) -> Result<KernelPath> {
        // SAFETY: the handle is live.
        fetch(|path| unsafe { cgrt_context_get_kernel_path(self.as_raw(), batch as u64, path) })
            .map(KernelPath::from_raw)
    }

    /// Waits for the eight role streams.
    pub fn synchronize(&self) -> Result<()> {
        let _entry = self.gate().enter_uncaptured("Context::synchronize")?;
        // SAFETY: the handle is live.
        check(unsafe { cgrt_context_synchronize(self.as_raw()) })
    }

    /// Reports a failed launch, or any fault that has poisoned the CUDA context, without waiting.
    pub fn check_last_error(&self) -> Result<()> {
        // SAFETY: the handle is live.
        check(unsafe { cgrt_context_check_last_error(self.as_raw()) })
    }

    /// The same, after waiting for all work on the device.
    pub fn check_last_error_sync(&self) -> Result<()> {
        let _entry = self
            .gate()
            .enter_uncaptured("Context::check_last_error_sync")?;
        // SAFETY: the handle is live.
        check(unsafe { cgrt_context_check_last_error_sync(self.as_raw()) })
    }
}
