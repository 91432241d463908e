use std::error::Error;
use std::path::PathBuf;

fn main() -> Result<(), Box<dyn Error>> {
    // This also tells cargo how to link the library.
    let library = pkg_config::probe_library("cgrt")?;
    let folders = library.include_paths.iter();
    let output = PathBuf::from(std::env::var("OUT_DIR")?).join("cgrt.rs");
    bindgen::builder()
        .header_contents("wrapper.h", "#include <cgrt/cgrt.h>")
        .clang_args(folders.map(|folder| format!("-I{}", folder.display())))
        .allowlist_function("cgrt_.*")
        .allowlist_var("CGRT_.*")
        .parse_callbacks(Box::new(bindgen::CargoCallbacks))
        .generate()?
        .write_to_file(output)?;
    Ok(())
}
