import ast
import inspect
import json
import os
import shlex
import signal
import subprocess
import sys
from importlib import import_module

import pytest

from support.checkpoints import read_json, weight_bytes
from support.command import WEIGHTSMITH, weightsmith
from support.published import llama_shaped
from support.simulated import install_gpus
from weightsmith import Progress, frontend, jobs
from weightsmith_app.cli.commands import cli


def test_inspect_and_plan_print_the_contracts_keys_and_write_nothing(llama, tmp_path):
    found = json.loads(weightsmith("inspect", llama, "--json").stdout)
    assert [found[key] for key in ("family", "layers", "heads", "kv_heads")] == ["llama", 2, 4, 2]
    planned = json.loads(weightsmith("plan", llama, "-o", "out", "--format", "INT4-awq", "--json").stdout)
    assert (planned["ok"], planned["problems"], planned["recipe"]["format"]) == (True, [], "int4_awq")
    assert "model.safetensors" in weightsmith("plan", llama).stdout
    assert not list(tmp_path.iterdir())


def test_plan_prints_the_estimates_and_the_advice(tmp_path, capsys, bare_machine, monkeypatch):
    folder = llama_shaped(tmp_path / "[b] \x1b[2J", "70B")
    assert cli.main(["plan", str(folder), "--gpu", "H100"], standalone_mode=False) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "> 1 TP 1 x PP 1 67.7 GiB 10.0 GiB 2.8 GiB 80.5 GiB too big" in printed
    assert "TP 2 x PP 1 takes the fewest GPUs" in printed
    assert r"[b] \x1b[2J" in printed

    install_gpus(monkeypatch, 4)
    cli.main(["plan", str(folder), "--json", "--concurrency", "32"], standalone_mode=False)
    planned = json.loads(capsys.readouterr().out)
    assert (planned["serving"]["gpu"], planned["serving"]["recommended_layout"]["tp"]) == ("H100", 4)
    assert [check["name"] for check in planned["converting"]["checks"]] == ["GPU", "RAM", "Disk"]


def test_the_first_frame_needs_none_of_the_slow_imports():
    modules = ", ".join(f"weightsmith_app.{name}" for name in ("cli", "wizard.app", "wizard.screens.start"))
    code = f"import sys, {modules}; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not imported & {"pydantic", "weightsmith.planning", "huggingface_hub", "torch", "click"}


def test_the_help_names_gptq_and_awq_and_imports_no_planner():
    run = "cli.main(['--help'], standalone_mode=False); cli.main(['convert', '--help'], standalone_mode=False)"
    code = f"import sys; from weightsmith_app.cli.commands import cli; {run}; print(*sys.modules)"
    words = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert {"compat", "GPTQ", "AWQ-style"} <= words
    assert not words & {"gram", "weightsmith.planning", "huggingface_hub", "torch"}


def test_each_name_of_the_frontend_is_the_one_that_its_imports_declare():
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(frontend))) if isinstance(node, ast.ImportFrom)]
    homes = {alias.name: node.module for node in imports if node.level for alias in node.names}
    assert {*homes, "preload"} == set(frontend.__all__)
    for name, home in homes.items():
        assert getattr(frontend, name) is getattr(import_module(f"weightsmith.{home}"), name)


@pytest.mark.parametrize(
    ("words", "message"), [(["--tp", "3"], "TP sizes that work"), (["--format", "fp9"], "Did you mean fp8")]
)
def test_a_refusal_exits_2_in_json_too(words, message, llama, out):
    planned = json.loads(weightsmith("plan", llama, *words, "--json", exit_code=2).stdout)
    assert not planned["ok"]
    assert message in planned["problems"][0]
    assert message in weightsmith("convert", llama, "-o", out, *words, exit_code=2).stderr
    assert not out.exists()


def test_the_wizard_without_a_terminal_points_to_convert():
    assert "weightsmith convert" in weightsmith(exit_code=2).stderr
    assert "Did you mean 'convert'" in weightsmith("covnert", exit_code=2).stderr


def test_convert_run_and_verify_agree_in_a_folder_with_an_awkward_name(llama, tmp_path):
    out = tmp_path / "[bold] it's ünï [/x]".replace("/", "")
    result = weightsmith("convert", llama, "-o", out, "--calib-samples", 4, "--save-recipe", "saved.yaml", "--json")
    report = json.loads(result.stdout)
    public = dict.fromkeys(("model", "output", "command"))  # the saved report names no path
    assert report | public == read_json(out / "weightsmith-report.json") | public
    assert shlex.split(report["command"]) == ["vllm", "serve", str(out), "--max-model-len", "64"]
    assert "Convert  100%" in result.stderr

    weightsmith("run", "saved.yaml", "-o", "again")
    assert weight_bytes("again") == weight_bytes(out)
    printed = weightsmith("verify", out).stdout
    assert str(out) in printed
    assert f"{report['quality']['kl']:.4f}" in printed
    listed = json.loads(weightsmith("jobs", "--json").stdout)["jobs"]
    assert [(job["state"], job["output"]) for job in listed] == [("done", str(out)), ("done", str(tmp_path / "again"))]


SLOW = ("--format", "int4_awq", "--calib-samples", "600", "--no-verify")


def wait_until_working(job):
    next(event for event in job.follow() if isinstance(event, Progress) and event.stage == "gradients")


def test_a_detached_job_can_be_cancelled_and_a_killed_one_shows_as_interrupted(deep_llama, out):
    def start():
        job = jobs.find_job(
            json.loads(weightsmith("convert", deep_llama, "-o", out, *SLOW, "--detach", "--json").stdout)["id"]
        )
        assert job.state == "running"
        wait_until_working(job)
        return job

    cancelled = start()
    assert "cancelled" in weightsmith("cancel", cancelled.id[:6]).stdout
    assert "not running" in weightsmith("cancel", cancelled.id, exit_code=2).stderr
    killed = start()
    os.kill(killed.facts["pid"], signal.SIGKILL)
    assert "Interrupted" in weightsmith("attach", exit_code=130).stderr
    assert [job["state"] for job in json.loads(weightsmith("jobs", "--json").stdout)["jobs"]] == [
        "cancelled",
        "interrupted",
    ]
    assert not out.exists()


def test_ctrl_c_exits_130(deep_llama, out):
    def as_in_a_terminal():  # a test run in the background inherits an ignored SIGINT
        signal.signal(signal.SIGINT, signal.default_int_handler)

    command = [WEIGHTSMITH, "convert", deep_llama, "-o", out, *SLOW]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal) as process:
        next(line for line in process.stderr if line.startswith("Gradients"))
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert (process.returncode, out.exists()) == (130, False)


def test_leaving_prints_nothing_of_tritons():
    pytest.importorskip("triton")
    code = "import triton; from weightsmith_app.cli import main; main()"
    ended = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
