import json
import subprocess
import sys

import pytest

import anvil
from anvil.batch.job_file import read_jobs
from anvil.batch.options import checked_url
from tests.batch.rig import job

GOOD = b'{"id": "a", "prompt": "p", "cwd": "."}'


def read(tmp_path, data, default_cwd=None):
    (tmp_path / "jobs.jsonl").write_bytes(data)
    return list(read_jobs(tmp_path / "jobs.jsonl", default_cwd))


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (b"{", "one JSON object"),
        (b"[]", "Expected `object`"),
        (GOOD, "'a' is already that of line 1"),
        (b'{"id": 2, "prompt": "p", "cwd": ".", "chek": "x"}', "unknown key 'chek'"),
        (b'{"id": 2, "cwd": "."}', "lacks `prompt`"),
        (b'{"id": true, "prompt": "p", "cwd": "."}', "`id`"),
        (b'{"id": 2, "prompt": " ", "cwd": "."}', "prompt is empty"),
        (b'{"id": 2, "prompt": "p"}', "either repo"),
        (b'{"id": 2, "prompt": "p", "cwd": ".", "repo": "."}', "either repo"),
        (b'{"id": 2, "prompt": "p", "cwd": ".", "revision": "main"}', "revision goes with repo"),
        (b'{"id": 2, "prompt": "p", "cwd": "a\\u0000"}', "`cwd`"),
        (b'{"id": 2, "prompt": "p", "cwd": ".", "max_turns": -1}', "`max_turns`"),
        (b'{"id": 2, "prompt": "p", "cwd": ".", "attempts": 7}', "`attempts`"),
        (b'{"id": 2, "prompt": "p", "cwd": ".", "response_schema": {"type": 1}}', "schema is invalid"),
        (b'{"id": 2, "prompt": "p", "cwd": ".", "response_schema": "gone.json"}', "gone.json"),
        (b'{"id": 2, "prompt": "\xe9", "cwd": "."}', "not UTF-8"),
        (b'{"id": 2, "prompt": "p", "cwd": ".", "cwd": "other"}', "'cwd' is given twice"),
        (b'{"id": 2, "prompt": "p", "cwd": ".", "branch": "b"}', "branch goes with repo"),
        (b'{"id": 2, "prompt": "p", "cwd": ".", "needs": ["z"]}', "'z', which is the id of no job"),
        (b'{"id": 2, "prompt": "p", "cwd": ".", "needs": [2]}', "circle"),
        (b'{"id": 2, "prompt": "p", "cwd": ".", "env": {"A=": "b"}}', "`env`"),
        pytest.param(b'{"response_schema": {"a": ' + b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, named):
    with pytest.raises(anvil.UsageError, match="line 3: ") as raised:
        read(tmp_path, GOOD + b"\n\n" + line)
    assert named in str(raised.value)


@pytest.mark.parametrize(
    ("jobs", "named"),
    [
        ([job("a", branch="x", needs=["b"]), job("b", branch="x")], "lands later on the same branch"),
        ([job("a", branch="x"), job("b", branch="x", revision="v1")], "the same revision"),
        (
            [
                job("a", branch="x", needs=["d"]),
                job("b", branch="x"),
                job("c", branch="y", needs=["b"]),
                job("d", branch="y"),
            ],
            "circle",
        ),
    ],
)
def test_jobs_that_could_never_land_are_refused(tmp_path, jobs, named):
    with pytest.raises(anvil.UsageError, match=named):
        read(tmp_path, "\n".join(map(json.dumps, jobs)).encode())


@pytest.mark.parametrize(
    "name",
    [
        "a/b",
        "é$(x)",
        "a.b",
        "-f",
        "a..b",
        "a b",
        "a/",
        ".a",
        "a/.b",
        "a.lock/b",
        "HEAD",
        "",
        "a:b",
        "a\\b",
        "a@{1}",
    ],
)
def test_a_branch_has_a_name_that_git_takes(tmp_path, name):
    line = json.dumps(job("a", branch=name)).encode()
    if subprocess.run(
        ["git", "check-ref-format", "--branch", name], capture_output=True, check=False
    ).returncode:
        with pytest.raises(anvil.UsageError, match=r"line 1: .* name of a branch"):
            read(tmp_path, line)
    else:
        assert read(tmp_path, line)[0][1].branch == name


def test_a_bom_crlf_empty_lines_and_the_order_of_keys_change_no_job(tmp_path):
    saved = b'\xef\xbb\xbf{"cwd": ".",  "prompt": "p", "id": "a", "check": null}\r\n\r\n  \r\n'
    assert read(tmp_path, saved) == read(tmp_path, GOOD)


def test_paths_start_from_the_files_folder_which_may_move(tmp_path):
    (tmp_path / "moved").mkdir()
    ((key, here),), ((same_key, moved),) = read(tmp_path, GOOD), read(tmp_path / "moved", GOOD)
    assert (here.cwd, moved.cwd, key) == (str(tmp_path), str(tmp_path / "moved"), same_key)


def test_the_content_of_a_schema_file_is_part_of_the_job(tmp_path):
    keys = set()
    for kind in ("object", "array"):
        (tmp_path / "s.json").write_text(json.dumps({"type": kind}))
        ((key, found),) = read(tmp_path, b'{"id": 1, "prompt": "p", "response_schema": "s.json"}', "/")
        assert (found.response_schema, found.cwd) == ({"type": kind}, "/")
        keys.add(key)
    assert len(keys) == 2


def test_nothing_runs_or_is_written_after_a_bad_line(batch, model):
    batch.write(job("a"), job("b"), job("a"))
    done = batch.run()
    assert (done.code, model.requests, batch.out.exists()) == (2, [], False)
    assert "line 3" in done.output


@pytest.mark.parametrize(
    "flags",
    [
        ("--jobs", "0"),
        ("--processes", "0"),
        ("--requests-per-minute", "nan"),
        ("--model", "nobody::x"),
        ("--databse=postgresql://u:s3cret@127.0.0.1:1/d",),
    ],
)
def test_a_bad_flag_stops_the_batch_before_it_starts(batch, flags):
    batch.write(job("a"))
    assert (batch.run(*flags).code, batch.out.exists()) == (2, False)


@pytest.mark.parametrize(
    "url",
    ["mysql://u:s3cret@h/d", "postgresql://u:s3cret@x@h/d", "postgresql://u:s3cret/x@h/d", "password=s3cret"],
)
def test_a_url_that_could_be_misread_is_refused_without_being_quoted(url):
    with pytest.raises(anvil.UsageError) as raised:
        checked_url(url)
    assert "s3cret" not in str(raised.value)


def test_results_that_no_batch_wrote_are_left_alone(batch):
    batch.write(job("a"))
    batch.out.mkdir()
    (batch.out / "results.jsonl").write_text("mine")
    assert (batch.run().code, (batch.out / "results.jsonl").read_text()) == (2, "mine")


@pytest.mark.parametrize("arguments", [("batch", "jobs.jsonl", "--out", "out"), ("worker",), ("sessions",)])
def test_without_dbos_only_batches_fail_and_they_say_what_to_install(arguments, tmp_path):
    program = "import sys; sys.modules['dbos'] = None; from anvil.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    expected = (0, False) if arguments == ("sessions",) else (2, True)
    assert (done.returncode, "pip install '.[batch]'" in done.stderr) == expected
