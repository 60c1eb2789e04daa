//! Power cuts during and just after each step that writes to the card.

use crate::harness::*;
use crate::setting;
use crate::shop::Shop;
use std::collections::BTreeMap;
use std::time::Instant;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Pull,
    Swap,
    Rollback,
    StateWrite,
    Upgrade,
}

use Phase::*;

const PHASES: [Phase; 5] = [Pull, Swap, Rollback, StateWrite, Upgrade];
/// "Just after" is within so many seconds, long before the kernel writes back by itself.
const AFTER: f64 = 4.0;

/// Says on the console when the agent begins to save the deployment's state, and when it has both copies.
const WATCH_STATE: &str = "cd /var/lib/fleet-agent/default.*; touch /run/before; echo ready
    until [ -e workload.web.json.tmp ]; do sleep 0.05; done; echo state-writing > /dev/console
    until [ workload.web.copy -nt /run/before ]; do sleep 0.05; done; echo state-written > /dev/console";

/// A step that is under way, with the words in the logs that show its two ends.
struct Step {
    begins: String,
    ends: String,
    /// The versions that may answer after the cut, and last, the one that must in the end.
    pages: Vec<u32>,
    /// The agent's version in the end.
    agent: Option<String>,
    _helper: Option<Process>,
}

struct Series<'a> {
    shop: &'a mut Shop,
    random: fastrand::Rng,
    serving: u32,
    upgrades: u32,
    /// How long each phase is thought to last, in seconds.
    lengths: BTreeMap<Phase, f64>,
}

impl Series<'_> {
    fn logs(&self) -> String {
        self.shop.machine.console() + &self.shop.registry.log()
    }

    fn begin(&mut self, phase: Phase) -> Step {
        let old = self.serving;
        if phase == Upgrade {
            self.upgrades += 1;
            let version = format!("9.{}.{}", self.upgrades / 10, self.upgrades % 10);
            let package = self
                .shop
                .site
                .dir
                .join(&format!("fleet-agent_{version}_{}.deb", self.shop.machine.arch));
            sh(&format!(
                "cd {}; rm -rf tree; dpkg-deb -R {} tree; old=$(sed -n 's/^Version: //p' tree/DEBIAN/control)
                sed -i \"s|fleet-agent/$old|fleet-agent/{version}|\" tree/usr/bin/fleet-agent; dpkg-deb -Zxz -z0 -b tree {package}",
                self.shop.site.dir.join(""),
                self.shop.package,
            ));
            let flags = [
                "upgrade",
                &package,
                "-l",
                "*",
                "--probation",
                "1s",
                "--waves",
                "100%",
                "--supersede",
            ];
            let _helper = Some(Process::spawn(&mut self.shop.site.ctl_command(&flags)));
            let [begins, ends] = [format!("trying {version}"), format!("{version} has passed")];
            return Step { begins, ends, pages: vec![old], agent: Some(version), _helper };
        }
        let manifest = self.shop.release(if phase == Rollback { "env.DIES = 'yes'" } else { "" });
        let new = self.shop.version;
        let watcher = (phase == StateWrite).then(|| {
            let watcher = self.shop.machine.spawn(WATCH_STATE);
            watcher.wait_stdout("ready");
            self.shop.machine.limit_writes(8);
            watcher
        });
        let (begins, ends) = match phase {
            Pull => ("/v2/shop/blobs/".into(), "image-pulled".into()),
            Swap => (format!("/stopping-{old}."), format!("/up-{new}.")),
            Rollback => (format!("/dying-{new}."), format!("/up-{old}.")),
            _ => ("state-writing".into(), "state-written".into()),
        };
        let pages = if phase == Rollback { vec![old] } else { vec![old, new] };
        self.shop.apply(&manifest, &[]).wait().ok();
        Step { begins, ends, pages, agent: None, _helper: watcher }
    }

    /// Tells whether the cut came when it was meant to. Either way the machine must recover.
    fn cut(&mut self, phase: Phase, is_during: bool) -> bool {
        let lines_before = |logs: &str, words: &str| {
            logs.lines().filter(|line| is_guests(line) && line.contains(words)).count()
        };
        let before = self.logs();
        let step = self.begin(phase);
        let has = |series: &Self, words: &str| {
            lines_before(&series.logs(), words) > lines_before(&before, words)
        };
        self.shop.machine.wait_every(0.01, &step.begins, || has(self, &step.begins));
        let (begun, share) = (Instant::now(), self.random.f64());
        let length = self.lengths.get(&phase).copied().unwrap_or(1.0);
        if is_during {
            std::thread::sleep(seconds(length * share));
        } else {
            self.shop.machine.wait_every(0.01, &step.ends, || has(self, &step.ends));
            self.lengths.insert(phase, begun.elapsed().as_secs_f64() * 0.9);
            std::thread::sleep(seconds(AFTER * share));
        }
        self.shop.machine.cut_power();
        let (at, had_ended) = (begun.elapsed(), has(self, &step.ends));
        if is_during && had_ended {
            self.lengths.insert(phase, length * share / 2.0);
        }
        print!(
            "{phase:?}: cut {at:.1?} after {:?}, {} {:?}",
            step.begins,
            if had_ended { "past" } else { "before" },
            step.ends
        );

        let instance =
            self.shop.site.ctl(&["get", "devices", "-o", "json"]).json()[0]["instance"].take();
        let booted = Instant::now();
        self.shop.set_online(false);
        self.shop.machine.boot("");
        self.shop.wait_page(&step.pages);
        print!("; answers offline in {:.0?}", booted.elapsed());
        self.shop.set_online(true);
        self.converge(phase, &step, &instance);
        let repairs = self.shop.machine.console().matches("image-repaired").count();
        println!(
            ", and has caught up in {:.0?}, with {repairs} images fetched again",
            booted.elapsed()
        );
        had_ended != is_during
    }

    /// `before` is the agent's instance from before the cut.
    fn converge(&mut self, phase: Phase, step: &Step, before: &serde_json::Value) {
        self.serving = *step.pages.last().unwrap();
        let planned =
            self.shop.site.ctl(&["get", "deployments", "-o", "json"]).json()[0]["generation"]
                .clone();
        self.shop.wait_device("the device to catch up", |info| {
            let workload = &info["workloads"][0];
            info["instance"] != *before
                && workload["gen"] == planned
                && workload["verdict"] == if phase == Rollback { "failed" } else { "passed" }
                && step.agent.as_ref().is_none_or(|version| {
                    info["agent_version"] == **version && info["upgrade"].is_null()
                })
                && codes(info).is_empty()
        });
        self.shop.wait_page(&[self.serving]);
    }
}

