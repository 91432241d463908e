//! The static build. It takes every source in the library's folders, so it has no list of files.

use crate::objects::{self, Job};
use crate::toolkit::{architecture_flags, Toolkit};
use crate::{out_dir, setting, Part, CUBLAS, CUDA, CUDNN};
use std::fs;
use std::path::{Path, PathBuf};

fn files_under(folder: &Path, extension: &str) -> Result<Vec<PathBuf>, String> {
    let failed = |error| format!("{} cannot be read: {error}", folder.display());
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).map_err(failed)? {
        let path = entry.map_err(failed)?.path();
        if path.is_dir() {
            files.extend(files_under(&path, extension)?);
        } else if path.extension() == Some(extension.as_ref()) {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}

fn compiles(build: &cc::Build, text: &str) -> bool {
    let probe = out_dir().join("probe.c");
    let mut compiler = build.get_compiler().to_command();
    fs::write(&probe, text).is_ok()
        && matches!(compiler.arg("-fsyntax-only").arg(probe).output(),
            Ok(output) if output.status.success())
}

/// The library is opened at run time, so only its header is needed here.
fn add_if_found(
    build: &mut cc::Build,
    toolkit: &Toolkit,
    part: Part,
    header: &str,
) -> Result<(), String> {
    if compiles(build, &format!("#include <{header}>\n")) {
        let name = format!("CG_{}_FOLDER", part.name.to_uppercase());
        build.define(&name, format!("{:?}", toolkit.libraries).as_str());
    } else if part.required {
        return Err(format!(
            "feature {} needs {header}, in the CUDA toolkit or on CPATH",
            part.feature
        ));
    }
    Ok(())
}

fn find_toolkit() -> Result<Option<Toolkit>, String> {
    println!("cargo:rerun-if-env-changed=CUDA_HOME");
    let given = setting("CUDA_PATH");
    let (asked_for, found) = match setting("CGRT_NO_CUDA") {
        Some(_) => (CUDA.required, Err("CGRT_NO_CUDA is set".into())),
        None => (CUDA.required || given.is_some(), Toolkit::find(given)),
    };
    match found {
        Ok(toolkit) => Ok(Some(toolkit)),
        Err(reason) if asked_for => Err(format!("CUDA was asked for, but {reason}")),
        Err(reason) => {
            println!("cargo:warning=cgrt is built for the CPU only: {reason}");
            Ok(None)
        }
    }
}

/// Gives the folder of the headers.
pub fn build(root: &Path) -> Result<PathBuf, String> {
    let folders = ["include", "src", "kernels"].map(|name| root.join(name));
    let [include, src, kernels] = &folders;
    if !include.join("cgrt/cgrt.h").exists() {
        return Err(
            "the crate's library/ folder has no C source; check it out with symbolic \
                    links, or install the library and set PKG_CONFIG_PATH"
                .into(),
        );
    }
    if std::env::var("CARGO_CFG_TARGET_OS").as_deref() != Ok("linux") {
        return Err("cgrt runs on Linux only".into());
    }
    for folder in &folders {
        println!("cargo:rerun-if-changed={}", folder.display());
    }

    // Optimised in debug builds too: the CPU kernels are many times slower without.
    let mut build = cc::Build::new();
    build.includes(&folders).opt_level(2).warnings(false);
    build.define("_GNU_SOURCE", None);
    for flag in [
        "-std=c11",
        "-pthread",
        "-ffp-contract=off",
        "-fno-math-errno",
    ] {
        build.flag(flag);
    }
    let ucx = "#include <ucp/api/ucp.h>\nint recent = UCP_OP_ATTR_FIELD_MEMH;\n";
    if compiles(&build, ucx) {
        build.define("CG_UCX_FOLDER", "NULL");
    }

    let mut jobs = Vec::new();
    let toolkit = find_toolkit()?;
    if let Some(toolkit) = &toolkit {
        build.include(toolkit.root.join("include"));
        add_if_found(&mut build, toolkit, CUBLAS, "cublas_v2.h")?;
        add_if_found(&mut build, toolkit, CUDNN, "cudnn.h")?;
        let architectures = architecture_flags()?;
        for source in files_under(kernels, "cu")? {
            jobs.push(Job::new(
                toolkit.compiler(&architectures, &[include, kernels]),
                root,
                source,
            ));
        }
    }
    let is_built = |file: &PathBuf| {
        let within_root = file.strip_prefix(root).expect("it was found there");
        if within_root.iter().any(|part| part == "cuda") {
            let stands_in_for_cuda = file.to_string_lossy().ends_with("absent.c");
            stands_in_for_cuda == toolkit.is_none()
        } else {
            !file.starts_with(src.join("cli"))
        }
    };
    let compiler = build.get_compiler();
    let sources = [files_under(kernels, "c")?, files_under(src, "c")?].concat();
    for source in sources.into_iter().filter(is_built) {
        jobs.push(Job::new(compiler.to_command(), root, source));
    }
    for object in objects::compile(jobs)? {
        build.object(object);
    }
    build
        .try_compile("cgrt")
        .map_err(|error| format!("its objects cannot be archived: {error}"))?;

    if let Some(toolkit) = toolkit {
        let libraries = toolkit.libraries.display();
        println!("cargo:rustc-link-search=native={libraries}");
        println!("cargo:rustc-link-lib=static=cudart_static");
        println!("cargo:rustc-link-lib=stdc++");
    }
    Ok(include.clone())
}
