use super::*;

/// A real image registry on loopback.
pub struct Registry {
    pub port: u16,
    dir: Dir,
    process: Option<Process>,
    /// Pushes from storage of its own, so that a device has no layer before it pulls.
    builder: Podman,
}

/// The login of a private one.
pub const REGISTRY_LOGIN: &str = "puller:s3cret-pw";

impl Registry {
    pub fn start(private: bool) -> Self {
        Self::on("127.0.0.1", private)
    }

    #[allow(dead_code, reason = "for the tests on a whole machine, in a namespace")]
    pub fn open_to_all() -> Self {
        Self::on("0.0.0.0", false)
    }

    fn on(host: &str, private: bool) -> Self {
        let (port, dir) = (free_port(), Dir::new());
        let mut settings = format!(
            "version: 0.1\nstorage: {{filesystem: {{rootdirectory: {}}}}}\nhttp: {{addr: '{host}:{port}'}}\n",
            dir.join("data")
        );
        if private {
            let (user, password) = REGISTRY_LOGIN.split_once(':').unwrap();
            let users =
                dir.write("users", run(&mut command("htpasswd", &["-nbB", user, password])).ok());
            settings += &format!("auth: {{htpasswd: {{realm: test, path: {users}}}}}\n");
        }
        dir.write("config.yml", settings);
        let mut registry = Self { port, dir, process: None, builder: Podman::new() };
        registry.resume();
        registry
    }

    pub fn resume(&mut self) {
        self.process = Some(Process::spawn(&mut command(
            "docker-registry",
            &["serve", &self.dir.join("config.yml")],
        )));
        wait_for("the registry", || http_get(self.port, "/v2/"));
    }

    pub fn stop(&mut self) {
        self.process = None;
    }

    /// Pushes an image that serves `page` as `name`, and gives its reference by tag and by digest.
    pub fn push(&self, name: &str, page: &str) -> (String, String) {
        let image = format!("127.0.0.1:{}/{name}", self.port);
        self.builder.import(&image, page, &[]);
        self.upload(image)
    }

    /// The same, with the page and so many megabytes in a layer above one that all such images share.
    pub fn push_layer(&self, name: &str, page: &str, megabytes: u32) -> (String, String) {
        if !self.builder.has_image(IMAGE) {
            self.builder.import(IMAGE, "base", &[]);
        }
        let (image, layer) = (format!("127.0.0.1:{}/{name}", self.port), Dir::new());
        layer.write("www/index.html", page);
        sh(&format!("head -c {megabytes}000000 /dev/urandom > {}", layer.join("www/filler")));
        let container = self.builder.run(&["create", "--network=none", IMAGE]);
        self.builder.run(&["cp", &layer.join("www"), &format!("{}:/", container.trim())]);
        self.builder.run(&["commit", container.trim(), &image]);
        self.upload(image)
    }

    /// Pushes the image of an OCI archive.
    pub fn push_archive(&self, name: &str, archive: &str) -> (String, String) {
        let image = format!("127.0.0.1:{}/{name}", self.port);
        let id = self.builder.run(&["pull", "--quiet", &format!("oci-archive:{archive}")]);
        self.builder.run(&["tag", id.trim(), &image]);
        self.upload(image)
    }

    /// Pushes an image that serves `page` as Docker would for several platforms, and gives its tag.
    pub fn push_list(&self, name: &str, page: &str) -> String {
        let image = format!("127.0.0.1:{}/{name}", self.port);
        self.builder.import("localhost/one", page, &[]);
        self.builder.run(&["manifest", "create", "list", "containers-storage:localhost/one"]);
        self.builder.run(&[
            "manifest",
            "push",
            "--all",
            "--format=v2s2",
            "--tls-verify=false",
            "list",
            &format!("docker://{image}"),
        ]);
        image
    }

    /// A line for each request.
    pub fn log(&self) -> String {
        self.process.as_ref().unwrap().stdout()
    }

    fn upload(&self, image: String) -> (String, String) {
        let digest = self.dir.join("digest");
        self.builder.run(&[
            "push",
            "--tls-verify=false",
            "--creds",
            REGISTRY_LOGIN,
            "--digestfile",
            &digest,
            &image,
        ]);
        let pinned = format!("{}@{}", image.rsplit_once(':').unwrap().0, self.dir.read("digest"));
        (image, pinned)
    }
}
