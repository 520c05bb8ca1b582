"""The doctor, over real ssh."""

import json
import os
import signal
from pathlib import Path

from support.doctor import findings, hanging, problems, stand_ins


def test_one_pass_finds_the_trouble_of_each_host(lab, tmp_path):
    healthy, shy, tunnelled, slow, misplaced, bare, walled, down = (lab.box() for _ in range(8))
    shy.dial_out_only()
    tunnelled.firewall(outgoing=["tcp sport != 22 drop"])
    slow.run("tc", "-batch", "-", input="qdisc add dev eth0 root tbf rate 8mbit burst 8k limit 1m")
    walled.firewall(outgoing=["tcp sport != 22 reject with tcp reset"])
    down.kill()
    cluster = lab.cluster(
        lab.entry(healthy, interface="eth1"),
        shy,
        lab.entry(tunnelled, tunnel=True),
        slow,
        lab.entry(misplaced, path="/no/such/folder"),
        lab.entry(bare, devices=[0], interface="ib0"),
        walled,
        down,
        env=stand_ins(tmp_path / "stand-ins"),
    )
    found = json.loads(lab.paceline("doctor", "--cluster", cluster, "--json").finish(1).out)

    def text(box, check):
        [finding] = findings(found, box.name, check)
        return finding["text"]

    assert problems(found) == {
        *((box.name, "peers", "warning") for box in (healthy, slow, bare)),
        (misplaced.name, "path", "error"),
        (bare.name, "devices", "error"),
        (bare.name, "interface", "error"),
        (walled.name, "coordinator", "error"),
        (down.name, "ssh", "error"),
    }
    assert all(("fix" in each) == (each["status"] != "ok") for each in found["findings"])
    assert text(healthy, "coordinator").startswith(f"reached at {lab.head.address}:")
    ours = healthy.addresses["eth1"]
    assert f"from {ours}, cannot reach box2 ({shy.address})" in text(healthy, "peers")
    assert text(shy, "peers") == f"from {shy.address}, 3 hosts reached"
    assert "tunnel" in text(tunnelled, "coordinator") and "Mbit/s" in text(tunnelled, "bandwidth")
    [link] = findings(found, slow.name, "bandwidth")
    assert link["status"] == "warning" and 0 < link["values"]["up_bytes_per_s"] < 3e6
    assert "has no folder /no/such/folder" in text(misplaced, "path")
    assert "hosts[5].devices lists GPU 0, but box6 has no GPU" in text(bare, "devices")
    assert f"{lab.head.address}:" in text(walled, "coordinator")
    assert "Connection refused" in text(down, "ssh")
    lab.assert_boxes_are_idle()


def test_ctrl_c_with_hosts_that_hang_shows_the_rest_and_leaves_nothing(lab, tmp_path):
    stuck, silent = lab.box(), lab.box()
    silent.cut_off()
    env = stand_ins(tmp_path / "stand-ins", first=hanging(flag := tmp_path / "hanging"))
    job = lab.paceline(
        "doctor", "--json", "--cluster", lab.cluster(lab.entry(stuck, tunnel=True, env=env), silent)
    )
    job.wait_for(flag.exists, "torch to hang")
    sockets = [word for word in stuck.run("cat", "/proc/net/unix").split() if "paceline" in word]
    os.killpg(job.process.pid, signal.SIGINT)
    found = json.loads(job.finish(130).out)
    assert problems(found) == {(stuck.name, "versions", "error"), (silent.name, "ssh", "error")}
    assert findings(found, stuck.name, "coordinator")[0]["status"] == "ok"
    lab.assert_boxes_are_idle()
    assert sockets and not any(Path(each).exists() for each in sockets)
