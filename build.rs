//! Compiles the C++ bridge against the libtorch that torch-sys found.

use std::{
    env,
    error::Error,
    path::{Path, PathBuf},
    process::Command,
};

const ADVICE: &str = "Run `source scripts/env.sh`. Or `pip install torch==2.15.0` and set LIBTORCH_USE_PYTORCH=1, \
                      or set LIBTORCH to an unpacked libtorch 2.15. docs/installing.md lists other versions.";
const OLDEST_MINOR_VERSION: u32 = 11;

fn main() {
    if let Err(error) = build() {
        println!("cargo::error={error}. {ADVICE}");
    }
}

fn build() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=src/libtorch/bridge");
    println!("cargo:rerun-if-env-changed=LIBTORCH_INCLUDE");
    println!("cargo:rerun-if-env-changed=LIBTORCH_CXX11_ABI");
    let lib =
        PathBuf::from(env::var("DEP_TCH_LIBTORCH_LIB").map_err(|_| "libtorch was not found")?);
    let root = env::var_os("LIBTORCH_INCLUDE").map_or_else(|| lib.join(".."), PathBuf::from);
    require_fitting_headers(&root)?;
    let abi = env::var("LIBTORCH_CXX11_ABI").unwrap_or_else(|_| "1".to_owned());
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .warnings(false)
        .debug(false)
        .include(root.join("include"))
        .define("_GLIBCXX_USE_CXX11_ABI", abi.as_str())
        .define("GLOG_USE_GLOG_EXPORT", None)
        .file("src/libtorch/bridge/bridge.cpp")
        .try_compile("tchpress_bridge")?;
    // Lets the binary and the tests start without LD_LIBRARY_PATH.
    println!("cargo:rustc-link-arg=-Wl,-rpath,{}", lib.display());
    // No symbol refers to libtorch's CUDA half, so the linker would drop it. tchpress loads it
    // itself, but the example service has nothing of tchpress.
    if has_cuda(&lib) {
        println!("cargo:rustc-link-arg-examples=-Wl,--no-as-needed,-ltorch_cuda,--as-needed");
    }
    Ok(())
}

/// PyPI's libtorch always has its CUDA half, but a program that links it starts only if NVIDIA's
/// packages are there too.
fn has_cuda(lib: &Path) -> bool {
    let cuda = lib.join("libtorch_cuda.so");
    if !cuda.exists() {
        return false;
    }
    let needs = Command::new("ldd").arg(cuda).env("LC_ALL", "C").output();
    let lacks_some =
        needs.is_ok_and(|ldd| String::from_utf8_lossy(&ldd.stdout).contains("=> not found"));
    let nvidia = lib.join("../../nvidia");
    if lacks_some && nvidia.is_dir() {
        // They may be added later.
        println!("cargo:rerun-if-changed={}", nvidia.display());
    }
    !lacks_some
}

fn require_fitting_headers(root: &Path) -> Result<(), String> {
    let header = root.join("include/torch/headeronly/version.h");
    let text = std::fs::read_to_string(header).unwrap_or_default();
    let minor = text.lines().find_map(|line| {
        line.strip_prefix("#define TORCH_VERSION_MINOR")?.trim().parse::<u32>().ok()
    });
    match minor {
        Some(OLDEST_MINOR_VERSION..) => Ok(()),
        _ => Err(format!(
            "{} holds no headers of libtorch 2.{OLDEST_MINOR_VERSION} or later",
            root.display()
        )),
    }
}
