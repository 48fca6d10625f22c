import os
import shutil
import signal
import sys

import anvil
from tests.batch.rig import job, name_of, soon
from tests.support.model_server import HOLD, Refusal, calls, says
from tests.support.scripts import shell
from tests.support.waiting import is_running


def logs_once(then):
    return lambda request: then(request) if request.turn else calls(shell("echo once >> log"))


def hold(model, batch, count, *flags):
    """Start the batch, and wait until so many jobs have made their change and hang."""
    model.script = logs_once(lambda request: says("ok") if name_of(request) == "quick" else [HOLD])
    running = batch.start(*flags)
    soon(lambda: sum(r.turn and name_of(r) != "quick" for r in model.requests) == count)
    model.script = logs_once(lambda request: says("ok"))
    return running


def begun(model):
    return sorted(name_of(request) for request in model.requests if not request.turn)


def test_only_new_and_changed_jobs_run_and_failed_ones_when_asked(batch, model):
    model.script = lambda request: Refusal(400, "no") if name_of(request) == "bad" else says("ok")
    batch.write(job("same"), job("bad"), job("old", id="changes"), job("dropped"))
    assert batch.run().code == 1
    first = batch.results[0]
    model.script, model.requests[:] = lambda request: says("ok"), []
    batch.write(job("new"), job("changed", id="changes"), job("bad"), job("same"))
    assert (batch.run("--max-turns", "9").code, begun(model)) == (1, ["changed", "new"])
    batch.write(job("dropped"), job("bad"), job("same"))
    assert (batch.run("--retry-failed").code, begun(model)) == (0, ["bad", "changed", "new"])
    assert (batch.run().code, len(model.requests), batch.results[2]) == (0, 3, first)


def test_after_a_kill_and_a_new_first_line_each_job_goes_on_where_it_was(batch, model):
    set_up = "echo setup >> log"
    jobs = [job("quick", cwd="q"), job("a", cwd="w", setup=set_up), job("b", setup=set_up), job("later")]
    batch.write(*jobs)
    hold(model, batch, 2, "--jobs", "2").kill()
    batch.write(job("new", cwd="w", setup="echo new >> log"), *jobs)
    assert batch.run("--model", "openai::fixed").code == 0
    assert begun(model) == ["a", "b", "later", "new", "quick"]
    assert (batch.folder / "w/log").read_text().split() == ["setup", "once", "new", "once"]
    assert batch.patch(3).read_text().endswith("+setup\n+once\n")
    assert {r.body["model"] for r in model.requests if name_of(r) == "later"} == {"fixed"}


def test_ctrl_c_leaves_jobs_pending_in_their_sessions_and_a_second_batch_is_refused(batch, model):
    batch.write(job("a"), job("b", cwd="w"), job("c"))
    running = hold(model, batch, 2, "--jobs", "2")
    second, workers = batch.run(), running.workers()
    assert (second.code, "Another batch" in second.output) == (2, True)
    os.killpg(running.process.pid, signal.SIGINT)
    assert (running.wait().code, batch.statuses) == (1, ["pending"] * 3)
    assert not any(is_running(worker.pid) for worker in workers)
    sessions = [result["session_id"] for result in batch.results]
    assert (batch.run().code, begun(model)) == (0, ["a", "b", "c"])
    assert [result["session_id"] for result in batch.results[:2]] + [None] == sessions


def test_workers_stop_when_only_the_batchs_own_process_is_killed(batch, model):
    batch.write(job("a", cwd="w"))
    running = hold(model, batch, 1)
    (worker,) = running.workers()
    running.process.kill()
    assert (batch.run().code, begun(model), is_running(worker.pid)) == (0, ["a"], False)


