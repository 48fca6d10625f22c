"""Real package managers in the sandbox, and the sandbox on an old bubblewrap."""

import io
import json
import os
import shutil
import sys
import tarfile
import zipfile

import pytest

from tests.sandbox.conftest import shell, task, write
from tests.support.servers import serving


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            (entry := tarfile.TarInfo(name)).size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()


@pytest.fixture
def registry(monkeypatch):
    """Has the package "answer" for pip, npm and Go."""
    wheel, info, module = (
        "answer-1.0-py3-none-any.whl",
        "answer-1.0.dist-info",
        "module example.test/answer\n",
    )
    go, about = "/go/example.test/answer/@v/v1.0.0", {"name": "answer", "version": "1.0.0"}
    with serving({}) as server:
        url = f"http://{server.host}"
        versions = {"1.0.0": {**about, "dist": {"tarball": f"{url}/answer.tgz"}}}
        source = {"go.mod": module, "a.go": "package answer\nconst It = 42\n"}
        server.pages |= {
            "/simple/answer/": f'<a href="/{wheel}">{wheel}</a>'.encode(),
            f"/{wheel}": zipped(
                {
                    "answer.py": "print(42)",
                    f"{info}/METADATA": "Metadata-Version: 2.1\nName: answer\nVersion: 1.0\n",
                    f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
                    f"{info}/RECORD": "",
                }
            ),
            "/answer": json.dumps({**about, "dist-tags": {"latest": "1.0.0"}, "versions": versions}).encode(),
            "/answer.tgz": tarred(
                {"package/package.json": json.dumps(about), "package/index.js": "console.log(42)"}
            ),
            f"{go}.info": b'{"Version": "v1.0.0"}',
            f"{go}.mod": module.encode(),
            f"{go}.zip": zipped(
                {f"example.test/answer@v1.0.0/{name}": text for name, text in source.items()}
            ),
        }
        settings = {"PIP_INDEX_URL": f"{url}/simple", "GOPROXY": f"{url}/go", "GOSUMDB": "off"}
        settings |= {
            "npm_config_registry": url,
            "npm_config_audit": "false",
            "npm_config_update_notifier": "false",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        yield server.host


@pytest.fixture
def old_bwrap(project, monkeypatch, request):
    """A real 0.8, which .ci/run provides. For 0.6 it also lacks the one option that came between them."""
    real = os.environ.get("OLD_BWRAP", f"{sys.prefix}/bubblewrap-0.8/usr/bin/bwrap")
    if not os.path.exists(real):
        pytest.skip("it needs bubblewrap 0.8, named by OLD_BWRAP")
    lacks = (
        'case "$*" in *" --disable-userns "*) echo "bwrap: Unknown option --disable-userns"; exit 1; esac\n'
    )
    script = f'#!/bin/sh\n{lacks * (request.param == "0.6")}exec {real} "$@"\n'
    project.put(project.outside / "bin/bwrap", script).chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.outside}/bin:{os.environ['PATH']}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "command"),
    [
        (
            sys.executable,
            f"{sys.executable} -m pip -q install --target env answer && {sys.executable} env/answer.py",
        ),
        (
            "go",
            "go mod init app && go mod edit -require example.test/answer@v1.0.0 && go run -mod=mod main.go",
        ),
    ],
    ids=["pip", "go"],
)
def test_a_package_is_installed_in_a_fresh_home_which_stays_empty(project, registry, program, command):
    if not shutil.which(program):
        pytest.skip(f"it needs {program}")
    project.put("main.go", 'package main\nimport "example.test/answer"\nfunc main() { println(answer.It) }\n')
    (text,) = project.play(shell(command), sandbox_host=registry)
    assert text.endswith("42\n"), text
    assert not {"go", ".cache/pip", ".cache/go-build"} & {
        str(p.relative_to(project.home)) for p in project.home.rglob("*")
    }


@pytest.mark.slow
def test_a_lane_that_adds_a_package_lands_under_a_check_that_installs_it(project, registry):
    if not shutil.which("npm"):
        pytest.skip("it needs npm")
    (project.home / ".npm").mkdir()
    project.put(".gitignore", "node_modules/\n")
    project.put("package.json", json.dumps({"scripts": {"test": "node -e 'require(\"answer\")'"}}))
    project.commit()
    lanes = {"a": [shell("npm install answer")]}
    project.play(task("a"), lanes=lanes, sandbox_host=registry, check="npm install && npm test")
    assert project.result.check.status == "passed"
    assert "answer" in json.loads(project.text("package.json"))["dependencies"]
    assert not os.listdir(project.home / ".npm")


@pytest.mark.parametrize("old_bwrap", ["0.8", "0.6"], indirect=True)
def test_without_overlays_commands_are_confined_and_the_queue_works(project, old_bwrap, command):
    project.put("env/tool", "TOOL")
    project.commit()
    commits = shell(
        "cat env/tool; echo a > one; git add one; git commit -qm Mine; git log --format=%s; touch env/new"
    )
    results = project.play(
        shell("touch made; touch ../escaped; touch .git/planted; unshare --user touch nested"),
        shell("touch /tmp/a && cat env/tool && touch lost", read_only=True),
        [task("a"), task("b")],
        lanes={"a": [commits], "b": [write("two", "b")]},
        check="touch built && test -e made",
    )
    assert "TOOL" in results[1]
    assert "TOOLMine\nWork\n" in project.lane_results["a"][0]
    assert all(map(project.has, ("made", "one", "two"))), "\n".join(results)
    assert not any(map(project.has, ("../escaped", ".git/planted", "nested", "lost", "env/new")))
    assert project.git("log", "--all", "--format=%s") == "Work\n"
    assert "no overlays" in " ".join(command("doctor", "--sandbox").stdout.split())
