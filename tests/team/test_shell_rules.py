"""Commands against rules, with no session. Bash itself checks what the parser makes of a command."""

import os
import random
import subprocess

import pytest

from anvil.catalog.tool_names import KnownTool
from anvil.core.tool import Access, Intent
from anvil.permissions.policy import AskUser, PermissionCheck, Policy
from anvil.permissions.rules import Origin
from anvil.permissions.written_rules import Places, compile_rules, parse_rules
from anvil.workspace.workspace import DiskView, Workspace


@pytest.fixture
def judge(repo):
    def policy(mode="bypassPermissions", origin=Origin("a flag"), **rules):  # noqa: B008
        written = [rule for effect, text in rules.items() for rule in parse_rules(effect, text, origin)]
        compiled = compile_rules(written, [KnownTool("run_shell_command")], Places(str(repo), "/nonexistent"))
        judging = Policy(mode, (), compiled, DiskView(Workspace(repo, environ={})))

        def fate(command, folder=repo):
            check = PermissionCheck("1", "run_shell_command", Access.COMMAND, Intent(command, (str(folder),)))
            verdict = judging.judge(check)
            return "ask" if isinstance(verdict, AskUser) else "deny" if verdict.refusal else "run"

        return fate

    return policy


def wrong(fate, expected, commands):
    return {command: found for command in commands if (found := fate(command)) != expected}


def test_a_denied_command_is_found_wherever_it_stands(judge):
    commands = [
        *(
            "rm",
            "rm x",
            "true; rm x",
            "a && b || rm x",
            "a | rm x",
            "a & rm x",
            "a\nrm x",
            "a\n\\rm x",
            "! rm x",
        ),
        *("echo $(rm x)", "echo `rm x`", 'echo "$(rm x)"', "cat <(rm x)", "A=$(rm x)", "export A=$(rm x)"),
        *("(rm x)", "{ rm x; }", "if a; then rm x; fi", "for i in a; do rm $i; done", "f() { rm x; }; f"),
        *(
            "A=1 rm x",
            "/bin/rm x",
            "./rm x",
            "'rm' x",
            'r"m" x',
            "\\rm x",
            "RM x",
            "$HOME/bin/rm x",
            "> y rm x",
        ),
        *("timeout 5 rm x", "timeout -s KILL 5 rm x", "timeout --signal KILL 5 rm x", "sudo -u me rm x"),
        *(
            "env -i A=1 rm x",
            "nice -n 5 nohup rm x",
            "time rm x",
            "time { rm x; }",
            "command rm x",
            "exec rm x",
        ),
        *(
            "ls | xargs -0 -n 1 rm",
            "xargs -I{} rm {}",
            "find . -exec rm {} \\;",
            "busybox rm x",
            "uv run rm x",
        ),
        *("sh -c 'rm x'", 'bash -lc "a; rm $X"', "sh -c \"sh -c 'rm x'\"", "bash -o pipefail -c 'rm x'"),
        *("eval rm x", "eval 'a; rm x'", "trap 'rm x' EXIT", "watch -n 1 'rm x'", "env -S 'rm x'"),
        *("sh <<EOF\nrm x\nEOF", "bash <<< 'rm x'", "cat <<EOF\n$(rm x)\nEOF", "sudo sh -c 'rm x'"),
    ]
    assert wrong(judge(deny="Bash(rm:*)"), "deny", commands) == {}


def test_no_option_of_a_shell_or_of_env_hides_its_script(judge):
    fate = judge(deny="Bash(rm:*)")
    found = [
        *("bash -c -o pipefail 'rm x'", "bash -co pipefail 'rm x'", ". /dev/stdin <<< 'rm x'"),
        *("env -S'rm x'", "env --split-string='rm x'", "su --command='rm x'"),
    ]
    unread = ["cat a | bash -o pipefail", "source <(cat a)"]
    harmless = ["bash -eo pipefail build.sh", 'source "$VENV/bin/activate"']
    assert wrong(fate, "deny", found) | wrong(fate, "ask", unread) | wrong(fate, "run", harmless) == {}


