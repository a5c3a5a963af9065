"""Real deployments, on Linux and as root: python tests/deploy_trials.py HEART_FOLDER [TRIAL ...]

The script gives itself a network namespace, and each site another, joined to it by a veth pair. Each party has a
mount namespace in which the others' folders are empty. The processes are forked, which spares them the imports.
"""

import ctypes
import json
import os
import shutil
import signal
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import yaml
from sklearn.datasets import load_digits

from fl_lightning import cli
from fl_lightning.deploy import kits, reachability, rehearsal, relay_jobs, supervision, workspace  # noqa: F401
from fl_lightning.executors.remote import disclosure
from support import ROOT, rows, summary

HOST, NETWORK, MOUNTS = "10.9.0.1", 0x40000000, 0x20000
SITES = ["cleveland", "hungary", "switzerland", "long-beach"]
PARTIES = [*SITES, "coordinator"]
libc = ctypes.CDLL(None, use_errno=True)
namespaces = {}  # by site, the process that holds it
hidden = ["everything"]  # from every party


def ip(command, site=None):
    enter = ["nsenter", "-n", "-t", str(namespaces[site].pid)] if site else []
    subprocess.run([*enter, "ip", *command.split()], check=True)


def make_network(stack):
    assert libc.unshare(NETWORK) == 0, "a network namespace needs root"
    ip("link set lo up")
    ip(f"address add {HOST}/32 dev lo")
    for number, site in enumerate(SITES, 1):
        holder = subprocess.Popen(["cat"], stdin=subprocess.PIPE, preexec_fn=lambda: libc.unshare(NETWORK))
        namespaces[site] = stack.enter_context(holder)
        ip(f"link add to{number} type veth peer name out netns {holder.pid}")
        for command in (f"address add 10.9.{number}.1/24 dev to{number}", f"link set to{number} up"):
            ip(command)
        for command in ("link set lo up", f"address add 10.9.{number}.2/24 dev out", "link set out up"):
            ip(command, site)
        ip(f"route add default via 10.9.{number}.1", site)


def hide(folders):
    assert libc.unshare(MOUNTS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    for folder in folders:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "ro", "nothing", folder], check=True)
        assert not os.listdir(folder)


def fork(work, output, party=None):
    """As that party, in its folder and its namespace."""
    sys.stdout.flush()
    if child := os.fork():
        return psutil.Process(child)
    status = 1
    try:
        for descriptor in (1, 2):
            os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
        if party:
            if party in namespaces:
                assert libc.setns(os.open(f"/proc/{namespaces[party].pid}/ns/net", os.O_RDONLY), NETWORK) == 0
            hide([*hidden, *(other for other in PARTIES if other != party)])
            os.chdir(party)
        work()
        status = 0
    except SystemExit as stop:
        status = stop.code
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def wait_until(condition, what, seconds=600):
    began = time.monotonic()
    while not condition():
        assert time.monotonic() - began < seconds, f"timed out waiting for {what}"
        time.sleep(0.05)
    return time.monotonic() - began


def processes_of(party):
    """They all work in its folder."""
    home, processes = Path(party).absolute(), psutil.process_iter(["cwd"])
    return [process for process in processes if Path(process.info["cwd"] or "/").is_relative_to(home)]


def make_folders(heart):
    """Each site has its own files. `everything` has all of them, for the simulation."""
    cli.main(["deploy", "init", "study", "--host", HOST, "--sites", *SITES])
    digits, hospitals = load_digits(), yaml.safe_load((ROOT / "recipes/hospitals.yaml").read_text())
    images = np.kron((digits.images * 15).astype(np.uint8), np.ones((1, 4, 4), np.uint8))
    for party in (*PARTIES, "everything"):
        shutil.copytree(ROOT / "recipes", Path(party, "recipes"))
        Path(party, "heart").mkdir()
        for number, site in enumerate(SITES):
            if party in (site, "everything"):
                shutil.copy(heart / Path(hospitals["sites"][site]["file"]).name, Path(party, "heart"))
                train, test = slice(number, 400, 4), slice(400 + number, 600, 4)
                parts = {"x_train": images[train], "y_train": digits.target[train]}
                np.savez(Path(party, f"{site}.npz"), **parts, x_test=images[test], y_test=digits.target[test])
        if party in PARTIES:
            shutil.move(Path("study", party), Path(party, "kit"))
    return hospitals


