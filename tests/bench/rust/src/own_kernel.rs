//! The host's time for a launch of the caller's own kernel, beside the driver's bare one.

use cgrt::{Context, Grid, Kernel, Pool, PoolConfig, Result, StreamRole};
use std::ffi::{c_void, CString};
use std::os::raw::c_char;
use std::ptr::null_mut;
use std::time::Instant;

const DECAY: &str = include_str!("../../../../ffi/rust/cgrt/examples/decay.ptx");
const COUNT: usize = 256;
/// Few enough that the driver's queue never fills.
const LAUNCHES: u32 = 100;
const ROUNDS: usize = 101;

type Handle = *mut c_void;

/// Functions of the CUDA driver, which the scoreboard has looked up.
#[repr(C)]
struct Driver {
    load: unsafe extern "C" fn(*mut Handle, *const c_char) -> i32,
    find: unsafe extern "C" fn(*mut Handle, Handle, *const c_char) -> i32,
    #[allow(clippy::type_complexity)]
    launch: unsafe extern "C" fn(
        Handle,
        u32,
        u32,
        u32,
        u32,
        u32,
        u32,
        u32,
        Handle,
        *mut Handle,
        *mut Handle,
    ) -> i32,
}

fn microseconds_each(mut launch: impl FnMut() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    (0..LAUNCHES).try_for_each(|_| launch())?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(LAUNCHES))
}

/// The median times of a bare launch, of one whose three slices keep to its stream, and of one
/// whose slices other streams fill and read. The primary context is current.
fn measure(driver: &Driver) -> Result<[f64; 3]> {
    let gpu = Context::new()?;
    let pool = Pool::with_config(&gpu, &PoolConfig::default().initial_size(0))?;
    let stream = gpu.stream(StreamRole::Embedding)?;
    let (transfer, bare) = (
        gpu.stream(StreamRole::TransferH2D)?,
        gpu.stream(StreamRole::Hopfield)?,
    );
    let slices_on = |stream| -> Result<_> {
        let upload = |value: f32| pool.upload(stream, &[value; COUNT]);
        Ok((upload(8.0)?, upload(2.0)?, upload(0.0)?))
    };
    let (mut for_bare, mut ours) = (
        slices_on(&bare)?,
        [slices_on(&stream)?, slices_on(&transfer)?],
    );

    let kernel = Kernel::load(&gpu, DECAY, "decay")?;
    let (mut module, mut function, native) = (null_mut(), null_mut(), bare.native());
    let [image, name] = [DECAY, "decay"].map(|text| CString::new(text).expect("it has no NUL"));
    unsafe {
        assert_eq!((driver.load)(&mut module, image.as_ptr()), 0);
        assert_eq!((driver.find)(&mut function, module, name.as_ptr()), 0);
    }
    let address = |slice: &mut cgrt::DeviceSlice<f32>| slice.with_mut_ptr(&bare, |it| it as u64);
    let (scores, ages, decayed) = &mut for_bare;
    let half_life = 1.0f32.to_bits().into();
    let mut values = [
        address(scores)?,
        address(ages)?,
        address(decayed)?,
        half_life,
        COUNT as u64,
    ];
    let mut pointers = Vec::from_iter(values.iter_mut().map(|it| it as *mut u64 as Handle));

    let mut times = [(); 3].map(|()| Vec::new());
    for _ in 0..ROUNDS {
        times[0].push(microseconds_each(|| {
            let (threads, values) = (COUNT as u32, pointers.as_mut_ptr());
            let status = unsafe {
                (driver.launch)(
                    function,
                    1,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    0,
                    native,
                    values,
                    null_mut(),
                )
            };
            assert_eq!(status, 0);
            Ok(())
        })?);
        bare.synchronize()?;
        for ((scores, ages, decayed), times) in ours.iter_mut().zip(&mut times[1..]) {
            times.push(microseconds_each(|| {
                let arguments = (&*scores, &*ages, &mut *decayed, 1.0f32, COUNT);
                unsafe { kernel.launch(&stream, Grid::covering(COUNT, COUNT), arguments) }
            })?);
            stream.synchronize()?;
        }
    }
    for (_, _, decayed) in ours.iter().chain([&for_bare]) {
        assert!(transfer
            .to_vec(decayed)?
            .iter()
            .all(|it| (it - 2.0).abs() <= 1e-5));
    }
    Ok(times.map(crate::median))
}

#[no_mangle]
extern "C" fn own_kernel_measure(driver: &Driver, times: &mut [f64; 3]) -> *const c_char {
    crate::message(measure(driver).map(|measured| *times = measured))
}
