fn main() {
    let found = pkg_config::Config::new()
        .atleast_version(env!("CARGO_PKG_VERSION"))
        .probe("cgrt");
    match found {
        // Reaches the build scripts of dependent crates as DEP_CGRT_INCLUDE.
        Ok(library) => {
            for path in library.include_paths {
                println!("cargo:include={}", path.display());
            }
        }
        Err(error) => {
            panic!("libcgrt was not found; install it, or set PKG_CONFIG_PATH to its lib/pkgconfig\n{error}")
        }
    }
}
