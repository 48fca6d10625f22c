import itertools
import json
import os
import pty
import subprocess
import threading
import time
from pathlib import Path

from tests.batch.rig import FREE, SLOW, job, name_of, soon
from tests.support.editor import ANVIL
from tests.support.model_server import HOLD, Refusal, calls, says
from tests.support.scripts import read, shell, write
from tests.test_docs import run_example


def test_each_job_has_a_line_in_the_files_order_and_a_patch_inside_the_folder(batch, model, repo, command):
    last_has_ended = threading.Event()

    def script(request):
        if not request.turn:
            return calls(write("x", name_of(request)))
        if name_of(request) == "first":
            last_has_ended.wait(SLOW)
        return says(f"did {name_of(request)}\u2028")

    model.script = script
    ids = ["../../escape", 7, "7", "A" * 5000]
    batch.write(*(job(name, id=given) for name, given in zip(["first", *"bcd"], ids, strict=True)))
    running = batch.start()
    soon(lambda: (batch.out / "results.jsonl").exists() and batch.statuses == ["pending", *["done"] * 3])
    last_has_ended.set()
    assert running.wait().code == 0
    assert [(r["id"], r["result"][4]) for r in batch.results] == list(zip(ids, "fbcd", strict=True))
    assert len({batch.patch(n) for n in range(4)} & set((batch.out / "patches").iterdir())) == 4
    assert not (Path(os.environ["ANVIL_HOME"]) / "snapshots").exists()
    assert not list(batch.out.rglob("a.txt")) + list(repo.glob("x"))
    subprocess.run(["git", "apply", batch.patch(2)], cwd=repo, check=True)
    assert (repo / "x").read_text() == "c"
    of_p = json.loads(command("-p", "go", "--output-format", "json").stdout)
    assert list(batch.results[0])[: len(of_p) + 4] == ["id", "status", *of_p, "patch", "repo"]
    printed = run_example("model_patch", repo, batch.out, "m", page="docs/batch.rst").splitlines()
    prediction = {"instance_id": 7, "model_name_or_path": "m", "model_patch": batch.patch(1).read_text()}
    assert (len(printed), json.loads(printed[1])) == (4, prediction)


def test_each_way_to_fail_is_named_and_harms_no_other_job(batch, model):
    replies = {"refused": Refusal(400, "NOT TODAY"), "slow": [HOLD], "endless": calls(read("a.txt"))}
    replies["dear"] = replies["endless"]
    model.script = lambda request: replies.get(name_of(request), says("fine"))
    causes = {
        "NOT TODAY": job("refused"),
        "timed out after 0.2 s": job("slow", timeout_secs=0.2),
        "timed out after 0.1 s": job("slow setup", setup="sleep 100", timeout_secs=0.1),
        "--max-turns": job("endless", max_turns=2),
        "--max-cost-usd": job("dear", max_cost_usd=1),
        "exit code 3.\nBROKEN true": job("setup", setup="echo BROKEN$OPENAI_API_KEY $GIT_EDITOR; exit 3"),
        "RED": job("check", check="echo RED; false"),
        "validation_error": job("schema", response_schema={"type": "object"}),
        "cannot be cloned": job("no repo", repo="gone"),
        "top folder": job("no top", repo="."),
        "no commit 'gone'": job("no revision", revision="gone"),
        "not a directory": job("no cwd", cwd="soon gone"),
        "Unknown provider": job("no model", model="nobody::x"),
    }
    batch.write(*causes.values(), job("good", model="openai::other"))
    (batch.folder / "soon gone").rmdir()
    done = batch.run()
    assert (done.code, batch.statuses) == (1, ["failed"] * len(causes) + ["done"])
    assert [cause for cause, r in zip(causes, batch.results, strict=False) if cause not in r["error"]] == []
    assert "sk-test" not in done.output + json.dumps(batch.results)
    assert [r.body["model"] for r in model.requests if name_of(r) == "good"] == ["other"]
    assert sum(name_of(request) == "endless" for request in model.requests) == 2


def test_settings_are_defaults_that_a_line_overrides(batch, model, command):
    (batch.folder / "schema.json").write_text('{"type": "array"}')
    model.script = lambda request: says("[]" if name_of(request)[0] == "a" else "{}")
    batch.write(job("a"), job("b", check="true", response_schema={"type": "object"}))
    flags = "--check", "test -f a.txt", "--response-schema", str(batch.folder / "schema.json"), "--no-store"
    assert batch.run(*flags).code == 0
    outputs = [(r["check"]["command"], r["structured_output"]["validated_output"]) for r in batch.results]
    assert outputs == [("test -f a.txt", []), ("true", {})]
    assert "session" not in command("sessions", "--json").stdout.replace("sessions", "")


def test_a_question_is_refused_since_nobody_is_there(batch, model):
    model.script = lambda request: says("ok") if request.turn else calls(shell("touch x"))
    batch.write(job("a", cwd="work"))
    assert batch.run("--permission-mode", "default").code == 0
    assert [call["tool"] for call in batch.results[0]["denied"]] == ["run_shell_command"]


