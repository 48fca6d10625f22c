"""Jobs that land on a branch: the merge queue, needs, canaries, pushes and the report."""

import signal
import socket
import subprocess
import threading

import pytest

from tests.batch.rig import SLOW, job, name_of, soon
from tests.batch.test_checkout import sh
from tests.batch.test_machines import REMOTE, worker_of
from tests.support.bubblewrap import require_bubblewrap
from tests.support.model_server import HOLD, Refusal, calls, says
from tests.support.scripts import in_turn, shell, task, write

pytestmark = pytest.mark.slow

PUSH = ("--branch", "work", "--push")


def works(**commands):
    """Each job runs one command for each of its prompts. By default it makes a file of its name."""

    def script(request):
        name, prompts = name_of(request).split()[0], len(request.said_by("user"))
        if (steps := commands.get(name, [f"echo 1 > {name}"])) is None:
            return Refusal(400, "NO")
        if request.body["messages"][-1]["role"] == "tool" or prompts > len(steps):
            return says(f"answer {prompts} of {name}")
        return calls(shell(steps[prompts - 1]))

    return script


def subjects(repo, branch="work"):
    return sh(repo, f"git log --reverse --format=%s main..{branch}").splitlines()


def column(batch, key):
    return [result[key] for result in batch.results]


CLASHING = works(
    a=["echo a >> a.txt; echo a > same"],
    b=["echo b >> a.txt"],
    c=["echo c > same", "echo more >> same", "echo ac > same"],
    d=["echo 1 > d", "mv d mended"],
    idle=["true"],
    last=["cat a.txt same > last"],
)
CLASHING_JOBS = [*map(job, "abcd"), job("idle"), job("last", needs=["c"], title="The\nlast")]
CHECK = ("--check", "touch by-the-check; ! { [ -e same ] && [ -e d ]; }")


def assert_all_landed(batch, model, repo):
    assert subjects(repo) == ["a", "b", "c", "d", "The last"]
    assert sh(repo, "git ls-tree --name-only work").split() == ["a.txt", "last", "mended", "same"]
    assert sh(repo, "git show work:last; git log -1 --format=%b work~2") == "one\na\nb\nac\nanswer 3 of c\n\n"
    assert column(batch, "repairs") == [0, 0, 2, 1, 0, 0]
    assert [commit for commit in column(batch, "commit") if commit] == sh(
        repo, "git rev-list --reverse main..work"
    ).split()
    assert "a.txt" in batch.results[1]["merged"][0]
    told = [request.said_by("user") for request in model.requests if name_of(request) == "c"][-1]
    assert 'the task "a"' in told[1]
    assert "markers are left in same" in told[2]
    assert column(batch, "usage")[2]["input_tokens"] == 6000
    assert {*(batch.out / "patches").iterdir()} == {batch.patch(n) for n in range(6)}


def test_changes_are_merged_repaired_and_checked_in_the_files_order(batch, model, repo):
    model.script = CLASHING
    batch.write(*CLASHING_JOBS)
    assert batch.run(*PUSH, *CHECK, "--no-store").code == 0
    assert_all_landed(batch, model, repo)
    assert not (batch.out / "checkouts").exists()
    assert batch.command("sessions", "--json").wait().output.count('"id"') == 0


@pytest.fixture
def served(repo):
    """The URL of the repository, at a ``git daemon`` that takes pushes."""
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def serve():
            while True:
                try:
                    connection = listener.accept()[0]
                except OSError:
                    return
                options = ["--inetd", "--export-all", "--enable=receive-pack", f"--base-path={repo.parent}"]
                with connection:
                    subprocess.run(
                        ["git", "daemon", "--log-destination=none", *options],
                        stdin=connection,
                        stdout=connection,
                        check=False,
                    )

        threading.Thread(target=serve, daemon=True).start()
        yield f"git://127.0.0.1:{listener.getsockname()[1]}/{repo.name}"
        listener.shutdown(socket.SHUT_RDWR)


def test_the_same_branch_comes_from_two_workers_that_share_no_folder(batch, model, repo, database, served):
    together = threading.Barrier(2)

    def script(request):
        if name_of(request) in "ab" and not request.turn:
            together.wait(SLOW)
        return CLASHING(request)

    model.script = script
    for name in "xy":
        batch.worker(name, database, "--jobs", "1")
    batch.write(*({**each, "repo": served} for each in CLASHING_JOBS))
    assert batch.run(*PUSH, *CHECK, "--database", database, *REMOTE).code == 0
    assert_all_landed(batch, model, repo)
    assert len({*map(worker_of, model.requests)}) == len({*column(batch, "worker")}) == 2
    shown = batch.command("show", batch.results[2]["session_id"]).wait()
    assert (shown.code, shown.output.count(" of c")) == (0, 3)


