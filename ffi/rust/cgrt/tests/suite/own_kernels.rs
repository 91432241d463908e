use crate::support::*;
use cgrt::*;

const DECAY: &str = include_str!("../../examples/decay.ptx");
const COUNT: usize = 1000;

fn on_gpu(test: impl Fn(&Rig, Kernel) -> Result<()>) {
    on_each_backend(|rig| match Kernel::load(&rig.gpu, DECAY, "decay") {
        loaded if rig.gpu.backend() == Backend::Cuda => test(rig, loaded?),
        refused => {
            assert_fails(refused, ErrorCode::Unsupported, "CPU backend");
            Ok(())
        }
    });
}

fn decay(
    kernel: &Kernel,
    stream: &Stream,
    (scores, ages): (&DeviceSlice<f32>, &DeviceSlice<f32>),
    decayed: &mut DeviceSlice<f32>,
) -> Result<()> {
    let arguments = ((scores, ages), decayed, 2.0f32, COUNT);
    unsafe { kernel.launch(stream, Grid::covering(COUNT, 128), arguments) }
}

fn decayed(scores: &[f32], ages: &[f32]) -> Vec<f64> {
    let decay = |(&score, &age)| f64::from(score) * 0.5f64.powf(f64::from(age) / 2.0);
    scores.iter().zip(ages).map(decay).collect()
}

#[test]
fn a_launch_is_ordered_with_the_other_uses_of_its_slices() {
    on_gpu(|rig, kernel| {
        let (scores, ages) = (random(COUNT, 1), random(COUNT, 2));
        let (source, on_device) = (rig.upload(&scores), rig.upload(&ages));
        let (mut input, mut output) = (rig.zeros(COUNT), rig.zeros(COUNT));
        let third = rig.gpu.stream(StreamRole::Embedding)?;
        delay(&rig.other);
        rig.other.copy(&mut input, &source)?;
        decay(&kernel, &third, (&input, &on_device), &mut output)?;
        assert_close(&rig.values(&output), &decayed(&scores, &ages));

        rig.stream.fill(&mut output, 0.0)?;
        delay(&third);
        decay(&kernel, &third, (&input, &on_device), &mut output)?;
        rig.other.fill(&mut input, f32::NAN)?;
        drop((kernel, on_device));
        let _in_its_place = rig.upload(&[f32::NAN; COUNT]);
        assert_close(&rig.values(&output), &decayed(&scores, &ages));
        Ok(())
    });
}

#[test]
fn a_graph_keeps_the_kernel_and_its_slices() {
    on_gpu(|rig, kernel| {
        let ages = random(COUNT, 2);
        let (mut input, mut output) = (rig.zeros(COUNT), rig.zeros(COUNT));
        let on_device = rig.upload(&ages);
        let mut graph = Graph::capture(&rig.stream, || {
            let launched = decay(&kernel, &rig.other, (&input, &on_device), &mut output);
            drop((kernel, on_device));
            launched
        })?;
        for seed in 3..6 {
            std::thread::sleep(std::time::Duration::from_millis(20));
            let scores = random(COUNT, seed);
            rig.other.upload(&mut input, &scores)?;
            graph.launch(&rig.stream)?;
            assert_close(&rig.values(&output), &decayed(&scores, &ages));
        }
        Ok(())
    });
}

#[test]
fn views_and_pointers_are_arguments_too() {
    on_gpu(|rig, kernel| {
        let (rows, mut output) = (rig.upload(&[8.0f32, 8.0, 1.0, 3.0]), rig.zeros::<f32>(3));
        let (rows, tail) = (rows.matrix(2)?, output.matrix_mut(1)?.rows(1..)?);
        let arguments = (rows.as_ptr(), rows.rows(1..)?, tail, 1.0f32, 2u64);
        unsafe { kernel.launch(&rig.stream, Grid::new(1, 32), arguments)? };
        assert_close(&rig.values(&output), &[0.0, 4.0, 1.0]);

        let mut empty = rig.zeros::<f32>(0);
        let arguments = (rows.rows(2..)?, rows, &mut empty, 1.0f32, 0usize);
        unsafe { kernel.launch(&rig.stream, Grid::covering(0, 32), arguments)? };
        rig.stream.synchronize()
    });
}

#[test]
fn a_bad_image_name_argument_or_grid_is_an_error() {
    on_gpu(|rig, kernel| {
        assert_invalid(Kernel::load(&rig.gpu, "decay.ptx", "decay"), "not PTX");
        let typo = DECAY.replace("neg.f32", "negate.f32");
        assert_invalid(Kernel::load(&rig.gpu, typo, "decay"), "line");
        assert_invalid(Kernel::load(&rig.gpu, DECAY, "grow"), "1: decay");

        let (input, mut output) = (rig.zeros::<f32>(1), rig.zeros::<f32>(1));
        let (stream, one) = (&rig.stream, Grid::default());
        let launched = unsafe { kernel.launch(stream, one, &input) };
        assert_invalid(launched, "decay takes 5 arguments, but was given 1");
        let launched =
            unsafe { kernel.launch(stream, one, (&input, &input, &mut output, 2.0, 1u64)) };
        assert_invalid(launched, "argument 3 is a value of 8 bytes");
        for (grid, text) in [
            (Grid::covering(1, 0), "0 threads"),
            (Grid::new(usize::MAX, 1), "blocks along x"),
            (one.shared_bytes(1 << 20), "shared_bytes"),
        ] {
            let arguments = (&input, &input, &mut output, 2.0f32, 1u64);
            assert_invalid(unsafe { kernel.launch(stream, grid, arguments) }, text);
        }
        stream.synchronize()
    });
}