def test_a_command_that_outlives_its_worker_is_ended_before_the_job_goes_on(batch, model):
    sleeps = "import ctypes, threading; threading.Timer(100, int).start(); ctypes.CDLL(None).pthread_exit(0)"
    lingers = (
        f"setsid sleep 100 & a=$!; env -i sleep 100 & b=$!; set -m; {sys.executable} -c '{sleeps}' & "
        "echo $$ $a $b $! > pids.tmp; mv pids.tmp pids; wait"
    )
    pids, alive = batch.folder / "w/pids", []

    def script(request):
        if request.turn:
            alive.extend(is_running(int(pid)) for pid in pids.read_text().split())
        return says("ok") if request.turn else calls(shell(lingers))

    model.script = script
    batch.write(job("a", cwd="w"))
    running = batch.start()
    soon(pids.exists)
    running.kill()
    assert all(is_running(int(pid)) for pid in pids.read_text().split())
    assert (batch.run().code, alive) == (0, [False] * 4)


def test_a_job_that_kills_its_worker_harms_no_other(batch, model):
    def script(request):
        if name_of(request) == "deadly":
            soon(lambda: any(r.turn for r in model.requests))
            return says("ok") if request.turn else calls(shell("kill -9 $PPID"))
        is_first = sum(r.turn for r in model.requests if name_of(r) == "other") == 1
        return logs_once(lambda _: [HOLD] if is_first else says("ok"))(request)

    model.script = script
    batch.write(job("deadly"), job("other", cwd="w"))
    done = batch.run()
    assert (done.code, begun(model), "signal 9" in done.output) == (0, ["deadly", "other"], True)


def test_without_its_session_a_repo_job_starts_again_and_one_in_place_is_not_repeated(batch, model):
    batch.write(job("a"), job("b", cwd="w"))
    hold(model, batch, 2).kill()
    assert batch.run(env={"ANVIL_HOME": str(batch.folder / "another home")}).code == 1
    assert (batch.statuses, begun(model)) == (["done", "failed"], ["a", "a", "b"])
    assert batch.patch(0).read_text().endswith("@@\n+once\n")
    assert "out of reach" in batch.results[1]["error"]


def test_a_job_whose_checkout_is_gone_starts_again_and_is_not_done_with_an_empty_patch(batch, model):
    batch.write(job("a"))
    hold(model, batch, 1).kill()
    shutil.rmtree(batch.out / "checkouts")
    assert (batch.run().code, begun(model)) == (0, ["a", "a"])
    assert batch.patch(0).read_text().endswith("@@\n+once\n")


def test_interrupted_jobs_go_on_after_their_folder_has_moved(batch, model):
    old, new = batch.folder / "old", batch.folder / "new"
    (old / "w").mkdir(parents=True)
    batch.file, batch.out = old / "jobs.jsonl", old / "out"
    batch.write(job("a", repo="../repo"), job("b", cwd="w"))
    hold(model, batch, 2).kill()
    old.rename(new)
    batch.file, batch.out = new / "jobs.jsonl", new / "out"
    assert (batch.run().code, begun(model), (new / "w/log").read_text()) == (0, ["a", "b"], "once\n")
    assert batch.patch(0).read_text().endswith("@@\n+once\n")


def test_a_setup_that_always_kills_its_worker_fails_alone(batch):
    batch.write(job("deadly", cwd="a", setup="kill -9 $PPID"), job("slower", cwd="b", setup="sleep 0.5"))
    assert (batch.run().code, batch.statuses) == (1, ["failed", "done"])
    assert "died 5 times during the setup" in batch.results[0]["error"]


def test_a_repo_job_whose_session_a_frozen_worker_holds_starts_again(batch, model):
    batch.write(job("a"))
    hold(model, batch, 1).kill()
    with anvil.Runtime(store=True) as frozen:
        held = frozen.load_session(frozen.list_sessions()[0].id)
        assert (batch.run().code, begun(model)) == (0, ["a", "a"])
    assert batch.results[0]["session_id"] != held.id
    assert batch.patch(0).read_text().endswith("@@\n+once\n")
