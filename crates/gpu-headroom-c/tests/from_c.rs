//! The shared library and its header, as a C program uses them.

use std::process::Command;

#[test]
fn a_c_program_uses_the_pool() {
    // Cargo builds the library beside this test.
    let (this, folder) = (std::env::current_exe().unwrap(), tempfile::tempdir().unwrap());
    let program = folder.path().join("user");
    let mut compile = Command::new("cc");
    compile.current_dir(env!("CARGO_MANIFEST_DIR"));
    compile.args(["-std=c99", "-Wall", "-Wextra", "-Werror", "-Iinclude", "tests/user.c"]);
    compile.arg(this.with_file_name("libgpu_headroom_c.so")).arg("-o").arg(&program);
    assert!(compile.status().unwrap().success());
    assert!(Command::new(program).status().unwrap().success());
}