def test_what_cannot_land_fails_alone_keeps_its_patch_and_lands_on_top_when_mended(batch, model, repo):
    model.script = works(
        binary=["printf '\\0b' > a"],
        folder=["mkdir a; echo 1 > a/x"],
        hidden=["echo x >> .gitignore; touch x y"],
        bad=None,
    )
    needs_x = "[ -e x ] || [ ! -e y ]"
    lines = [job("bad"), job("a"), job("binary"), job("folder"), job("hidden", check=needs_x)]
    batch.write(*lines, job("next", needs=["bad"]), job("then", needs=["next"], cwd="w"))
    assert batch.run(*PUSH, "--repairs", "1").code == 1
    assert batch.statuses == ["failed", "done", "failed", "failed", "failed", "skipped", "skipped"]
    assert all("did not land" in batch.results[n]["error"] and batch.patch(n).read_bytes() for n in (2, 3, 4))
    first = sh(repo, "git rev-parse work")
    model.script = works()
    assert batch.run(*PUSH, "--retry-failed").code == 0
    assert subjects(repo) == ["a", "bad", "binary", "folder", "hidden", "next"]
    assert sh(repo, "git rev-parse work~5") == first
    assert column(batch, "usage")[2]["cost_usd"] == 5
    assert len([*(batch.out / "patches").iterdir()]) == 6


def test_a_kill_in_a_repair_repeats_no_request_that_had_ended(batch, model, repo):
    script = works(b=["echo 2 > a", "echo 3 > a"])
    model.script = lambda request: [HOLD] if request.turn == 3 else script(request)
    batch.write(job("a"), job("b"))
    running = batch.start(*PUSH)
    soon(lambda: len(model.requests) == 6)
    soon(lambda: "running" in batch.command("report", str(batch.out)).wait().output)
    running.kill()
    model.script = script
    assert (batch.run(*PUSH).code, len(model.requests)) == (0, 7)
    assert (subjects(repo), sh(repo, "git show work:a")) == (["a", "b"], "3\n")


def test_a_canary_without_a_branch_lands_later_and_is_not_run_again(batch, model, repo):
    model.script = works()
    batch.write(job("a", needs=["c"], branch="other"), job("b", meta=1), job("c"), job("d"))
    batch.run("--limit", "2")
    assert batch.statuses == ["pending", "done", "done", "pending"]
    assert "no job has the id 'z'" in batch.run("--only", "z").output
    batch.write(job("a", needs=["c"], branch="other"), job("b", meta=2), job("c"), job("d"))
    assert (batch.run(*PUSH).code, len(model.requests)) == (0, 8)
    assert (subjects(repo), subjects(repo, "other"), batch.results[1]["meta"]) == (["b", "c", "d"], ["a"], 2)


def test_a_rejected_push_says_why_and_a_command_that_was_cut_short_waits_to_be_asked(batch, model, repo):
    model.script = works()
    batch.write(job("a", title="Add a", env={"WORD": "hello"}, check='[ "$WORD" = hello ]'))
    hook, log, gate = repo / ".git/hooks/pre-receive", batch.folder / "log", batch.folder / "gate"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text("#!/bin/sh\necho NOT TODAY >&2; exit 1\n")
    hook.chmod(0o755)
    said = 'echo "$ANVIL_BASE $ANVIL_TITLE $(cat a "$ANVIL_BODY_FILE") $(git rev-parse --abbrev-ref @{u})"'
    flags = (*PUSH, "--after-push", f"{said} >> {log}; [ -e {gate} ] || sleep 600")
    rejected = batch.run(*flags)
    assert (rejected.code, "NOT TODAY" in rejected.output, log.exists()) == (1, True, False)
    hook.unlink()
    running = batch.start(*flags)
    soon(lambda: log.exists() and "origin" in log.read_text())
    running.process.send_signal(signal.SIGINT)
    assert running.wait().code == 1
    gate.touch()
    assert "cut short" in batch.run(*flags).output
    assert log.read_text() == "main Add a 1\nanswer 1 of a origin/work\n"
    assert [batch.run(*flags, "--retry-after-push").code for _ in range(2)] == [0, 0]
    assert (log.read_text().count("main"), subjects(repo)) == (2, ["Add a"])


def test_the_check_of_a_commit_is_confined_like_the_sessions_own(batch, model, repo):
    require_bubblewrap()
    model.script = works()
    batch.write(job("a", check=f"touch {repo}/escaped; test -e a"))
    assert batch.run(*PUSH, "--sandbox").code == 0
    assert (subjects(repo), (repo / "escaped").exists()) == (["a"], False)


