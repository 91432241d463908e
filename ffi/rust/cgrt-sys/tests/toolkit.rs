//! How the build script finds the CUDA toolkit, tried on stand-ins.

#[path = "../build/toolkit.rs"]
mod toolkit;

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, fs};
use toolkit::{architecture_flags, Toolkit};

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// `files` is the folder of its headers and libraries, and `compiles` matches the options it takes.
fn stand_in(name: &str, version: &str, files: &str, compiles: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let nvcc = root.join("bin/nvcc");
    let runtime = ["include/cuda.h", "lib/libcudart_static.a"].map(|it| root.join(files).join(it));
    for file in runtime.iter().chain([&nvcc]) {
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, "").unwrap();
    }
    let cases = format!("--version) echo 'release {version}, V0' ;; {compiles}) ;; *) exit 1 ;;");
    fs::write(&nvcc, format!("#!/bin/sh\ncase \"$*\" in {cases} esac\n")).unwrap();
    fs::set_permissions(nvcc, fs::Permissions::from_mode(0o755)).unwrap();
    root.canonicalize().unwrap()
}

fn find_in(root: &Path) -> Result<Toolkit, String> {
    Toolkit::find(Some(root.to_str().unwrap().into()))
}

fn toolkits_are_searched_in_order() {
    let [first, second] = ["first", "second"].map(|name| stand_in(name, "13.0", "", "*"));
    env::set_var("PATH", first.join("bin"));
    env::set_var("CUDA_HOME", "");
    assert_eq!(Toolkit::find(None).unwrap().root, first);
    env::set_var("CUDA_HOME", &second);
    assert_eq!(Toolkit::find(None).unwrap().root, second);
    assert_eq!(find_in(&first).unwrap().root, first);
    env::set_var("CUDA_HOME", stand_in("too-old", "12.6", "", "*"));
    assert_eq!(Toolkit::find(None).unwrap().root, first);
}

fn a_toolkit_is_used_or_refused_with_a_reason() {
    let conda = stand_in("conda", "12.8", "targets/x86_64-linux", "*");
    let libraries = find_in(&conda).unwrap().libraries;
    assert_eq!(libraries, conda.join("targets/x86_64-linux/lib"));
    let clashing = find_in(&stand_in("clashing", "13.0", "", "*-U_GNU_SOURCE*")).unwrap();
    let nvcc = clashing.compiler(&[], &[Path::new("kernels")]);
    assert!(nvcc.get_args().any(|word| word == "-U_GNU_SOURCE"));
    for (root, reason) in [
        (stand_in("old", "12.6", "", "*"), "12.8 or later"),
        (stand_in("bare", "13.0", "elsewhere", "*"), "lacks cuda.h"),
        (stand_in("broken", "13.0", "", "nothing"), "cannot compile"),
        (conda.join("absent"), "does not run"),
    ] {
        assert!(find_in(&root).err().unwrap().contains(reason), "{reason}");
    }
}

fn architectures_are_read_as_people_write_them() {
    env::set_var("CGRT_CUDA_ARCH", "sm_120;9.0");
    let wanted = ["120,code=sm_120", "90a,code=sm_90a", "90,code=compute_90"];
    let wanted = wanted.map(|ending| format!("-gencode=arch=compute_{ending}"));
    assert_eq!(architecture_flags().unwrap(), wanted);
    env::set_var("CGRT_CUDA_ARCH", "75,120");
    assert!(architecture_flags().unwrap_err().contains("has \"75\""));
}

/// One test, since its parts share the environment.
#[test]
fn the_toolkit_is_found_as_configure_finds_it() {
    env::set_var("OUT_DIR", env!("CARGO_TARGET_TMPDIR"));
    toolkits_are_searched_in_order();
    a_toolkit_is_used_or_refused_with_a_reason();
    architectures_are_read_as_people_write_them();
}
