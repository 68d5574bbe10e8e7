fn main() {
    println!("cargo::rerun-if-changed=src/throw.cpp");
    #[cfg(feature = "ort")]
    cc::Build::new().cpp(true).file("src/throw.cpp").compile("throw");
}