def test_a_branch_is_made_from_a_partial_clone_with_nested_submodules_and_large_files(batch, model, repo):
    sh(
        batch.folder,
        "git config --global protocol.file.allow always; git lfs install --skip-repo;"
        "for n in inner lib; do (git init -q $n; cd $n; echo $n > x; git add x; git commit -qm x); done;"
        "git -C lib submodule add -q ../inner; git -C lib commit -qm inner; cd repo;"
        "git submodule add -q ../lib; mkdir far; echo far > far/x; git add .; git commit -qm more;"
        "git config uploadpack.allowFilter true; git clone -q "
        "--filter=blob:none --sparse file://$PWD ../thin;"
        "git lfs track '*.bin'; echo large > x.bin; git add .; git commit -qm large",
    )
    model.script = works(a=["cat far/x lib/x lib/inner/x > a"], b=["cp x.bin b"])
    batch.write(job("a", repo="thin", check="test -e lib/inner/x"), job("b", setup="git lfs pull"))
    assert batch.run(*PUSH).code == 0
    assert sh(batch.folder, "git -C thin show work:a; git -C repo show work:b") == "far\nlib\ninner\nlarge\n"
    assert column(batch, "files") == [["a"], ["b"]]


def test_the_report_gives_the_end_of_a_failure_and_keeps_text_as_text(batch, model):
    model.script = works(a=["echo '<script>' > a"])
    batch.write(job("a", id="<b>\x1b[2J"), job("b", check="echo BANNER; seq 500; echo CAUSE$((1)); false"))
    assert "Job b failed" in (ended := batch.run().output)
    table = batch.command("report", str(batch.out)).wait().output
    assert (table in ended, "CAUSE1" in table, "\x1b" in table) == (True, True, False)
    assert (
        batch.command("report", str(batch.out), "--html", str(page := batch.folder / "page")).wait().code == 0
    )
    assert "<ins>+&lt;script&gt;</ins>" in page.read_text()
    assert "<b>\\x1b" not in page.read_text()
    assert batch.command("report", str(batch.folder)).wait().code == 2


def test_a_job_that_was_denied_its_work_says_so_and_so_does_a_push_of_nothing(batch, model):
    model.script = works()
    batch.write(job("a"))
    output = batch.run(*PUSH, "--permission-mode", "default").output
    assert ("Denied: " in output, "echo 1 > a" in output, "Nothing was pushed" in output) == (True,) * 3


def test_a_secret_that_a_job_adds_is_in_no_patch_or_page_and_its_work_is_kept(batch, model):
    (batch.folder / "key").write_text(key := "sk-s3cret-of-this-batch")
    model.script = works(a=[f"cp {batch.folder}/key leak"])
    batch.write(job("a"))
    assert batch.run(*PUSH, env={"OPENAI_API_KEY": key}).code == 1
    assert "adds a secret to leak" in batch.results[0]["error"]
    batch.command("report", str(batch.out), "--html", str(page := batch.folder / "page")).wait()
    assert (batch.results[0]["patch"], key in page.read_text()) == (None, False)
    assert [path.read_text() for path in (batch.out / "checkouts").rglob("leak")] == [key]


def test_the_output_after_a_push_holds_no_key_of_any_source(batch, model, configure):
    (batch.folder / "key").write_text("s3cret-from-a-command\n")
    configure(
        "no_bifrost: true\nproviders:\n"
        f"  openai: {{api_key_command: cat {batch.folder}/key}}\n"
        f"  other: {{base_url: '{model.url}', api_key_env: PLAIN}}"
    )
    model.script = works()
    batch.write(job("a"))
    said = f"echo keys $(cat {batch.folder}/key) $PLAIN"
    done = batch.run(*PUSH, "--after-push", said, env={"PLAIN": "s3cret-from-a-variable"})
    assert (done.code, "work: keys [redacted] [redacted]" in done.output) == (0, True)


def test_a_worker_that_has_made_no_request_redacts_the_key_of_a_command(batch, model, configure):
    (batch.folder / "key").write_text("s3cret-from-a-command\n")
    configure(f"no_bifrost: true\nproviders: {{openai: {{api_key_command: cat {batch.folder}/key}}}}")
    model.script, leak = works(), f"cat {batch.folder}/key; false"
    batch.write(job("a"), job("b", setup=leak))
    batch.run("--only", "b")
    batch.run()
    batch.run("--branch", "work", "--check", leak, "--repairs", "0")  # Only the commit is checked.
    assert [error.split()[-1] for error in column(batch, "error")] == ["[redacted]"] * 2


TRACK = "git lfs install --skip-repo; git lfs track '*.bin'; echo 0 > x.bin; git add .; git commit -qm large"


