"""A scratch folder, a scripted model, and the processes that are measured against it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path

import msgspec

from benchmarks.rig.client import BenchmarkError, Client
from benchmarks.rig.script import Log
from benchmarks.rig.work import FILES, WINDOW, Agent, Endless, Lanes, Reads

HERE = Path(__file__).parent
Command = Sequence[str | Path]


class Bench:
    def __init__(self, anvil: Path, scratch: Path, model: subprocess.Popen[bytes]) -> None:
        assert model.stdin
        assert model.stdout
        self._to_model, self._from_model = model.stdin, model.stdout
        self._url = f"http://127.0.0.1:{int(model.stdout.readline())}"
        self._scratch = scratch
        self.python = anvil.with_name("python")
        self.anvil: Command = [anvil, "--no-bifrost", "--permission-mode", "bypassPermissions"]
        self.ways: dict[str, Command] = {"acp": self.anvil, "library": [self.python, "-P", HERE / "host.py"]}
        self._variables: dict[str | Path, dict[str, str]] = {}
        self.workspace = scratch / "workspace"
        self.workspace.mkdir()
        for name, text in FILES.items():
            (self.workspace / name).write_text(text)

    def other_install(self, anvil: Path) -> Command:
        """The command for another Anvil, which gets its own store since its format may differ."""
        self._variables[anvil] = {"ANVIL_HOME": str(self._scratch / "other-anvil")}
        return [anvil, *self.anvil[1:]]

    def fast_agent(self, program: Path) -> Command:
        self._variables[program] = {
            "GENERIC_BASE_URL": f"{self._url}/v1",
            "FASTMCP_CHECK_FOR_UPDATES": "off",
            "HF_HUB_OFFLINE": "1",
            "OTEL_SDK_DISABLED": "true",
        }
        return [program, "--model", "generic.scripted", "--shell", "--no-permissions"]

    def goose(self, program: Path) -> Command:
        """The scripted server is also its proxy, and refuses any request for another host."""
        self._variables[program] = {
            "GOOSE_PROVIDER": "openai",
            "GOOSE_MODEL": "scripted",
            "GOOSE_MODE": "auto",
            "GOOSE_DISABLE_KEYRING": "1",
            "GOOSE_TELEMETRY_OFF": "1",
            "GOOSE_DISABLE_SESSION_NAMING": "true",
            "OPENAI_API_KEY": "x",
            "OPENAI_HOST": self._url,
            "OPENAI_BASE_PATH": "v1/chat/completions",
            "ALL_PROXY": self._url,
            "NO_PROXY": "127.0.0.1",
        }
        return [program, "acp", "--with-builtin", "developer,summon"]

    @contextlib.asynccontextmanager
    async def spawn(self, command: Command) -> AsyncIterator[Client]:
        """A fresh process that has answered ``initialize``. Its stderr is shown if the block fails."""
        with tempfile.TemporaryFile() as stderr:
            spawned_at = time.monotonic()
            process = await asyncio.create_subprocess_exec(
                *command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                cwd=self.workspace,
                env=self.environment() | self._variables.get(command[0], {}),
                limit=1 << 26,
            )
            client = Client(process, self.workspace, spawned_at)
            try:
                await client.call("initialize", protocolVersion=1, clientCapabilities={})
                yield client
                self.log()
            except BaseException:
                stderr.seek(0)
                sys.stderr.write(stderr.read()[-4000:].decode(errors="replace"))
                raise
            finally:
                await _end(process)

    @contextlib.asynccontextmanager
    async def warm(self, command: Command) -> AsyncIterator[Client]:
        """A fresh process that has loaded what it loads on first use."""
        async with self.spawn(command) as client:
            session = await client.open()
            await client.run(session, Lanes(1, Reads(steps=1), steps=1))
            await client.close(session)
            self.log()
            yield client

    def log(self) -> Log:
        """What the model has seen since the last look. Raises if any result was wrong."""
        self._to_model.write(b"\n")
        self._to_model.flush()
        log = msgspec.json.decode(self._from_model.readline(), type=Log)
        if log.wrong:
            raise BenchmarkError("\n".join([f"Wrong results: {len(log.wrong)}", *log.wrong[:10]]))
        return log

    async def cancel_times(
        self, client: Client, sessions: Sequence[str], lanes: int, interval: float, *, agent: Agent = "anvil"
    ) -> list[float]:
        """Cancel all the sessions at once while their lanes stream. Gives the seconds that each took."""

        async def stream(session: str) -> float:
            await client.run(session, work, ending="cancelled")
            return time.monotonic()

        work = Lanes(lanes, Endless(interval), steps=1, agent=agent) if lanes else Endless(interval)
        async with asyncio.TaskGroup() as group:
            prompts = [group.create_task(stream(session)) for session in sessions]
            while self.log().streaming < len(sessions) * (min(lanes, WINDOW) or 1):
                await asyncio.sleep(0.02)
            await asyncio.sleep(2 * interval)
            cancelled_at = time.monotonic()
            for session in sessions:
                client.cancel(session)
        return [prompt.result() - cancelled_at for prompt in prompts]

    def bare_start(self, code: str) -> float:
        """The seconds from spawning the measured Python to the end of ``code``."""
        started = time.monotonic()
        return self._ask_python("-c", f"{code}\nimport time; print(time.monotonic())") - started

    def bare_request(self, size: int) -> float:
        """The seconds that httpx alone takes to send the model this many bytes and read a reply."""
        return self._ask_python("-P", HERE / "bare_request.py", f"{self._url}/bare", str(size))

    def _ask_python(self, *arguments: str | Path) -> float:
        command: Command = [self.python, *arguments]
        return float(subprocess.check_output(command, cwd=self.workspace, env=self.environment(), timeout=60))

    def environment(self) -> dict[str, str]:
        """Built from nothing: it has no key and no proxy, and bytecode is cached as it is for a user."""
        return {
            "PATH": os.environ["PATH"],
            "HOME": str(self._scratch / "home"),
            "TMPDIR": str(self._scratch),
            "ANVIL_HOME": str(self._scratch / "anvil"),
            "ANVIL_MODEL": "openai::scripted",
            "OPENAI_BASE_URL": f"{self._url}/v1",
            "ANTHROPIC_BASE_URL": self._url,
            "OLLAMA_HOST": self._url,
        }


async def _end(process: asyncio.subprocess.Process) -> None:
    assert process.stdin
    process.stdin.close()
    try:
        await asyncio.wait_for(process.wait(), 3)
    except TimeoutError:
        process.kill()
        await process.wait()


@contextlib.contextmanager
def open_bench(anvil: Path) -> Iterator[Bench]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 10_240)), hard))  # Children inherit it.
    with (
        tempfile.TemporaryDirectory(prefix="anvil-bench-") as scratch,
        subprocess.Popen(
            [sys.executable, "-m", "benchmarks.rig.model"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=HERE.parents[1],
            start_new_session=True,  # Out of reach of Ctrl-C.
        ) as model,
    ):
        yield Bench(anvil, Path(scratch).resolve(), model)
