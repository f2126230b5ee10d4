//! Serving, putting and getting.

use crate::*;

tests![
    files_go_there_and_back,
    files_go_over_libfabric,
    names_and_ranges_are_taken_as_typed,
    failures_say_why_and_leave_the_file_alone,
    server_with_no_key_makes_one,
    full_disk_keeps_the_old_object,
];

fn files_go_there_and_back() -> Outcome {
    there_and_back(&["--checksums"], &[("shm", (33 << 20) + 1), ("tcp", 3 << 20), ("TCP", 5), ("shm", 0)])
}

fn files_go_over_libfabric() -> Outcome {
    farside::Engine::builder().providers(["ofi:tcp"]).open().or(Err("this build or machine has no libfabric"))?;
    there_and_back(&["--provider", "ofi:tcp"], &[("ofi:tcp", (33 << 20) + 1)])
}

fn there_and_back(options: &[&str], cases: &[(&str, usize)]) -> Outcome {
    let site = Site::new(options);
    for &(provider, size) in cases {
        let bytes = pattern(size, 1);
        fs::write(site.path("in"), &bytes).unwrap();
        succeeds(&mut site.object(&["put", "in", "s3://b/k", "--provider", provider]));
        succeeds(&mut site.object(&["get", &format!("http://{}/b/k", site.address), "out", "-p", provider]));
        assert!(site.read("served/b/k") == bytes && site.read("out") == bytes, "{provider} {size}");
    }
    assert_eq!(site.list("."), ["in", "out", "served"]);
    Ok(())
}

fn names_and_ranges_are_taken_as_typed() -> Outcome {
    let (site, name) = (Site::new(&[]), "café 100%..txt");
    fs::write(site.path(name), "0123456789").unwrap();
    succeeds(&mut site.object(&["put", name, &format!("{}/b/my%20folder/", site.address)]));
    let url = format!("S3://b/my folder/{name}");
    for (options, want) in [
        (&[][..], "0123456789"),
        (&["--range", "2-4"], "234"),
        (&["--range", "-3"], "789"),
        (&["-", "--offset", "8"], "89"),
        (&["--offset=1", "--length=2"], "12"),
    ] {
        assert_eq!(succeeds(site.object(&["get", &url]).args(options)), want.as_bytes());
    }
    succeeds(&mut site.object(&["get", &url, "served"]));
    assert_eq!(site.read(&format!("served/{name}")), b"0123456789");
    succeeds(site.object(&["put", "-", "s3://b/piped"]).stdin(fs::File::open(site.path(name)).unwrap()));
    assert_eq!(site.read("served/b/piped"), b"0123456789");
    Ok(())
}

fn failures_say_why_and_leave_the_file_alone() -> Outcome {
    let site = Site::new(&[]);
    fs::write(site.path("kept"), "old").unwrap();
    succeeds(&mut site.object(&["put", "kept", "s3://b/k"]));
    let get = || site.object(&["get", "s3://b/k", "kept"]);
    fails(&mut site.object(&["get", "s3://b/none", "kept"]), "no object \"b/none\"");
    fails(get().args(["--length", "4"]), "has 3 bytes");
    fails(get().env("AWS_SECRET_ACCESS_KEY", "another"), "secret is wrong");
    fails(get().env_remove("AWS_SECRET_ACCESS_KEY"), "set both");
    fails(get().env_remove("AWS_ENDPOINT_URL"), "set AWS_ENDPOINT_URL");
    fails(&mut site.object(&["get", "s3://b/k", "none/file"]), "cannot write \"none/file\"");
    fails(&mut site.object(&["put", "none", "s3://b/k"]), "cannot read \"none\"");
    fails(&mut site.object(&["put", "served", "s3://b/k"]), "Is a directory");
    fails(&mut site.object(&["put", "kept", "s3://b/../../k"]), "`..`");
    fails(&mut site.object(&["serve", "served", "--listen", &site.address]), "another port");

    // The right key in a profile is not looked for.
    fs::create_dir(site.path(".aws")).unwrap();
    let profile = format!("[default]\naws_access_key_id={}\naws_secret_access_key={}\n", KEYS[0].1, KEYS[1].1);
    fs::write(site.path(".aws/credentials"), profile).unwrap();
    fails(get().env("HOME", site.path(".")).envs(KEYS.map(|(name, _)| (name, ""))), "there are no credentials");
    assert_eq!([site.read("kept"), site.read("served/b/k")], [b"old"; 2]);
    assert_eq!(site.list("."), [".aws", "kept", "served"]);
    Ok(())
}

fn server_with_no_key_makes_one() -> Outcome {
    let mut site = Site::with(FARSIDE, &[], |serve| _ = serve.env_clear());
    let lines: Vec<String> = site.output.as_mut().lines().skip(1).take(2).map(Result::unwrap).collect();
    let printed = lines.iter().flat_map(|line| line.split(' ')).filter_map(|word| word.split_once('='));
    fails(&mut site.object(&["put", "-", "s3://b/k"]), "403");
    succeeds(site.object(&["put", "-", "s3://b/k"]).env_clear().envs(printed));
    Ok(())
}

fn full_disk_keeps_the_old_object() -> Outcome {
    const SMALL_DISK: [&str; 5] =
        ["-Urm", "sh", "-c", "mkdir served && mount -t tmpfs -o size=3m none served && exec \"$@\"", "sh"];
    let scratch = tempfile::tempdir().unwrap();
    if !command("unshare", scratch.path()).args(SMALL_DISK).arg("true").status().is_ok_and(|status| status.success()) {
        return Err("this machine does not allow a mount namespace");
    }
    let site = Site::with("unshare", &[], |serve| _ = serve.args(SMALL_DISK).arg(FARSIDE));
    let put = |key: &str, size| {
        fs::write(site.path("in"), pattern(size, size as u64)).unwrap();
        site.object(&["put", "in", key])
    };
    succeeds(&mut put("s3://b/k", 5 << 19));
    for size in [1 << 20, 2 << 20] {
        fails(&mut put("s3://b/k", size), "make room on the server's disk");
    }
    succeeds(&mut put("s3://b/small", 1 << 19));
    assert!(succeeds(&mut site.object(&["get", "s3://b/k"])) == pattern(5 << 19, 5 << 19));
    Ok(())
}
