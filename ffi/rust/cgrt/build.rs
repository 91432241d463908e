//! Tells the build scripts of dependent crates where the C headers are, as `DEP_CGRT_INCLUDE`.

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    let include = std::env::var("DEP_CGRT_INCLUDE").expect("cgrt-sys sets it");
    println!("cargo:include={include}");
}
