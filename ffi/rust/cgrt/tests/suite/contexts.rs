use crate::support::*;
use cgrt::*;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::Mutex;
use std::time::Duration;

#[test]
fn handles_cross_threads() {
    fn shareable<T: Send + Sync>() {}
    shareable::<(Context, Stream, Event, Graph, StreamFuture, Pool, Error)>();
    shareable::<(DeviceSlice<f32>, Matrix<f32>, MatrixMut<f32>, HostMut<f32>)>();
    shareable::<(Similarity, Hopfield, Fusion, Index, Buffer, Ring, RingFile)>();
    shareable::<(rdma::Node, rdma::Peer, rdma::Region, rdma::Remote)>();
}

#[test]
fn errors_carry_their_details() {
    let error = Error::check_cuda(2, "loading 100%s").unwrap_err();
    assert_eq!(
        (error.code(), error.category()),
        (ErrorCode::OutOfMemory, Category::Memory)
    );
    assert_eq!(
        (error.context(), error.native()),
        ("loading 100%s", Some((Domain::Cuda, 2)))
    );
    assert!(error.is_recoverable() && !error.is_fatal());
    assert!(error
        .to_string()
        .starts_with("loading 100%s: out of memory"));
    assert!(Error::check_cuda(700, "").unwrap_err().is_fatal());
    assert_eq!(Error::check_cuda(0, ""), Ok(()));
    assert_eq!(
        [0, 2].map(Category::from_cuda),
        [None, Some(Category::Memory)]
    );

    let own = Error::new(ErrorCode::InvalidArgument, "mine", "a\0b");
    assert_eq!((own.message(), own.native()), ("mine: a\\0b", None));
    assert_eq!(own.category().to_string(), "InvalidArgument");
    assert_eq!(version(), env!("CARGO_PKG_VERSION"));
}

#[test]
fn a_fallback_is_explained_and_logged_and_a_logger_may_panic() {
    static LOGGED: Mutex<String> = Mutex::new(String::new());
    log::set_logger(log::Level::Warn, |_, message| {
        LOGGED.lock().unwrap().push_str(message);
        panic!("in a logger");
    });
    let missing = ContextConfig::default().device(Device(9999));
    let context = Context::with_config(&missing.clone().fallback(Fallback::Host)).unwrap();
    log::remove_logger();
    assert_eq!(context.backend(), Backend::Cpu);
    assert!(LOGGED
        .lock()
        .unwrap()
        .contains(context.fallback_reason().unwrap()));
    assert_fails(
        Context::with_config(&missing.fallback(Fallback::Fail)),
        ErrorCode::NoDevice,
        "",
    );
}

#[test]
fn devices_are_described() {
    on_each_backend(|rig| {
        let info = rig.gpu.device_info()?;
        assert!(!info.name.is_empty() && rig.gpu.fallback_reason().is_none());
        rig.gpu.check_last_error_sync()?;
        let on_cpu = rig.gpu.kernel_path(64)? == KernelPath::Cpu;
        assert_eq!(on_cpu, info.device.is_none());
        assert_eq!(
            on_cpu,
            rig.stream.cublas().is_err() && rig.stream.cudnn().is_err()
        );
        if let Some(device) = info.device {
            device.initialize()?;
            device.require_capability(8, 0)?;
            assert!(device.info()? == info && info.vendor == Vendor::Nvidia && Device::count() > 0);
            assert_fails(
                device.require_capability(99, 0),
                ErrorCode::Unsupported,
                "99",
            );
        }
        Ok(())
    });
}

