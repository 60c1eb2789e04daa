//! Compose projects made from a seed, in each of the forms that a key may take.

use crate::harness::Dir;
use fastrand::Rng;
use serde_json::{Value, json};

const TEXTS: [&str; 16] = [
    "plain",
    "two words",
    "",
    "$A",
    "${B}x",
    "${NONE:-fallback}",
    "${EMPTY:-a}${EMPTY-b}",
    "${A:+${B}}",
    "$$A",
    "a=b",
    "é #1",
    "it's",
    "\"q\"",
    "a\\nb",
    "${INNER}",
    "${COMPOSE_PROJECT_NAME}",
];
const LINES: [&str; 14] = [
    "K=bare value # why",
    "export\tK = spaced ",
    "K='$A \\n \\' '",
    "K=\"$A\\t\\a\\0101\\$B\\\\\\q\"",
    "K=\"two\nlines\" # why",
    "K=${A}${V1}${V2:-none}",
    "K: yaml",
    "K=",
    "K=a#b",
    "K=\"\\\"\\08\"",
    "GRÖSSE=2",
    "A",
    "# K=no",
    "K=crlf\r",
];
const IMAGES: [&str; 7] = [
    "nginx",
    "a/b:1.2",
    "NAS/app",
    "localhost:5000/a/b__c",
    "index.docker.io/redis:${TAG:-7}",
    "ghcr.io/a/b:1@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef",
    "[::1]:5000/a--b",
];
const COMMANDS: [&str; 6] = [
    "serve --port 80",
    "sh -c 'echo \"$$HOME\" #1'",
    "a\\ b \"c d\" ''",
    "run  $A\n--more",
    "echo \"a \\\"b\\\" \\\\ c\"",
    "x --a=\"b c\"d",
];

const PIECES: [&str; 16] = [
    "a",
    "2",
    " ",
    " ",
    "\n",
    "\\n\\t\\r",
    "\\ ",
    "\"b \\c\"",
    "'d \\'",
    "\"'\"",
    "''",
    "`e f`",
    "$$(g h)",
    ">",
    ";",
    "#",
];

pub struct Generator<'a> {
    pub random: Rng,
    pub dir: &'a Dir,
}

