use cgrt::*;
use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::mpsc::{channel, Sender};
use std::time::Duration;

pub const PATIENCE: Duration = Duration::from_secs(20);

pub struct Rig {
    pub gpu: Context,
    pub stream: Stream,
    pub other: Stream,
    pub pool: Pool,
    pub pinned: Pool,
}

pub fn gpu_is_required() -> bool {
    std::env::var("CGRT_REQUIRE_GPU").as_deref() == Ok("1")
}

pub fn backends() -> Vec<Backend> {
    match Device::detect() {
        Ok(_) => vec![Backend::Cpu, Backend::Cuda],
        Err(error) if gpu_is_required() => panic!("{error}"),
        Err(_) => vec![Backend::Cpu],
    }
}

pub fn context_on(backend: Backend) -> Context {
    Context::with_config(&ContextConfig::default().backend(backend)).unwrap()
}

pub fn pool_of(gpu: &Context, kind: MemoryKind) -> Pool {
    let config = PoolConfig::default()
        .kind(kind)
        .initial_size(0)
        .max_size(64 << 20);
    Pool::with_config(gpu, &config).unwrap()
}

pub fn on_each_backend(test: impl Fn(&Rig) -> Result<()>) {
    // CUDA runs every stream's callbacks on one thread, so a held stream would hold other tests.
    static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    for backend in backends() {
        println!("on {backend}");
        let gpu = context_on(backend);
        let rig = Rig {
            stream: gpu.stream(StreamRole::Similarity).unwrap(),
            other: gpu.stream(StreamRole::General).unwrap(),
            pool: pool_of(&gpu, MemoryKind::Device),
            pinned: pool_of(&gpu, MemoryKind::Pinned),
            gpu,
        };
        test(&rig).unwrap();
    }
}

impl Rig {
    pub fn upload<T: Element>(&self, values: &[T]) -> DeviceSlice<T> {
        self.pool.upload(&self.stream, values).unwrap()
    }

    pub fn zeros<T: Element>(&self, length: usize) -> DeviceSlice<T> {
        self.pool.zeros(&self.stream, length).unwrap()
    }

    pub fn values<T: Element>(&self, slice: &DeviceSlice<T>) -> Vec<T> {
        self.stream.to_vec(slice).unwrap()
    }
}

/// Holds the stream's later work back until the result is dropped.
pub fn hold(stream: &Stream) -> Sender<()> {
    let (release, released) = channel();
    stream
        .add_callback(move || while released.recv_timeout(PATIENCE).is_ok() {})
        .unwrap();
    release
}

/// Long enough for unordered work to overtake.
pub fn delay(stream: &Stream) {
    stream
        .add_callback(|| std::thread::sleep(Duration::from_millis(40)))
        .unwrap();
}

/// Seeded, from -0.5 to 1.5, so that rows share a direction as embeddings do.
pub fn random(count: usize, mut seed: u64) -> Vec<f32> {
    let mut next = || {
        seed = seed.wrapping_mul(0x5851F42D4C957F2D).wrapping_add(1);
        (seed >> 40) as f32 / (1 << 23) as f32 - 0.5
    };
    (0..count).map(|_| next()).collect()
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter()
        .zip(b)
        .map(|(&x, &y)| f64::from(x) * f64::from(y))
        .sum()
}

pub fn cosines(queries: &[f32], corpus: &[f32], dim: usize) -> Vec<f64> {
    let cosine = |a, b| dot(a, b) / (dot(a, a) * dot(b, b)).sqrt();
    queries
        .chunks(dim)
        .flat_map(|a| corpus.chunks(dim).map(move |b| cosine(a, b)))
        .collect()
}

#[track_caller]
pub fn assert_close(got: &[f32], want: &[f64]) {
    assert_eq!(got.len(), want.len());
    let scale = want
        .iter()
        .fold(1.0, |largest, value| value.abs().max(largest));
    for (i, (&got, &want)) in got.iter().zip(want).enumerate() {
        assert!(
            (f64::from(got) - want).abs() <= 1e-5 * scale,
            "[{i}] is {got}, not {want}"
        );
    }
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T>, code: ErrorCode, text: &str) {
    let error = result.unwrap_err();
    assert!(
        error.code() == code && error.message().contains(text),
        "{error:?}"
    );
}

#[track_caller]
pub fn assert_invalid<T: Debug>(result: Result<T>, text: &str) {
    assert_fails(result, ErrorCode::InvalidArgument, text);
}

pub struct ScratchFile(pub PathBuf);

impl ScratchFile {
    pub fn new(name: &str) -> Self {
        Self(std::env::temp_dir().join(format!("cgrt-{}-{name}", std::process::id())))
    }
}

impl Drop for ScratchFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

/// Runs `work` on another thread, so that it is free of this one's callback or capture.
pub fn elsewhere<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap().unwrap())
}

/// Waits for what another thread does in its own time.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}
