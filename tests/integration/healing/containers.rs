use super::{kill, wait_diagnosis};
use crate::harness::*;

#[test]
fn a_container_gets_what_its_link_names_now() {
    Host::run(|host| {
        let rig = Rig::start();
        let mut device = rig.device("a", "allow = ['devices']");
        let reader = |name| {
            format!(
                "{}devices = ['/dev/serial/by-id/{name}:/dev/modem']\n",
                script(name, "exec sleep 9999")
            )
        };
        let plug =
            |both: [(&str, u32); 2]| both.iter().for_each(|(name, minor)| host.plug(name, *minor));
        let wait_minor = |part, minor| {
            rig.podman.wait_output(part, "stat -c 'minor %T' /dev/modem", &format!("minor {minor}"))
        };
        plug([("gps", 5), ("meter", 3)]);
        rig.deploy(&manifest(
            "shop",
            &[reader("gps"), reader("meter"), script("other", "exec sleep 9999")].concat(),
        ));
        let other = rig.podman.running(".other.");

        plug([("gps", 3), ("meter", 5)]);
        wait_minor(".gps.", 3);
        wait_minor(".meter.", 5);
        rig.wait_event("container-recreated");
        assert_eq!(rig.podman.running(".other."), other);

        sh("rm -r /dev/serial/by-id");
        wait_diagnosis(&device, "device-missing", "plug the device in");
        rig.wait_state(&device, "shop", "degraded");
        rig.reboot(&mut device);
        rig.wait_state(&device, "shop", "retrying");
        assert_eq!(rig.podman.running(".gps."), []);
        plug([("gps", 9), ("meter", 5)]);
        wait_minor(".gps.", 9);
        rig.wait_state(&device, "shop", "running");
        device.wait_cleared("device-missing");
    });
}

#[test]
fn a_container_that_ends_after_its_monitor_comes_back_and_its_release_is_not_blamed() {
    let (rig, port) = (Rig::start(), free_port());
    let device = rig.device("a", "");
    rig.deploy(&manifest("shop", &web(port, "old")));
    rig.apply(
        &manifest("shop", &web(port, "new")).replace("probation = 1", "probation = 600"),
        &[],
    )
    .ok();
    wait_page(port, "new");
    let (id, pid) = rig.podman.running(".shop.").remove(0);
    kill(rig.podman.run(&["inspect", "-f", "{{.State.ConmonPid}}", &id]).trim().parse().unwrap());
    kill(pid);
    rig.wait_workload(&device, "shop", "restarted", |one| {
        one["pods"][0]["restarts"] == 1 && one["verdict"] == "probation"
    });
    wait_page(port, "new");
    rig.wait_event("its monitor had died");
}

#[test]
fn a_start_that_fails_does_not_keep_its_port_from_the_way_back() {
    let (rig, port) = (Rig::start(), free_port());
    let device = rig.device("a", "");
    rig.deploy(&manifest("shop", &web(port, "old")));
    let broken = web(port, "new") + "entrypoint = ['absent']";
    rig.apply(&manifest("shop", &broken), &["--wait"]).fails(1, "rolled-back");
    wait_page(port, "old");
    assert!(!device.log().contains("already in use"));
}

#[test]
fn podman_sleeps_beside_a_workload_and_a_crash_wakes_it() {
    let (mut rig, port) = (Rig::start(), free_port());
    rig.podman.kill_service();
    let activator = rig.podman.activate("1");
    let (id, config) = rig.config("a", "");
    let _device = rig.adopt(id, Agent::start(&config.replace("interval = 1", "interval = 30")));
    rig.deploy(&manifest(
        "shop",
        &(web(port, "shop") + "health = { http = '/', port = 80, interval = '200ms' }"),
    ));
    // The agent tidies up once it has saved its state, which on a busy disk is after podman's first sleep.
    wait_until("podman to stay asleep", || {
        let before = (activator.wakes(), None);
        std::thread::sleep(seconds(4.0));
        (activator.wakes(), activator.service()) == before
    });

    let before = rig.podman.running(".shop.");
    kill(before[0].1);
    wait_until("the restart", || ![vec![], before.clone()].contains(&rig.podman.running(".shop.")));
    wait_page(port, "shop");
}

#[test]
fn an_agent_that_cannot_see_the_hosts_processes_goes_by_podmans_events() {
    let (rig, port) = (Rig::start(), free_port());
    let (id, config) = rig.config("a", "");
    let agent = Agent::start_with(&config.replace("interval = 1", "interval = 30"), |_, launch| {
        let mut apart =
            command("unshare", &["--pid", "--fork", "--mount-proc", "--kill-child", AGENT]);
        apart.args(launch.get_args());
        *launch = apart;
    });
    let device = rig.adopt(id, agent);
    rig.deploy(&manifest("shop", &web(port, "shop")));
    kill(rig.podman.running(".shop.")[0].1);
    rig.wait_workload(&device, "shop", "restarted", |one| one["pods"][0]["restarts"] == 1);
    wait_page(port, "shop");
}