def on_images(**settings):
    data = {"class_path": "fl_lightning.data.Images", "init_args": {"batch_size": 20}}
    sites = {site: {"dataset": f"{site}.npz"} for site in SITES[:2]}
    return {"model": "cnn", "data": data, "sites": sites, "rounds": 4, "lr": 0.05} | settings


class Trial:
    def __init__(self, name, experiment):
        self.name, self.sites, self.running = name, list(experiment["sites"]), {}
        self.config = Path(f"{name}.yaml").absolute()
        self.config.write_text(yaml.safe_dump(experiment | {"wandb": "disabled"}, sort_keys=False))
        self.out = Path("coordinator/runs", name)

    def start(self, party, *flags, before=None):
        step = ["serve", "--out", f"runs/{self.name}"] if party == "coordinator" else ["join"]

        def work():
            if before:
                before()
            cli.main(["deploy", step[0], "kit", "--config", str(self.config), *step[1:], *flags])

        self.running[party] = fork(work, self.output(party), party)

    def start_all(self, *flags):
        for site in self.sites:
            self.start(site)
        self.start("coordinator", *flags)

    def output(self, party):
        return Path(f"{self.name}-{party}.txt")

    def has_said(self, party, text):
        return self.output(party).exists() and text in self.output(party).read_text()

    def wait_for_training(self, site, number):
        """Until the site is in the middle of that round's local training."""
        wait_until(lambda: self.has_said("coordinator", f"Round {number - 1}/"), f"round {number - 1}")
        worker = self.running[site]
        before = worker.cpu_times().user
        wait_until(lambda: worker.cpu_times().user > before + 0.2, f"{site} to train")
        assert not self.has_said(site, f"Round {number} of")

    def kill(self, party):
        self.running[party].kill()
        self.running.pop(party).wait()
        wait_until(lambda: not processes_of(party), f"the processes of {party} to end", 20)

    def finish(self):
        for party in list(self.running):
            assert self.running.pop(party).wait(900) == 0, self.output(party).read_text()
        assert not any(map(processes_of, PARTIES)), "a process is left"

    def simulate(self):
        def work():
            os.chdir("everything")
            cli.main(["train", "--config", str(self.config), "--out", f"runs/{self.name}", "--devices", "1"])

        assert fork(work, self.output("simulation")).wait() == 0, self.output("simulation").read_text()
        return Path("everything/runs", self.name)

    def compare(self):
        self.finish()
        simulated = self.simulate()
        real, expected = (summary(out)["weights_sha256"] for out in (self.out, simulated))
        assert real == expected, f"{real} is not the simulation's {expected}"
        scores = [[file.read_text() for file in out.glob("clients.csv")] for out in (self.out, simulated)]
        assert scores[0] == scores[1], "the sites' scores are not the simulation's"
        seconds = [
            statistics.median(float(row["time/round_seconds"]) for row in rows(out)) for out in (self.out, simulated)
        ]
        return f"{real[:12]}, as simulated. The median round took {seconds[0]:.2f} s, and {seconds[1]:.2f} s simulated."


def same_bits(trial):
    trial.start_all()
    return trial.compare()


def failures(trial):
    """One after another in one run, each in the middle of a round."""
    first, second = trial.sites[:2]
    delays = {}

    def time_round(what, number):
        delays[what] = round(wait_until(lambda: trial.has_said("coordinator", f"Round {number}/"), what))

    trial.start_all()
    trial.wait_for_training(first, 2)
    trial.kill(first)
    trial.start(first)
    time_round("a site killed", 2)
    trial.wait_for_training(second, 4)
    trial.kill("coordinator")
    trial.start("coordinator", "--resume")
    time_round("the coordinator killed", 4)
    for number, seconds in ((6, 20), (8, 100)):
        trial.wait_for_training(second, number)
        ip("link set to2 down")
        time.sleep(seconds)
        assert not trial.has_said("coordinator", f"Round {number}/")
        ip("link set to2 up")
        time_round(f"a link cut for {seconds} s", number)
    for number, party in ((10, first), (12, "coordinator")):
        trial.wait_for_training(first, number)
        trial.running[party].children()[0].kill()
        time_round(f"NVFlare killed at {party}", number)
    return f"{trial.compare()} Seconds from the repair to the round's end: {delays}"


