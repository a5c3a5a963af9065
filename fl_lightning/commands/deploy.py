"""`fl-lightning deploy`: its command line, and the steps that it stands for."""

import argparse
import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fl_common.errors import UserError
from fl_lightning.experiment import flags

TAKE_SETTINGS = ("serve", "join", "rehearse")
LIMITS: dict[str, tuple[type, str]] = {
    "deadline": (
        float,
        "the seconds after which a silent site is asked again, with twice the time; it loses no work (default: 600)",
    ),
    "quorum": (int, "at the deadline, go on if this many sites have answered (default: wait for all)"),
    "min_samples": (int, "refuse to join if the training data or a held-out set has fewer samples (default: 10)"),
    "max_message_mb": (float, "refuse a message of more than this many megabytes (default: 1024)"),
}


def add_steps(parser: argparse.ArgumentParser) -> None:
    steps = parser.add_subparsers(dest="step", required=True, metavar="STEP")

    def step(name: str, text: str, folder: str | None, *limits: str) -> argparse.ArgumentParser:
        epilog = "Any flag of `train` applies." if name in TAKE_SETTINGS else None
        own = steps.add_parser(name, help=text, description=text, epilog=epilog, allow_abbrev=False)
        if folder:
            own.add_argument("folder", type=Path, help=folder)
        if name in TAKE_SETTINGS:
            own.add_argument(
                "--config", action="append", metavar="FILE", help="the experiment's YAML file, with its `sites:`"
            )
            flags.add_trust_flag(own)
        for limit in limits:
            kind, about = LIMITS[limit]
            own.add_argument(
                f"--{limit.replace('_', '-')}", type=kind, default=argparse.SUPPRESS, metavar="N", help=about
            )
        return own

    step("rehearse", "run the coordinator and every site on this machine, as a trial", None, *LIMITS)
    init = step(
        "init",
        "make a kit (a folder with keys and certificates) for the coordinator and for each site",
        "a new folder for the kits",
    )
    init.add_argument("--host", required=True, help="the host name or address at which sites reach the coordinator")
    init.add_argument("--port", type=int, default=8002, help="the one port that the sites must reach (default: 8002)")
    init.add_argument("--sites", nargs="+", required=True, metavar="SITE", help="the sites' names, as under `sites:`")
    init.add_argument(
        "--own-keys",
        action="store_true",
        help="make only the coordinator's kit; each site then makes its key with `request`",
    )
    step("request", "at a site, make its key and a request for its certificate", "a new folder, named after the site")
    sign = step("sign", "at the coordinator, sign a site's request", "the coordinator's kit")
    sign.add_argument("file", type=Path, help="the file that `request` made")
    accept = step("accept", "at a site, complete its kit with the signed answer", "the folder that `request` made")
    accept.add_argument("file", type=Path, help="the file that `sign` made")
    accept.add_argument(
        "--fingerprint",
        required=True,
        help="the fingerprint that `init` printed; get it through another channel than the file",
    )
    step("serve", "coordinate an experiment", "the coordinator's kit", "deadline", "quorum", "max_message_mb")
    step("join", "take part in an experiment as one site", "the site's kit", "min_samples", "max_message_mb")


def run_deploy(given: dict[str, Any]) -> None:
    if not find_spec("nvflare"):
        raise UserError('deploy needs NVFlare: pip install "fl-lightning[deploy]"')
    from fl_lightning.deploy import kits

    step, folder = given.pop("step"), given.pop("folder", Path()).expanduser()
    if step == "init":
        _init(folder, **given)
    elif step == "request":
        print(f"Send {kits.request(folder)} to the coordinator. The key stays in {folder}.")
    elif step == "sign":
        print(f"Send {kits.sign(kits.Kit.read(folder, of_coordinator=True), given['file'])} back to the site.")
    elif step == "accept":
        kit = kits.accept(folder, given["file"], given["fingerprint"])
        print(f"{folder} is the kit of {kit.name}, which will connect to {kit.host}:{kit.port}.")
    else:
        _run(step, folder, given)


def _init(study: Path, host: str, port: int, sites: list[str], own_keys: bool) -> None:
    from fl_lightning.deploy import kits

    if taken := [study / name for name in sites if (study / name).exists() and not own_keys]:
        raise UserError(f"{taken[0]} exists already. Keys are never overwritten.")
    coordinator = kits.make_coordinator(study / kits.COORDINATOR, host, port, sites)
    shown = shlex.quote(str(study / kits.COORDINATOR))
    if own_keys:
        site = sites[0]
        print(
            f"The coordinator's kit is {shown}. For each site:\n"
            f"  there: fl-lightning deploy request {site}\n"
            f"  here:  fl-lightning deploy sign {shown} {site}.request.zip\n"
            f"  there: fl-lightning deploy accept {site} {site}.signed.zip --fingerprint {coordinator.fingerprint}\n"
            "Send the sites the fingerprint through another channel than the files."
        )
        return
    kits.make_sites(coordinator, study)
    print(
        f"{study} has a kit for the coordinator, and one for each of {', '.join(sites)}. All their keys were made "
        "on this machine. If each site should make its key itself, use --own-keys."
    )


def _run(step: str, folder: Path, given: dict[str, Any]) -> None:
    from fl_lightning.deploy import kits, parties, rehearsal
    from fl_lightning.experiment.resolve import resolve
    from fl_lightning.experiment.settings import PRESETS

    limits = parties.Limits(**{name: given.pop(name) for name in LIMITS if name in given})
    config, trust_code = given.pop("config"), given.pop("trust_code")
    if step == "join" and (flag := next((name for name in ("out", "resume") if name in given), None)):
        raise UserError(
            f"--{flag} is only for `deploy serve`. A site keeps its state in its kit, and resumes by itself."
        )
    settings = resolve(given, PRESETS, config, trust_code=trust_code)
    if step == "rehearse":
        rehearsal.rehearse(settings, limits)
    elif step == "serve":
        parties.serve(kits.Kit.read(folder, of_coordinator=True), settings, limits)
    else:
        parties.join(kits.Kit.read(folder, of_coordinator=False), settings, limits)
