//! Relative and absolute paths under `volumes`.

use super::*;

#[test]
fn an_app_keeps_what_it_writes_beside_its_files_through_an_update_and_a_rollback() {
    let rig = Rig::start();
    let mut device = rig.device("a", "");
    for name in ["config/both", "config/apps", "config/sub/ours", "config/gone", "state.json"] {
        rig.dir.write(name, "1 ");
    }
    sh(&format!("chmod 600 {}", rig.dir.join("state.json")));
    let services = "services:
  app:
    <<: *idle
    user: '1000:1000'
    command: sh -ec '[ ! -e /config/bad ]; exec sleep 9999'
    volumes: ['./config:/config', './state.json:/state.json']";
    rig.up("shop", services);
    rig.podman.exec(".app.", "for f in /config/both /config/apps /config/sub/new /state.json; do printf 'app ' > $f; done");
    let all = "cd /config; cat both apps sub/ours sub/new /state.json; ls | cut -d- -f1 | xargs";

    rig.dir.write("config/both", "bad ");
    let bad = rig.dir.write("config/bad", "");
    rig.compose("shop", services, &[]).ok();
    rig.wait_state(&device, "shop", "rolled-back");
    rig.podman.wait_output(".app.", all, "app app 1 app app apps both gone sub");

    sh(&format!("rm {bad} {}", rig.dir.join("config/gone")));
    rig.dir.write("config/both", "2 ");
    rig.dir.write("config/sub/ours", "2 ");
    rig.up("shop", services);
    let expected = "2 app 2 app app apps both both.fleet sub";
    rig.assert_seen(&[
        (".app.", all, expected),
        (".app.", "cat /config/both.fleet-*; echo >> /config/sub/ours", "app"),
    ]);
    rig.assert_seen(&[(
        ".app.",
        "stat -c '%a %u:%g' /state.json /config/both | xargs",
        "600 1000:1000 664 1000:1000",
    )]);
    device.wait_log("both was changed here too");

    rig.reboot(&mut device);
    rig.podman.wait_output(".app.", "cat /config/apps /state.json", "app app");
    assert_eq!(rig.podman.containers("errand").len(), 0);
}

#[test]
fn services_see_one_folder_and_its_data_stays_as_the_file_mounts_more_of_it() {
    let rig = Rig::start();
    let device = rig.device("a", "");
    rig.dir.write("data/out/.gitkeep", "");
    let first = "services:
  app: { <<: *idle, user: '1000', volumes: ['./data/out:/out'] }
  web: { <<: *idle, volumes: ['./data/out:/www:ro'] }";
    rig.up("shop", first);
    rig.podman.exec(".app.", "echo early > /out/page");
    rig.assert_seen(&[(
        ".web.",
        "cat /www/page; touch /www/x 2>&- || echo closed",
        "early\nclosed",
    )]);

    rig.dir.write("data/db/schema", "sent");
    let second = format!(
        "{first}
  all: {{ <<: *idle, user: '2000', volumes: ['./data:/data'] }}
  db: {{ <<: *idle, user: '3000', volumes: ['./data/db:/db', './data/logs:/logs'] }}
  view: {{ <<: *idle, volumes: ['./data:/data:ro'], tmpfs: /data/scratch }}
  copy: {{ <<: *idle, volumes_from: ['db:ro'] }}"
    );
    rig.up("shop", &second);
    rig.podman.exec(".db.", "echo rows > /db/table; echo line > /logs/log");
    rig.assert_seen(&[
        (
            ".all.",
            "cd /data; mkdir own; cat out/page db/table logs/log db/schema",
            "early\nrows\nline\nsent",
        ),
        (".view.", "cat /data/logs/log; touch /data/scratch/x", "line"),
        (".copy.", "cat /db/table; touch /db/x 2>&- || echo closed", "rows\nclosed"),
    ]);

    let third =
        "services: { db: { <<: *idle, volumes: ['./data/own:/own', './data/link:/link'] } }";
    rig.podman.exec(".all.", "cd /data; echo mine > own/file; ln -s /etc link");
    let beside = format!("{second}\n  late: {{ <<: *idle, volumes: ['./data/own:/own'] }}");
    assert_has(&rig.compose("shop", &beside, &["--dry-run"]).ok(), "add \"host-paths\" to `allow`");

    // Mounted from the host, a link would lead to the host's files.
    rig.compose("shop", third, &[]).ok();
    rig.wait_reason(&device, "shop", "link is a link");
    rig.up("shop", &third.replace("data/link", "data/fresh"));
    rig.assert_seen(&[(".db.", "cat /own/file; ls /link", "mine")]);
}