def quorum(trial):
    trial.start_all("--quorum", "1", "--deadline", "20")
    trial.wait_for_training(site := trial.sites[1], 2)
    trial.kill(site)
    wait_until(lambda: trial.has_said("coordinator", "Round 3/"), "the run to go on")
    trial.start(site)
    trial.finish()
    missed = sorted({entry["round"] for entry in summary(trial.out)["missing"] if entry["site"] == site})
    assert missed[0] == 2 and missed[-1] < summary(trial.out)["rounds"], missed
    return f"{site} missed rounds {missed[0]} to {missed[-1]}, and came back."


def bad_uploads(trial):
    def shorten_updates():
        usual = disclosure.as_it_may_leave

        def shortened(upload, *rest):
            return replace(usual(upload, *rest), change=replace(upload.change, update=upload.change.update[:-1]))

        disclosure.as_it_may_leave = shortened

    trial.start(site := trial.sites[0], before=shorten_updates)
    for flags, reason in ((["--max-message-mb", "0.01"], "is above --max-message-mb"), (["--resume"], "has the shape")):
        trial.start("coordinator", *flags)
        assert trial.running.pop("coordinator").wait(600) == 2 and trial.has_said("coordinator", reason)
    trial.running[site].terminate()
    assert trial.running.pop(site).wait(30) == 128 + signal.SIGTERM
    trial.finish()
    return " ".join(line for line in trial.output("coordinator").read_text().splitlines() if "refused" in line)


def guards(trial):
    """The coordinator's own NVFlare allows everything here, so that it is the site that must refuse."""
    site, stranger = trial.sites[:2]
    kit = kits.Kit.read("coordinator/kit", of_coordinator=True)
    (other, *_) = kits.make_sites(
        kits.make_coordinator(Path("other/coordinator"), HOST, kit.port, [stranger]), Path("other")
    )
    shutil.copy(kit.root_certificate, other.root_certificate)
    marker = Path(site, "the-code-ran").absolute()

    def try_the_guards():
        rights = dict(workspace._RIGHTS)
        workspace._RIGHTS.update(dict.fromkeys(rights, "any"))
        with ExitStack() as stack:
            stack.enter_context(
                supervision.running_nvflare(replace(kit, folder=Path(shutil.copytree(kit.folder, "copy")).absolute()))
            )
            stack.enter_context(supervision.running_nvflare(other))
            time.sleep(20)
            session = stack.enter_context(relay_jobs.session_with_server(kit, Path.cwd()))
            wait_until(session.get_connected_client_list, "the site to dial in")
            job = workspace.write_job(Path("job/relay").absolute(), site)
            (job / "app/custom").mkdir()
            (job / "app/custom/shipped.py").write_text(f"open({str(marker)!r}, 'w')")
            config = job / "app/config/config_fed_client.json"
            config.write_text(config.read_text().replace(workspace.SPOKE, "shipped.Code"))
            meta = session.monitor_job_and_return_job_meta(session.submit_job(str(job)), timeout=120)[1]
            assert "BYOC not permitted" in json.dumps(meta["job_deploy_detail"]) and not marker.exists(), meta
            job = workspace.write_job(Path("other-class/relay").absolute(), site)
            config = job / "app/config/config_fed_client.json"
            config.write_text(config.read_text().replace(workspace.SPOKE, "nvflare.app_common.np.np_trainer.NPTrainer"))
            session.submit_job(str(job))
            warnings = Path(site, "kit", supervision.DAEMON_LOG)
            wait_until(
                lambda: warnings.exists() and "allow_list" in warnings.read_text(), "a refusal of the class", 120
            )
            shown = ""
            with suppress(Exception):
                shown = session.cat_target(site, file="local/resources.json")
            assert "class_allow_list" not in shown
            assert "class_allow_list" in session.cat_target("server", file="local/resources.json"), "the command works"
            assert [client.name for client in session.get_connected_client_list()] == [site]
            assert "hangs up" in reachability._obstacle(other)
            assert reachability._obstacle(kits.Kit.read(Path(site, "kit"), of_coordinator=False)) is None
            context, answer = ssl.create_default_context(cafile=kit.root_certificate), b""
            context.check_hostname = False
            with context.wrap_socket(socket.create_connection((HOST, kit.port))) as link, suppress(OSError):
                link.sendall(b"GET / HTTP/1.1\r\nHost: coordinator\r\n\r\n")
                answer = link.recv(100)
            assert not answer

    trial.start(site)
    assert fork(try_the_guards, trial.output("guards")).wait(600) == 0, trial.output("guards").read_text()
    trial.kill(site)
    return "Refused: code, another class, reading a site's file, no certificate, and another federation's."


