//! The CUDA toolkit, found as `configure` finds it.

use crate::setting;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

const DEFAULT_ARCHITECTURES: &str = "80,90a,100,120";

pub struct Toolkit {
    pub root: PathBuf,
    pub libraries: PathBuf,
}

fn root_on_path() -> Option<PathBuf> {
    let nvcc = env::split_paths(&env::var_os("PATH")?)
        .find_map(|folder| folder.join("nvcc").canonicalize().ok())?;
    Some(nvcc.parent()?.parent()?.to_owned())
}

fn major_version(nvcc: &Path) -> Option<u32> {
    let output = Command::new(nvcc).arg("--version").output().ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    text.split_once("release ")?
        .1
        .split('.')
        .next()?
        .parse()
        .ok()
}

/// Machine code for each architecture, and PTX for the oldest.
pub fn architecture_flags() -> Result<Vec<String>, String> {
    let list = setting("CGRT_CUDA_ARCH").unwrap_or_else(|| DEFAULT_ARCHITECTURES.into());
    let mut flags = Vec::new();
    let mut oldest = u32::MAX;
    for given in list.replace("sm_", "").replace('.', "").split([',', ';']) {
        // Every sm_90 card runs sm_90a code, and the hopper path needs it.
        let name = match given.trim() {
            "90" => "90a",
            other => other,
        };
        match name.trim_end_matches(['a', 'f']).parse::<u32>() {
            Ok(number) if number >= 80 => oldest = oldest.min(number),
            _ => {
                return Err(format!(
                    "CGRT_CUDA_ARCH has \"{given}\"; list architectures from 80 on, \
                     such as {DEFAULT_ARCHITECTURES}"
                ))
            }
        }
        flags.push(format!("-gencode=arch=compute_{name},code=sm_{name}"));
    }
    flags.push(format!(
        "-gencode=arch=compute_{oldest},code=compute_{oldest}"
    ));
    Ok(flags)
}

impl Toolkit {
    pub fn find(given: Option<String>) -> Result<Self, String> {
        let root = given
            .map(PathBuf::from)
            .or_else(root_on_path)
            .ok_or("there is no nvcc on PATH, and CUDA_PATH is not set")?;
        let shown = root.display();
        match major_version(&root.join("bin/nvcc")) {
            None => return Err(format!("{shown}/bin/nvcc does not run")),
            Some(major) if major < 13 => {
                return Err(format!("{shown} is CUDA {major}; 13 is needed"))
            }
            Some(_) => {}
        }
        let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
        let libraries = ["lib64", "lib", &multiarch]
            .iter()
            .map(|folder| root.join(folder))
            .find(|folder| folder.join("libcudart_static.a").exists())
            .ok_or(format!("{shown} has no libcudart_static.a"))?;
        Ok(Self { root, libraries })
    }

    pub fn compiler(&self, architectures: &[String], include: &Path) -> Command {
        let mut nvcc = Command::new(self.root.join("bin/nvcc"));
        nvcc.args(["-std=c++17", "-O3", "--compress-mode=size"])
            .arg("--compiler-options=-fPIC,-fvisibility=hidden,-fno-exceptions")
            .args(architectures)
            .arg("-I")
            .arg(include);
        nvcc
    }
}