def test_jobs_run_as_many_at_once_as_asked_over_every_process(batch, model):
    together, lock, flying, peak = threading.Barrier(3), threading.Lock(), set(), []

    def script(request):
        with lock:
            flying.add(name_of(request))
            peak.append(len(flying))
        if not request.turn:
            together.wait(SLOW)
            return calls(shell("echo $PPID"))
        flying.remove(name_of(request))
        return says(request.results[0])

    model.script = script
    batch.write(*(job(str(n), cwd=str(n)) for n in range(9)))
    assert batch.run("--jobs", "3", "--processes", "2").code == 0
    assert (max(peak), len({result["result"] for result in batch.results})) == (3, 2)


def test_jobs_with_one_cwd_take_turns_however_it_is_spelled(batch, model):
    model.script = lambda r: says("ok") if r.turn else calls(shell(f"echo {name_of(r)} >> log"))
    (batch.folder / "work").mkdir()
    (batch.folder / "link").symlink_to("work")
    spellings = ["work", "link", "./work/", str(batch.folder / "work")]
    batch.write(*(job(str(n), cwd=cwd, setup=f"echo {n} >> log") for n, cwd in enumerate(spellings)))
    assert batch.run("--processes", "2").code == 0
    assert (batch.folder / "work/log").read_text().split() == list("00112233")
    assert "patch" not in batch.results[0]
    assert (Path(os.environ["ANVIL_HOME"]) / "snapshots").exists()


def test_every_request_of_every_process_waits_for_its_turn(batch, model):
    times = []

    def script(request):
        times.append(time.monotonic())
        return says("ok") if request.turn else calls(read("a.txt"))

    model.script = script
    batch.write(*(job(str(n)) for n in range(5)))
    started = time.monotonic()
    assert batch.run("--processes", "2", "--jobs", "6", "--requests-per-minute", "120").code == 0
    assert len(times) == 10
    assert times[-1] - started > 4.5
    assert sum(b - a > 0.25 for a, b in itertools.pairwise(times)) >= 5  # A busy machine bunches some.


def test_the_total_cost_stops_a_job_between_requests_and_a_higher_one_goes_on(batch, model):
    model.script = lambda request: says("ok") if request.turn else calls(shell("echo once >> log"))
    batch.write(*(job(name, cwd=name, setup="echo setup >> log") for name in "abc"))
    for _ in range(2):  # What earlier runs spent counts.
        done = batch.run("--jobs", "1", "--max-total-cost-usd", "3")
        assert (done.code, batch.statuses, len(model.requests)) == (1, ["done", "pending", "pending"], 3)
        assert "spent $3, of a limit of $3" in done.output
    assert not (batch.folder / "c/log").exists()
    assert "$6.00" in batch.run("--max-total-cost-usd", "6").output
    assert [(r["status"], r["usage"]["cost_usd"]) for r in batch.results] == [("done", 2)] * 3
    assert (batch.folder / "b/log").read_text() == "setup\nonce\n"


def test_a_request_that_waited_for_its_turn_does_not_start_past_the_total_cost(batch, model):
    model.script = lambda request: says("ok")
    batch.write(*(job(name, cwd=name) for name in "abcd"))
    done = batch.run("--requests-per-minute", "40", "--max-total-cost-usd", "1")
    assert (done.code, "failed" in batch.statuses) == (1, False)
    assert len(model.requests) < 4  # It is one, unless a busy machine holds back the first reply.


def test_a_total_cost_needs_a_price(batch, model):
    batch.write(job("a"))
    done = batch.run("--max-total-cost-usd", "1", "--model", "openai::unpriced")
    assert (done.code, batch.statuses, model.requests) == (1, ["pending"], [])
    assert "needs the price of openai::unpriced" in done.output


def test_a_job_that_names_a_model_without_a_price_fails_alone(batch, model):
    batch.write(job("a", model="openai::unpriced"), job("b"))
    done = batch.run("--max-total-cost-usd", "9", "--jobs", "1")
    assert (batch.statuses, len(model.requests)) == (["failed", "done"], 1)
    assert "needs the price of openai::unpriced" in done.output


def test_a_terminal_shows_counts_cost_and_time_left_and_no_escape_of_a_jobs(batch, model):
    released, shown = threading.Event(), b""

    def script(request):
        if name_of(request) == "last":
            released.wait(SLOW)
        return Refusal(400, "no") if name_of(request) == "bad" else says("ok")

    model.script = script
    batch.write(job("good"), job("bad", id="[red]\x1b]0;title\x9b"), job("last"))
    ours, theirs = pty.openpty()
    arguments = [*ANVIL, "batch", batch.file, "--out", batch.out, *FREE]
    with subprocess.Popen(arguments, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}):
        while b"1 done, 1 failed, 1 running, 0 pending, $1.00, 0:" not in shown:
            shown += os.read(ours, 4096)
        released.set()
    os.close(ours), os.close(theirs)
    assert ("━" in shown.decode(), b"[red]" in shown, b"\x1b]" in shown) == (True, True, False)
    assert "\x9b" not in shown.decode()