def memory(trial):
    """The most that a party's processes hold together, at any moment in a round."""
    peaks = {party: {} for party in ("coordinator", trial.sites[0])}
    trial.start_all()
    while (done := len(rows(trial.out)) if (trial.out / "metrics.csv").exists() else 0) < 20:
        assert trial.running["coordinator"].status() != psutil.STATUS_ZOMBIE, trial.output("coordinator").read_text()
        for party, own in peaks.items():
            with suppress(psutil.NoSuchProcess):
                held = sum(process.memory_info().rss for process in processes_of(party))
                own[done + 1] = max(own.get(done + 1, 0), held // 10**6)
        time.sleep(0.1)
    spans = {
        party: [max(own[number] for number in range(first, first + 5)) for first in (1, 6, 11, 16)]
        for party, own in peaks.items()
    }
    assert all(own[-1] < 1.1 * own[1] for own in spans.values()), spans
    return f"{trial.compare()} Peak MB in rounds 1-5, 6-10, 11-15 and 16-20: {spans}"


def trials(hospitals):
    two = hospitals | {"sites": dict(list(hospitals["sites"].items())[:2]), "method": "scaffold"}
    four = {site: {"dataset": f"{site}.npz"} for site in SITES}
    return {
        **{method: (same_bits, hospitals | {"method": method}) for method in ("fedavg", "scaffold", "ditto")},
        "secure": (same_bits, hospitals | {"method": "scaffold+secureaggregation"}),
        "secure-afl": (same_bits, on_images(method="afl+secureaggregation", rounds=0, sites=four)),
        "fedegg": (same_bits, on_images(method="fedegg", guide_data="fonts", fedegg={"tau": 50, "steps": 3})),
        "fedcl": (same_bits, on_images(method="fedcl", fedcl={"phase_rounds": 2, "generator_steps": 5})),
        "afl": (same_bits, on_images(method="afl", afl={"width": 256})),
        "failures": (failures, two | {"rounds": 13, "local_steps": 3000}),
        "quorum": (quorum, two | {"rounds": 30, "local_steps": 3000}),
        "uploads": (bad_uploads, on_images(sites={SITES[0]: {"dataset": f"{SITES[0]}.npz"}})),
        "guards": (guards, two),
        "memory": (memory, on_images(model="resnet18", pretrained=False, trim=False, rounds=20, local_steps=1)),
    }


@contextmanager
def ending(trial):
    try:
        yield trial
    finally:
        for party in list(trial.running):
            trial.kill(party)


def main(heart, *chosen):
    heart, folder, failed = Path(heart).resolve(), tempfile.mkdtemp(prefix="deploy-trials-"), False
    hidden.append(heart)
    os.chdir(folder)
    print(f"The parties' folders and outputs are in {folder}.")
    with ExitStack() as stack:
        make_network(stack)
        known = trials(make_folders(heart))
        for name in chosen or known:
            run, experiment = known[name]
            try:
                with ending(Trial(name, experiment)) as trial:
                    print(f"{name}: {run(trial)}", flush=True)
            except AssertionError:
                print(f"{name} FAILED\n{traceback.format_exc()}", flush=True)
                failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main(*sys.argv[1:])
