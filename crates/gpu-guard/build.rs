//! Compiles the C++ half of the exception guard.

fn main() {
    println!("cargo::rerun-if-changed=src/cpp/guard.cpp");
    #[cfg(feature = "cpp")]
    cc::Build::new().cpp(true).std("c++11").file("src/cpp/guard.cpp").compile("gpu_guard_cpp");
}
