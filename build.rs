//! Generates the gRPC front end's types. The client alone needs none of them.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    #[cfg(feature = "server")]
    tonic_prost_build::configure()
        .build_client(false)
        .build_transport(false)
        .bytes(".")
        .btree_map(".")
        .compile_fds(protox::compile(["messaging.proto"], ["proto"])?)?;
    Ok(())
}
