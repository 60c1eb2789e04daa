//! `ssh`, `cp`, `-o csv` and `var import`.

use super::*;

#[test]
fn ssh_goes_through_the_tunnel_with_the_users_own_options() {
    let (site, sshd) = (Site::start(), Sshd::start("127.0.0.1"));
    let _pi = site.add("pi", QUICK, &["--target", &format!("ssh=127.0.0.1:{}", sshd.port)]);
    site.wait_connected("pi");
    // A shell and ssh both read the proxy's command line.
    let identity = site
        .dir
        .write("it's 100%h $x/operator.pem", std::fs::read(site.key("operator.pem")).unwrap());
    let mut ssh = site.ctl_command(&["ssh", "--identity", &identity, "root@pi", "--"]);
    run(ssh.args(sshd.client(&[]).get_args()).arg("echo $USER; exit 9")).fails(9, "root\n");
    site.wait_audited(json!({ "operator": "admin", "recorded_by": "hub", "devices": ["pi"] }));
    site.ctl(&["ssh", "pi", "--target", "web"]).fails(1, "web");
    site.ctl(&["ssh", "pj", "uptime"]).fails(1, "pj");
}

#[test]
fn cp_copies_files_and_folders_both_ways_for_those_who_may_exec() {
    let (site, podman, dir) = (Site::start(), Podman::serving(), Dir::new());
    let (id, _agent) = site.runner(&podman, "a", "allow = ['exec']", &[]);
    let (closed, _closed) = site.runner(&podman, "b", "", &[]);
    apply(
        &site,
        &manifest("shop", &format!("{}volumes = ['data:/data']", script("app", "exec sleep 999"))),
        &["--wait"],
    )
    .ok();
    dir.write(
        "tree/deep/a b & é.bin",
        Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(700_000)),
    );
    dir.write("tree/empty", "");
    sh(&format!(
        "cd {:?}; chmod 755 tree/empty; ln -s /etc/passwd tree/link; mkdir back",
        dir.path()
    ));
    let cp = |from: &str, to: &str| {
        let [from, to] = [from, to].map(|word| word.replace('@', &format!("{id}/shop:")));
        run(site.ctl_command(&["cp", &from, &to]).current_dir(dir.path()))
    };
    cp("tree", "@/data").ok();
    cp("tree/", "@/data/renamed").ok();
    cp(&dir.write("prices.csv", "old"), "@/data/p?x=1.csv").ok();
    cp(&dir.write("prices.csv", "new"), "@/data/p?x=1.csv").ok();
    assert_eq!(podman.exec(&id, "cd /data; ls; cat p?x*"), "p?x=1.csv\nrenamed\ntree\nnew");
    cp("@/data/tree", "back").ok();
    cp("@/data/tree/", "back/").ok();
    cp("@/data/renamed", "copy").ok();
    cp("@/data/p?x=1.csv", "back/one").ok();
    sh(&format!(
        "cd {:?}; diff -r --no-dereference tree back/tree; diff -r --no-dereference tree copy; test -x copy/empty",
        dir.path()
    ));
    assert_eq!(dir.read("back/one"), "new");

    sh(&format!(
        "cd {:?}; ln -s kept link; install -m 600 /dev/null kept; mkfifo pipe",
        dir.path()
    ));
    let mut reader = Process::spawn(&mut command("cat", &[&dir.join("pipe")]));
    ["link", "pipe"].into_iter().for_each(|name| drop(cp("@/data/p?x=1.csv", name).ok()));
    assert_eq!((dir.read("kept"), reader.wait().ok()), ("new".into(), "new".into()));
    sh(&format!("cd {:?}; test -L link -a -p pipe -a $(stat -c %a kept) = 600", dir.path()));

    cp("@/data/none", "back/one").fails(1, "the container has no /data/none");
    cp("prices.csv", "@/none/x").fails(1, "the container has no folder /none/");
    cp("none", "@/data").fails(1, "none: No such file");
    cp(&dir.write("other/tree", "a file"), "@/data").fails(1, "tree");
    assert_eq!(podman.exec(&id, "ls /data/tree"), "deep\nempty\nlink\n");
    cp("prices.csv", "copy").fails(1, "one of the two is in a container");
    assert_eq!(sh(&format!("ls -A {}", dir.join("back"))), "one\ntree\n");
    cp("prices.csv", &format!("{closed}/shop:/data")).fails(1, "add \"exec\" to `allow`");
    site.operator("ci", "--role deployer")
        .ctl(&format!("cp {id}/shop:/data {}", dir.join("theirs")))
        .fails(1, "needs the role support");
    site.operator("sam", "--role support")
        .ctl(&format!("cp {id}/shop:/data/tree/empty {}", dir.join("sams")))
        .ok();
    site.wait_audited(json!({ "action": "cp", "operator": "sam", "detail": "from shop:/data/tree/empty", "result": "ok" }));
}

#[test]
fn variables_go_from_a_spreadsheet_all_or_none_and_listings_go_to_one() {
    let site = Site::start();
    let _agents = ["a", "b"].map(|id| site.add(id, QUICK, &[]));
    site.wait_device("b", "its heartbeat", |_| true);
    let import = |csv: &str, flags: &[&str]| {
        site.ctl(&[&["var", "import", &site.dir.write("shops.csv", csv)], flags].concat())
    };
    let list = || site.ctl(&["var", "list", "-o", "csv"]).ok();
    let (header, shops) = (
        "\"DEVICE\",\"NAME\",\"VALUE\"\n",
        "\u{feff}device;shop;till\r\na;\"Café; 1\";007\r\nb;=cmd|' /C calc'!A0;\r\n",
    );
    assert_has(&import(shops, &["--dry-run"]).ok(), "a: till = \"007\"\n");
    import(&format!("{shops}c;x;\r\n"), &[]).fails(1, "never heard of 1 device (c)");
    import(&format!("{shops}b;;{}\r\n", "x".repeat(5000)), &[])
        .fails(1, "shops.csv:4: a variable holds at most");
    let large = Vec::from_iter((0..9).map(|at| format!("b,v{at},{}\n", "x".repeat(4000)))).concat();
    import(&format!("device,name,value\na,x,1\n{large}"), &[])
        .fails(1, "the record of b is larger");
    site.operator("ci", "--role deployer")
        .ctl(&format!("var import {}", site.dir.write("ci.csv", shops)))
        .fails(1, "admin");
    assert_eq!(list(), header);

    assert_has(&import(shops, &[]).ok(), "3 variables changed on 2 devices");
    assert_eq!(
        list(),
        format!(
            "{header}\"a\",\"shop\",\"Café; 1\"\n\"a\",\"till\",\"007\"\n\"b\",\"shop\",\"'=cmd|' /C calc'!A0\"\n"
        )
    );
    assert_has(&import(&list(), &[]).ok(), "have these values already");
    site.wait_audited(json!({ "action": "var import", "operator": "admin", "detail": "shop till", "device_count": 2 }));

    for listing in [
        "get devices",
        "get deployments",
        "get pods",
        "get services",
        "get configs",
        "get autoscalers",
        "get images",
        "get secrets",
        "get tunnels",
        "get events",
        "top devices",
        "top pods",
        "audit",
        "token list",
        "operator list",
        "key list",
    ] {
        let words = Vec::from_iter(listing.split(' ').chain(["-o", "csv"]));
        let csv = site.ctl(&words).ok();
        let mut rows = csv::Reader::from_reader(csv.as_bytes());
        assert!(
            csv.starts_with('"')
                && rows.headers().unwrap().len() > 2
                && rows.records().all(|row| row.is_ok()),
            "{listing}: {csv}"
        );
    }
}