def test_the_mere_word_is_not_the_command(judge):
    commands = [
        *(
            "rmdir x",
            "echo rm x",
            "git rm x",
            "grep 'rm x' f | wc -l",
            "timeout 5 echo rm",
            "xargs -0 grep rm",
        ),
        *(
            "cat <<'EOF' > f\nrm x $(rm y)\nEOF",
            "ls # rm x",
            "command -v rm",
            "sh build.sh",
            "[ -f rm ] && ls $X",
        ),
        "git commit -m \"$(cat <<'EOF'\nDrop `rm`\nEOF\n)\"",
    ]
    assert wrong(judge(deny="Bash(rm:*)"), "run", commands) == {}


def test_what_cannot_be_read_asks_only_if_a_rule_names_a_command(judge):
    commands = [
        *("echo 'open", "if (", "$X x", "$(echo rm) x", "{rm,x}", "/bin/r? x", "$'\\x72m' x", "r\\\nm x"),
        *("A=\\\n rm", "A=$ rm"),
        *("echo rm x | sh", 'eval "$X"', "echo `echo \\`rm x\\``", "echo ${a:-`rm x`}", "cat <<E\n`rm x`\nE"),
        *(
            "true; echo " + "a" * 32_000,
            "echo " + "$(" * 500 + "a" + ")" * 500,
            "eval " * 6000,
        ),
    ]
    assert wrong(judge(deny="Bash(rm:*)"), "ask", commands) == {}
    assert wrong(judge(ask="Bash(rm:*)"), "ask", commands) == {}
    assert wrong(judge(deny="Read(.env)"), "run", commands) == {}


def test_arguments_are_matched_without_their_quotes_and_gits_own_options(judge):
    fate = judge(deny="Bash(git push:*), Bash(npm * --force)")
    assert wrong(fate, "deny", ["git 'push'", "git -C a -c b=c push x", "npm i a --force"]) == {}
    assert wrong(fate, "ask", ["git $X", "git {push,}", "npm i $X", "git >y push"]) == {}
    assert wrong(fate, "run", ["git pushy", "git log $X", "npm i"]) == {}


def test_path_rules_reach_the_files_that_a_command_plainly_names(judge, repo):
    (repo / "app").mkdir()
    (repo / "app/.env").touch()
    (repo / "alias").symlink_to("app/.env")
    fate = judge(deny="Read(.env), Edit(/app/lock)")
    denied = [
        "cat app/.env",
        "head alias",
        "wc < alias",
        "cat app/.e*",
        "cd app && rm lock",
        "echo > app/lock",
    ]
    assert wrong(fate, "deny", [*denied, "sed -i s/a/b/ app/lock", "sh -c 'grep A app/.env'"]) == {}
    assert (
        wrong(fate, "run", ["echo .env >> .gitignore", "cat app/lock", "grep .env README", "rm lock"]) == {}
    )


def test_a_chain_runs_when_every_part_is_allowed(judge):
    fate = judge("default", allow="Bash(echo:*), Bash(make test)")
    runs = [
        "echo a && make test",
        "make test 2>&1 | echo",
        "(echo; echo)\necho > /dev/null",
        "echo $(make test)",
    ]
    asks = [
        "echo; ls",
        "make test x",
        "echo > f",
        "echo $A",
        "A=1 echo",
        "A=1; echo",
        "echo\n\\\nls",
        "./echo",
    ]
    assert (
        wrong(fate, "run", runs) | wrong(fate, "ask", [*asks, "echo $(ls)", "echo < /etc/x", "echo() (ls)"])
        == {}
    )


def test_a_plain_command_of_any_length_is_judged_by_its_words(judge):
    long = "echo '" + "a " * 50_000 + "'"
    assert (judge("default", allow="Bash(echo:*)")(long), judge(deny="Bash(echo:*)")(long)) == ("run", "deny")