impl Generator<'_> {
    fn pick<T: Clone>(&mut self, all: &[T]) -> T {
        all[self.random.usize(..all.len())].clone()
    }

    fn some<T>(&mut self, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.random.usize(1..4)).map(|_| make(self)).collect()
    }

    fn name(&mut self) -> &'static str {
        self.pick(&["V1", "V2", "V3", "A", "NONE"])
    }

    fn environment(&mut self) -> Value {
        let pairs =
            self.some(|all| (all.name(), (all.random.u8(..5) > 0).then(|| all.pick(&TEXTS))));
        // As with volumes, Compose passes over an item that it has seen.
        let pairs = std::collections::BTreeMap::from_iter(pairs);
        let item = |(name, text): (&str, Option<&str>)| {
            text.map_or(name.into(), |text| format!("{name}={text}"))
        };
        match self.random.bool() {
            true => pairs.into_iter().collect(),
            false => pairs.into_iter().map(item).collect(),
        }
    }

    /// `block` keeps the host's ports of two services apart.
    fn port(&mut self, block: u16) -> Value {
        let number = self.random.u16(..6);
        let (host, inside) = (block + 10 * number, 80 + number);
        let forms = match number {
            0 => [json!(inside), json!(format!("{inside}/tcp")), json!({ "target": inside })],
            1 => [format!("{host}-{}:81-83", host + 2), format!("{host}:81"), "81-82".into()]
                .map(Value::from),
            2 => [
                json!(format!("127.0.0.1:{host}:{inside}")),
                json!(format!("[::1]:{host}:{inside}")),
                json!(format!("127.0.0.1::{inside}")),
            ],
            _ => [
                json!(format!("{host}:{inside}")),
                json!(format!("${{NONE:-{host}}}:{inside}/udp")),
                json!({ "target": inside, "published": host.to_string(), "protocol": "udp" }),
            ],
        };
        self.pick(&forms)
    }

    fn volume(&mut self, target: &str) -> Value {
        let (kind, source) = self.pick(&[
            ("volume", "data"),
            ("volume", "named"),
            ("volume", "theirs"),
            ("bind", "/srv/x"),
            ("bind", "./conf"),
            ("bind", "./conf/sub"),
            ("bind", "./conf/file"),
            ("bind", "../beside"),
            ("bind", "./new/../other"),
        ]);
        let is_read_only = self.random.bool();
        match self.random.u8(..5) {
            0 => json!(target),
            1 => {
                json!({ "type": kind, "source": source, "target": target, "read_only": is_read_only })
            }
            _ => json!(format!("{source}:{target}{}", if is_read_only { ":ro" } else { "" })),
        }
    }

    fn depends_on(&mut self, earlier: &[&str]) -> Value {
        let names = std::collections::BTreeSet::from_iter(self.some(|all| all.pick(earlier)));
        let condition = |all: &mut Self| json!({ "condition": all.pick(&["service_started", "service_healthy"]) });
        match self.random.bool() {
            true => names.into_iter().collect(),
            false => names.into_iter().map(|name| (name, condition(self))).collect(),
        }
    }

    /// `tags` may be put on its keys, as `"KEY!tag"`.
    fn service(&mut self, block: u16, earlier: &[&str], tags: bool) -> Value {
        let mut service = json!({});
        for key in [
            "image",
            "command",
            "entrypoint",
            "environment",
            "env_file",
            "ports",
            "volumes",
            "depends_on",
        ] {
            let value = match key {
                _ if self.random.bool() => continue,
                "image" => self.pick(&IMAGES).into(),
                "command" | "entrypoint" if self.random.bool() => self.pick(&COMMANDS).into(),
                "command" if self.random.bool() => {
                    [(); 3].map(|()| self.some(|all| all.pick(&PIECES)).concat()).concat().into()
                }
                "command" | "entrypoint" => self.some(|all| all.pick(&TEXTS)).into(),
                "environment" => self.environment(),
                "env_file" => self.pick(&[
                    json!("1.env"),
                    json!(["2.env", "1.env"]),
                    json!([{ "path": "no.env", "required": false }, { "path": "2.env" }]),
                ]),
                "ports" => self.some(|all| all.port(block)).into(),
                // Where files merge, Compose passes over an item that it has seen, whatever came between.
                "volumes" if tags || !earlier.is_empty() => ["/a", "/b", "/c/d"]
                    [self.random.usize(..3)..]
                    .iter()
                    .map(|target| self.volume(target))
                    .collect(),
                "volumes" => self
                    .some(|all| {
                        let target = all.pick(&["/a", "/b"]);
                        all.volume(target)
                    })
                    .into(),
                _ if earlier.is_empty() => continue,
                _ => self.depends_on(earlier),
            };
            let tag = if tags && key != "image" {
                self.pick(&["", "", "", "!reset", "!override"])
            } else {
                ""
            };
            service[format!("{key}{tag}")] = value;
        }
        service
    }

    fn with_image(&mut self, mut service: Value) -> Value {
        service["image"] = self.pick(&IMAGES).into();
        service
    }

    fn write(&self, name: &str, file: &Value) -> String {
        let mut text = serde_json::to_string_pretty(file).unwrap();
        for tag in ["!reset", "!override"] {
            text = text.replace(&format!("{tag}\":"), &format!("\": {tag}"));
        }
        self.dir.write(name, text)
    }

    fn folder(&mut self, folder: &str, variables: &str) {
        self.dir.write(&format!("{folder}/.env"), variables);
        self.dir.write(&format!("{folder}/conf/file"), folder);
        self.dir.write(&format!("{folder}/conf/sub/inner"), folder);
        for name in ["1.env", "2.env"] {
            let lines = self
                .some(|all| all.pick(&LINES).replace('K', all.pick(&["V1", "V2", "V3"])) + "\n");
            self.dir.write(&format!("{folder}/{name}"), lines.concat());
        }
    }

    /// Gives the main file, and then its overrides.
    pub fn project(&mut self) -> Vec<String> {
        self.folder("app", "A=a\nB=\"${A} b\"\nEMPTY=\n");
        self.folder("app/lib", "A=unread\n");
        self.folder("part", "A=shadowed\nINNER=inner\n");
        let volumes =
            json!({ "data": null, "named": { "name": "whole" }, "theirs": { "external": true } });
        let (base, middle) = (self.service(3000, &[], false), self.service(3000, &[], true));
        let mut library = json!({ "base": self.with_image(base), "middle": middle });
        // In a chain of three, Compose takes the middle value where the two ends have the same.
        library["root"] = library["base"].clone();
        library["root"]
            .as_object_mut()
            .unwrap()
            .retain(|key, _| key != "environment" && key != "volumes");
        library["middle"]["extends"] = "root".into();
        self.write("app/lib/common.yaml", &json!({ "services": library }));
        let part = self.service(4000, &[], false);
        let part = self.with_image(part);
        self.write(
            "part/compose.yaml",
            &json!({ "services": { "part": part }, "volumes": volumes }),
        );

        let (db, mut web) =
            (self.service(2000, &["part"], false), self.service(3000, &["db", "part"], true));
        web["extends"] =
            json!({ "file": "lib/common.yaml", "service": self.pick(&["base", "middle"]) });
        let services = json!({ "db": self.with_image(db), "web": web });
        let main = json!({ "include": ["../part/compose.yaml"], "services": services });
        let mut files = vec![self.write("app/compose.yaml", &main)];
        for index in 0..self.random.u8(..3) {
            let services = json!({ "db": self.service(2000, &["part"], true), "web": self.service(3000, &["db"], true) });
            files.push(
                self.write(&format!("app/lib/over{index}.yaml"), &json!({ "services": services })),
            );
        }
        files
    }
}
