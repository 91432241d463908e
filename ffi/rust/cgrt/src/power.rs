//! Power states.

use crate::callback::run_lone_callback;
use crate::error::check;
use crate::handle::{defaults, fetch};
use crate::{Context, Result};
use cgrt_sys::*;
use std::ffi::c_void;
use std::time::Duration;

c_enum! {
    /// No state touches the GPU's clocks or its power limit. A context starts Idle.
    PowerState {
        /// Kernels have the whole device.
        Active = CGRT_POWER_ACTIVE,
        /// New kernels run on a smaller partition, until another state is requested.
        Throttled = CGRT_POWER_THROTTLED,
        /// Worker threads are parked, and waits block rather than spin.
        Idle = CGRT_POWER_IDLE,
        /// Idle, with the pools' free memory given back.
        Sleep = CGRT_POWER_SLEEP,
    } else unknown
}
display_by!(PowerState, cgrt_power_state_get_name);

config! {
    /// When the state changes.
    PowerConfig {
        /// Active becomes Idle after this long with no kernel running: 50.
        idle_threshold_ms: u64 = defaults::<cgrt_power_config>().idle_threshold_ms,
        /// But not sooner than this after it began: 10.
        min_active_ms: u64 = defaults::<cgrt_power_config>().min_active_ms,
        /// What the metrics compare efficiency with: 0.85.
        efficiency_target: f64 = defaults::<cgrt_power_config>().efficiency_target,
        /// The share of the device for Throttled, above 0 and below 1. The default, -1, takes the
        /// SMs that it takes to use about half the card's memory bandwidth.
        throttled_fraction: f64 = defaults::<cgrt_power_config>().throttled_fraction,
    } optional {
        /// Idle becomes Sleep after this long with no kernel. By default it never does.
        sleep_threshold_ms: u64,
    }
}

report! {
    /// Since the context was made or configured.
    PowerMetrics from raw: cgrt_power_metrics {
        /// By state: index it with `PowerState::Idle as usize`.
        seconds: [f64; CGRT_POWER_STATE_COUNT as usize],
        /// With a kernel queued or running while Active.
        busy_seconds: f64,
        /// Busy time over Active time.
        efficiency: f64,
        /// Whether that reaches the config's target.
        meets_target: bool = raw.meets_target != 0,
        /// Changes of state.
        transitions: u64,
        /// Of the whole GPU, where there is NVML.
        watts: Option<f64> = (raw.has_energy != 0).then_some(raw.watts),
        /// Likewise, since its driver was loaded.
        joules: Option<f64> = (raw.has_energy != 0).then_some(raw.joules),
    }
}

/// Counts as a running kernel until it is dropped.
#[derive(Debug)]
#[must_use = "the kernel ends when this is dropped"]
pub struct RunningKernel(Context);

impl Drop for RunningKernel {
    fn drop(&mut self) {
        // SAFETY: the handle is live. This fails only without a start, which there was.
        let _ = check(unsafe { cgrt_power_kernel_end(self.0.as_raw()) });
    }
}

type Clock = fn() -> Duration;

unsafe extern "C" fn read_clock(clock: *mut c_void) -> u64 {
    // SAFETY: `configure_power_with_clock` passes one.
    let clock = unsafe { std::mem::transmute::<*mut c_void, Clock>(clock) };
    run_lone_callback(clock).map_or(0, |time| time.as_nanos() as u64)
}

impl Context {
    fn apply_power(&mut self, config: &PowerConfig, clock: Option<Clock>) -> Result<()> {
        self.require_sole_handle("Context::configure_power")?;
        let mut raw = cgrt_power_config {
            idle_threshold_ms: config.idle_threshold_ms,
            min_active_ms: config.min_active_ms,
            sleep_threshold_ms: config.sleep_threshold_ms.unwrap_or(0),
            efficiency_target: config.efficiency_target,
            throttled_fraction: config.throttled_fraction,
            ..defaults()
        };
        if let Some(clock) = clock {
            raw.clock = Some(read_clock);
            raw.clock_data = clock as *mut c_void;
        }
        let _spares = self.spares().leave_alone();
        // SAFETY: nothing else can be using the context.
        check(unsafe { cgrt_power_configure(self.as_raw(), &raw) })
    }

    /// Applies `config` and starts again: Idle, with the metrics at zero. Call it before anything
    /// is made from the context.
    pub fn configure_power(&mut self, config: &PowerConfig) -> Result<()> {
        self.apply_power(config, None)
    }

    /// The same with a monotonic clock of your own, for tests. It must not use this crate.
    pub fn configure_power_with_clock(
        &mut self,
        config: &PowerConfig,
        clock: fn() -> Duration,
    ) -> Result<()> {
        self.apply_power(config, Some(clock))
    }

    /// The state now.
    pub fn power_state(&self) -> PowerState {
        // SAFETY: the handle is live.
        PowerState::from_raw(unsafe { cgrt_power_get_state(self.as_raw()) })
    }

    /// Idle and Sleep fail with [`WouldBlock`](crate::ErrorCode::WouldBlock) while a kernel runs.
    pub fn set_power_state(&self, state: PowerState) -> Result<()> {
        let _entry = self.gate().enter_uncaptured("Context::set_power_state")?;
        // SAFETY: the handle is live.
        check(unsafe { cgrt_power_transition(self.as_raw(), state as u32) })
    }

    /// Makes any move to Idle or Sleep that is due, as a thread also does, and gives the state.
    pub fn consider_power_transition(&self) -> Result<PowerState> {
        let _entry = self
            .gate()
            .enter_uncaptured("Context::consider_power_transition")?;
        // SAFETY: the handle is live.
        fetch(|state| unsafe { cgrt_power_consider_transition(self.as_raw(), state) })
            .map(PowerState::from_raw)
    }

    /// Reports a kernel that another library launches. This one's, and a [`Kernel`](crate::Kernel),
    /// report themselves.
    pub fn report_kernel(&self) -> Result<RunningKernel> {
        // SAFETY: the handle is live.
        check(unsafe { cgrt_power_kernel_start(self.as_raw()) })?;
        Ok(RunningKernel(self.clone()))
    }

    /// Time in each state, efficiency and energy.
    pub fn power_metrics(&self) -> Result<PowerMetrics> {
        // SAFETY: the handle is live.
        PowerMetrics::read(|metrics| unsafe { cgrt_power_get_metrics(self.as_raw(), metrics) })
    }
}
