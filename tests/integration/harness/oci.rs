use super::*;
use serde_json::{Value, json};

const OCI: &str = "application/vnd.oci.image.";

/// Makes layers with GNU tar, and OCI archives of them.
pub struct Layers {
    pub dir: Dir,
    /// busybox, with a `/www` to serve.
    pub base: String,
}

pub fn sha256(bytes: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref())
}

impl Layers {
    pub fn new() -> Self {
        let mut own = Self { dir: Dir::new(), base: String::new() };
        own.base = own.layer(
            "mkdir bin etc www; echo hello > etc/motd; cp /bin/busybox bin
            for applet in sh httpd cat ls stat sleep cmp printf; do ln -s busybox bin/$applet; done",
        );
        own
    }

    /// What `script` leaves in an empty folder, as the path of a tar. `noise SEED BYTES` prints the
    /// same bytes each time, and no program can compress them.
    pub fn layer(&self, script: &str) -> String {
        let folder = self.dir.join(&format!("{:08x}", fastrand::u32(..)));
        let script = format!(
            "noise() {{ head -c $2 /dev/zero | openssl enc -aes-128-ctr -iv 0 -K $1 2>/dev/null; }}
            mkdir {folder}; cd {folder}; {script}
            tar -C {folder} --sort=name --xattrs -cf {folder}.tar .; rm -r {folder}"
        );
        run(&mut command("sh", &["-ec", &script])).ok();
        folder + ".tar"
    }

    /// An archive of `name`, for this machine, with `layers` over the base.
    pub fn image(&self, name: &str, layers: &[&str]) -> String {
        self.index(name, &[(fleet_agent::protocol::labels::native_arch(), layers)])
    }

    /// The same with a build for each platform.
    pub fn index(&self, name: &str, builds: &[(&str, &[&str])]) -> String {
        let folder = Dir::new();
        let blob = |kind: &str, bytes: &[u8]| {
            folder.write(&format!("blobs/sha256/{}", sha256(bytes)), bytes);
            json!({ "mediaType": format!("{OCI}{kind}"), "digest": format!("sha256:{}", sha256(bytes)), "size": bytes.len() })
        };
        let manifests = builds.iter().map(|(platform, layers)| {
            let tars = [&[&*self.base], *layers].concat();
            let ids =
                tars.iter().map(|tar| format!("sha256:{}", sha256(&std::fs::read(tar).unwrap())));
            let (arch, variant) = platform.split_once('/').unwrap_or((platform, ""));
            let platform = json!({ "os": "linux", "architecture": arch, "variant": variant });
            let mut config = platform.clone();
            config["config"] =
                json!({ "Cmd": ["httpd", "-f", "-h", "/www"], "Env": ["PATH=/bin"] });
            config["rootfs"] = json!({ "type": "layers", "diff_ids": Value::from_iter(ids) });
            let layers = tars.iter().map(|tar| {
                blob("layer.v1.tar+gzip", &command("gzip", &["-nc", tar]).output().unwrap().stdout)
            });
            let config = blob("config.v1+json", config.to_string().as_bytes());
            let manifest =
                json!({ "schemaVersion": 2, "config": config, "layers": Value::from_iter(layers) });
            let mut manifest = blob("manifest.v1+json", manifest.to_string().as_bytes());
            manifest["platform"] = platform;
            manifest
        });
        let mut top = match &Vec::from_iter(manifests)[..] {
            [only] => only.clone(),
            all => blob(
                "index.v1+json",
                json!({ "schemaVersion": 2, "manifests": all }).to_string().as_bytes(),
            ),
        };
        top["annotations"] = json!({ "org.opencontainers.image.ref.name": name });
        folder.write("index.json", json!({ "schemaVersion": 2, "manifests": [top] }).to_string());
        folder.write("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#);
        let path = self.dir.join(&format!("{:08x}.oci", fastrand::u32(..)));
        run(&mut command("tar", &["-C", &folder.join(""), "-cf", &path, "."])).ok();
        path
    }
}
