"""A batch and its workers on a real Postgres. Each worker has a home of its own."""

import os
import signal
import subprocess
import threading

import psycopg
import pytest

from tests.batch.rig import SLOW, job, name_of, soon
from tests.support.bubblewrap import require_bubblewrap
from tests.support.model_server import HOLD, Refusal, calls, says
from tests.support.scripts import read, shell
from tests.support.waiting import is_running

REMOTE = ("--processes", "0")


def worker_of(request):
    return request.headers["authorization"].rpartition("-")[2]


def asked(model):
    return [(worker_of(request), request.turn) for request in model.requests]


def hangs_on(name):
    def script(request):
        if not request.turn:
            return calls(shell("echo once >> a.txt"))
        return [HOLD] if worker_of(request) == name else says("ok")

    return script


def test_workers_that_share_no_folder_get_the_repository_and_send_back_patches(batch, model, repo, database):
    together = threading.Barrier(4)

    def script(request):
        if not request.turn:
            together.wait(SLOW)
        return says("ok") if request.turn else calls(shell("git log --format=%s >> a.txt; env | grep s3cret"))

    model.script = script
    workers = [batch.worker("x", database, "--jobs", "1"), batch.worker("y", database, "--jobs", "2")]
    batch.write(*(job(str(n)) for n in range(3)), job("in place", cwd="w"))
    running = batch.start(
        "--database", database, "--jobs", "1", "--model", "openai::chosen", env={"U": database}
    )
    assert running.wait().code == 0
    assert {request.body["model"] for request in model.requests} == {"chosen"}
    assert not any("s3cret" in result for request in model.requests for result in request.results)
    where = {name_of(request): worker_of(request) for request in model.requests}
    assert (where.pop("in place"), sorted(where.values())) == ("0123456789", ["x", "y", "y"])
    subprocess.run(["git", "apply", batch.patch(2)], cwd=repo, check=True)
    assert (repo / "a.txt").read_text() == "one\nfirst\n"
    for worker in workers:
        worker.process.send_signal(signal.SIGINT)
    assert [worker.wait().code for worker in workers] == [0, 0]
    assert not [path for name in "xy" for path in (batch.folder / name / "cache/batch").iterdir()]
    assert not any(b"s3cret" in path.read_bytes() for path in batch.out.rglob("*") if path.is_file())


def test_a_dead_workers_job_goes_on_where_its_session_is_and_else_from_a_fresh_checkout(
    batch, model, database
):
    model.script = lambda r: [HOLD] if r.turn and len(model.requests) < 5 else hangs_on("nobody")(r)
    batch.write(job("a"), job("b"))
    doomed = [batch.worker(name, database, "--jobs", "1") for name in "xy"]
    running = batch.start("--database", database, *REMOTE)
    soon(lambda: len(model.requests) == 4 and all(r.turn for r in model.requests[-1:]))
    soon(lambda: [result["usage"]["input_tokens"] for result in batch.results] == [1000, 1000])
    batch.worker("x", database)
    for worker in doomed:
        worker.kill()
    assert running.wait().code == 0
    assert sorted(result["usage"]["cost_usd"] for result in batch.results) == [2, 3]
    assert sorted(asked(model)[4:]) == [("x", 0), ("x", 1), ("x", 1)]
    assert all(batch.patch(n).read_text().endswith(" one\n+once\n") for n in range(2))


def test_a_worker_that_is_stopped_gives_its_job_back(batch, model, database):
    model.script = hangs_on("x")
    batch.write(job("a"))
    leaving = batch.worker("x", database)
    running = batch.start("--database", database, *REMOTE)
    soon(lambda: len(model.requests) == 2)
    batch.worker("y", database)
    leaving.process.terminate()
    assert (leaving.wait().code, running.wait().code) == (0, 0)
    assert asked(model) == [("x", 0), ("x", 1), ("y", 0), ("y", 1)]
    assert "silent" not in running.output


def test_a_worker_stops_with_the_batch_outlasts_its_kill_and_keeps_its_job(batch, model, database):
    released = threading.Event()
    model.script = hangs_on("x")
    batch.write(job("a"))
    batch.worker("x", database)
    running = batch.start("--database", database, *REMOTE)
    soon(lambda: len(model.requests) == 2)
    os.killpg(running.process.pid, signal.SIGINT)
    assert (running.wait().code, batch.statuses) == (1, ["pending"])
    assert model.requests[1].hung_up.wait(SLOW)
    model.script = lambda request: [lambda: released.wait(SLOW), *says("ok")]
    running = batch.start("--database", database)
    soon(lambda: len(model.requests) == 3)
    running.kill()
    released.set()
    assert (batch.run("--database", database).code, asked(model)) == (0, [("x", 0), ("x", 1), ("x", 1)])