/// The registry logs the test's own pushes too.
fn is_guests(line: &str) -> bool {
    !line.starts_with(&format!("{} ", crate::machine::SERVER))
}

/// `CUTS` and `SEED` set the series. Each ten go through the phases twice: just after, and during.
#[test]
fn after_a_power_cut_at_any_step_the_service_answers_offline_with_its_volume_whole() {
    let (count, seed): (usize, u64) =
        (setting("CUTS", "10").parse().unwrap(), setting("SEED", "1").parse().unwrap());
    println!("{count} cuts with SEED={seed}");
    Shop::run(|shop| {
        let random = fastrand::Rng::with_seed(seed);
        let mut series = Series { shop, random, serving: 1, upgrades: 0, lengths: BTreeMap::new() };
        for number in 0..count {
            let (phase, is_during) = (PHASES[number % 5], number % 10 >= 5);
            let has_landed = (0..5).any(|_| {
                print!("{}. ", number + 1);
                series.cut(phase, is_during)
            });
            assert!(has_landed, "no cut landed in {phase:?}");
        }
    });
}

#[test]
fn installed_as_the_manual_says_a_web_server_survives_a_cut_during_its_update() {
    Shop::run(|shop| {
        let random = fastrand::Rng::with_seed(1);
        let mut series =
            Series { shop, random, serving: 1, upgrades: 0, lengths: [(Swap, 0.3)].into() };
        assert!(series.cut(Swap, true));
        println!("{}{}", series.shop.site.ctl(&["get", "pods"]).ok(), series.shop.page());
    });
}

/// The first patch starts from an image that came from the registry, and the second from a delivered one.
#[test]
fn a_cut_while_a_patch_comes_or_is_loaded_costs_no_more_than_seconds_of_it() {
    Shop::run(|shop| {
        shop.machine.sh(
            "mkdir -p /etc/fleet-agent/config.d; cd /etc/fleet-agent/config.d
            printf '[agent]\\ndownload_limit = \"40KiB/s\"\\n' > limit.toml; chmod -R a+rX .; sync",
        );
        let random = fastrand::Rng::with_seed(1);
        let mut series = Series { shop, random, serving: 1, upgrades: 0, lengths: BTreeMap::new() };
        for share in [0.6, 1.0] {
            let (old, manifest) = (series.serving, series.shop.release(""));
            let (shop, new) = (&mut *series.shop, old + 1);
            shop.machine.finish(shop.apply(&manifest, &["--delivery", "fleet"])).ok();
            shop.machine.wait_every(0.1, "the patch to get on", || {
                let download =
                    shop.site.ctl(&["get", "pods", "-o", "json"]).json()[0]["download"].take();
                let [done, total] =
                    ["done", "total"].map(|key| download[key].as_f64().unwrap_or(f64::NAN));
                assert!(download.is_null() || total < 1e6, "the whole layer has 2 MB: {download}");
                done >= total * share
            });
            shop.machine.cut_power();
            let instance =
                shop.site.ctl(&["get", "devices", "-o", "json"]).json()[0]["instance"].take();
            shop.set_online(false);
            shop.machine.boot("");
            shop.wait_page(&[old, new]);
            shop.machine.wait_ssh();
            let kept = shop.machine.sh("cat /var/lib/fleet-agent/default.*/images/* | wc -c");
            println!("cut at {share} of the patch: {} bytes of it were on the card", kept.trim());
            assert!(
                kept.trim().parse::<f64>().unwrap() > 700_000.0 * share * share
                    || shop.page().starts_with(&format!("{new} "))
            );
            shop.set_online(true);
            let step = Step {
                begins: String::new(),
                ends: String::new(),
                pages: vec![new],
                agent: None,
                _helper: None,
            };
            series.converge(Pull, &step, &instance);
            assert!(!series.shop.machine.console().contains("patch-failed"));
        }
    });
}