#[test]
fn a_missing_path_is_created_but_not_under_dev_or_a_disk_that_is_not_mounted() {
    Host::run(|_| {
        let (rig, host) = (Rig::start(), Dir::new());
        let root = host.path().display();
        let fstab = host.write("fstab", format!("LABEL=usb {root}/usb ext4 nofail\n"));
        sh(&format!(
            "mkdir {root}/usb; ln -s /dev/serial {root}/link; touch /etc/fstab; mount --bind {fstab} /etc/fstab"
        ));
        let device = rig.device("a", "allow = ['host-paths']");
        let mounting =
            |volumes: String| format!("services: {{ app: {{ <<: *idle, volumes: [{volumes}] }} }}");
        rig.up("shop", &mounting(format!("'{root}/srv/a:/a', '{root}/srv/b/:/b:ro'")));
        rig.podman.exec(".shop.", "echo kept > /a/file");
        assert_eq!(host.read("srv/a/file"), "kept\n");

        // As a path under /run is after a reboot.
        sh(&format!("rm -r {root}/srv; kill -KILL {}", rig.podman.running(".shop.")[0].1));
        wait_until("it to be made again", || host.path().join("srv/a").exists());

        let unasked = format!(
            "{{ type: bind, source: {root}/no, target: /a, bind: {{ create_host_path: false }} }}"
        );
        for (name, volume, reason) in [
            ("disk", format!("'{root}/usb/data:/a'"), "is in /etc/fstab and is not mounted"),
            ("node", "'/dev/serial/absent:/a'".into(), "/dev/serial/absent"),
            ("link", format!("'{root}/link/absent:/a'"), "nothing is created under /dev"),
            ("long", unasked, "create that path on the device"),
        ] {
            rig.compose(name, &mounting(volume), &[]).ok();
            rig.wait_reason(&device, name, reason);
        }
        assert_eq!(
            sh(&format!("find {root}/usb /dev/serial -mindepth 1; ls {root} | xargs")),
            "fstab link srv usb\n"
        );
    });
}

#[test]
fn volume_options_and_propagation_reach_podman() {
    Host::run(|_| {
        let host = Dir::new();
        let root = host.path().display();
        sh(&format!(
            "mkdir {root}/media {root}/bound; mount -t tmpfs none {root}/media; mount --make-shared {root}/media; mkdir {root}/media/usb"
        ));
        let rig = Rig::start();
        let _device = rig.device("a", "allow = ['host-paths']");
        rig.up(
            "shop",
            &format!(
                "services:
  app:
    <<: *idle
    volumes:
      - ram:/ram
      - bound:/bound
      - {root}/media:/media:rslave
      - {{ type: bind, source: {root}, target: /flat, bind: {{ recursive: disabled }} }}
      - whole:/whole
      - {{ type: volume, source: whole, target: /part, volume: {{ subpath: a/b }} }}
volumes:
  whole:
  ram: {{ driver_opts: {{ type: tmpfs, device: tmpfs, o: nr_inodes=77 }} }}
  bound: {{ driver_opts: {{ type: none, device: {root}/bound, o: bind }} }}"
            ),
        );
        sh(&format!(
            "mount -t tmpfs none {root}/media/usb; echo late > {root}/media/usb/file; echo host > {root}/bound/file"
        ));
        rig.assert_seen(&[
            (".app.", "grep -c '/ram .*nr_inodes=77' /proc/mounts", "1"),
            (".app.", "cat /bound/file /media/usb/file", "host\nlate"),
            (".app.", "ls /flat/media /flat/bound | xargs", "/flat/bound: file /flat/media:"),
            (".app.", "echo part > /part/file; cat /whole/a/b/file", "part"),
        ]);
        drop(rig);
        sh(&format!("umount -R {root}/media"));
    });
}

#[test]
fn bad_input_is_refused_with_its_line_and_leaves_the_plan() {
    let nats = Nats::start();
    let dir = Dir::new();
    let apply = |text: &str| {
        nats.ctl(&[
            "apply",
            "-f",
            &dir.write("compose.yaml", text),
            "--name",
            "shop",
            "-l",
            "*",
            "--no-pin",
        ])
    };
    let good = "services:\n  app:\n    image: a\n    volumes: [./conf:/conf]\n";
    dir.write("conf/a", "1");
    apply(good).ok();
    let plan = || nats.ctl(&["get", "deployments", "-o", "json"]).json()[0]["spec"].clone();
    let before = plan();
    assert!(!before.is_null());

    dir.write("other.yaml", "services: {}\ninclude: [compose.yaml]\n");
    apply(&format!("{good}include: [other.yaml]")).fails(1, "other.yaml:2: include: ");
    std::fs::File::create(dir.join("conf/huge")).unwrap().set_len(50 << 30).unwrap();
    apply(good).fails(1, "compose.yaml:4: services.app.volumes: ");
    std::fs::remove_dir_all(dir.join("conf")).unwrap();
    apply(good).fails(1, "compose.yaml:4: ./conf does not exist, though the deployment has files");
    assert_eq!(plan(), before);
}