def test_a_redirection_is_judged_as_an_edit(judge):
    fate = judge("acceptEdits", allow="Bash(echo:*), Bash(cd:*)")
    assert wrong(fate, "run", ["echo a > f", "echo a 2>> sub/f"]) == {}
    assert (
        wrong(fate, "ask", ["echo > .envrc", "echo > ../f", "echo > ~/f", "echo > $F", "cd .git; echo > x"])
        == {}
    )


def test_a_star_means_the_same_in_a_flag_and_a_file_and_can_be_escaped(judge, repo):
    commands = ["rm *.o", "rm a.o", "rm -rf x a.o", "rm ../a.o"]
    of_flag = judge("default", allow="Bash(rm *.o)")
    of_file = judge("default", Origin("a file", str(repo)), allow="Bash(rm *.o)")
    escaped = judge("default", allow=r"Bash(rm \*.o)")
    assert [escaped(command) for command in commands] == ["run", "ask", "ask", "ask"]
    assert [of_flag(command) for command in commands] == ["run"] * 4
    assert [of_file(command) for command in (*commands, "rm a; ls a.o")] == [*["run"] * 4, "ask"]


def test_an_approval_holds_only_in_the_workspaces_own_repository(judge, repo):
    for path in ("planted/HEAD", "planted/deep/x", "nested/.git/HEAD", "plain/x"):
        (repo / path).parent.mkdir(parents=True, exist_ok=True)
        (repo / path).touch()
    fate = judge("default", allow="Bash(git:*), Bash(cd:*), Bash(cp:*), Bash(make)")
    folders = ["planted", "planted/deep", "nested", "plain", "."]
    assert [fate("git status", repo / name) for name in folders] == ["ask", "ask", "ask", "run", "run"]
    assert [fate("make", repo / name) for name in folders] == ["ask", "ask", "run", "run", "run"]
    aimed = ["cd planted && git log", "git -C planted log", "git --git-dir=x log", "cp -r a b; cd b; git log"]
    assert wrong(fate, "ask", aimed) | wrong(fate, "run", ["cd plain && git log", "cp a b && git diff"]) == {}


PIECES = [
    *[" "] * 4,
    *["mark", " mark", "true", "; true", "\n"] * 2,
    *(
        "'",
        '"',
        "\\",
        "\\\n",
        ";",
        "#",
        "$(",
        "$(",
        ")",
        ")",
        "(",
        "`",
        "&&",
        "|",
        "{ ",
        "; }",
        "<<E\n",
        "\nE\n",
    ),
    *(
        "$",
        "${a:-",
        "}",
        "a=",
        "!",
        "<(",
        "2>&1",
        ">/dev/null",
        "\t",
        "\r",
        "sh -c ",
        "eval ",
        "$((",
        "[[ ",
        " ]]",
    ),
]


def test_bash_runs_no_program_that_the_judge_did_not_see(judge, repo, tmp_path):
    (program := tmp_path / "mark").write_text(f"#!/bin/sh\n: > {tmp_path}/marked\n")
    program.chmod(0o700)
    environ = {"PATH": f"{tmp_path}:{os.defpath}"}
    fates = judge(deny="Bash(mark:*)"), judge("default", allow="Bash(true:*)")
    choose, tried, missed = random.Random(int(os.environ.get("SHELL_SEED", "13"))), 0, []
    for _ in range(int(os.environ.get("SHELL_CASES", "6000"))):
        command = choose.choice(["true", "true ", ""]) + "".join(
            choose.choices(PIECES, k=choose.randint(2, 7))
        )
        if "mark" in command and any(fate(command) == "run" for fate in fates):
            tried += 1
            subprocess.run(
                ["bash", "-c", "--", command], cwd=repo, env=environ, input=b"", capture_output=True
            )
            if (tmp_path / "marked").exists():
                missed.append(command)
                (tmp_path / "marked").unlink()
    assert (missed, tried > 200) == ([], True)