#[test]
fn roles_have_priorities_and_partitions() {
    assert_eq!(
        StreamRole::ALL.map(StreamRole::priority),
        [-1, -1, -1, 0, 0, 0, 0, 1]
    );
    assert_eq!(StreamRole::TransferH2D.to_string(), "TransferH2D");
    on_each_backend(|rig| {
        assert!(rig.stream.priority()? < rig.other.priority()?);
        let config = ContextConfig::default()
            .backend(rig.gpu.backend())
            .worker_threads(40)
            .role_partitions(vec![(StreamRole::Hopfield, 0)]);
        for partitions in [
            Partitions::SmCounts(vec![Some(16), None]),
            Partitions::Fractions(vec![0.4]),
        ] {
            let gpu = Context::with_config(&config.clone().partitions(partitions))?;
            let share = gpu.stream(StreamRole::Hopfield)?.sm_count()?;
            assert!(share >= 16 && share * 2 < gpu.stream(StreamRole::General)?.sm_count()?);
        }
        Ok(())
    });
}

#[test]
fn power_follows_its_clock() {
    static NOW_MS: AtomicU64 = AtomicU64::new(1);
    on_each_backend(|rig| {
        let config = PowerConfig::default()
            .idle_threshold_ms(100)
            .sleep_threshold_ms(500);
        assert_invalid(rig.gpu.clone().configure_power(&config), "in use");
        let mut gpu = context_on(rig.gpu.backend());
        assert_invalid(
            gpu.configure_power(&config.clone().throttled_fraction(2.0)),
            "throttled",
        );
        gpu.configure_power_with_clock(&config, || Duration::from_millis(NOW_MS.load(SeqCst)))?;

        let kernel = gpu.report_kernel()?;
        assert_eq!(gpu.power_state(), PowerState::Active);
        assert_fails(
            gpu.set_power_state(PowerState::Idle),
            ErrorCode::WouldBlock,
            "running",
        );
        NOW_MS.fetch_add(1000, SeqCst);
        drop(kernel);
        for (later, state) in [
            (50, PowerState::Active),
            (100, PowerState::Idle),
            (600, PowerState::Sleep),
        ] {
            NOW_MS.fetch_add(later, SeqCst);
            assert_eq!(gpu.consider_power_transition()?, state);
        }
        let metrics = gpu.power_metrics()?;
        assert!((metrics.busy_seconds - 1.0).abs() < 1e-3 && metrics.transitions == 3);
        assert_eq!(metrics.watts.is_some(), gpu.backend() == Backend::Cuda);
        Ok(())
    });
}

#[test]
fn power_is_not_configured_while_any_handle_lives() {
    type Make = fn(&Stream, Matrix<f32>) -> Result<Box<dyn Send>>;
    let makers: [Make; 4] = [
        |stream, _| Ok(Box::new(Event::new(stream.context())?)),
        |stream, _| Ok(Box::new(Graph::capture(stream, || Ok(()))?)),
        |stream, rows| Ok(Box::new(Similarity::new(stream, rows)?)),
        |stream, rows| Ok(Box::new(Hopfield::new(stream, rows)?)),
    ];
    on_each_backend(|rig| {
        for make in makers {
            let mut gpu = context_on(rig.gpu.backend());
            let stream = gpu.stream(StreamRole::General)?;
            let rows = pool_of(&gpu, MemoryKind::Device).upload(&stream, &[1.0; 4])?;
            let handle = make(&stream, rows.matrix(2)?)?;
            drop((rows, stream));
            assert_invalid(gpu.configure_power(&PowerConfig::default()), "in use");
            drop(handle);
            gpu.configure_power(&PowerConfig::default())?;
        }
        Ok(())
    });
}

#[cfg(feature = "serde")]
#[test]
fn configs_are_read_with_their_defaults() {
    let config: PoolConfig =
        serde_json::from_str(r#"{"max_size": 4096, "kind": "Pinned"}"#).unwrap();
    assert_eq!(
        config,
        PoolConfig::default()
            .max_size(4096)
            .kind(MemoryKind::Pinned)
    );
    assert!(serde_json::from_str::<PoolConfig>(r#"{"max_szie": 1}"#).is_err());
    let config = ContextConfig::default().partitions(Partitions::SmCounts(vec![Some(8), None]));
    let text = serde_json::to_string(&config).unwrap();
    assert_eq!(
        serde_json::from_str::<ContextConfig>(&text).unwrap(),
        config
    );
}