#[test]
fn what_works_under_docker_works_here_or_is_refused_at_apply() {
    let rig = Rig::start();
    let _device = rig.device("a", "");
    let server = script("web", "touch /dev/shm/a /cache/a; exec httpd -f -h /www")
        + "user = '1000'\nread_only = true\nhostname = 'shop-host'\ntmpfs = ['/cache:uid=1000,gid=1000,mode=0700,noatime']\n";
    let client = script("client", "exec sleep 9999") + "workdir = '/not/in/the/image'\n";
    let app = manifest("shop", &(server + &client));
    rig.deploy(&app);
    rig.podman.wait_output(".client.", "pwd; wget -qO- shop-host", "/not/in/the/image\nbase");
    rig.apply(&app.replace("uid=1000", "uid=33"), &[]).fails(1, "podman can't set \"uid=33\"");
}

#[test]
fn updates_of_many_deployments_take_turns() {
    const COUNT: usize = 8;
    let rig = Rig::start();
    let _device = rig.device("a", "");
    let apply = |version: u32| {
        for number in 0..COUNT {
            let app = format!(
                "{}network = 'none'\nenv = {{ V = '{version}' }}",
                script("app", "exec sleep 9999")
            );
            rig.dir.write(&format!("all/{number}.toml"), manifest(&format!("d{number}"), &app));
        }
        rig.ctl(&["apply", "--wait", "-f", &rig.dir.join("all")]).ok();
    };
    apply(1);
    apply(2);
    let events = rig.podman.run(&["events", "--stream=false", "--format", "{{.Status}}"]);
    let changes =
        events.lines().map(|event| i32::from(event == "start") - i32::from(event == "died"));
    let up: Vec<i32> = changes
        .scan(0, |up, change| {
            *up += change;
            Some(*up)
        })
        .collect();
    let fewest = up.iter().skip_while(|up| **up < COUNT as i32).min().unwrap();
    // Two at a time, and on a busy machine a stop that is slow lets another begin.
    assert!((COUNT as i32 - 4..COUNT as i32).contains(fewest), "{up:?}");
}

#[test]
fn exec_leaves_no_monitor_behind() {
    let rig = Rig::start();
    let device = rig.device("a", "allow = ['exec']");
    rig.deploy(&manifest("shop", &script("app", "exec sleep 9999")));
    let (id, _) = rig.podman.running(".shop.").remove(0);
    (0..3).for_each(|_| drop(rig.ctl(&["exec", &device.id, "shop", "--", "true"]).ok()));
    let monitors = || run(&mut command("pgrep", &["-cf", &format!("conmon .*-c {id}")])).out;
    wait_until("only the container's own", || monitors() == "1\n");

    let shell = ["exec", &device.id, "shop", "--", "sh", "-c", "echo in; sleep 999"];
    let shell = Process::spawn(&mut rig.nats.ctl_command(&shell));
    shell.wait_stdout("in");
    rig.ctl(&["delete", "deployment", "shop", "--yes"]).ok();
    wait_until("none of a container that is gone", || monitors() == "0\n");
}

#[test]
fn a_followed_log_says_where_it_may_have_gaps() {
    let rig = Rig::start();
    let device = rig.device("a", "");
    let counting = script(
        "app",
        "until [ -e /go ]; do echo 0; sleep 0.2; done; for n in $(seq 40); do seq ${n}001 ${n}100; sleep 0.1; done; while echo end; do sleep 0.2; done",
    );
    rig.deploy(&manifest("shop", &(counting + "log_size = '16KiB'")));
    let follower = Process::spawn(&mut rig.nats.ctl_command(&["logs", "-f", &device.id, "shop"]));
    follower.wait_stdout("0");
    rig.podman.exec(".shop.", "touch /go");
    follower.wait_stdout("end");
    assert_has(&follower.stdout(), "lines near here may be missing");
}

#[test]
fn a_deleted_state_folder_is_written_again_and_serves_an_offline_boot() {
    let (mut rig, port) = (Rig::start(), free_port());
    let mut device = rig.device("a", "");
    rig.deploy(&manifest("shop", &web(port, "shop")));
    rig.nats.stop();
    // On a busy disk the agent's last save ends after `apply`, and would refill the folder under `rm`.
    let copy = device.state("workload.shop.copy");
    wait_until("the save", || {
        std::fs::read_to_string(&copy).is_ok_and(|saved| saved.contains(r#""good":""#))
    });
    for loss in ["rm -r state", "truncate -s 0 state/*/workload.*"] {
        let repairs = device.log().matches("state-repaired").count();
        // So would its repair, under an `rm` that is slow.
        device.signal(Signal::STOP);
        sh(&format!("cd {}; {loss}", device.dir.join("")));
        device.signal(Signal::CONT);
        wait_until("the repair", || device.log().matches("state-repaired").count() > repairs);
        rig.reboot(&mut device);
        wait_page(port, "shop");
    }
}
