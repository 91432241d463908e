//! The CUDA toolkit, found as `configure` finds it.

use crate::setting;
use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const DEFAULT_ARCHITECTURES: &str = "80,90a,100,120";
const OLDEST_VERSION: (u32, u32) = (12, 8);
const USUAL_ROOTS: [&str; 2] = ["/usr/local/cuda", "/opt/cuda"];
/// A new glibc declares `rsqrt` among its GNU extensions, which clashes with CUDA's up to 13.1.
const WITHOUT_GNU_EXTENSIONS: &[&str] = &["-U_GNU_SOURCE", "-D_DEFAULT_SOURCE"];

pub struct Toolkit {
    /// The folder that holds `include`.
    pub root: PathBuf,
    pub libraries: PathBuf,
    nvcc: PathBuf,
    host_flags: &'static [&'static str],
}

fn root_on_path() -> Option<PathBuf> {
    let nvcc = env::split_paths(&env::var_os("PATH")?)
        .find_map(|folder| folder.join("nvcc").canonicalize().ok())?;
    Some(nvcc.parent()?.parent()?.to_owned())
}

fn version(nvcc: &Path) -> Option<(u32, u32)> {
    let output = Command::new(nvcc).arg("--version").output().ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    let mut numbers = text.split_once("release ")?.1.split(['.', ',']);
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

/// The folders of the headers' `include` and of the libraries. Conda has them under `targets` alone.
fn find_runtime(root: &Path) -> Option<(PathBuf, PathBuf)> {
    let targets = fs::read_dir(root.join("targets")).into_iter().flatten();
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    std::iter::once(root.to_owned())
        .chain(targets.flatten().map(|target| target.path()))
        .filter(|base| base.join("include/cuda.h").exists())
        .find_map(|base| {
            let libraries = ["lib64", "lib", &multiarch]
                .iter()
                .map(|folder| base.join(folder))
                .find(|folder| folder.join("libcudart_static.a").exists())?;
            Some((base, libraries))
        })
}

fn find_host_flags(nvcc: &Path) -> Result<&'static [&'static str], String> {
    let folder = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    fs::write(folder.join("trial.cu"), "#include <math.h>\n").map_err(|error| error.to_string())?;
    let mut complaint = String::new();
    for flags in [&[], WITHOUT_GNU_EXTENSIONS] {
        let output = Command::new(nvcc)
            .args(flags)
            .args(["-arch=sm_80", "-c", "trial.cu"])
            .current_dir(&folder)
            .output()
            .map_err(|error| error.to_string())?;
        if output.status.success() {
            return Ok(flags);
        }
        complaint = String::from_utf8_lossy(&output.stderr).replace('\n', " ");
    }
    Err(format!(
        "{} cannot compile with this host compiler: {complaint}",
        nvcc.display()
    ))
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
    /// The toolkit in `given`, or else the first usable one where installers put it.
    pub fn find(given: Option<String>) -> Result<Self, String> {
        if let Some(root) = given {
            return Self::open(Path::new(&root));
        }
        let roots = (setting("CUDA_HOME").map(PathBuf::from).into_iter())
            .chain(root_on_path())
            .chain(USUAL_ROOTS.map(PathBuf::from));
        let mut problems = Vec::new();
        for root in roots.filter(|root| root.join("bin/nvcc").exists()) {
            match Self::open(&root) {
                Ok(toolkit) => return Ok(toolkit),
                Err(problem) => problems.push(problem),
            }
        }
        if problems.is_empty() {
            problems.push(format!(
                "there is no nvcc in CUDA_HOME, on PATH or in {}, and CUDA_PATH is not set",
                USUAL_ROOTS.join(" or ")
            ));
        }
        Err(problems.join("; "))
    }

    fn open(installed: &Path) -> Result<Self, String> {
        let shown = installed.display();
        let nvcc = installed.join("bin/nvcc");
        let (major, minor) = version(&nvcc).ok_or(format!("{shown}/bin/nvcc does not run"))?;
        if (major, minor) < OLDEST_VERSION {
            return Err(format!(
                "{shown} is CUDA {major}.{minor}; 12.8 or later is needed"
            ));
        }
        let (root, libraries) =
            find_runtime(installed).ok_or(format!("{shown} lacks cuda.h or libcudart_static.a"))?;
        let host_flags = find_host_flags(&nvcc)?;
        Ok(Self {
            root,
            libraries,
            nvcc,
            host_flags,
        })
    }

    pub fn compiler(&self, architectures: &[String], includes: &[&Path]) -> Command {
        let mut nvcc = Command::new(&self.nvcc);
        nvcc.args(["-std=c++17", "-O3", "--compress-mode=size"])
            .arg("--compiler-options=-fPIC,-fvisibility=hidden,-fno-exceptions")
            .args(self.host_flags)
            .args(architectures);
        for folder in includes {
            nvcc.arg("-I").arg(folder);
        }
        nvcc
    }
}