def test_large_files_land_as_pointers_and_their_content_reaches_checks_and_the_remote(batch, model, repo):
    sh(repo, TRACK)
    model.script = works(
        a=["echo a >> x.bin; mkdir d; printf '\\0new' > d/new.bin; touch empty.bin"],
        b=["echo b >> x.bin; echo b > b.bin", "echo b >> x.bin; cp b.bin seen"],
        same=["git lfs smudge < x.bin > y; mv y x.bin"],
    )
    pulling = {"setup": "git lfs pull", "check": "! grep -r oid --include='*.bin' ."}
    batch.write(job("a", **pulling), job("b", **pulling), job("same", needs=["b"]))
    batch.run("--branch", "work", "--only", "a")
    assert sh(batch.out, "git -C branches/*.git show work:x.bin").startswith("version https://git-lfs")
    assert batch.run(*PUSH).code == 0
    assert (subjects(repo), column(batch, "repairs")) == (["a", "b"], [0, 1, 0])
    for name in "work~:x.bin", "work:x.bin", "work:d/new.bin", "work:b.bin":
        assert sh(repo, f"git show {name}").startswith("version https://git-lfs")
    sh(batch.folder, "git clone -q -b work file://$PWD/repo fresh")
    read = "cat x.bin d/new.bin empty.bin seen; git status -s; git checkout -q HEAD~; cat x.bin"
    assert sh(batch.folder / "fresh", read) == "0\na\nb\n\0newb\n0\na\n"
    sh(repo, f"git apply '{batch.patch(0)}'")
    assert (repo / "x.bin").read_text() == "0\na\n"


def test_the_content_of_a_pointer_that_a_job_made_does_not_go_with_its_checkout(batch, model, repo):
    sh(repo, f"{TRACK}; echo old > old.psd; git add .; git commit -qm plain")
    add = "echo new > new.psd; git add .; git commit -qm new"
    track = "git lfs track '*.psd'; git commit -qm track .gitattributes"
    model.script = works(a=[f"{add}; {track}; git lfs migrate import --yes --no-rewrite new.psd old.psd"])
    batch.write(job("a"))
    assert batch.run(*PUSH).code == 0
    assert sh(repo, "git show work:new.psd work:old.psd").count("oid sha256:") == 2
    sh(batch.folder, "git clone -q -b work file://$PWD/repo fresh")
    assert sh(batch.folder / "fresh", "cat *.psd") == "new\nold\n"


def test_large_files_are_not_sent_where_a_job_says(batch, model, repo):
    sh(repo, f"{TRACK}; git init -q --bare ../elsewhere")
    redirect = f"git config -f .lfsconfig lfs.url file://{batch.folder}/elsewhere"
    model.script = works(a=[f"echo a > x.bin; {redirect}"])
    batch.write(job("a"))
    refused = batch.run(*PUSH)
    assert (refused.code, ".lfsconfig" in refused.output, sh(repo, "git branch -l work")) == (1, True, "")


def test_a_job_whose_edits_were_all_denied_fails_and_can_be_retried(batch, model, repo):
    model.script = lambda request: says("ok") if request.turn else calls(write(name_of(request), "1"))
    batch.write(job("a"), job("b", needs=["a"]))
    assert (batch.run(*PUSH, "--permission-mode", "default").code, batch.statuses) == (
        1,
        ["failed", "skipped"],
    )
    assert "edits were denied" in batch.results[0]["error"]
    assert (batch.run(*PUSH, "--retry-failed").code, subjects(repo)) == (0, ["a", "b"])


def test_a_job_whose_only_change_is_one_that_a_lane_could_not_land_fails(batch, model):
    model.script = in_turn(
        calls(task("x", permission_mode="worktree")),
        lanes=lambda _, request: says("ok") if request.turn else calls(write("new")),
    )
    batch.write(job("a"))
    assert batch.run("--permission-mode", "default", "--worktree-lanes").code == 1
    assert "is kept (new)" in batch.results[0]["error"]


def test_a_push_does_not_bring_back_a_commit_that_someone_dropped(batch, model, repo):
    model.script = works()
    batch.write(job("a"), job("b"))
    assert batch.run(*PUSH).code == 0
    sh(repo, "git branch -f work work~")
    batch.write(job("a"), job("b"), job("c"))
    refused = batch.run(*PUSH)
    assert (refused.code, "Someone else has changed" in refused.output, subjects(repo)) == (1, True, ["a"])
    sh(repo, f"git branch -f work {batch.results[1]['commit']}")
    assert (batch.run(*PUSH).code, subjects(repo)) == (0, ["a", "b", "c"])
