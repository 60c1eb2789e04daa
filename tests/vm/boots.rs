//! Hosts as they really boot, and repairs from inside the unit's sandbox.

use crate::harness::*;
use crate::machine::GUEST;
use crate::shop::Shop;

impl Shop {
    fn reboot(&mut self, kernel_arguments: &str) {
        self.machine.sh("sync");
        self.machine.cut_power();
        self.machine.boot(kernel_arguments);
    }

    /// What a script prints in the one container whose name has `part`.
    fn exec(&self, part: &str, script: &str) -> String {
        let script = format!(
            "podman exec $(podman ps -qf name={part}) sh -c {}",
            shlex::try_quote(script).unwrap()
        );
        self.machine.finish(self.machine.spawn(&script)).out
    }

    #[track_caller]
    fn wait_output(&self, part: &str, script: &str, text: &str) {
        self.machine
            .wait(&format!("{text:?} from {script:?}"), || self.exec(part, script).contains(text));
    }

    /// Another deployment of the same image.
    fn deploy_beside(&self, web: &str, name: &str, top: &str, keys: &str) {
        let image = web.lines().find(|line| line.starts_with("image")).unwrap();
        let container = format!(
            "[containers.{name}]\n{image}\nstop_timeout = 0\ncommand = ['httpd', '-f', '-p', '81', '-h', '/']"
        );
        self.deploy(&manifest(name, &format!("{top}\n{container}\n{keys}")));
    }
}

#[test]
fn without_the_memory_controller_a_workload_runs_unlimited_and_the_remedy_is_given() {
    Shop::run(|shop| {
        let limited = shop.release("memory = '64MiB'");
        shop.deploy(&limited);
        shop.reboot("cgroup_disable=memory");
        shop.wait_page(&[2]);
        shop.wait_device("the condition", |info| {
            info["conditions"].to_string().contains("cmdline.txt")
        });
        let doctor =
            shop.machine.finish(shop.machine.spawn("sudo -u fleet-agent fleet-agent doctor"));
        doctor.fails(1, "cgroup-missing");
        doctor.fails(1, "/boot/firmware/cmdline.txt");
        let top = shop.site.ctl(&["top", "pods", "-o", "json"]).json();
        assert!(top[0]["memory_bytes"].as_u64() > Some(100_000), "{top}");

        let unlimited = shop.release("");
        shop.deploy(&unlimited);
        shop.wait_device("no condition", |info| codes(info).is_empty());
        shop.deploy(&limited);
        shop.reboot("");
        shop.wait_page(&[2]);
        assert_eq!(shop.exec("web", "cat /sys/fs/cgroup/memory.max"), "67108864\n");
    });
}

#[test]
fn containers_that_start_before_dhcp_answers_resolve_once_it_has() {
    Shop::run(|shop| {
        let web = shop.release("");
        shop.deploy_beside(&web, "bare", "", "network = 'host'");
        shop.machine.sh(
            "printf '[Service]\\nExecStart=sh -c \"until [ $$(pgrep -cx httpd) = 2 ]; do sleep 1; done; echo both-run >/dev/console\"\\n\
            [Install]\\nWantedBy=multi-user.target\\n' > /etc/systemd/system/tell.service
            systemctl enable tell; : > /etc/resolv.conf",
        );
        shop.machine.serve_dhcp(false);
        shop.reboot("");
        shop.machine.wait("the containers", || shop.machine.console().contains("both-run"));
        shop.machine.serve_dhcp(true);
        shop.wait_page(&[1]);
        let answered = std::time::Instant::now();
        shop.machine
            .wait("both repairs", || shop.machine.console().matches("dns-updated").count() == 2);
        println!("mended {:.1?} after the machine was first reached", answered.elapsed());
        for part in ["web", "bare"] {
            assert_has(&shop.exec(part, "nslookup -type=a shop.test"), "203.0.113.1");
        }
        shop.wait_device("no restart", |info| {
            info["workloads"]
                .as_array()
                .unwrap()
                .iter()
                .all(|one| one["state"] == "running" && one["pods"][0]["restarts"].is_null())
        });
    });
}