def test_a_restart_of_the_database_fails_no_job(batch, model, database, postgres):
    released = threading.Event()
    model.script = lambda r: says("ok") if r.turn else [lambda: released.wait(SLOW), *calls(shell("true"))]
    batch.write(job("a"), job("b"))
    running = batch.start("--database", database, "--jobs", "1", "--requests-per-minute", "6000")
    soon(lambda: model.requests)
    postgres.stop()
    try:
        released.set()
        soon(lambda: "Waiting for it" in running.output)
    finally:
        postgres.start()
    assert (running.wait().code, len(model.requests)) == (0, 4)


def test_a_database_that_cannot_be_used_is_named_without_the_password(batch, database):
    batch.write(job("a"))
    wrong = database.replace("word@", "word2@")
    for done in (batch.run("--database", wrong), batch.command("worker", "--database", wrong).wait()):
        assert (done.code, "password authentication failed" in done.output) == (1, True)


def test_a_worker_that_fails_every_job_at_once_is_rested(batch, model, database):
    released = threading.Event()
    slow_answer = [lambda: released.wait(SLOW), *says("ok")]
    model.script = lambda request: Refusal(401, "bad key") if worker_of(request) == "x" else slow_answer
    batch.write(*(job(str(n)) for n in range(8)))
    batch.worker("x", database, "--jobs", "1")
    running = batch.start("--database", database, "--jobs", "1")
    soon(lambda: "It gets none" in running.output)
    released.set()
    assert (running.wait().code, batch.statuses.count("failed")) == (1, 3)


def test_the_sandbox_and_attempts_hold_on_a_worker_and_at_home(batch, model, database):
    require_bubblewrap()
    outside = batch.folder / "outside"
    work = f"git log --format=%s > x; touch {outside}; true"
    model.script = lambda request: says("ok") if request.turn else calls(shell(work))
    batch.write(*(job(name, check="test -s x", attempts=2) for name in "ab"))
    batch.worker("x", database, "--jobs", "1")
    flags = "--database", database, "--jobs", "1", "--sandbox", "--permission-mode", "acceptEdits"
    assert (batch.run(*flags).code, outside.exists()) == (0, False)
    assert {worker_of(request) for request in model.requests} == {"x", "0123456789"}
    assert all(batch.patch(n).read_text().endswith("@@\n+first\n") for n in range(2))


def test_the_rules_of_a_batch_add_to_those_in_a_workers_config(batch, model, database):
    (batch.folder / "x").mkdir()
    (batch.folder / "x/config.yaml").write_text("deny: ['Read(a.txt)']")
    batch.worker("x", database)
    model.script = lambda request: says("ok") if request.turn else calls(read("a.txt"), read("b.txt"))
    batch.write(job("a", setup="touch b.txt"))
    assert batch.run("--database", database, *REMOTE, "--deny", "Read(b.txt)").code == 0
    assert len(batch.results[0]["denied"]) == 2


def sql(database, statement):
    with psycopg.connect(database, autocommit=True) as connection:
        connection.execute(statement)


@pytest.mark.slow
def test_a_job_that_ends_while_the_database_is_read_only_is_not_lost(batch, model, database):
    released = threading.Event()
    model.script = lambda request: [lambda: released.wait(SLOW), *says("ok")]
    batch.write(job("a"))
    batch.worker("x", database)
    running = batch.start("--database", database, *REMOTE)
    soon(lambda: model.requests)
    try:
        sql(database, "ALTER SYSTEM SET default_transaction_read_only = on")
        sql(database, "SELECT pg_reload_conf()")
        released.set()
        soon(lambda: "read-only" in running.output)
    finally:
        sql(database, "ALTER SYSTEM RESET default_transaction_read_only")
        sql(database, "SELECT pg_reload_conf()")
    assert (running.wait().code, len(model.requests)) == (0, 1)


@pytest.mark.slow
def test_a_database_that_does_not_answer_keeps_nobody_from_stopping(batch, model, database):
    model.script = lambda request: [HOLD]
    batch.write(job("a"), job("b"))
    worker = batch.worker("x", database, "--jobs", "1")
    running = batch.start("--database", database, "--jobs", "1")
    soon(lambda: len(model.requests) == 2)
    processes = worker.workers()
    with psycopg.connect(database) as holder:
        holder.execute("LOCK anvil_batch.workflow_status, anvil_batch.batches")
        worker.process.kill()
        running.process.send_signal(signal.SIGINT)
        assert running.wait().code == 1
        soon(lambda: not any(is_running(process.pid) for process in processes))
    assert all(request.hung_up.wait(SLOW) for request in model.requests)
