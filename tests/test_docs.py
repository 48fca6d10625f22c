"""Runs the manual's examples as they are printed, and checks that it leaves nothing public out."""

import json
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import anvil
import anvil.testing
from anvil.cli import flags
from anvil.config.settings import load_settings
from tests.simulation.verdict import RULES
from tests.support.model_server import Refusal, calls, says
from tests.support.scripts import in_turn, shell, task, write

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.rst", *sorted(ROOT.glob("docs/*.rst"))]
FINDING = {"file": "a.py", "line": 1, "problem": "Divides by zero."}


def blocks(page, language):
    found = re.findall(rf"code-block:: {language}\n\n((?:   .*\n|\n)+)", (ROOT / page).read_text())
    return [textwrap.dedent(block) for block in found]


def run_example(containing, cwd, *arguments, page="docs/library.rst", code=0):
    (program,) = [block for block in blocks(page, "python") if containing in block]
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == code, done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def without_bifrost(configure):
    configure("no_bifrost: true")


@pytest.fixture
def change(repo):
    """A branch that brings a bug, and a reviewer of its own."""
    (repo / ".claude/agents").mkdir(parents=True)
    (repo / ".claude/agents/bug-hunter.md").write_text("---\ndescription: x\n---\nPLANTED")
    (repo / "a.py").write_text("1 / 0\n")
    commands = (
        "git commit -q --allow-empty -m base && git switch -qc change && git add . && git commit -qm change"
    )
    subprocess.run(commands, shell=True, cwd=repo, check=True)
    return repo


def reviewers(report, failing=None, base="main"):
    def lane(name, request):
        if name == failing:
            return Refusal(400, "down")
        diff = ("git_inspect", {"operation": "diff", "revision": f"{base}...HEAD", "path": "a.py"})
        return says(request.results[0]) if request.turn else calls(diff)

    step = calls(task("bugs", "bug-hunter"), task("security", "security-reviewer"))
    return in_turn(step, says(json.dumps(report)), lanes=lane)


def test_the_first_example(model, repo):
    model.script = in_turn(calls(("ticket", {"id": "42"}), write("a")), says("Fixed."), calls(shell("true")))
    assert run_example("Fix ticket 42", repo).startswith("Fixed.\nUsage(input_tokens=2000")
    assert "misspelt" in model.requests[1].results[1]


@pytest.mark.parametrize("failing", [None, "security"])
def test_the_review_bot(model, change, failing):
    model.script = reviewers([FINDING], failing)
    report = json.loads(run_example("def review", change.parent, str(change), code=int(bool(failing))))
    assert report == {"complete": not failing, "findings": [FINDING]}


def test_the_review_bot_fails_in_a_shallow_clone(model, change):
    subprocess.run(
        ["git", "clone", "-q", "--depth=1", f"file://{change}", "ci"], cwd=change.parent, check=True
    )
    model.script = reviewers([])
    assert not json.loads(run_example("def review", change.parent, "ci", code=1))["complete"]


def test_the_supervising_actor(model, tmp_path):
    def script(request):
        if request.turn:
            return says(" ".join("denied" if "denied" in result else "ran" for result in request.results))
        return calls(shell("pytest"), shell("pytest; touch x"))

    model.script = script
    for name in "ab":
        (tmp_path / name).mkdir()
    printed = run_example("class Supervisor", tmp_path, "a", "b")
    assert sorted(printed.splitlines()) == ["a: ran denied", "b: ran denied"]


def test_the_asyncio_example(model, repo):
    model.script = lambda request: says("Salut" if "Answer in French." in request.text else "Geia")
    assert run_example("asyncio.gather", repo) == "Salut\nGeia\n"


def test_the_typed_answer_example(model, repo):
    model.script = in_turn(says(json.dumps([FINDING])))
    printed = run_example("dataclass", repo, page="docs/structured-output.rst")
    assert printed == "[Finding(file='a.py', line=1)]\n"


@pytest.fixture
def ci_job(change, monkeypatch):
    """Runs a job of the page on CI in a shallow clone of ``change``, with a detached head."""
    checkout = change.parent / "ci"
    subprocess.run(["git", "clone", "-q", "--depth=1", f"file://{change}", checkout], check=True)
    subprocess.run(["git", "checkout", "-q", "--detach"], cwd=checkout, check=True)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    for name, value in {
        "BASE": "main",
        "OUT": change.parent,
        "BRANCH": "fix",
        "CHECK": "sh -c '! grep / a.py'",
    }.items():
        monkeypatch.setenv(name, str(value))

    def run(containing):
        (job,) = [block for block in blocks("docs/ci.rst", "sh") if containing in block]
        return subprocess.run(["sh", "-c", job], cwd=checkout, stdin=subprocess.DEVNULL).returncode

    return run


@pytest.mark.parametrize("failing", [None, "security"])
def test_the_review_job(model, change, ci_job, failing):
    model.script = reviewers([FINDING], failing, base="origin/base")
    assert ci_job("review.json") == int(bool(failing))
    report = json.loads((change.parent / "review.json").read_text())
    assert report["structured_output"]["validated_output"] == [FINDING]
    assert "+1 / 0" in model.requests[-1].results[0]


@pytest.mark.parametrize(("edit", "code", "pushed"), [("echo 1 > a.py", 0, "1\n"), ("touch b.py", 1, "")])
def test_the_fix_job(model, change, ci_job, edit, code, pushed):
    model.script = in_turn(calls(shell(edit)), says("Fixed."), says("I cannot."))
    assert ci_job("fix.json") == code
    assert (
        subprocess.run(["git", "show", "fix:a.py"], cwd=change, capture_output=True, text=True).stdout
        == pushed
    )


def test_the_readmes_program(model, repo):
    model.script = in_turn(calls(task("a", "explore")), says("In config.py."))
    assert run_example("anvil.Runtime", repo, page="README.rst") == "In config.py.\n"


def test_the_readmes_editor_settings_start_a_server(launch):
    (entry,) = json.loads(blocks("README.rst", "json")[0])["agent_servers"].values()
    assert launch(*entry["args"]).prompt() == "end_turn"


def test_the_review_on_the_command_line(command, model, change):
    (change / "report.json").write_text(blocks("docs/review.rst", "json")[0])
    _, *arguments = shlex.split(
        blocks("docs/review.rst", "sh")[0].partition("&&")[2].replace("\\\n", "").replace("checkout", ".")
    )
    model.script = reviewers({"findings": [FINDING]})
    report = json.loads(command(*arguments).stdout)
    assert report["structured_output"]["validated_output"] == {"findings": [FINDING]}
    assert all("+1 / 0" in result for result in model.requests[-1].results)
    assert not any("PLANTED" in request.text or "web_fetch" in request.text for request in model.requests)


@pytest.mark.parametrize(
    "text", [block for page in PAGES for block in blocks(page, "yaml")], ids=lambda text: text[:12]
)
def test_each_config_example_loads(text, tmp_path):
    (tmp_path / "config.yaml").write_text(text)
    assert load_settings({}, {}, tmp_path / "config.yaml") != load_settings({}, {}, None)


def test_every_public_name_is_documented():
    page = (ROOT / "docs/library.rst").read_text()
    members = [
        name for kind in (anvil.Runtime, anvil.Session, anvil.Reply) for name in vars(kind) if name[0] != "_"
    ]
    names = [*anvil.__all__, *anvil.testing.__all__, *members]
    assert [name for name in names if not re.search(rf"``(@?anvil\.|anvil\.testing\.)?{name}\b", page)] == []


def test_every_flag_and_command_is_documented():
    page = (ROOT / "docs/cli.rst").read_text()
    names = [name for action in flags._parser()._actions for name in action.option_strings]
    names += [f"anvil {name}" for name in flags.COMMANDS]
    assert [name for name in names if name not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_the_tests_that_a_page_names_exist(page):
    text = page.read_text()
    for target in re.findall(r"<(?!http)([\w./-]+)>`_", text) + re.findall(r"image:: (\S+)", text):
        assert (page.parent / target).exists()
    for file, name in re.findall(r"``([\w/]+\.py)::(\w+)``", text):
        assert f"def {name}(" in (ROOT / "tests" / file).read_text()


def test_the_rules_that_the_guarantees_name_exist():
    named = set(re.findall(r"``([a-z]+_\w+)``", (ROOT / "docs/guarantees.rst").read_text()))
    assert named
    assert named <= {rule.__name__ for rule in RULES}


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"<docs/{page.name}>" not in PAGES[0].read_text()] == []


def test_every_file_that_the_architecture_page_names_exists():
    named = re.findall(r"``([\w/]+(?:\.py|/))``", (ROOT / "docs/architecture.rst").read_text())
    folders = (ROOT, ROOT / "anvil", ROOT / "anvil/cli")
    assert len(named) > 50
    assert [name for name in named if not any((folder / name).exists() for folder in folders)] == []