#[test]
fn each_repair_works_from_inside_the_sandbox_while_podman_sleeps() {
    Shop::run(|shop| {
        let (web, machine) = (shop.release(""), &shop.machine);
        let plug = |minor| {
            machine.sh(&format!("mkdir -p /dev/serial; cd /dev/serial; mknod tty{minor} c 1 {minor}; ln -sf tty{minor} gps"))
        };
        plug(5);
        let socket = std::net::UdpSocket::bind("0.0.0.0:0").unwrap();
        socket.send_to(b"21.5", (GUEST, 5140)).unwrap();
        shop.deploy_beside(
            &web,
            "meter",
            "isolated = true",
            "devices = ['/dev/serial/gps:/dev/modem']\nports = ['5140:514/udp']",
        );
        machine.wait("the flow to be redirected", || machine.console().contains("udp-redirected"));
        let wait_asleep = || {
            machine.wait("podman and the helper to sleep", || {
                machine.sh("systemctl is-active fleet-agent-podman fleet-agent-helper || true")
                    == "inactive\ninactive"
            })
        };

        wait_asleep();
        machine.sh("for table in nat filter mangle; do iptables -t $table -F; done");
        machine.wait("the rules", || machine.console().contains("the rules that isolate it"));
        shop.wait_page(&[1]);
        let meter = shop.exec("meter", "hostname -i");
        assert_eq!(
            shop.exec(
                "web",
                &format!("timeout 3 wget -qO- {}:81/version || echo closed", meter.trim())
            ),
            "closed\n"
        );

        // What a start that broke off leaves: a rule, a name, and a link that keeps the bridge.
        wait_asleep();
        machine.sh(r#"iptables -t nat $(iptables -t nat -S | sed -n '/udp/d; s/^-A \(.*--to-destination\) [0-9.]*/-I \1 10.0.0.9/p' | head -n 1)
            file=$(ls /run/containers/networks/aardvark-dns/*.web.*)
            sed -i '2 { h; s/ [0-9.]* / 10.0.0.9 /; G }' $file
            bridge=$(ip route get $(head -n 1 $file | sed 's/$/0/') | grep -o 'podman[0-9a-f]*')
            while iptables -t nat -S | cat - $file | grep -q 10.0.0.9; do sleep 1; done
            ip link add master $bridge type veth; ip address flush $bridge"#);
        machine.wait("a new bridge", || machine.console().contains("had lost its bridge"));
        shop.wait_page(&[1]);

        wait_asleep();
        plug(3);
        shop.wait_output("meter", "stat -c 'minor %T' /dev/modem", "minor 3");

        shop.site.ctl(&["exec", "till-07", "web", "--", "true"]).ok();
        machine.wait("exec's monitor to end", || {
            machine.sh("pgrep -cf '^/usr/bin/conmon.*exit-delay' || true") == "0"
        });

        wait_asleep();
        machine.sh("pkill -KILL -x conmon; pkill -KILL -x serve");
        machine.wait("the repair", || machine.console().contains("its monitor had died"));
        shop.wait_page(&[1]);
        shop.wait_device("no condition", |info| codes(info).is_empty());

        shop.set_online(false);
        machine.sh("rm -r /var/lib/fleet-agent; until ls /var/lib/fleet-agent/*/workload.web.copy; do sleep 1; done 2>/dev/null; sleep 2");
        shop.reboot("");
        shop.wait_page(&[1]);
    });
}

#[test]
fn the_sandboxed_agent_seeds_a_volume_and_creates_a_path_but_not_on_an_absent_disk() {
    Shop::run(|shop| {
        shop.machine
            .sh("echo 'LABEL=absent /home/media ext4 noauto' >> /etc/fstab; mkdir /home/media");
        let web = shop.release(
            "labels = { 'io.fleet-agent.create' = '/made' }\n\
             advanced = { mem_reservation = '32m', cpu_shares = 2, seeds = { 'conf/app.ini' = { text = 'sent' } } }",
        );
        let mounting = |path: &str| {
            web.replace("'data:/data'", &format!("'data:/data', 'conf:/conf', '{path}:/made'"))
        };
        shop.deploy(&mounting("/home/pi/shop/data"));
        let script = "echo kept > /made/file; echo ' app' >> /conf/app.ini; sync; cd /sys/fs/cgroup; cat memory.low cpu.weight";
        assert_eq!(shop.exec("web", script), "33554432\n1\n");
        shop.reboot("");
        shop.wait_page(&[2]);
        assert_eq!(shop.exec("web", "cat /conf/app.ini /made/file"), "sent app\nkept\n");

        shop.machine.finish(shop.apply(&mounting("/home/media/films"), &[])).ok();
        shop.wait_device("the reason", |info| info.to_string().contains("is not mounted"));
        assert_eq!(shop.machine.sh("ls /home/media; mount -t tmpfs none /home/media"), "");
        shop.machine.wait("the folder", || shop.machine.sh("ls /home/media") == "films");
    });
}
